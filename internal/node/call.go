package node

import (
	"context"
	"sync"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/wire"
)

// Call is a command, or a read barrier, whose answer may still be to come.
type Call struct {
	request replica.Request
	node    *Node
	done    chan struct{}
}

func (n *Node) newCall(c wire.Command) *Call {
	call := &Call{request: replica.Request{Command: c}, node: n, done: make(chan struct{})}
	call.request.Owner = call
	return call
}

func (c *Call) isRead() bool { return c.request.Command.Kind == 0 }

func (c *Call) refuse(err error) *Call {
	c.request.Result.Err = err
	close(c.done)
	return c
}

// Wait returns the answer. A command whose wait ends early may still apply.
func (c *Call) Wait(ctx context.Context) (state.Result, error) {
	select {
	case <-c.done:
		return c.request.Result, c.request.Result.Err
	case <-ctx.Done():
		return state.Result{}, status.FromContextError(ctx.Err()).Err()
	case <-c.node.ctx.Done():
		return state.Result{}, rpctypes.ErrGRPCStopped
	}
}

func (n *Node) submit(c wire.Command) *Call {
	call, class := n.newCall(c), classOf(c.Kind)
	if class != renewals && !c.Caller.System && len(c.Body) > n.cfg.MaxRequestBytes {
		return call.refuse(rpctypes.ErrGRPCRequestTooLarge)
	}
	if !n.admission.enter(class, len(c.Body)) {
		n.metrics.refused.WithLabelValues(classNames[class]).Inc()
		return call.refuse(rpctypes.ErrGRPCRequestTooManyRequests)
	}
	n.inbox.push(call)
	return call
}

// Do replicates a command and returns its result, whose error it also returns.
// By then a quorum has synced the command, and View shows its effect.
func (n *Node) Do(ctx context.Context, c wire.Command) (state.Result, error) {
	if c.Kind == wire.MemberPromote {
		if err := n.checkPromotion(ctx, &c); err != nil {
			return state.Result{}, err
		}
	}
	return n.submit(c).Wait(ctx)
}

// Renew starts the renewal of some leases. The result has a TTL for each.
func (n *Node) Renew(ids []int64) *Call { return n.submit(wire.Renewal(ids)) }

// readGate lets the reads that arrive between two turns share one barrier.
type readGate struct {
	mu   sync.Mutex
	open *Call
}

// shut must come before the barrier is given to the replica. A read that joined
// later could be answered by a question asked before it arrived.
func (g *readGate) shut() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.open = nil
}

func (n *Node) barrier() *Call {
	n.reads.mu.Lock()
	defer n.reads.mu.Unlock()
	if n.reads.open == nil {
		n.reads.open = n.newCall(wire.Command{})
		n.inbox.push(n.reads.open)
	}
	return n.reads.open
}

// Read returns a view with every write that any member has acknowledged.
func (n *Node) Read(ctx context.Context) (*state.View, error) {
	if n.status.Load().Alone && n.ctx.Err() == nil {
		if view := n.View(); len(view.Cluster.Members) == 1 {
			return view, nil
		}
	}
	if _, err := n.barrier().Wait(ctx); err != nil {
		return nil, err
	}
	return n.View(), nil
}
