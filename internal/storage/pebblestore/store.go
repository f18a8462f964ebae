// Package pebblestore is the store.Store on disk. It keeps no write-ahead log of
// its own, so a crash loses the batches since the last flush, always whole and
// always the latest. It promises that a damaged block is reported and never
// served, and that the space of deleted rows returns with no operator.
package pebblestore

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"
	"golang.org/x/sync/semaphore"

	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/wake"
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
	// GiveUp, once closed, makes a full disk a failure. Until then, the store
	// waits for room.
	GiveUp <-chan struct{}
	// ReserveBytes, unless zero, is the free space that the disk will have at
	// the least. Files are kept small enough to be merged within it.
	ReserveBytes int64
	// MustExist refuses a directory that holds no store.
	MustExist bool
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
	idle  wake.Signal

	// unflushedBytes is about what the write buffers hold, and flushingBytes the
	// part of it that the running flush has taken.
	unflushedBytes, flushingBytes atomic.Int64
	progress                      wake.Broadcast
	flushed                       wake.Signal

	backlog atomic.Pointer[backlog] // Nil unless a slow batch is being stored.

	measuring                 sync.Mutex
	diskBytes                 atomic.Int64
	l0Sublevels               atomic.Int32
	filesChanged, statsLoaded wake.Signal

	garbageBytes atomic.Int64
	garbageAdded wake.Signal
	crowded      atomic.Bool

	helpers  *semaphore.Weighted // See FindEach.
	stagings atomic.Uint64
	workers  sync.WaitGroup
}

const closedBit = 1 << 63

// Open opens the store in dir, creating it if need be.
func Open(dir string, o Options) (*Store, error) {
	if o.FS == nil {
		o.FS = vfs.Default
	}
	if o.Logger == nil {
		o.Logger = slog.New(slog.DiscardHandler)
	}
	o.Logger = o.Logger.With("dir", dir)
	s := &Store{
		dir: dir, health: newHealth(o), helpers: semaphore.NewWeighted(maxHelpers), flushed: wake.NewSignal(),
		idle: wake.NewSignal(), filesChanged: wake.NewSignal(), statsLoaded: wake.NewSignal(), garbageAdded: wake.NewSignal(),
	}
	if err := s.start(o); err != nil {
		return nil, fmt.Errorf("opening the state in %s: %w", dir, err)
	}
	return s, nil
}

func (s *Store) start(o Options) (err error) {
	merges := newScheduler()
	s.options = pebbleOptions(o, s.health, s.listener(), merges)
	s.db, err = pebble.Open(s.dir, s.options)
	if err != nil && s.health.err() != nil {
		return s.health.err()
	}
	if isDamage(err) {
		return fmt.Errorf("the state is %w: %w", store.ErrDamaged, err)
	}
	if err != nil {
		return err
	}
	merges.begin()
	if err := s.health.judge(o.FS.RemoveAll(s.stagingDir())); err != nil {
		return errors.Join(err, s.Close())
	}
	s.health.opened.Store(true)
	s.measure()
	s.workers.Go(s.keepMeasuring)
	s.workers.Go(s.keepSettling)
	s.workers.Go(s.reclaimUnaided)
	return nil
}

// isDamage judges a failure to open. Pebble marks only some damage as such, so
// whatever is not the system refusing a call counts, and so does a missing file.
func isDamage(err error) bool {
	_, refused := errors.AsType[syscall.Errno](err)
	return err != nil && (!refused || errors.Is(err, fs.ErrNotExist))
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
		s.idle.Raise()
	}
}

// Flush implements store.Store.
func (s *Store) Flush() error {
	s.awaitBacklog()
	return s.flush()
}

func (s *Store) flush() error {
	if err := s.enter(); err != nil {
		return err
	}
	defer s.leave()
	if err := s.health.err(); err != nil {
		return err
	}
	flushed, err := s.db.AsyncFlush()
	if err != nil {
		return s.health.judge(err)
	}
	select {
	case <-flushed:
		s.measure()
		return s.health.err()
	case <-s.health.working.Done(): // Pebble would retry for ever.
		return context.Cause(s.health.working)
	}
}

// Close refuses new calls, waits for open iterators and snapshots, and releases
// the directory. It does not flush. It leaves no goroutine, even after a failure.
func (s *Store) Close() error {
	before := s.users.Or(closedBit)
	if before&closedBit != 0 {
		return nil
	}
	s.health.stop(ErrClosed)
	s.workers.Wait()
	if before != 0 {
		<-s.idle
	}
	return s.db.Close()
}
