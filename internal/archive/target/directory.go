package target

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/tenure-db/tenure/internal/storage/datadir"
)

const (
	// draftsFolder holds files until they are whole.
	draftsFolder = "drafts"
	// abandonedAfter is the age at which a draft is taken for that of a killed writer.
	abandonedAfter = time.Hour
)

// directory is a target on a file system that has hard links.
type directory string

func (d directory) String() string { return string(d) }

func (d directory) path(name string) string { return filepath.Join(string(d), name) }

// Create links a finished draft into place. Unlike a rename, a link fails if the name is taken.
func (d directory) Create(_ context.Context, name string, data []byte) error {
	folder := filepath.Dir(d.path(name))
	for _, dir := range []string{folder, d.path(draftsFolder)} {
		if err := datadir.MakeDir(vfs.Default, dir); err != nil {
			return err
		}
	}
	d.removeAbandonedDrafts()
	draft, err := os.CreateTemp(d.path(draftsFolder), "")
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(draft.Name()) }() // If it stays, it is removed as abandoned.
	_, err = draft.Write(data)
	if err := errors.Join(err, draft.Sync(), draft.Close()); err != nil {
		return err
	}
	if err := os.Link(draft.Name(), d.path(name)); err != nil {
		return err
	}
	return datadir.SyncDir(vfs.Default, folder)
}

// removeAbandonedDrafts ignores failures, which cost only disk space.
func (d directory) removeAbandonedDrafts() {
	drafts, _ := os.ReadDir(d.path(draftsFolder))
	for _, draft := range drafts {
		if info, err := draft.Info(); err == nil && time.Since(info.ModTime()) > abandonedAfter {
			_ = os.Remove(filepath.Join(d.path(draftsFolder), draft.Name()))
		}
	}
}

func (d directory) Read(ctx context.Context, name string) ([]byte, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	return os.ReadFile(d.path(name))
}

func (d directory) List(_ context.Context, folder, after string) ([]File, error) {
	entries, err := os.ReadDir(d.path(folder))
	if errors.Is(err, fs.ErrNotExist) {
		// A folder is made with its first file, but a missing directory is a mistake.
		_, err = os.Stat(string(d))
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

func (d directory) Delete(_ context.Context, name string) error {
	if err := os.Remove(d.path(name)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
