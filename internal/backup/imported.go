package backup

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/tenure-db/tenure/internal/backup/etcdfile"
	"github.com/tenure-db/tenure/internal/storage/datadir"
)

// An import leaves etcd's files as they are, so every later start must work out
// whether they are still the ones that it read. Two files of ours record that.
const (
	// digestFile holds a digest of the content of etcd's files.
	digestFile = "import.digest"
	// stampsFile holds their stamps, which spare most starts from reading them.
	stampsFile = "import.stamps"
)

// verdict says what etcd's files are to a directory that has Tenure's too.
type verdict int

const (
	alreadyImported verdict = iota
	laterRestore
	conflicting
)

// stamp digests the names, sizes and modification times of some files.
type stamp [sha256.Size]byte

// stamps covers etcd's database, its log, and our own digestFile. We never
// rewrite that one, so its stamp changes only if the whole directory is copied.
type stamps struct{ db, log, own stamp }

func (s stamps) encode() []byte {
	return fmt.Appendf(nil, "db %x\nlog %x\nown %x\n", s.db, s.log, s.own)
}

func recordImport(ctx context.Context, dir *datadir.Dir, layout etcdfile.Layout) error {
	digest, err := digestOf(ctx, layout)
	if err != nil {
		return err
	}
	if err := datadir.WriteFile(dir.FS(), ownFile(dir, digestFile), digest); err != nil {
		return err
	}
	return datadir.WriteFile(dir.FS(), ownFile(dir, stampsFile), stampsOf(dir, layout).encode())
}

func compareWithImported(ctx context.Context, dir *datadir.Dir, layout etcdfile.Layout) (verdict, error) {
	recorded, err := datadir.ReadFile(dir.FS(), ownFile(dir, stampsFile))
	if errors.Is(err, fs.ErrNotExist) {
		return compareWithNative(dir, layout), nil
	} else if err != nil {
		return conflicting, err
	}
	now := stampsOf(dir, layout)
	if bytes.Equal(recorded, now.encode()) {
		return alreadyImported, nil
	}
	same, err := sameContent(ctx, dir, layout)
	if err != nil {
		return conflicting, err
	}
	// A restore always writes a new log, but a second restore of one snapshot
	// may write the same bytes. Only our own stamp tells that from a copy.
	unchanged := func(s stamp) bool { return bytes.Contains(recorded, fmt.Appendf(nil, "%x", s)) }
	copied := same && !unchanged(now.own)
	switch {
	case !copied && !unchanged(now.log) && isRestored(layout):
		return laterRestore, nil
	case same:
		return alreadyImported, datadir.WriteFile(dir.FS(), ownFile(dir, stampsFile), now.encode())
	}
	return conflicting, nil
}

// compareWithNative judges etcd's files beside data that was not imported.
func compareWithNative(dir *datadir.Dir, layout etcdfile.Layout) verdict {
	if isRestored(layout) && modified(layout.FS, layout.Segments[0]).After(modified(dir.FS(), dir.IdentityPath())) {
		return laterRestore
	}
	return conflicting
}

func isRestored(layout etcdfile.Layout) bool {
	source, err := etcdfile.OpenDir(layout)
	return err == nil && source.Close() == nil && source.Restored
}

func sameContent(ctx context.Context, dir *datadir.Dir, layout etcdfile.Layout) (bool, error) {
	recorded, err := datadir.ReadFile(dir.FS(), ownFile(dir, digestFile))
	if err != nil {
		return false, err
	}
	digest, err := digestOf(ctx, layout)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return bytes.Equal(digest, recorded), err
}

func digestOf(ctx context.Context, layout etcdfile.Layout) ([]byte, error) {
	sum := sha256.New()
	for _, path := range append([]string{layout.DB}, layout.Segments...) {
		f, err := layout.FS.Open(path)
		if err != nil {
			return nil, err
		}
		for err == nil {
			err = context.Cause(ctx)
			if err == nil {
				_, err = io.CopyN(sum, f, checkEveryBytes)
			}
		}
		if closeErr := f.Close(); !errors.Is(err, io.EOF) || closeErr != nil {
			return nil, errors.Join(err, closeErr)
		}
	}
	return fmt.Appendf(nil, "%x\n", sum.Sum(nil)), nil
}

func stampsOf(dir *datadir.Dir, layout etcdfile.Layout) stamps {
	return stamps{
		db:  stampOf(layout.FS, layout.DB),
		log: stampOf(layout.FS, layout.Segments...),
		own: stampOf(layout.FS, ownFile(dir, digestFile)),
	}
}

func stampOf(fsys vfs.FS, paths ...string) stamp {
	var text []byte
	for _, path := range paths {
		if info, err := fsys.Stat(path); err == nil {
			text = fmt.Appendln(text, fsys.PathBase(path), info.Size(), info.ModTime().UnixNano())
		}
	}
	return sha256.Sum256(text)
}

func modified(fsys vfs.FS, path string) time.Time {
	info, err := fsys.Stat(path)
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}

func ownFile(dir *datadir.Dir, name string) string { return dir.FS().PathJoin(dir.OwnPath(), name) }
