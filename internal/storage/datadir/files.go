package datadir

import (
	"errors"
	"io"
	"io/fs"
	"slices"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// smallFileBytes bounds what ReadFile reads of a file that should be tiny.
const smallFileBytes = 64 << 10

// ReadFile returns the start of a small file.
func ReadFile(fsys vfs.FS, path string) ([]byte, error) {
	f, err := fsys.Open(path)
	if err != nil {
		return nil, err
	}
	text, err := io.ReadAll(io.LimitReader(f, smallFileBytes))
	return text, errors.Join(err, f.Close())
}

// List returns the sorted names in a directory, and none if it is missing.
func List(fsys vfs.FS, path string) ([]string, error) {
	names, err := fsys.List(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	slices.Sort(names)
	return names, err
}

// SyncDir makes the names in a directory durable.
func SyncDir(fsys vfs.FS, path string) error {
	dir, err := fsys.OpenDir(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// WriteFile durably writes a file. An existing file keeps its name throughout,
// which vfs's Create does not promise, and must not be longer than text.
func WriteFile(fsys vfs.FS, path string, text []byte) error {
	f, err := fsys.OpenReadWrite(path, vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	}
	_, err = f.Write(text)
	if err := errors.Join(err, f.Sync(), f.Close()); err != nil {
		return err
	}
	return SyncDir(fsys, fsys.PathDir(path))
}

// MakeDir durably creates a directory and its missing parents.
func MakeDir(fsys vfs.FS, path string) error {
	parent := fsys.PathDir(path)
	if _, err := fsys.Stat(path); !errors.Is(err, fs.ErrNotExist) || parent == path {
		return err
	}
	if err := MakeDir(fsys, parent); err != nil {
		return err
	}
	if err := fsys.MkdirAll(path, dirMode); err != nil {
		return err
	}
	return SyncDir(fsys, parent)
}

// emptyDir leaves an empty directory at path.
func emptyDir(fsys vfs.FS, path string) error {
	if err := fsys.RemoveAll(path); err != nil {
		return err
	}
	return MakeDir(fsys, path)
}

// ReplaceFile durably puts a file in place in one step, by way of a draft in the
// same directory.
func ReplaceFile(fsys vfs.FS, draft, path string, text []byte) error {
	if err := WriteFile(fsys, draft, text); err != nil {
		return err
	}
	if err := fsys.Rename(draft, path); err != nil {
		return err
	}
	return SyncDir(fsys, fsys.PathDir(path))
}
