package pebblestore

import (
	"bufio"
	"errors"
	"strings"

	"github.com/cockroachdb/pebble/v2/vfs"
)

const tableBufferBytes = 256 << 10

// tableFS writes tables in large pieces. Pebble makes a system call for each
// block, which costs more than building the block.
type tableFS struct{ vfs.FS }

func (fs tableFS) Create(name string, category vfs.DiskWriteCategory) (vfs.File, error) {
	file, err := fs.FS.Create(name, category)
	if err != nil || !strings.HasSuffix(name, ".sst") {
		return file, err
	}
	return tableFile{file, bufio.NewWriterSize(file, tableBufferBytes)}, nil
}

func (fs tableFS) Unwrap() vfs.FS { return fs.FS }

// tableFile is written once, in order, and then synced.
type tableFile struct {
	vfs.File
	buffer *bufio.Writer
}

func (f tableFile) Write(p []byte) (int, error) { return f.buffer.Write(p) }
func (f tableFile) Sync() error                 { return errors.Join(f.buffer.Flush(), f.File.Sync()) }
func (f tableFile) SyncData() error             { return errors.Join(f.buffer.Flush(), f.File.SyncData()) }
func (f tableFile) Close() error                { return errors.Join(f.buffer.Flush(), f.File.Close()) }

func (f tableFile) SyncTo(length int64) (fullSync bool, err error) {
	if err := f.buffer.Flush(); err != nil {
		return false, err
	}
	return f.File.SyncTo(length)
}
