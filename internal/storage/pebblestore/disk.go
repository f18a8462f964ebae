package pebblestore

import (
	"bufio"
	"errors"
	"fmt"
	"strings"
	"syscall"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/tenure-db/tenure/internal/storage/store"
)

const tableBufferBytes = 256 << 10

// disk is the file system as Pebble sees it.
//
// Pebble can retry the writing of a table. If any other change fails, it panics,
// or loops for ever, or no longer knows what its manifest says. So disk fails the
// store instead and tells Pebble nothing. From then on it ignores all changes,
// which leaves the files as a crash at that moment would.
type disk struct {
	vfs.FS
	health *health
}

func (d disk) Unwrap() vfs.FS { return d.FS }

// once makes a change that is not safe to try again.
func (d disk) once(change func() error) {
	if d.health.err() != nil {
		return
	}
	if err := change(); err != nil {
		d.health.fail(fmt.Errorf("the state's disk failed: %w", err))
	}
}

// patiently makes a change, and waits out a full disk.
func (d disk) patiently(change func() error) {
	d.once(func() error {
		err := change()
		for store.IsDiskFull(err) && d.health.pause() {
			d.health.noteFull(err)
			err = change()
		}
		return err
	})
}

func (d disk) Rename(from, to string) error {
	d.patiently(func() error { return d.FS.Rename(from, to) })
	return nil
}

func (d disk) Remove(name string) error {
	if d.health.err() != nil {
		return nil
	}
	return d.FS.Remove(name)
}

func (d disk) Create(name string, category vfs.DiskWriteCategory) (vfs.File, error) {
	if strings.HasSuffix(name, ".sst") {
		return d.createTable(name, category)
	}
	var file vfs.File
	d.patiently(func() (err error) {
		file, err = d.FS.Create(name, category)
		return err
	})
	if file == nil {
		file = vfs.NewMemFile(nil)
	}
	return metadataFile{file, d}, nil
}

func (d disk) createTable(name string, category vfs.DiskWriteCategory) (vfs.File, error) {
	// This is where a retry can wait without holding Pebble's lock.
	if d.health.pauseDue.Swap(false) && !d.health.pause() {
		d.health.fail(fmt.Errorf("stopped while waiting for room: %w", syscall.ENOSPC))
	}
	if err := d.health.err(); err != nil {
		return nil, err
	}
	file, err := d.FS.Create(name, category)
	if err != nil {
		return nil, err
	}
	return tableFile{file, bufio.NewWriterSize(file, tableBufferBytes)}, nil
}

func (d disk) OpenDir(name string) (vfs.File, error) {
	file, err := d.FS.OpenDir(name)
	if err != nil {
		return nil, err
	}
	return metadataFile{file, d}, nil
}

// metadataFile is a directory, or a file such as the manifest.
type metadataFile struct {
	vfs.File
	disk disk
}

func (f metadataFile) Write(p []byte) (int, error) {
	rest := p
	f.disk.patiently(func() error {
		n, err := f.File.Write(rest)
		rest = rest[n:]
		return err
	})
	return len(p), nil
}

func (f metadataFile) Sync() error {
	f.disk.once(f.File.Sync)
	return nil
}

func (f metadataFile) SyncData() error {
	f.disk.once(f.File.SyncData)
	return nil
}

func (f metadataFile) Close() error {
	err := f.File.Close()
	f.disk.once(func() error { return err })
	return nil
}

// tableFile is written once, in order, and then synced. It writes in large
// pieces, since Pebble's system call for each block costs more than the block.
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
