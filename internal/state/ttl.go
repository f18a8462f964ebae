package state

import (
	"math"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/state/lease"
)

// A write with a TTL runs in three steps: it reserves an ID, its puts that name
// no lease are given that one, and the lease is granted if one of them ran. So a
// write that is refused, or takes a branch with no such put, has nothing to undo.

// reserveLease picks the ID for a write's lease. If the proposer's is taken, the
// next to be tried is far from it, where no proposer is about to count.
func (m *Machine) reserveLease(c call) int64 {
	// These are Knuth's constants, with which the walk passes every ID.
	const multiplier, increment = 6364136223846793005, 1442695040888963407
	id := c.TTL.Lease
	for id == 0 || m.leases.Has(id) {
		id = (id*multiplier + increment) & math.MaxInt64
	}
	m.granted = id
	return id
}

// lendToPut gives a lease to a put that neither names one nor keeps the key's,
// and reports whether it did.
func lendToPut(r *pb.PutRequest, id int64) bool {
	if r.Lease != 0 || r.IgnoreLease {
		return false
	}
	r.Lease = id
	return true
}

// lendToTxn does the same for the puts of every branch, at every depth.
func lendToTxn(r *pb.TxnRequest, id int64) bool {
	lent := false
	for _, branch := range [][]*pb.RequestOp{r.Success, r.Failure} {
		for _, op := range branch {
			if put := op.GetRequestPut(); put != nil && lendToPut(put, id) {
				lent = true
			}
			if nested := op.GetRequestTxn(); nested != nil && lendToTxn(nested, id) {
				lent = true
			}
		}
	}
	return lent
}

// checkAttach says why no key can be attached to a lease, if none can.
func (m *Machine) checkAttach(id int64) error {
	if id != 0 && id == m.granted {
		return nil
	}
	return m.leases.CheckAttach(id)
}

// settleLease grants the reserved lease if the write has put a key on it, and
// otherwise forgets it.
func (m *Machine) settleLease(c call) {
	if m.granted == 0 {
		return
	}
	changes := m.keys.Pending()[m.followed:]
	for i := range changes {
		if changes[i].Lease == m.granted {
			// This cannot be refused: the ID is free, and the TTL within bounds.
			_, _ = m.leases.Grant(m.granted, min(c.TTL.Micros, lease.MaxTTLMicros), m.progress.clockMicros)
			return
		}
	}
	m.granted = 0
}
