package api

import (
	"context"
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

	mu    sync.Mutex
	items []T
	err   error
}

// readAhead starts an inbox that holds up to limit results of receive.
//
// Nothing waits for its goroutine: gRPC interrupts a receive only once the
// handler has returned, and that also ends ctx.
func readAhead[T any](ctx context.Context, limit int, receive func() (T, error)) *inbox[T] {
	in := &inbox[T]{ready: wake.NewSignal(), room: wake.NewSignal()}
	go func() {
		for {
			item, err := receive()
			held := in.put(item, err)
			if err != nil {
				return
			}
			if held >= limit {
				select {
				case <-in.room:
				case <-ctx.Done():
					return
				}
			}
		}
	}()
	return in
}

func (in *inbox[T]) put(item T, err error) (held int) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.err = err
	if err == nil {
		in.items = append(in.items, item)
	}
	select {
	case <-in.room: // Left by an earlier take, and no longer true.
	default:
	}
	in.ready.Raise()
	return len(in.items)
}

// take empties the inbox. The error, io.EOF after a half-close, came after the
// items.
func (in *inbox[T]) take() ([]T, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	items := in.items
	in.items = nil
	in.room.Raise()
	return items, in.err
}
