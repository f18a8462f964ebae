// Package pebblestore is the store.Store on disk. It keeps no write-ahead log of
// its own, so a crash loses the batches since the last flush, always whole and
// always the latest. It promises that a damaged block is reported and never
// served, and that the space of deleted rows returns with no operator.
package pebblestore

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// ErrClosed is the answer of a store that has been closed.
var ErrClosed = errors.New("pebblestore: closed")

// Options configure a Store.
type Options struct {
	// FS is the disk. Nil means the real one.
	FS vfs.FS
	// CacheBytes sizes the block cache and the write buffers together.
	CacheBytes int64
	// Logger may be nil.
	Logger *slog.Logger
	// OnFatal is called once, from any goroutine, when the disk has failed or
	// holds damaged data. The member must then stop. It must not block or call
	// the store, and may be nil.
	OnFatal func(error)
}

// Store is a store.Store in one directory.
type Store struct {
	db      *pebble.DB
	options *pebble.Options
	dir     string
	health  *health

	// users counts the calls, iterators and snapshots in progress, since Pebble
	// panics if it is used after Close. Its top bit is set once Close has begun.
	users atomic.Uint64
	idle  chan struct{}

	garbageBytes atomic.Int64
	garbageAdded chan struct{}
	stagings     atomic.Uint64

	closing context.Context
	stop    context.CancelFunc
	workers sync.WaitGroup
}

const closedBit = 1 << 63

// Open opens the store in dir, creating it if need be.
func Open(dir string, o Options) (*Store, error) {
	s, err := openDB(dir, o)
	if err != nil {
		return nil, fmt.Errorf("opening the state in %s: %w", dir, err)
	}
	if err := s.options.FS.RemoveAll(s.stagingDir()); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	s.workers.Go(s.reclaimUnaided)
	return s, nil
}

func openDB(dir string, o Options) (*Store, error) {
	if o.FS == nil {
		o.FS = vfs.Default
	}
	if o.Logger == nil {
		o.Logger = slog.New(slog.DiscardHandler)
	}
	o.Logger = o.Logger.With("dir", dir)
	s := &Store{dir: dir, health: newHealth(o), idle: make(chan struct{}, 1), garbageAdded: make(chan struct{}, 1)}
	s.options = pebbleOptions(o, s.health)
	err := s.health.guard(func() (err error) {
		s.db, err = pebble.Open(dir, s.options)
		return err
	})
	if err != nil {
		return nil, err
	}
	s.closing, s.stop = context.WithCancel(context.Background())
	return s, nil
}

func (s *Store) enter() error {
	if s.users.Add(1)&closedBit != 0 {
		s.leave()
		return ErrClosed
	}
	return nil
}

func (s *Store) leave() {
	if s.users.Add(^uint64(0)) == closedBit {
		signal(s.idle)
	}
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// Flush implements store.Store.
func (s *Store) Flush() error {
	if err := s.enter(); err != nil {
		return err
	}
	defer s.leave()
	return s.health.guard(func() error {
		flushed, err := s.db.AsyncFlush()
		if err == nil {
			select {
			case <-flushed:
			case <-s.closing.Done():
				return ErrClosed
			case <-s.health.failed: // Pebble would retry for ever.
			}
		}
		return err
	})
}

// DiskBytes returns the space that the store's files take, or zero once it has
// failed or closed.
func (s *Store) DiskBytes() int64 {
	if s.health.err() != nil || s.enter() != nil {
		return 0
	}
	defer s.leave()
	return int64(s.db.Metrics().DiskSpaceUsage())
}

// Close refuses new calls, waits for open iterators and snapshots, and releases
// the directory. It does not flush.
func (s *Store) Close() error {
	before := s.users.Or(closedBit)
	if before&closedBit != 0 {
		return nil
	}
	s.stop()
	return s.health.callUntil(s.health.wedged, func() error {
		s.workers.Wait()
		if before != 0 {
			<-s.idle
		}
		return s.db.Close()
	})
}

// NewBatch implements store.Store.
func (s *Store) NewBatch() store.Batch { return &batch{store: s, batch: s.db.NewBatch()} }

// batch ignores the errors of Pebble's write methods: only an indexed batch
// has any.
type batch struct {
	store        *Store
	batch        *pebble.Batch
	garbageBytes int64
}

func (b *batch) Set(key, value []byte) { _ = b.batch.Set(key, value, nil) }
func (b *batch) Delete(key []byte)     { _ = b.batch.Delete(key, nil) }

func (b *batch) DeleteSized(key []byte, size int) {
	_ = b.batch.DeleteSized(key, uint32(size), nil)
	b.garbageBytes += int64(len(key) + size)
}

func (b *batch) Commit() error {
	s := b.store
	if err := s.enter(); err != nil {
		return err
	}
	defer s.leave()
	if err := s.health.err(); err != nil {
		return err
	}
	if err := b.batch.Commit(pebble.NoSync); err != nil {
		return err
	}
	if b.garbageBytes > 0 {
		s.garbageBytes.Add(b.garbageBytes)
		signal(s.garbageAdded)
	}
	return b.batch.Close()
}
