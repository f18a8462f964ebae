package api

import (
	"sync"

	"github.com/tenure-db/tenure/internal/wake"
)

// inbox reads a stream's requests ahead, so that its handler can wait for them
// along with other things, and take them in batches. When it is full it stops
// reading, and flow control holds the client back.
type inbox[T any] struct {
	// ready has a token when take has something new.
	ready wake.Signal
	room  wake.Signal

	mu     sync.Mutex
	items  []T
	weight int64
	err    error
}

// readAhead starts an inbox that holds results of receive until their weights
// add up to limit.
//
// Nothing waits for its goroutine: gRPC interrupts a receive only once the
// handler has returned, and that also ends the call's context.
func readAhead[T any](c *call, limit int64, receive func() (item T, weight int64, err error)) *inbox[T] {
	in := &inbox[T]{ready: wake.NewSignal(), room: wake.NewSignal()}
	go func() {
		for {
			item, weight, err := receive()
			if err == nil && in.put(item, weight) >= limit {
				err = c.pause(in.room)
			}
			if err != nil {
				in.end(err)
				return
			}
		}
	}()
	return in
}

// pause stops reading a stream until there is room. Its client can fill the
// stream's window meanwhile, and is charged for that.
func (c *call) pause(room wake.Signal) error {
	window := c.api.budgets.calls.NewLoan(c.client)
	defer window.Repay()
	if err := window.Cover(&c.ctx, streamWindowBytes); err != nil {
		c.evict() // The handler may be stuck, and never look at its inbox.
		return err
	}
	window.AwaitClient()
	select {
	case <-room:
		return nil
	case <-c.ctx.Done():
		return c.ctx.Err()
	}
}

// put returns the weight that the inbox then holds.
func (in *inbox[T]) put(item T, weight int64) int64 {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.items = append(in.items, item)
	in.weight += weight
	select {
	case <-in.room: // Left by an earlier take, and no longer true.
	default:
	}
	in.ready.Raise()
	return in.weight
}

func (in *inbox[T]) end(err error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.err = err
	in.ready.Raise()
}

// take empties the inbox. The error, io.EOF after a half-close, came after the
// items.
func (in *inbox[T]) take() ([]T, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	items := in.items
	in.items = nil
	in.weight = 0
	in.room.Raise()
	return items, in.err
}
