package node

import (
	"context"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/audit"
	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/share"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/wire"
)

// Call is a command whose answer may still be to come.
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

func (c *Call) refuse(err error) *Call {
	c.request.Result.Err = err
	close(c.done)
	return c
}

// Wait returns the answer. A command whose wait ends early may still apply.
func (c *Call) Wait(ctx context.Context) (state.Result, error) {
	if err := c.node.await(ctx, c.done); err != nil {
		return state.Result{}, err
	}
	return c.request.Result, c.request.Result.Err
}

// await waits for done to be closed, unless the caller or the member stops first.
func (n *Node) await(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	case <-n.ctx.Done():
		return rpctypes.ErrGRPCStopped
	}
}

func (n *Node) submit(ctx context.Context, c wire.Command) *Call {
	call := n.newCall(c)
	if !c.Caller.System && len(c.Body) > n.cfg.MaxRequestBytes {
		return call.refuse(rpctypes.ErrGRPCRequestTooLarge)
	}
	if err := n.checkRoom(&c); err != nil {
		return call.refuse(err)
	}
	call.request.Client = share.ClientOf(ctx).Name
	call.request.Abandoned = ctx.Done()
	if deadline, ok := ctx.Deadline(); ok {
		call.request.Patience = max(time.Until(deadline), time.Nanosecond)
	}
	n.inbox.push(call)
	return call
}

// Do replicates a command and returns its result, whose error it also returns.
// By then a quorum has synced the command, and View shows its effect. The
// clients that contexts name get equal shares of a busy member.
func (n *Node) Do(ctx context.Context, c wire.Command) (state.Result, error) {
	if err := n.awaitFormat(ctx, c.Format()); err != nil {
		return state.Result{}, err
	}
	if c.Kind == wire.MemberPromote {
		if err := n.checkPromotion(ctx, &c); err != nil {
			return state.Result{}, err
		}
	}
	if n.cfg.Audit.Covers(&c) {
		return n.doAudited(ctx, &c)
	}
	return n.submit(ctx, c).Wait(ctx)
}

func (n *Node) doAudited(ctx context.Context, c *wire.Command) (state.Result, error) {
	event := audit.Begin(ctx, c)
	// A command may apply after its client has left, and the audit log must say
	// whether it did. The request timeout still bounds the wait.
	result, err := n.submit(ctx, *c).Wait(context.Background())
	n.cfg.Audit.End(event, c, &result, err)
	return result, err
}
