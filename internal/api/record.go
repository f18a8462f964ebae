package api

import (
	"slices"
	"strconv"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/api/accounts"
	"github.com/tenure-db/tenure/internal/api/lockpb"
	"github.com/tenure-db/tenure/internal/api/reply"
	"github.com/tenure-db/tenure/internal/audit"
	"github.com/tenure-db/tenure/internal/state"
)

// record tells the accounts and the logs of a call that has ended. A unary
// call's response has yet to be sent.
func (c *call) record(start time.Time, took time.Duration, response *reply.Message, err error) {
	if err != nil {
		c.nameByCertificate() // It may have ended before it was admitted.
	}
	e := accounts.Entry{Client: c.identity, Method: c.method.shortName, Err: err}
	e.Key, _ = firstRange(c.request)
	if response != nil {
		e.SentBytes = int64(response.Len())
	}
	// A call that its client left was not refused.
	if err != nil && status.Code(err) != codes.Canceled && c.ServerStream.Context().Err() == nil {
		e.Refusals = 1
	}
	if !c.method.manyRequests || e.Refusals > 0 {
		e.Calls = 1
	}
	if c.method.timed() {
		e.Nanos = int64(took)
	}
	c.account(start.Add(took), &e)

	if err != nil {
		c.auditIfDenied(c.request, err)
	}
	if c.api.logsCalls {
		c.logRequest(start, took, &e)
	}
}

// accountSoFar tells the accounts of some requests on a stream that stays open,
// and of all the bytes that it has carried since it last did.
func (c *call) accountSoFar(requests int, key []byte, refusal error) {
	e := accounts.Entry{Client: c.identity, Method: c.method.shortName, Key: key}
	e.Calls = int64(requests)
	if refusal != nil {
		e.Refusals = 1
	}
	c.account(time.Now(), &e)
}

func (c *call) account(now time.Time, e *accounts.Entry) {
	e.ReceivedBytes += c.receivedBytes.Swap(0)
	if c.method.stream != nil {
		e.SentBytes += c.sentBytes.Swap(0)
	}
	c.api.accounts.Add(now, e)
}

// auditEvent begins a line about the call.
func (c *call) auditEvent(kind string, err error) *audit.Event {
	return &audit.Event{Kind: kind, Method: c.method.name, Client: c.identity, Revision: c.api.node.View().KV.Revision(), Err: err}
}

func (c *call) auditIfDenied(request any, err error) {
	if c.api.opts.Audit == nil || !audit.Denied(err) {
		return
	}
	e := c.auditEvent("denied", err)
	e.Key, e.End = firstRange(request)
	switch r := request.(type) {
	case *pb.TxnRequest:
		if part := c.refusedPart(c.api.node.View(), r); part != nil {
			e.Key, e.End = firstTxnRange(part)
		}
	case *pb.AuthenticateRequest:
		e.Details = []audit.Detail{{Name: "target_user", Value: r.Name}}
	case *pb.LeaseRevokeRequest:
		e.Lease = r.ID
	case *pb.LeaseTimeToLiveRequest:
		e.Lease = r.ID
	}
	c.api.opts.Audit.Record(e)
}

// refusedPart returns the first operation, or else comparison, that the caller may
// not make, as a transaction of its own. It returns nil if there is none.
func (c *call) refusedPart(view *state.View, r *pb.TxnRequest) *pb.TxnRequest {
	for _, op := range slices.Concat(r.GetSuccess(), r.GetFailure()) {
		part := &pb.TxnRequest{Success: []*pb.RequestOp{op}}
		if nested := op.GetRequestTxn(); nested != nil {
			part = c.refusedPart(view, nested)
		}
		if part != nil && view.Auth.CheckTxn(c.caller, part, view.Leases.Keys) != nil {
			return part
		}
	}
	for _, compare := range r.GetCompare() {
		part := &pb.TxnRequest{Compare: []*pb.Compare{compare}}
		if view.Auth.CheckTxn(c.caller, part, nil) != nil {
			return part
		}
	}
	return nil
}

// sendSnapshot sends a snapshot, and tells the audit log how much of it the client got.
func (c *call) sendSnapshot(send func(*pb.SnapshotResponse) error) error {
	e := c.auditEvent("snapshot", nil)
	sent := 0
	e.Err = c.api.opts.Snapshotter.Send(&c.ctx, func(chunk *pb.SnapshotResponse) error {
		sent += len(chunk.Blob)
		return send(chunk)
	})
	e.Details = []audit.Detail{{Name: "bytes", Value: strconv.Itoa(sent)}}
	c.api.opts.Audit.Record(e)
	return e.Err
}

// firstRange returns the first key that a request names, and its range's end.
func firstRange(request any) (key, end []byte) {
	switch r := request.(type) {
	case *pb.PutRequest:
		return r.GetKey(), nil
	case *pb.RangeRequest:
		return r.GetKey(), r.GetRangeEnd()
	case *pb.DeleteRangeRequest:
		return r.GetKey(), r.GetRangeEnd()
	case *pb.WatchCreateRequest:
		return r.GetKey(), r.GetRangeEnd()
	case *pb.TxnRequest:
		return firstTxnRange(r)
	case *lockpb.UnlockRequest:
		return r.Key, nil
	case interface{ GetLeader() *lockpb.LeaderKey }:
		return r.GetLeader().GetKey(), nil
	case interface{ GetName() []byte }:
		return []byte(string(r.GetName()) + "/"), nil // The keys of a lock or an election begin so.
	default:
		return nil, nil
	}
}

// firstTxnRange prefers an operation's range, since a comparison may only guard it.
func firstTxnRange(r *pb.TxnRequest) (key, end []byte) {
	for _, branch := range [...][]*pb.RequestOp{r.GetSuccess(), r.GetFailure()} {
		if len(branch) == 0 {
			continue
		}
		switch op := branch[0].GetRequest().(type) {
		case *pb.RequestOp_RequestPut:
			return firstRange(op.RequestPut)
		case *pb.RequestOp_RequestRange:
			return firstRange(op.RequestRange)
		case *pb.RequestOp_RequestDeleteRange:
			return firstRange(op.RequestDeleteRange)
		case *pb.RequestOp_RequestTxn:
			return firstTxnRange(op.RequestTxn)
		}
	}
	if compares := r.GetCompare(); len(compares) > 0 {
		return compares[0].GetKey(), compares[0].GetRangeEnd()
	}
	return nil, nil
}
