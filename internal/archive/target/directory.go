package target

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/tenure-db/tenure/internal/storage/datadir"
)

const (
	// draftsFolder holds files until they are whole.
	draftsFolder = "drafts"
	// draftPrefix tells drafts from a user's files, since a target may be any directory.
	draftPrefix = "tenure-draft-"
	// abandonedAfter is the age at which a draft is taken for that of a killed writer.
	abandonedAfter = time.Hour
)

// directory is a target on a file system that has hard links.
type directory struct {
	root string
	// written is set once a file has been created.
	written atomic.Bool
}

func (d *directory) String() string { return d.root }

func (d *directory) path(name string) string { return filepath.Join(d.root, name) }

// Create links a finished draft into place. Unlike a rename, a link fails if the name is taken.
func (d *directory) Create(_ context.Context, name string, data []byte) error {
	folder := filepath.Dir(d.path(name))
	// Files that went to the bare mount point would be lost when the share came back.
	if d.written.Load() && isMissing(folder) && isMissing(d.path(draftsFolder)) {
		return fmt.Errorf("the backup is no longer in %s: mount it again, or restart the runner to begin a new one", d)
	}
	for _, dir := range []string{folder, d.path(draftsFolder)} {
		if !isMissing(dir) {
			continue
		}
		if err := datadir.MakeDir(vfs.Default, dir); err != nil {
			return err
		}
		d.giveToOwner(dir)
	}
	d.removeAbandonedDrafts()
	draft, err := os.CreateTemp(d.path(draftsFolder), draftPrefix)
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(draft.Name()) }() // If it stays, it is removed as abandoned.
	d.giveToOwner(draft.Name())
	_, err = draft.Write(data)
	if err := errors.Join(err, draft.Sync(), draft.Close()); err != nil {
		return err
	}
	if err := os.Link(draft.Name(), d.path(name)); err != nil {
		return err
	}
	d.written.Store(true)
	return datadir.SyncDir(vfs.Default, folder)
}

func isMissing(path string) bool {
	_, err := os.Stat(path)
	return errors.Is(err, fs.ErrNotExist)
}

// removeAbandonedDrafts ignores failures, which cost only disk space.
func (d *directory) removeAbandonedDrafts() {
	drafts, _ := os.ReadDir(d.path(draftsFolder))
	for _, draft := range drafts {
		if !strings.HasPrefix(draft.Name(), draftPrefix) {
			continue
		}
		if info, err := draft.Info(); err == nil && time.Since(info.ModTime()) > abandonedAfter {
			_ = os.Remove(filepath.Join(d.path(draftsFolder), draft.Name()))
		}
	}
}

func (d *directory) Read(ctx context.Context, name string) ([]byte, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	return os.ReadFile(d.path(name))
}

func (d *directory) List(_ context.Context, folder, after string) ([]File, error) {
	entries, err := os.ReadDir(d.path(folder))
	if errors.Is(err, fs.ErrNotExist) {
		// A folder is made with its first file, but a missing directory is a mistake.
		_, err = os.Stat(d.root)
	}
	if err != nil {
		return nil, err
	}
	var files []File
	for _, entry := range entries {
		if entry.Name() <= after {
			continue
		}
		info, err := entry.Info()
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return nil, err
		}
		files = append(files, File{Name: entry.Name(), Size: info.Size()})
	}
	return files, nil
}

func (d *directory) Delete(_ context.Context, name string) error {
	if err := os.Remove(d.path(name)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
