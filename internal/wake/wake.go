// Package wake lets one goroutine tell others that there is something to look
// at, without ever waiting for them.
package wake

import "sync/atomic"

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
	waiting atomic.Pointer[chan struct{}]
}

// Next returns a channel that the next Raise closes.
func (b *Broadcast) Next() <-chan struct{} {
	for {
		if waiting := b.waiting.Load(); waiting != nil {
			return *waiting
		}
		b.waiting.CompareAndSwap(nil, new(make(chan struct{})))
	}
}

// Raise wakes those that have called Next since the last Raise.
func (b *Broadcast) Raise() {
	if waiting := b.waiting.Swap(nil); waiting != nil {
		close(*waiting)
	}
}
