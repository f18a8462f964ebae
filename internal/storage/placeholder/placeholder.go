// Package placeholder lets a directory be copied while files come and go in it.
//
// `cp -r` lists a directory, and fails if a name has vanished by the time that it
// gets there. `kubeadm upgrade` makes such a copy of a running member, and gives up
// if it fails. So a file that is removed or renamed leaves an empty one of its name.
// The names must go some time, and they go all at once, which makes the moments at
// which a copy can fail that many times rarer.
package placeholder

import (
	"path"
	"slices"
	"sync"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// MaxFiles is the number of placeholders at which all are removed.
const MaxFiles = 512

// FS is a file system that leaves placeholders. A crash leaves them behind, so the
// directory's owner must take an empty file with one of the suffixes for rubbish,
// and remove it on opening.
type FS struct {
	vfs.FS
	dir      string
	suffixes []string

	mu   sync.Mutex
	left map[string]bool
}

// New returns a file system that leaves placeholders for the files directly in dir
// that have one of the suffixes.
func New(fsys vfs.FS, dir string, suffixes ...string) *FS {
	return &FS{FS: fsys, dir: dir, suffixes: suffixes, left: map[string]bool{}}
}

// Unwrap implements vfs.FS.
func (f *FS) Unwrap() vfs.FS { return f.FS }

func (f *FS) covers(name string) bool {
	return f.PathDir(name) == f.dir && slices.Contains(f.suffixes, path.Ext(name))
}

// Remove leaves a placeholder, unless the file is empty and so is one.
func (f *FS) Remove(name string) error {
	if !f.covers(name) {
		return f.FS.Remove(name)
	}
	// While the file is open its blocks stay, so the name is gone only for a moment.
	file, err := f.Open(name)
	if err != nil {
		return f.FS.Remove(name)
	}
	defer func() { _ = file.Close() }() // It was not even read.
	info, statErr := file.Stat()
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.FS.Remove(name); err != nil {
		return err
	}
	if statErr == nil && info.Size() > 0 {
		f.leave(name)
	}
	return nil
}

// Rename leaves a placeholder, unless the file moves to another directory.
func (f *FS) Rename(from, to string) error {
	if f.PathDir(to) != f.dir {
		return f.FS.Rename(from, to)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.FS.Rename(from, to); err != nil {
		return err
	}
	delete(f.left, to)
	if f.covers(from) {
		f.leave(from)
	}
	return nil
}

// leave ignores failures, which cost at most somebody's copy.
func (f *FS) leave(name string) {
	file, err := f.OpenReadWrite(name, vfs.WriteCategoryUnspecified)
	if err != nil {
		return
	}
	_ = file.Close()
	f.left[name] = true
	if len(f.left) >= MaxFiles {
		f.sweep()
	}
}

// Len returns the number of placeholders.
func (f *FS) Len() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return len(f.left)
}

// Sweep removes the placeholders.
func (f *FS) Sweep() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.sweep()
}

func (f *FS) sweep() {
	for name := range f.left {
		// A file that has been written to since is no placeholder any more.
		if info, err := f.Stat(name); err == nil && info.Size() == 0 {
			_ = f.FS.Remove(name) // The next start tries again.
		}
	}
	clear(f.left)
}
