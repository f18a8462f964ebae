package pebblestore

import (
	"strings"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// failStopFS halts the store at the first failed write, before Pebble can see
// the error. On an error in its write-ahead log, Pebble dies in a way that
// cannot be recovered, and the member could not say why it stopped. Tables are
// left to Pebble, which can retry them once a full disk has room.
type failStopFS struct {
	vfs.FS
	health *health
}

func (fs failStopFS) check(err error) error {
	if err != nil {
		fs.health.Fatalf("%v", err)
	}
	return nil
}

func (fs failStopFS) watch(file vfs.File, err error) (vfs.File, error) {
	return failStopFile{file, fs}, fs.check(err)
}

func (fs failStopFS) Create(name string, category vfs.DiskWriteCategory) (vfs.File, error) {
	if strings.HasSuffix(name, ".sst") {
		return fs.FS.Create(name, category)
	}
	return fs.watch(fs.FS.Create(name, category))
}

func (fs failStopFS) ReuseForWrite(from, to string, category vfs.DiskWriteCategory) (vfs.File, error) {
	return fs.watch(fs.FS.ReuseForWrite(from, to, category))
}

func (fs failStopFS) OpenDir(name string) (vfs.File, error) { return fs.watch(fs.FS.OpenDir(name)) }
func (fs failStopFS) Rename(from, to string) error          { return fs.check(fs.FS.Rename(from, to)) }
func (fs failStopFS) Unwrap() vfs.FS                        { return fs.FS }

type failStopFile struct {
	vfs.File
	fs failStopFS
}

func (f failStopFile) Write(p []byte) (int, error) {
	n, err := f.File.Write(p)
	return n, f.fs.check(err)
}

func (f failStopFile) Sync() error     { return f.fs.check(f.File.Sync()) }
func (f failStopFile) SyncData() error { return f.fs.check(f.File.SyncData()) }
func (f failStopFile) Close() error    { return f.fs.check(f.File.Close()) }
