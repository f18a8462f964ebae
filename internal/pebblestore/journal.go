package pebblestore

import (
	"cmp"
	"errors"
	"time"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/tenure-db/tenure/internal/store"
)

const (
	journalMemTableBytes = 8 << 20
	// journalQuietTime is how long truncations must pause before the journal
	// rewrites itself. While they keep coming, Pebble's own merges free the space.
	journalQuietTime = 5 * time.Second
)

// Journal is the disk under the raft log. Unlike a Store, it has a write-ahead
// log, and syncs each batch as it commits.
type Journal struct {
	store.Reader
	rows *Store
}

// OpenJournal opens the journal in dir, creating it if need be. It ignores
// CacheBytes: the raft log keeps its own tail in memory.
func OpenJournal(dir string, o Options) (*Journal, error) {
	if err := checkNewestWAL(cmp.Or(o.FS, vfs.Default), dir); err != nil {
		return nil, err
	}
	s, err := openDB(dir, o, func(p *pebble.Options, h *health) {
		p.DisableWAL, p.FS = false, failStopFS{p.FS, h}
		p.CacheSize = minCacheBytes
		p.MemTableSize, p.MemTableStopWritesThreshold = journalMemTableBytes, 3
		// Entries are short-lived and seldom read back, so not worth compressing.
		p.ApplyCompressionSettings(func() pebble.DBCompressionSettings { return pebble.DBCompressionNone })
	})
	if err != nil {
		return nil, err
	}
	// A new database's first log file predates its format version, and lacks
	// the offsets by which damage is told. Flushing starts another.
	if err := s.Flush(); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	s.workers.Go(s.reclaimOnceQuiet)
	return &Journal{Reader: s, rows: s}, nil
}

// reclaimOnceQuiet frees what the last truncations left, which Pebble would keep
// until more writes came. A restart may have interrupted it, so it starts armed.
func (s *Store) reclaimOnceQuiet() {
	quiet := time.NewTimer(journalQuietTime)
	defer quiet.Stop()
	for {
		select {
		case <-s.garbageAdded:
			quiet.Reset(journalQuietTime)
		case <-quiet.C:
			if err := s.Reclaim(s.closing); err != nil && s.closing.Err() == nil {
				s.health.logger.Warn("could not reclaim the raft log's disk space", "error", err)
			}
		case <-s.closing.Done():
			return
		}
	}
}

// NewBatch returns a batch whose Commit returns once it is durable.
func (j *Journal) NewBatch() store.Batch {
	return syncedBatch{&batch{store: j.rows, batch: j.rows.db.NewBatch()}}
}

type syncedBatch struct{ *batch }

func (b syncedBatch) DeleteRange(from, to []byte) {
	b.batch.DeleteRange(from, to)
	signal(b.store.garbageAdded)
}

func (b syncedBatch) Commit() error {
	if err := b.store.enter(); err != nil {
		return err
	}
	defer b.store.leave()
	if err := b.store.health.guard(func() error { return b.batch.batch.Commit(pebble.Sync) }); err != nil {
		return err
	}
	return b.batch.batch.Close()
}

// Flush has nothing left to do.
func (j *Journal) Flush() error { return nil }

// DiskBytes returns the space that the journal's files take.
func (j *Journal) DiskBytes() int64 { return j.rows.DiskBytes() }

// Close releases the directory.
func (j *Journal) Close() error { return j.rows.Close() }
