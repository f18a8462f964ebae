package state

import (
	"cmp"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/state/auth"
	"github.com/tenure-db/tenure/internal/state/lease"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/wire"
)

// A call is a command with what its entry adds.
type call struct {
	*wire.Command
	quotaBytes int64
	// roomBytes is what earlier commands have left of maxEntryBytes.
	roomBytes int64
	// answer says that this member's client waits for the response.
	answer bool
}

func (m *Machine) run(c call) (response proto.Message, err error) {
	if !m.move.Mode.Writes() && IsWrite(c.Kind) {
		return nil, ErrNotOwn
	}
	switch c.Kind {
	case wire.Put:
		return decoded(m, c, (*Machine).put)
	case wire.DeleteRange:
		return decoded(m, c, (*Machine).deleteRange)
	case wire.Txn:
		return decoded(m, c, (*Machine).txn)
	case wire.Compact:
		return decoded(m, c, (*Machine).compact)
	case wire.LeaseGrant:
		return decoded(m, c, (*Machine).grant)
	case wire.LeaseRevoke:
		return decoded(m, c, (*Machine).revoke)
	case wire.Mirror:
		return nil, m.mirror(c)
	case wire.MoveStep:
		return nil, m.step(c)
	case wire.MovePassed:
		return nil, m.notePassed(c)
	case wire.MoveAsk:
		return nil, m.ask(c)
	case wire.Auth:
		if err := m.checkAuthChange(c); err != nil {
			return nil, err
		}
		m.auth, response, err = m.auth.Apply(m.batch, c.Command)
		return response, err
	case wire.Alarm, wire.MemberPublish, wire.MemberUpdate, wire.MemberAdd, wire.MemberPromote, wire.MemberRemove, wire.MemberJoin:
		if err := m.auth.CheckAdmin(c.Caller); err != nil {
			return nil, err
		}
		m.cluster, response, err = m.cluster.Apply(m.batch, c.Command)
		if err == nil && c.Kind == wire.MemberPromote && c.Caller.System {
			promoted, _ := member.Subject(c.Command) // Apply has just decoded it.
			m.outcome.Promoted = append(m.outcome.Promoted, promoted.ID)
		}
		return response, err
	default:
		return nil, errMalformed
	}
}

// decoded runs a command whose body is a request of type R.
func decoded[R any, P interface {
	*R
	proto.Message
}](m *Machine, c call, run func(*Machine, call, P) (proto.Message, error)) (proto.Message, error) {
	request := P(new(R))
	if _, err := wire.UnmarshalRequest(c.Body, request); err != nil {
		return nil, errMalformed
	}
	return run(m, c, request)
}

func (m *Machine) request(c call) mvcc.Request {
	return mvcc.Request{Batch: m.batch, CheckLease: m.checkLease, Answer: c.answer, MaxBytes: c.roomBytes}
}

func (m *Machine) put(c call, r *pb.PutRequest) (proto.Message, error) {
	denied := m.auth.CheckPut(c.Caller, r, m.leaseKeys)
	cost := putCost(r)
	if c.TTL.Micros != 0 && lendToPut(r, m.reserveLease(c)) {
		cost += leaseCostBytes
	}
	defer m.settleLease(c)
	if err := m.admit(c, cost, denied); err != nil {
		return nil, err
	}
	return m.keys.Put(m.request(c), r)
}

func (m *Machine) deleteRange(c call, r *pb.DeleteRangeRequest) (proto.Message, error) {
	if err := m.admit(c, 0, m.auth.CheckDelete(c.Caller, r)); err != nil {
		return nil, err
	}
	return m.keys.DeleteRange(m.request(c), r)
}

func (m *Machine) txn(c call, r *pb.TxnRequest) (proto.Message, error) {
	denied := m.auth.CheckTxn(c.Caller, r, m.leaseKeys)
	cost := txnCost(r)
	if c.TTL.Micros != 0 && lendToTxn(r, m.reserveLease(c)) {
		cost += leaseCostBytes
	}
	defer m.settleLease(c)
	if err := m.admit(c, cost, denied); err != nil {
		return nil, err
	}
	return m.keys.Txn(m.request(c), r)
}

func (m *Machine) compact(c call, r *pb.CompactionRequest) (proto.Message, error) {
	if err := m.admit(c, 0, m.auth.CheckAdmin(c.Caller)); err != nil {
		return nil, err
	}
	return &pb.CompactionResponse{Header: m.header()}, m.keys.Compact(r.Revision)
}

func (m *Machine) grant(c call, r *pb.LeaseGrantRequest) (proto.Message, error) {
	if err := m.admit(c, leaseCostBytes, m.auth.Admit(c.Caller)); err != nil {
		return nil, err
	}
	ttlMicros := cmp.Or(c.TTL.Micros, lease.Micros(r.TTL))
	l, err := m.leases.Grant(r.ID, ttlMicros, m.progress.clockMicros)
	if c.TTL.Micros != 0 {
		m.granted = l.ID
	}
	return &pb.LeaseGrantResponse{Header: m.header(), ID: l.ID, TTL: l.TTL()}, err
}

func (m *Machine) revoke(c call, r *pb.LeaseRevokeRequest) (proto.Message, error) {
	if err := m.admit(c, 0, m.auth.CheckKeys(c.Caller, auth.Write, r.ID, m.leaseKeys)); err != nil {
		return nil, err
	}
	if !m.leases.Has(r.ID) {
		return nil, rpctypes.ErrGRPCLeaseNotFound
	}
	m.revoked = new(m.endLease(r.ID))
	return &pb.LeaseRevokeResponse{Header: m.header()}, nil
}

func (m *Machine) header() *pb.ResponseHeader {
	return &pb.ResponseHeader{Revision: m.keys.Revision()}
}
