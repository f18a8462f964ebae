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
	r, err := s.stage(true)
	if err != nil {
		return nil, err
	}
	return r, nil
}

func (s *Store) stage(replaces bool) (*staging, error) {
	r := &staging{store: s, replaces: replaces, id: s.stagings.Add(1), from: []byte{}, fileBytes: stagedFileBytes}
	if err := s.options.FS.MkdirAll(s.stagingDir(), 0o700); err != nil {
		return nil, r.wrote(err)
	}
	if err := r.startFile(); err != nil {
		return nil, err
	}
	return r, nil
}

// staging is a run of tables that are ingested together, in one step.
type staging struct {
	store *Store
	// If replaces is set, the tables between them cover all keys. Each has a range
	// tombstone over its share, which hides the old rows but not its own.
	replaces  bool
	id        uint64
	fileBytes uint64
	paths     []string
	// writer is the open table, whose share starts at from.
	writer     *sstable.Writer
	from, last []byte
	sealed     bool
}

func (r *staging) Add(key, value []byte) error { return r.add(row{key: key, value: value}) }

func (r *staging) add(next row) error {
	key := next.key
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
	if next.deleted {
		return r.wrote(r.writer.Delete(key))
	}
	return r.wrote(r.writer.Set(key, next.value))
}

// wrote judges a failed write as any other of the store's. Otherwise a member
// with a broken disk would ask for the same snapshot for ever.
func (r *staging) wrote(err error) error {
	if err != nil {
		r.store.health.backgroundError(err)
	}
	return err
}

func (r *staging) startFile() error {
	o := r.store.options
	path := o.FS.PathJoin(r.store.stagingDir(), fmt.Sprintf("%d-%d.sst", r.id, len(r.paths)))
	file, err := o.FS.Create(path, vfs.WriteCategoryUnspecified)
	if err != nil {
		return r.wrote(err)
	}
	r.paths = append(r.paths, path)
	// A whole file that went to the disk at once would hold up the log's syncs.
	file = vfs.NewSyncingFile(file, vfs.SyncingFileOptions{BytesPerSync: o.BytesPerSync})
	// Level 1 is the first that compresses. The rows then need no more room here
	// than they took on the sender's disk.
	r.writer = sstable.NewWriter(objstorageprovider.NewFileWritable(file), o.MakeWriterOptions(1, formatVersion.MaxTableFormat()))
	return nil
}

// endFile syncs and closes the open table.
func (r *staging) endFile(to []byte) error {
	var err error
	if r.replaces {
		err = r.writer.DeleteRange(r.from, to)
	}
	err = errors.Join(err, r.writer.Close())
	r.writer = nil
	r.from = bytes.Clone(to)
	return r.wrote(err)
}

func (r *staging) Seal() error {
	if r.writer == nil {
		return errSealed
	}
	err := r.endFile(endOfRows)
	r.sealed = err == nil
	return err
}

func (r *staging) Install() error {
	if !r.sealed {
		return store.ErrUnsealed
	}
	s := r.store
	if err := s.Flush(); err != nil {
		return err
	}
	before := s.DiskBytes()
	if err := r.ingest(); err != nil {
		return err
	}
	s.addGarbage(before)
	return nil
}

func (r *staging) ingest() error {
	s := r.store
	if err := s.enter(); err != nil {
		return err
	}
	defer s.leave()
	r.sealed = false
	// Pebble would flush by itself, but nothing could end its wait after a failure.
	if err := s.flush(); err != nil {
		return err
	}
	if err := s.health.judge(s.db.Ingest(context.Background(), r.paths)); err != nil {
		return err
	}
	r.paths = nil // Pebble has taken the files.
	s.measure()
	return nil
}

// Discard ignores errors: Open clears whatever is left.
func (r *staging) Discard() {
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
