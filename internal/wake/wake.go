// Package wake lets one goroutine tell others that there is something to look
// at, without ever waiting for them.
package wake

import "sync"

// Signal wakes the one goroutine that receives from it. It holds at most one
// token, so all that is raised before the receiver looks wakes it once.
type Signal chan struct{}

// NewSignal returns a signal that has not been raised.
func NewSignal() Signal { return make(Signal, 1) }

// Raise leaves a token for the receiver, unless one is already there.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Broadcast wakes every goroutine that waits for the next occurrence of
// something. It costs nothing while none does. The zero value is ready for use.
type Broadcast struct {
	mu      sync.Mutex
	waiting chan struct{}
}

// Next returns a channel that the next Raise closes.
func (b *Broadcast) Next() <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.waiting == nil {
		b.waiting = make(chan struct{})
	}
	return b.waiting
}

// Raise wakes those that have called Next since the last Raise.
func (b *Broadcast) Raise() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.waiting != nil {
		close(b.waiting)
		b.waiting = nil
	}
}
