package datadir

import (
	"errors"
	"io/fs"
	"os"
	"path"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/tenure-db/tenure/internal/wire"
)

// The release of format 1 looks for its files only beside member/. Until the
// format is raised, a symbolic link there leads it to those inside.
var linkTarget = path.Join(MemberName, OwnName)

// HasLink reports whether the name beside member/ is that link, and so holds no data.
func HasLink(fsys vfs.FS, dataDir string) bool {
	target, _ := os.Readlink(besidePath(fsys, dataDir))
	return fsys == vfs.Default && target == linkTarget
}

// updateLink makes or removes the link. A file system that has no links, or
// another file of that name, costs only the way back to that release.
func (d *Dir) updateLink() error {
	if d.Format() > wire.Format1 || d.IsBeside() {
		return d.removeLink()
	}
	if d.fs == vfs.Default && os.Symlink(linkTarget, besidePath(d.fs, d.opts.Path)) == nil {
		return SyncDir(d.fs, d.opts.Path)
	}
	return nil
}

func (d *Dir) removeLink() error {
	if !HasLink(d.fs, d.opts.Path) {
		return nil
	}
	if err := d.fs.Remove(besidePath(d.fs, d.opts.Path)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
