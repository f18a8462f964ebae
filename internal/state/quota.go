package state

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/wire"
)

// What a lease, and a put beyond its key and value, cost against the quota.
// They decide refusals, so all members must agree on them.
const (
	leaseCostBytes = 64
	putCostBytes   = 128
)

// admit decides whether a command that may add cost bytes goes ahead, given the
// verdict on its caller. The order of refusals is etcd's: alarms, permission,
// quota. A command that adds nothing always has room, so that a full store can
// be emptied.
func (m *Machine) admit(c call, cost int64, denied error) error {
	switch {
	case m.cluster.Alarmed(pb.AlarmType_CORRUPT):
		return rpctypes.ErrGRPCCorrupt
	case cost > 0 && m.cluster.Alarmed(pb.AlarmType_NOSPACE):
		return rpctypes.ErrGRPCNoSpace
	case denied != nil:
		return denied
	case cost > 0 && c.quotaBytes > 0 && m.keys.LogicalBytes()+int64(m.leases.Len())*leaseCostBytes+cost > c.quotaBytes:
		m.cluster = m.cluster.Raise(m.batch, c.Member, pb.AlarmType_NOSPACE)
		m.outcome.QuotaAlarms = append(m.outcome.QuotaAlarms, c.Member)
		return rpctypes.ErrGRPCNoSpace
	}
	return nil
}

// Grows reports whether the NOSPACE alarm would refuse a command.
func Grows(c *wire.Command) bool {
	if c.Kind != wire.Txn {
		return c.Kind == wire.Put || c.Kind == wire.LeaseGrant
	}
	var txn pb.TxnRequest
	_, err := wire.UnmarshalRequest(c.Body, &txn)
	return err == nil && txnCost(&txn) > 0
}

func putCost(r *pb.PutRequest) int64 { return putCostBytes + int64(len(r.Key)+len(r.Value)) }

// txnCost is that of the dearer branch.
func txnCost(r *pb.TxnRequest) int64 { return max(branchCost(r.Success), branchCost(r.Failure)) }

func branchCost(ops []*pb.RequestOp) (cost int64) {
	for _, op := range ops {
		if put := op.GetRequestPut(); put != nil {
			cost += putCost(put)
		} else if nested := op.GetRequestTxn(); nested != nil {
			cost += txnCost(nested)
		}
	}
	return cost
}
