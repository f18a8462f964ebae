package datadir

import (
	"errors"
	"io/fs"
	"slices"
	"strings"
	"syscall"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// To runbooks and installers, member/ is all of a member's data, so Tenure's
// files go inside it. They are beside it if the first release put them there, or
// if they were imported from etcd's data in member/, which users may then delete.
func insidePath(fsys vfs.FS, path string) string { return fsys.PathJoin(path, MemberName, OwnName) }
func besidePath(fsys vfs.FS, path string) string { return fsys.PathJoin(path, OwnName) }

// Find returns the part of a data directory that is Tenure's, or where a new
// member would put it.
func Find(fsys vfs.FS, path string) string {
	if !isInUse(fsys, insidePath(fsys, path)) && isInUse(fsys, besidePath(fsys, path)) {
		return besidePath(fsys, path)
	}
	return insidePath(fsys, path)
}

// isInUse reports whether Tenure's files are at own, whole or damaged. What a
// broken first start left does not count.
func isInUse(fsys vfs.FS, own string) bool {
	names, _ := List(fsys, own) // Open reports a directory that cannot be read.
	has := func(name string) bool { return slices.Contains(names, name) }
	return has(identityFile) || !has(pendingFile) && (has(stateName) || has(logName))
}

// HasOwnData reports whether a data directory holds a Tenure member's data.
func HasOwnData(fsys vfs.FS, path string) bool { return isInUse(fsys, Find(fsys, path)) }

// HasData reports whether a data directory holds a member's data, Tenure's or etcd's.
func HasData(fsys vfs.FS, path string) bool {
	etcds, _ := HasEtcdData(fsys, path)
	return etcds || HasOwnData(fsys, path)
}

// HasEtcdData reports whether member/ holds any of etcd's database, raft
// snapshots or log.
func HasEtcdData(fsys vfs.FS, path string) (bool, error) {
	return holdsEtcdFiles(fsys, fsys.PathJoin(path, MemberName))
}

func holdsEtcdFiles(fsys vfs.FS, member string) (bool, error) {
	for _, dir := range []string{"snap", "wal"} {
		names, err := List(fsys, fsys.PathJoin(member, dir))
		if err != nil {
			return false, err
		}
		for _, name := range names {
			if isEtcdSegment(name) || strings.HasSuffix(name, ".snap") || strings.HasSuffix(name, ".snap.db") {
				return true, nil
			}
		}
	}
	db, err := fsys.Stat(fsys.PathJoin(member, "snap", "db"))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return false, nil
	}
	return err == nil && db.Size() > 0, err
}

func isEtcdSegment(name string) bool { return strings.HasSuffix(name, ".wal") && !IsGuard(name) }

// IsBeside reports whether Tenure's files are beside member/, so that deleting
// member/ leaves them.
func (d *Dir) IsBeside() bool { return d.ownPath == besidePath(d.fs, d.opts.Path) }

func (d *Dir) locate() {
	d.ownPath = Find(d.fs, d.opts.Path)
	if d.opts.Beside && !isInUse(d.fs, d.ownPath) {
		d.ownPath = besidePath(d.fs, d.opts.Path)
	}
}

func exists(fsys vfs.FS, path string) bool {
	_, err := fsys.Stat(path)
	return err == nil
}
