package node

import (
	"context"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/audit"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/wire"
)

// MoveChanged returns a channel that is closed when there is a view with another
// Move. Call it before View.
func (n *Node) MoveChanged() <-chan struct{} { return n.moveChanged.Next() }

// AuditPassed records a command that the source carried out for a client of this member.
func (n *Node) AuditPassed(ctx context.Context, c *wire.Command, result *state.Result) {
	if n.cfg.Audit.Covers(c) {
		n.cfg.Audit.End(audit.Begin(ctx, c), c, result, nil)
	}
}

// Await returns the member's first view that is good enough.
func (n *Node) Await(ctx context.Context, good func(*state.View) bool) (*state.View, error) {
	for {
		changed := n.Changed()
		if view := n.View(); good(view) {
			return view, nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-n.Done():
			return nil, rpctypes.ErrGRPCStopped
		}
	}
}
