package sim

import (
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/testing/history"
	"github.com/tenure-db/tenure/internal/wire"
)

// holdWithTTL gets a lease of a fraction of a second in one of the ways that
// format 2 has, and then treats it as any other.
func (w *world) holdWithTTL() {
	again := func() { w.soon(w.holdWithTTL) }
	p := w.anyProcess()
	// A member waits for the raise before it sends a TTL. One in twenty does not,
	// and the leader must keep its command out of the log.
	if p == nil || (p.view.Cluster.Format < wire.Format2 && !w.chance(0.05)) {
		again()
		return
	}
	l := w.leases.open(w.unique(), 0)
	l.exactTTL = w.between(50*ms, pick(w, 100*ms, 1500*ms)).Truncate(time.Microsecond)
	c := w.requestLease(l)
	c.TTL = wire.TTL{Micros: l.exactTTL.Microseconds(), Lease: l.id}
	sent := w.now
	w.doOn(p, c, func(r state.Result, _ *state.View) {
		switch {
		case r.Err != nil:
			again()
		case l.unwanted && r.Lease == 0:
			w.note("failed Txn with a TTL", l.id)
			again()
		case l.unwanted || r.Lease != l.id:
			w.check(fmt.Errorf("a TTL: the request for lease %d was answered with lease %d", l.id, r.Lease))
		default:
			w.note("lease from a TTL", l.id, l.exactTTL)
			l.promise(sent)
			w.renew(l, w.rand.IntN(3), w.holdWithTTL)
		}
	})
}

func (w *world) requestLease(l *tenancy) wire.Command {
	op := &history.Op{Key: fmt.Sprint("held/", l.id)}
	switch w.rand.IntN(4) {
	case 0:
		return w.command(wire.LeaseGrant, &pb.LeaseGrantRequest{ID: l.id, TTL: 3600})
	case 1:
		return w.command(wire.Put, op.Put())
	case 2:
		return w.command(wire.Txn, op.Txn())
	default:
		// The key is new, so this comparison fails.
		op.Expect = 1
		l.unwanted = true
		return w.command(wire.Txn, op.Txn())
	}
}

// checkFailedTxns covers those whose answer never came, too.
func (w *world) checkFailedTxns() error {
	for _, l := range w.leases.tenancies {
		if l.unwanted && l.filled != 0 {
			return fmt.Errorf("a TTL: a Txn that failed left lease %d", l.id)
		}
	}
	return nil
}
