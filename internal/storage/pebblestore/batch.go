package pebblestore

import (
	"context"

	"github.com/cockroachdb/pebble/v2"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// A commit waits while this many write buffers are in use, or while the top level
// is this deep. A wait holds up lease expiry, so it is a last resort.
const (
	maxMemTables   = 4
	maxL0Sublevels = 200
	// rowOverheadBytes is the least that a write buffer adds to a row.
	rowOverheadBytes = 32
)

// NewBatch implements store.Store.
func (s *Store) NewBatch() store.Batch { return &batch{store: s, batch: s.db.NewBatch()} }

// batch ignores the errors of Pebble's write methods: only an indexed batch
// has any.
type batch struct {
	store        *Store
	batch        *pebble.Batch
	garbageBytes int64
	deletesRange bool
	// later, unless nil, makes the rest of the rows.
	later func(store.Rows)
}

func (b *batch) Set(key, value []byte) { _ = b.batch.Set(key, value, nil) }
func (b *batch) Delete(key []byte)     { _ = b.batch.Delete(key, nil) }

func (b *batch) DeleteSized(key []byte, size int) {
	_ = b.batch.DeleteSized(key, uint32(size), nil)
	b.garbageBytes += int64(len(key) + size)
}

// DeleteRange first makes the rows that were put off, since it must follow them.
func (b *batch) DeleteRange(from, to []byte) {
	if b.later != nil {
		b.later(b)
		b.later = nil
	}
	b.deletesRange = true
	_ = b.batch.DeleteRange(from, to, nil)
}

// SetLater puts off only rows that would not fit a write buffer, and one lot of them.
// Their tables have no place for the deletion of a range.
func (b *batch) SetLater(bytes int, write func(store.Rows)) {
	if b.later != nil || b.deletesRange || bytes < int(b.store.options.MemTableSize) {
		write(b)
		return
	}
	b.later = write
}

func (b *batch) Commit() error {
	s := b.store
	if q := s.backlog.Load(); q != nil && b.later == nil && q.follow(b, int(s.options.MemTableSize)) {
		return s.health.err()
	}
	s.awaitBacklog()
	if b.later != nil {
		return s.health.judge(s.startBacklog(b))
	}
	return b.apply()
}

// apply gives the rows to Pebble.
func (b *batch) apply() error {
	s := b.store
	if err := s.enter(); err != nil {
		return err
	}
	defer s.leave()
	if err := s.awaitFlushes(); err != nil {
		return err
	}
	// One huge batch must not hold up the next for the whole of its flush. Two do.
	size := int64(b.batch.Len()) + rowOverheadBytes*int64(b.batch.Count())
	s.unflushedBytes.Add(min(size, maxMemTables/2*int64(s.options.MemTableSize)))
	if err := b.batch.Commit(pebble.NoSync); err != nil {
		return err
	}
	return b.finish()
}

func (b *batch) finish() error {
	if b.garbageBytes > 0 {
		b.store.addGarbage(b.garbageBytes)
	}
	return b.batch.Close()
}

// awaitFlushes holds up the writer while the disk is behind. Pebble would do so
// itself, but nothing can end its wait once the disk has failed or filled.
func (s *Store) awaitFlushes() error {
	for s.isBehind() {
		progress := s.progress.Next()
		if !s.isBehind() {
			break
		}
		select {
		case <-progress:
		case <-s.health.working.Done():
			return context.Cause(s.health.working)
		}
	}
	return s.health.err()
}

func (s *Store) isBehind() bool {
	return s.unflushedBytes.Load() >= maxMemTables*int64(s.options.MemTableSize) || s.l0Sublevels.Load() >= maxL0Sublevels
}
