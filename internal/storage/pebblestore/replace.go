package pebblestore

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"github.com/cockroachdb/pebble/v2/objstorage/objstorageprovider"
	"github.com/cockroachdb/pebble/v2/sstable"
	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// stagedFileBytes is the size at which a replacement starts another file.
const stagedFileBytes = 32 << 20

var errSealed = errors.New("pebblestore: the replacement takes no more rows")

func (s *Store) stagingDir() string { return s.options.FS.PathJoin(s.dir, "staging") }

// Replace implements store.Store. What was staged does not outlive the process.
func (s *Store) Replace() (store.Replacement, error) {
	r := &replacement{store: s, id: s.stagings.Add(1), from: []byte{}, fileBytes: stagedFileBytes}
	if err := s.options.FS.MkdirAll(s.stagingDir(), 0o700); err != nil {
		return nil, r.wrote(err)
	}
	if err := r.startFile(); err != nil {
		return nil, err
	}
	return r, nil
}

// A replacement is a run of tables that between them cover all keys. Each has a
// range tombstone over its share, which hides the old rows but not its own, so
// ingesting them together switches the whole content in one step.
type replacement struct {
	store     *Store
	id        uint64
	fileBytes uint64
	paths     []string
	// writer is the open table, whose share starts at from.
	writer     *sstable.Writer
	from, last []byte
	sealed     bool
}

func (r *replacement) Add(key, value []byte) error {
	switch {
	case r.writer == nil:
		return errSealed
	case bytes.Compare(key, r.last) <= 0:
		return store.ErrUnordered
	case bytes.Compare(key, endOfRows) >= 0:
		return fmt.Errorf("pebblestore: no row may start with %#x", endOfRows)
	}
	if r.writer.Raw().EstimatedSize() >= r.fileBytes {
		if err := r.endFile(key); err != nil {
			return err
		}
		if err := r.startFile(); err != nil {
			return err
		}
	}
	r.last = append(r.last[:0], key...)
	return r.wrote(r.writer.Set(key, value))
}

// wrote judges a failed write as any other of the store's. Otherwise a member
// with a broken disk would ask for the same snapshot for ever.
func (r *replacement) wrote(err error) error {
	if err != nil {
		r.store.health.backgroundError(err)
	}
	return err
}

func (r *replacement) startFile() error {
	o := r.store.options
	path := o.FS.PathJoin(r.store.stagingDir(), fmt.Sprintf("%d-%d.sst", r.id, len(r.paths)))
	file, err := o.FS.Create(path, vfs.WriteCategoryUnspecified)
	if err != nil {
		return r.wrote(err)
	}
	r.paths = append(r.paths, path)
	// Level 1 is the first that compresses. The rows then need no more room here
	// than they took on the sender's disk.
	r.writer = sstable.NewWriter(objstorageprovider.NewFileWritable(file), o.MakeWriterOptions(1, formatVersion.MaxTableFormat()))
	return nil
}

// endFile syncs and closes the open table.
func (r *replacement) endFile(to []byte) error {
	err := errors.Join(r.writer.DeleteRange(r.from, to), r.writer.Close())
	r.writer = nil
	r.from = bytes.Clone(to)
	return r.wrote(err)
}

func (r *replacement) Seal() error {
	if r.writer == nil {
		return errSealed
	}
	err := r.endFile(endOfRows)
	r.sealed = err == nil
	return err
}

func (r *replacement) Install() error {
	if !r.sealed {
		return store.ErrUnsealed
	}
	s := r.store
	if err := s.enter(); err != nil {
		return err
	}
	defer s.leave()
	r.sealed = false
	// Pebble would flush by itself, but nothing could end its wait after a failure.
	if err := s.Flush(); err != nil {
		return err
	}
	before := s.DiskBytes()
	if err := s.health.judge(s.db.Ingest(context.Background(), r.paths)); err != nil {
		return err
	}
	r.paths = nil // Pebble has taken the files.
	s.measure()
	s.addGarbage(before)
	return nil
}

// Discard ignores errors: Open clears whatever is left.
func (r *replacement) Discard() {
	if r.writer != nil {
		_ = r.writer.Close()
	}
	for _, path := range r.paths {
		_ = r.store.options.FS.Remove(path)
	}
	r.writer = nil
	r.paths = nil
	r.sealed = false
}
