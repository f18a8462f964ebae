package node

import (
	"sync"

	"github.com/tenure-db/tenure/internal/wake"
)

// mailbox hands items to one consumer, which takes all of them at once. Pushing
// never blocks: admission and the replica bound what can be outstanding.
type mailbox[T any] struct {
	// filled is raised whenever there may be something to take.
	filled wake.Signal
	mu     sync.Mutex
	items  []T
	spare  []T
}

func newMailbox[T any]() *mailbox[T] { return &mailbox[T]{filled: wake.NewSignal()} }

func (m *mailbox[T]) push(item T) {
	m.mu.Lock()
	m.items = append(m.items, item)
	first := len(m.items) == 1
	m.mu.Unlock()
	if first {
		m.filled.Raise()
	}
}

// drain calls use with everything pushed so far, if there is anything. The slice
// is reused afterwards.
func (m *mailbox[T]) drain(use func([]T) error) error {
	m.mu.Lock()
	items := m.items
	m.items = m.spare
	m.spare = items[:0]
	m.mu.Unlock()
	if len(items) == 0 {
		return nil
	}
	defer clear(items)
	return use(items)
}
