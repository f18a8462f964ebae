package audit

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/share"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/auth"
	"github.com/tenure-db/tenure/internal/state/lease"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/wire"
)

// MethodKey is the key under which a call's context points to its method's name.
type MethodKey struct{}

// RequestKey is the key under which a call's context has its request, which
// spares a delete a second decoding.
type RequestKey struct{}

var memberChanges = map[wire.Kind]string{
	wire.MemberAdd: "add", wire.MemberUpdate: "update", wire.MemberPromote: "promote", wire.MemberRemove: "remove", wire.MemberJoin: "join",
}

// Covers reports whether a command may get a line.
func (l *Log) Covers(c *wire.Command) bool {
	if l == nil {
		return false
	}
	switch c.Kind {
	case wire.DeleteRange, wire.Txn, wire.LeaseRevoke, wire.Compact, wire.Alarm:
		return true
	case wire.MoveAsk:
		return askOf(c).Action != state.AskCompare
	case wire.Put:
		return l.opts.Puts
	case wire.Auth:
		return !c.Caller.System // The member's own is the making of the key that signs tokens.
	default:
		return memberChanges[c.Kind] != ""
	}
}

// Begin starts the event of a command, for the client of the call in ctx. This is
// apart from End because what it reads has left the CPU's cache after a commit.
func Begin(ctx context.Context, c *wire.Command) Event {
	e := Event{Client: share.IdentityOf(ctx)}
	if method, ok := ctx.Value(MethodKey{}).(*string); ok {
		e.Method = *method
	} else {
		e.Automatic = true
	}
	if c.Kind == wire.DeleteRange {
		request, sent := ctx.Value(RequestKey{}).(*pb.DeleteRangeRequest)
		if !sent {
			request = decode[pb.DeleteRangeRequest](c) // The member made it, as for an Unlock.
		}
		e.Key = request.Key
		e.End = request.RangeEnd
	}
	return e
}

// End records how a command ended, given what Begin returned. It leaves out a
// refusal of permission, which is recorded for the call as a whole.
func (l *Log) End(e Event, c *wire.Command, result *state.Result, err error) {
	if Denied(err) {
		return
	}
	e.Revision = result.Revision
	e.Err = err
	switch c.Kind {
	case wire.Put:
		l.put(e, decode[pb.PutRequest](c))
	case wire.DeleteRange:
		response, _ := result.Response.(*pb.DeleteRangeResponse)
		e.Kind = "delete"
		e.Count = response.GetDeleted()
		l.Record(&e)
	case wire.Txn:
		response, _ := result.Response.(*pb.TxnResponse)
		l.txn(e, decode[pb.TxnRequest](c), response)
	case wire.LeaseRevoke:
		e.Kind = "revoke"
		e.Lease = decode[pb.LeaseRevokeRequest](c).ID
		l.leaseEnd(e, result.Revoked)
	case wire.Compact:
		e.Kind = "compact"
		e.Details = []Detail{{"compacted_to", strconv.FormatInt(decode[pb.CompactionRequest](c).Revision, 10)}}
		l.Record(&e)
	case wire.Alarm:
		l.alarm(e, decode[pb.AlarmRequest](c))
	case wire.MoveAsk:
		l.moveRequest(e, askOf(c))
	case wire.Auth:
		l.authChange(e, c)
	default:
		l.memberChange(e, c)
	}
}

// Applied records what a batch of entries did that no command asked for.
func (l *Log) Applied(o *state.Outcome) {
	if l == nil {
		return
	}
	for i := range o.Removals {
		r := &o.Removals[i]
		e := Event{Kind: "expire", Automatic: true, Lease: r.ID, Revision: r.Revision}
		if r.UnixMillis != 0 {
			e.time = time.UnixMilli(r.UnixMillis) // A member that was away applies it much later.
		}
		l.leaseEnd(e, r)
	}
	for _, id := range o.QuotaAlarms {
		raised := &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, Alarm: pb.AlarmType_NOSPACE, MemberID: id}
		l.alarm(Event{Automatic: true, Revision: o.View.KV.Revision()}, raised)
	}
	for _, id := range o.Promoted {
		l.memberChange(Event{Automatic: true, Revision: o.View.KV.Revision()}, new(member.Promote(id)))
	}
}

// decode returns a command's request. This member has just encoded or decoded
// the same bytes, so that cannot fail.
func decode[R any, P interface {
	*R
	proto.Message
}](c *wire.Command) P {
	request := P(new(R))
	_, _ = wire.UnmarshalRequest(c.Body, request)
	return request
}

