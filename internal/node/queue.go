package node

import "sync"

// queue hands items to one consumer, which takes all of them at once. Pushing
// never blocks: admission and the replica bound what can be outstanding.
type queue[T any] struct {
	// filled has a token whenever there may be something to take.
	filled chan struct{}
	mu     sync.Mutex
	items  []T
	spare  []T
}

func newQueue[T any]() *queue[T] { return &queue[T]{filled: make(chan struct{}, 1)} }

func (q *queue[T]) push(item T) {
	q.mu.Lock()
	q.items = append(q.items, item)
	first := len(q.items) == 1
	q.mu.Unlock()
	if first {
		signal(q.filled)
	}
}

// drain calls use with everything queued, if there is anything. The slice is
// reused afterwards.
func (q *queue[T]) drain(use func([]T) error) error {
	q.mu.Lock()
	items := q.items
	q.items, q.spare = q.spare, items[:0]
	q.mu.Unlock()
	if len(items) == 0 {
		return nil
	}
	defer clear(items)
	return use(items)
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// beacon wakes everyone who waits for the next occurrence of something. It
// costs nothing while nobody does.
type beacon struct {
	mu      sync.Mutex
	waiting chan struct{}
}

func (b *beacon) next() <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.waiting == nil {
		b.waiting = make(chan struct{})
	}
	return b.waiting
}

func (b *beacon) fire() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.waiting != nil {
		close(b.waiting)
		b.waiting = nil
	}
}
