package node

import (
	"context"
	"sync"

	"github.com/tenure-db/tenure/internal/share"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/wire"
)

// fullRenewalBytes is the size, 1,024 IDs, at which a command takes no more renewals.
const fullRenewalBytes = 8 << 10

// renewalGroup is one command that renews the leases of several callers. A command
// costs every member far more than one more ID in it.
type renewalGroup struct {
	*Call
	// callers counts those that have not left, and abandoned is closed once all have.
	callers   int
	abandoned chan struct{}
}

// renewalGate groups the renewals that a client makes between two turns of the
// loop. Clients are kept apart, so that each still has its share of the queue.
type renewalGate struct {
	mu sync.Mutex
	// open holds the groups that can be joined, by client. The loop has taken none of them.
	open map[string]*renewalGroup
}

// join returns the client's group, and the place in it of the first ID.
func (g *renewalGate) join(n *Node, client string, ids []int64) (group *renewalGroup, first int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	group = g.open[client]
	if group == nil || group.callers == 0 || len(group.request.Command.Body) >= fullRenewalBytes {
		group = &renewalGroup{Call: n.newCall(wire.Renewal(nil)), abandoned: make(chan struct{})}
		group.request.Client = client
		group.request.Abandoned = group.abandoned
		g.open[client] = group
		n.inbox.push(group.Call)
	}
	group.callers++
	return group, group.request.Command.AddRenewals(ids)
}

func (g *renewalGate) leave(group *renewalGroup) {
	g.mu.Lock()
	defer g.mu.Unlock()
	group.callers--
	if group.callers == 0 {
		close(group.abandoned)
	}
}

// seal ends the joining of all groups. The loop calls it before it reads any call.
func (g *renewalGate) seal() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.open) > 0 {
		g.open = map[string]*renewalGroup{}
	}
}

// Renew renews some leases. The result has a TTL for each.
func (n *Node) Renew(ctx context.Context, ids []int64) (state.Result, error) {
	group, first := n.renewals.join(n, share.ClientOf(ctx).Name, ids)
	result, err := group.Wait(ctx)
	if err != nil {
		n.renewals.leave(group)
		return state.Result{}, err
	}
	result.TTLs = result.TTLs[first:][:len(ids):len(ids)]
	return result, nil
}