func (l *Log) put(e Event, r *pb.PutRequest) {
	e.Kind = "put"
	e.Key = r.Key
	e.Lease = r.Lease
	if e.Err == nil {
		e.Count = 1
	}
	l.Record(&e)
}

func (l *Log) deleteRange(e Event, r *pb.DeleteRangeRequest, response *pb.DeleteRangeResponse) {
	e.Kind = "delete"
	e.Key = r.Key
	e.End = r.RangeEnd
	e.Count = response.GetDeleted()
	l.Record(&e)
}

// txn records the operations that ran. With no response it cannot be known which
// did, or would have, so it records those of both branches.
func (l *Log) txn(e Event, r *pb.TxnRequest, response *pb.TxnResponse) {
	if response == nil || response.Succeeded {
		l.branch(e, r.Success, response.GetResponses())
	}
	if response == nil || !response.Succeeded {
		l.branch(e, r.Failure, response.GetResponses())
	}
}

func (l *Log) branch(e Event, ops []*pb.RequestOp, responses []*pb.ResponseOp) {
	for i, op := range ops {
		var response *pb.ResponseOp
		if i < len(responses) {
			response = responses[i]
		}
		switch r := op.Request.(type) {
		case *pb.RequestOp_RequestDeleteRange:
			l.deleteRange(e, r.RequestDeleteRange, response.GetResponseDeleteRange())
		case *pb.RequestOp_RequestTxn:
			l.txn(e, r.RequestTxn, response.GetResponseTxn())
		case *pb.RequestOp_RequestPut:
			if l.opts.Puts {
				l.put(e, r.RequestPut)
			}
		}
	}
}

// leaseEnd gives the smallest range that holds all the lease's keys.
func (l *Log) leaseEnd(e Event, r *lease.Removal) {
	if r != nil {
		e.Key = r.First
		e.Count = r.KeyCount
	}
	if e.Count > 1 {
		e.End = append(r.Last[:len(r.Last):len(r.Last)], 0)
	}
	l.Record(&e)
}

// leaseText returns an ID as etcdctl prints it.
func leaseText(id int64) string { return fmt.Sprintf("%016x", id) }

func (l *Log) alarm(e Event, r *pb.AlarmRequest) {
	e.Kind = "alarm"
	e.Details = []Detail{
		{"change", strings.ToLower(r.Action.String())}, {"alarm", r.Alarm.String()}, {"target_member", strconv.FormatUint(r.MemberID, 16)},
	}
	l.Record(&e)
}

func (l *Log) memberChange(e Event, c *wire.Command) {
	m, _ := member.Subject(c) // This member has just encoded it.
	e.Kind = "member"
	e.Details = []Detail{
		{"change", memberChanges[c.Kind]}, {"target_member", strconv.FormatUint(m.ID, 16)}, {"name", m.Name}, {"peer_urls", strings.Join(m.PeerURLs, ",")},
	}
	if m.Learner {
		e.Details = append(e.Details, Detail{"role", "learner"})
	}
	l.Record(&e)
}

// authChange takes from the request only what it names, never a password's hash.
func (l *Log) authChange(e Event, c *wire.Command) {
	request, _ := auth.DecodeCommand(c.Body) // This member has just encoded it.
	var change, user, role, permission string
	switch r := request.(type) {
	case *pb.AuthEnableRequest:
		change = "enable"
	case *pb.AuthDisableRequest:
		change = "disable"
	case *pb.AuthUserAddRequest:
		change = "user add"
		user = r.Name
	case *pb.AuthUserDeleteRequest:
		change = "user delete"
		user = r.Name
	case *pb.AuthUserChangePasswordRequest:
		change = "user passwd"
		user = r.Name
	case *pb.AuthUserGrantRoleRequest:
		change = "user grant-role"
		user = r.User
		role = r.Role
	case *pb.AuthUserRevokeRoleRequest:
		change = "user revoke-role"
		user = r.Name
		role = r.Role
	case *pb.AuthRoleAddRequest:
		change = "role add"
		role = r.Name
	case *pb.AuthRoleDeleteRequest:
		change = "role delete"
		role = r.Role
	case *pb.AuthRoleGrantPermissionRequest:
		change = "role grant-permission"
		role = r.Name
		permission = strings.ToLower(r.Perm.GetPermType().String())
		e.Key = r.Perm.GetKey()
		e.End = r.Perm.GetRangeEnd()
	case *pb.AuthRoleRevokePermissionRequest:
		change = "role revoke-permission"
		role = r.Role
		e.Key = r.Key
		e.End = r.RangeEnd
	}
	e.Kind = "auth"
	e.Details = []Detail{{"change", change}, {"target_user", user}, {"role", role}, {"permission", permission}}
	l.Record(&e)
}
