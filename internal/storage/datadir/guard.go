package datadir

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io/fs"
	"strings"

	"github.com/cockroachdb/pebble/v2/vfs"
	"google.golang.org/protobuf/encoding/protowire"
)

// A guard is a file in etcd's log directory that etcd takes for its newest
// segment and cannot read, so that it exits instead of serving an empty or stale
// store. etcd reads a name only as far as the first ".wal". The rest is for
// people, who see it in etcd's error.
const (
	guardStem = "ffffffffffffffff-0000000000000000.wal.tenure-"
	// GuardName says that Tenure has data here.
	GuardName = guardStem + "has-the-data.wal"
	// FenceName says that the members of a cluster have begun to import etcd's
	// data, and that this one has not finished.
	FenceName = guardStem + "is-importing.wal"
	// GuardPattern matches both in a shell.
	GuardPattern = "*.tenure-*.wal"
)

// IsGuard reports whether a name in etcd's log directory is one of Tenure's guards.
func IsGuard(name string) bool { return strings.HasPrefix(name, guardStem) }

// GuardContent returns the bytes of a guard: one whole record with a wrong
// checksum. etcd would take mere junk for a torn write, cut it off and start.
func GuardContent() []byte {
	const explanation = "\nThis file keeps etcd from starting here, since Tenure has newer data. See Tenure's docs/migration.md.\n"
	const kindField, checksumField, dataField = 1, 2, 3
	record := protowire.AppendVarint(protowire.AppendTag(nil, kindField, protowire.VarintType), 1)
	record = protowire.AppendVarint(protowire.AppendTag(record, checksumField, protowire.VarintType), 1)
	record = protowire.AppendString(protowire.AppendTag(record, dataField, protowire.BytesType), explanation)
	return append(binary.LittleEndian.AppendUint64(nil, uint64(len(record))), record...)
}

// etcdLogDirs returns where etcd would look for its log: without --wal-dir,
// and with it. k3s and RKE2 also take a missing member/wal for a new member.
func (o Options) etcdLogDirs() []string {
	dirs := []string{o.FS.PathJoin(o.Path, MemberName, "wal")}
	if o.WALDir != "" {
		dirs = append(dirs, o.WALDir)
	}
	return dirs
}

// GuardPath returns the path of the guard of that name which etcd would meet.
func (o Options) GuardPath(name string) string {
	dirs := o.etcdLogDirs()
	return o.FS.PathJoin(dirs[len(dirs)-1], name)
}

// HasGuard reports whether the guard of that name is in place.
func (o Options) HasGuard(name string) bool { return exists(o.FS, o.GuardPath(name)) }

// IsGuarded reports whether the guard is in a data directory's member/.
func IsGuarded(fsys vfs.FS, path string) bool {
	return Options{FS: fsys, Path: path}.HasGuard(GuardName)
}

// Fence durably keeps etcd from starting on a directory that is yet to be imported.
func (o Options) Fence() error {
	return writeGuard(o.FS, o.GuardPath(FenceName))
}

// Guard durably keeps etcd from starting on the directory. Init does so too.
func (d *Dir) Guard() error {
	// Bitnami's script and Gardener take a directory without member/snap for a broken one.
	if err := MakeDir(d.fs, d.fs.PathJoin(d.opts.Path, MemberName, "snap")); err != nil {
		return err
	}
	for _, dir := range d.opts.etcdLogDirs() {
		if err := writeGuard(d.fs, d.fs.PathJoin(dir, GuardName)); err != nil {
			return err
		}
	}
	return errors.Join(d.removeGuards(FenceName), d.updateLink())
}

func writeGuard(fsys vfs.FS, path string) error {
	if text, _ := ReadFile(fsys, path); bytes.Equal(text, GuardContent()) {
		return nil
	}
	dir := fsys.PathDir(path)
	if err := MakeDir(fsys, dir); err != nil {
		return err
	}
	return ReplaceFile(fsys, fsys.PathJoin(dir, "tenure-guard.draft"), path, GuardContent())
}

func (d *Dir) removeGuards(name string) error {
	for _, dir := range d.opts.etcdLogDirs() {
		err := d.fs.Remove(d.fs.PathJoin(dir, name))
		if err == nil {
			err = SyncDir(d.fs, dir)
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}
