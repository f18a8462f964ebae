package node

import (
	"context"
	"sync"
	"time"

	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/wake"
)

// slowRead is the time after which etcd asks again for a read index.
const slowRead = 500 * time.Millisecond

// barrier is one linearizable read in the replica, on behalf of all the callers
// that arrived between two turns of the loop.
type barrier struct {
	read replica.Read
	done chan struct{}
	// began is on the loop's clock.
	began time.Duration
}

// readGate gathers callers behind the barrier that the loop will take next.
type readGate struct {
	// opened is raised when there is a barrier to take.
	opened wake.Signal
	mu     sync.Mutex
	open   *barrier
}

func (g *readGate) join() *barrier {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.open == nil {
		g.open = &barrier{done: make(chan struct{})}
		g.open.read.Owner = g.open
		g.opened.Raise()
	}
	return g.open
}

// take returns the open barrier, or nil. Nobody can join it afterwards: a late
// caller could be answered by a question that was asked before it arrived.
func (g *readGate) take() *barrier {
	g.mu.Lock()
	defer g.mu.Unlock()
	b := g.open
	g.open = nil
	return b
}

// Read returns a view with every write that any member has acknowledged.
func (n *Node) Read(ctx context.Context) (*state.View, error) {
	if n.status.Load().Alone && n.ctx.Err() == nil {
		if view := n.View(); len(view.Cluster.Members) == 1 {
			return view, nil
		}
	}
	if n.status.Load().LeftOut {
		return nil, errLeftOut
	}
	b := n.reads.join()
	if err := n.await(ctx, b.done); err != nil {
		return nil, err
	}
	if b.read.Err != nil {
		return nil, b.read.Err
	}
	return n.View(), nil
}
