package pebblestore

import (
	"fmt"
	"sync"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// batchOverheadBytes is about the least that Pebble allocates for a batch.
const batchOverheadBytes = 2 << 10

// backlog is a batch whose rows are still being made, and the batches that were
// committed since. It lets the writer go on meanwhile. Readers wait for it, so to
// them every batch applied when its Commit returned.
type backlog struct {
	done chan struct{}

	mu        sync.Mutex
	followers []*batch
	bytes     int
	// closed is set once the slow batch is in. The writer then waits for the
	// followers, so that a backlog always ends.
	closed bool
}

// follow queues a batch, and reports whether there was room.
func (q *backlog) follow(b *batch, limitBytes int) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	size := b.batch.Len() + batchOverheadBytes
	if q.closed || q.bytes+size > limitBytes {
		return false
	}
	q.followers = append(q.followers, b)
	q.bytes += size
	return true
}

func (q *backlog) close() []*batch {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = true
	return q.followers
}

// Backlogged implements store.Reader.
func (s *Store) Backlogged() bool { return s.backlog.Load() != nil }

// awaitBacklog returns once all committed batches are in Pebble, or the store has failed.
func (s *Store) awaitBacklog() {
	if q := s.backlog.Load(); q != nil {
		<-q.done
	}
}

// startBacklog finishes a slow batch on a goroutine, which Close waits for.
func (s *Store) startBacklog(slow *batch) error {
	if err := s.enter(); err != nil {
		return err
	}
	q := &backlog{done: make(chan struct{})}
	s.backlog.Store(q)
	go func() {
		defer s.leave()
		if err := q.drain(slow); err != nil {
			s.health.fail(fmt.Errorf("storing a large batch: %w", err))
		}
		s.backlog.Store(nil)
		close(q.done)
	}()
	return nil
}

func (q *backlog) drain(slow *batch) error {
	err := slow.ingest()
	if store.IsDiskFull(err) {
		// In memory, the rows can wait for room like any others.
		slow.later(slow)
		err = slow.apply()
	}
	for _, b := range q.close() {
		if err == nil {
			err = b.apply()
		}
	}
	return err
}
