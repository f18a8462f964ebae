package tenuretest

import "github.com/cockroachdb/pebble/v2/vfs"

// unsyncedDisk is the real disk, less the waiting. A first start syncs some
// forty times, to survive a power cut that no test would survive itself.
type unsyncedDisk struct{ vfs.FS }

func (d unsyncedDisk) Create(name string, category vfs.DiskWriteCategory) (vfs.File, error) {
	return unsynced(d.FS.Create(name, category))
}

func (d unsyncedDisk) OpenReadWrite(name string, category vfs.DiskWriteCategory, opts ...vfs.OpenOption) (vfs.File, error) {
	return unsynced(d.FS.OpenReadWrite(name, category, opts...))
}

func (d unsyncedDisk) ReuseForWrite(oldName, newName string, category vfs.DiskWriteCategory) (vfs.File, error) {
	return unsynced(d.FS.ReuseForWrite(oldName, newName, category))
}

func (d unsyncedDisk) OpenDir(name string) (vfs.File, error) {
	return unsynced(d.FS.OpenDir(name))
}

func (d unsyncedDisk) Unwrap() vfs.FS { return d.FS }

type unsyncedFile struct{ vfs.File }

func unsynced(file vfs.File, err error) (vfs.File, error) {
	if err != nil {
		return nil, err
	}
	return unsyncedFile{file}, nil
}

func (unsyncedFile) Sync() error                             { return nil }
func (unsyncedFile) SyncData() error                         { return nil }
func (unsyncedFile) SyncTo(int64) (fullSync bool, err error) { return false, nil }
