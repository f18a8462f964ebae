package node

import (
	"context"
	"slices"
	"sync"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/share"
	"github.com/tenure-db/tenure/internal/wire"
)

// holdLoop keeps the loop from taking any call until release is called.
func holdLoop(n *Node) (release func()) {
	held := make(chan struct{})
	released := make(chan struct{})
	n.tell(func(*replica.Replica) {
		close(held)
		<-released
	})
	<-held
	return sync.OnceFunc(func() { close(released) })
}

func (g *renewalGate) callers(client string) int {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.open[client] == nil {
		return 0
	}
	return g.open[client].callers
}

func TestRenewalsOfOneClientShareACommandAndGetTheirOwnAnswers(t *testing.T) {
	m := newCluster(t, 1, nil).leader()
	m.mustDo(request(wire.LeaseGrant, &pb.LeaseGrantRequest{ID: 1, TTL: 100}))
	m.mustDo(request(wire.LeaseGrant, &pb.LeaseGrantRequest{ID: 2, TTL: 200}))
	n := m.node()
	release := holdLoop(n)
	defer release()

	var callers sync.WaitGroup
	renew := func(client string, ids, want []int64) {
		callers.Go(func() {
			ctx := context.WithValue(t.Context(), share.ClientKey{}, &share.Client{Name: client})
			if result, err := n.Renew(ctx, ids); err != nil || !slices.Equal(result.TTLs, want) {
				t.Errorf("renewing %v gave %v, %v", ids, result.TTLs, err)
			}
		})
	}
	renew("a", []int64{1, 3}, []int64{100, 0})
	renew("a", []int64{2}, []int64{200})
	renew("b", []int64{3, 2}, []int64{0, 200})
	eventually(t, "a group for each client", func() bool { return n.renewals.callers("a") == 2 && n.renewals.callers("b") == 1 })
	release()
	callers.Wait()
}

func TestRenewalWhoseCallerHasLeftIsDroppedAndHarmsNoLaterOne(t *testing.T) {
	m := newCluster(t, 1, nil).leader()
	m.mustDo(request(wire.LeaseGrant, &pb.LeaseGrantRequest{ID: 1, TTL: 100}))
	m.mustDo(request(wire.LeaseGrant, &pb.LeaseGrantRequest{ID: 2, TTL: 200}))
	n := m.node()
	before, _ := n.View().Leases.Get(1)
	release := holdLoop(n)
	defer release()

	left, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := n.Renew(left, []int64{1}); err == nil {
		t.Fatal("a renewal succeeded while the loop stood still")
	}
	later, _ := n.renewals.join(n, "", []int64{2})
	release()
	if result, err := later.Wait(t.Context()); err != nil || !slices.Equal(result.TTLs, []int64{200}) {
		t.Errorf("the later renewal gave %v, %v", result.TTLs, err)
	}
	if after, _ := n.View().Leases.Get(1); after != before {
		t.Errorf("the lease changed from %+v to %+v", before, after)
	}
}
