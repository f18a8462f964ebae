package state

import (
	"encoding/json"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/state/auth"
	"github.com/tenure-db/tenure/internal/wire"
)

// ErrNotOwn refuses a write or a renewal that is not this cluster's to decide. The
// member that took it then holds it, or passes it to the source.
var ErrNotOwn = status.Error(codes.Unavailable, "tenure: this cluster is handing over to another; try again")

var errAuthFixed = refusef("users and roles cannot be changed here during a move or on a standby")

// checkAuthChange lets through the member's own change, which sets the key for its tokens.
func (m *Machine) checkAuthChange(c call) error {
	if mode := m.move.Mode; mode == Own || mode == Guarding || c.Caller.System {
		return nil
	}
	return errAuthFixed
}

// IsWrite reports whether a kind of command is one that only the deciding cluster carries out.
func IsWrite(kind wire.Kind) bool { return kind >= wire.Put && kind <= wire.LeaseRevoke }

// Authorize returns the request of a write, if its caller may make it. It is for
// writes that are passed to the source, and so never reach apply.
func (v *View) Authorize(c *wire.Command) (proto.Message, error) {
	switch c.Kind {
	case wire.Put:
		return authorized(c, func(r *pb.PutRequest) error { return v.Auth.CheckPut(c.Caller, r, v.Leases.Keys) })
	case wire.DeleteRange:
		return authorized(c, func(r *pb.DeleteRangeRequest) error { return v.Auth.CheckDelete(c.Caller, r) })
	case wire.Txn:
		return authorized(c, func(r *pb.TxnRequest) error { return v.Auth.CheckTxn(c.Caller, r, v.Leases.Keys) })
	case wire.Compact:
		return authorized(c, func(*pb.CompactionRequest) error { return v.Auth.CheckAdmin(c.Caller) })
	case wire.LeaseGrant:
		return authorized(c, func(*pb.LeaseGrantRequest) error { return v.Auth.Admit(c.Caller) })
	case wire.LeaseRevoke:
		return authorized(c, func(r *pb.LeaseRevokeRequest) error {
			return v.Auth.CheckKeys(c.Caller, auth.Write, r.ID, v.Leases.Keys)
		})
	}
	return nil, errMalformed
}

func authorized[R any, P interface {
	*R
	proto.Message
}](c *wire.Command, check func(P) error) (proto.Message, error) {
	request := P(new(R))
	if _, err := wire.UnmarshalRequest(c.Body, request); err != nil {
		return nil, errMalformed
	}
	return request, check(request)
}

// keptPassed bounds View.Passed. The leader looks far more often than it turns over.
const keptPassed = 128

// Passed is one member's word on what it has lately passed to the source. What no
// member owns up to, some client did there directly. The log only carries it to
// the leader: it is not stored, and apply decides nothing by it.
type Passed struct {
	// Index is that of the entry which brought it.
	Index     uint64  `json:"-"`
	Revisions []int64 `json:"revisions,omitempty"`
	Renewed   []int64 `json:"renewed,omitempty"`
}

// Command returns the command that tells the leader.
func (p Passed) Command() wire.Command {
	return wire.Command{Kind: wire.MovePassed, Caller: wire.Caller{System: true}, Body: marshal(p)}
}

func (m *Machine) notePassed(c call) error {
	passed := Passed{Index: m.progress.index}
	if json.Unmarshal(c.Body, &passed) != nil {
		return errMalformed
	}
	if m.move.Mode.Follows() {
		kept := m.passed[max(len(m.passed)+1-keptPassed, 0):]
		m.passed = append(slices.Clip(kept), passed)
	}
	return nil
}
