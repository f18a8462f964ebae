package lock

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/api/backend"
	"github.com/tenure-db/tenure/internal/move"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/wake"
)

// defaultSessionTTL is the TTL, in seconds, of the lease granted to a caller
// that brings none.
const defaultSessionTTL = 60

// batchBytes is how much of a queue's events is read at a time.
const batchBytes = 32 << 10

// ErrSessionExpired means that a waiter lost its key or its lease.
var ErrSessionExpired = status.Error(codes.Unknown, "mutex: session is expired")

// queue is the callers of one lock or election, laid out as the Go client's
// concurrency package has them: one key each, "name/lease in hex", attached to
// that lease. The oldest key holds the lock.
type queue struct {
	*Services
	prefix, end []byte
}

// place is one caller's key in a queue, and the revision that created it.
type place struct {
	key            []byte
	created, lease int64
}

func (s *Services) queue(name []byte) queue {
	return queue{Services: s, prefix: append(bytes.Clone(name), '/'), end: append(bytes.Clone(name), '/'+1)}
}

// acquire joins the queue and waits to be first, at the returned revision. A
// caller that is in the queue already keeps its place. One that fails leaves.
func (q queue) acquire(ctx context.Context, leaseID int64, value []byte, replaceValue bool) (place, int64, error) {
	allowed := func(v *state.View) error { return v.Auth.CheckRange(backend.Caller(ctx), q.prefix, q.end) }
	if err := q.ConfirmRefusal(ctx, allowed); err != nil {
		return place{}, 0, err
	}
	// Were these writes abandoned midway, a key that nobody knew of could
	// hold the lock. The node's own timeout still bounds them.
	uncancelled := context.WithoutCancel(ctx)
	p, err := q.join(uncancelled, leaseID, value, replaceValue)
	if err != nil {
		return place{}, 0, err
	}
	revision, err := q.awaitTurn(ctx, p)
	if err != nil && !errors.Is(err, ErrSessionExpired) {
		if _, err := q.Commit(uncancelled, p.ifHeld(deleteOp(p.key)), nil); err != nil {
			q.log.Warn("a failed lock call's key stays until its lease ends", "lease", fmt.Sprintf("%x", p.lease), "error", err)
		}
	}
	return p, revision, err
}

func (q queue) join(ctx context.Context, leaseID int64, value []byte, replaceValue bool) (place, error) {
	if leaseID == 0 {
		granted, err := q.Grant(ctx, 0, defaultSessionTTL)
		if err != nil {
			return place{}, err
		}
		leaseID = granted.ID
	}
	p := place{key: fmt.Appendf(nil, "%s%x", q.prefix, leaseID), lease: leaseID}
	txn := p.ifHeld(putOp(p.key, value, leaseID)) // Created at zero means absent.
	txn.Failure = []*pb.RequestOp{{Request: &pb.RequestOp_RequestRange{RequestRange: &pb.RangeRequest{Key: p.key}}}}
	response, err := q.Commit(ctx, txn, nil)
	if err != nil {
		return place{}, err
	}
	if response.Succeeded {
		p.created = response.Header.Revision
		return p, nil
	}
	existing := response.Responses[0].GetResponseRange().Kvs[0]
	p.created = existing.CreateRevision
	if replaceValue && !bytes.Equal(existing.Value, value) {
		_, err = q.Commit(ctx, p.ifHeld(putOp(p.key, value, leaseID)), nil)
	}
	return p, err
}

// awaitTurn returns a revision, no older than the call, at which p is first in
// the queue and its lease is alive.
func (q queue) awaitTurn(ctx context.Context, p place) (int64, error) {
	if revision, alone, err := q.isAlone(ctx, p); alone || err != nil {
		return revision, err
	}
	changed := wake.NewSignal()
	line, leave := q.enterLine(string(p.key), changed)
	defer leave()
	for {
		first, err := line.leads(p)
		if err != nil {
			return 0, err
		}
		// This member may be cut off, and unaware that the lease has ended.
		view, err := q.View(ctx, !first)
		if err != nil {
			return 0, err
		}
		if err := q.stands(ctx, view, p); err != nil {
			return 0, err
		}
		if first {
			return view.KV.Revision(), nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return 0, ctx.Err()
		}
	}
}

// isAlone reports whether p is all that there is in the queue, and so needs no line.
func (q queue) isAlone(ctx context.Context, p place) (revision int64, alone bool, err error) {
	view := q.node.View()
	if view.Move.Mode == state.Loading {
		return 0, false, move.ErrAskSource
	}
	if err := q.stands(ctx, view, p); err != nil {
		return 0, false, err
	}
	all, err := view.KV.Select(&pb.RangeRequest{Key: q.prefix, RangeEnd: q.end, CountOnly: true})
	if err != nil {
		return 0, false, err
	}
	return view.KV.Revision(), all.Count == 1, nil
}

// stands returns an error unless the caller may read the queue, and p and its
// lease are still there.
func (q queue) stands(ctx context.Context, view *state.View, p place) error {
	if err := view.Auth.CheckRange(backend.Caller(ctx), q.prefix, q.end); err != nil {
		return err
	}
	own, err := firstKey(ctx, view, &pb.RangeRequest{Key: p.key, KeysOnly: true})
	if err != nil {
		return err
	}
	if _, alive := view.Leases.Get(p.lease); !alive || own.GetCreateRevision() != p.created {
		return ErrSessionExpired
	}
	return nil
}

// holder returns the oldest key, or nil if there is none.
func (q queue) holder(ctx context.Context, view *state.View) (*mvccpb.KeyValue, error) {
	return firstKey(ctx, view, &pb.RangeRequest{
		Key: q.prefix, RangeEnd: q.end, Limit: 1,
		SortTarget: pb.RangeRequest_CREATE, SortOrder: pb.RangeRequest_ASCEND,
	})
}

func firstKey(ctx context.Context, view *state.View, r *pb.RangeRequest) (*mvccpb.KeyValue, error) {
	if err := view.Auth.CheckRange(backend.Caller(ctx), r.Key, r.RangeEnd); err != nil {
		return nil, err
	}
	response, err := view.KV.Range(r)
	if err != nil || len(response.Kvs) == 0 {
		return nil, err
	}
	return response.Kvs[0], nil
}

// ifHeld returns a transaction that runs op if p's key has not been replaced.
func (p place) ifHeld(op *pb.RequestOp) *pb.TxnRequest {
	return &pb.TxnRequest{
		Compare: []*pb.Compare{{Key: p.key, Target: pb.Compare_CREATE, TargetUnion: &pb.Compare_CreateRevision{CreateRevision: p.created}}},
		Success: []*pb.RequestOp{op},
	}
}

func putOp(key, value []byte, leaseID int64) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: key, Value: value, Lease: leaseID}}}
}

func deleteOp(key []byte) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: &pb.DeleteRangeRequest{Key: key}}}
}
