package state

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/state/lease"
	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/wire"
)

// LeaseCounts is what clients did to leases in one batch, for metrics.
type LeaseCounts struct {
	// GrantedMicros holds the TTL of each new lease.
	GrantedMicros    []int64
	Renewed, Revoked int
}

// countLeases notes the grant or revocation of a command that has succeeded.
func (m *Machine) countLeases(c *wire.Command, response proto.Message) {
	counts := &m.outcome.Leases
	grant, isGrant := response.(*pb.LeaseGrantResponse)
	switch {
	case m.granted != 0:
		counts.GrantedMicros = append(counts.GrantedMicros, c.TTL.Micros)
	case isGrant:
		counts.GrantedMicros = append(counts.GrantedMicros, lease.Micros(grant.TTL))
	case m.revoked != nil:
		counts.Revoked++
	}
}

// TakeKeyCounts returns what has been done to keys since it was last called.
func (m *Machine) TakeKeyCounts() mvcc.Counts { return m.keys.TakeCounts() }
