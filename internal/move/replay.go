package move

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/mvcc"
)

const (
	// replayTimeout is how long after it was last known to lead that a leader may
	// still send etcd a write.
	replayTimeout = 2 * time.Second
	// txnWidth is how many operations one level of a transaction has. etcd's default
	// limit of 128 applies to the sum of the levels, so it takes three.
	txnWidth = 40
	// endedTTL is given to a lease that has ended here, until the replay reaches its end.
	endedTTL = 60
)

// replay is the way back to one etcd.
type replay struct {
	*Leader
	// move is in the epoch that the replay belongs to.
	move      *state.Move
	etcd      Source
	clusterID uint64
	// at is etcd's revision, and compacted the last compaction that it was given.
	at, compacted int64
}

// locate reads etcd's revision.
func (r *replay) locate(ctx context.Context) error {
	condition, err := r.inspect(ctx, r.move)
	if err != nil {
		return err
	}
	if condition.Header.GetClusterId() != r.clusterID || len(condition.Alarms) > 0 {
		return fmt.Errorf("etcd was replaced, or has raised an alarm; %s", startAgain)
	}
	r.at = condition.Header.GetRevision()
	return nil
}

// round replays for a moment, and reports whether etcd then has the keys, the leases
// and the compaction point of a view that was current when the round began.
func (r *replay) round(ctx context.Context) (level bool, err error) {
	limited, cancel := r.member.WithTimeout(ctx, replayTimeout)
	defer cancel()
	level, err = r.replayToView(limited)
	if err == nil || ctx.Err() != nil || !isTransient(limited, err) {
		return level, err
	}
	// The call that failed may have applied.
	if err := r.member.Sleep(ctx, idleInterval); err != nil {
		return false, err
	}
	return false, r.locate(ctx)
}

func isTransient(ctx context.Context, err error) bool {
	return ctx.Err() != nil || status.Code(err) == codes.Unavailable
}

func (r *replay) replayToView(ctx context.Context) (level bool, err error) {
	view, err := r.member.Read(ctx)
	if err != nil {
		return false, err
	}
	if !r.Serves(view) || view.Move.Epoch != r.move.Epoch {
		return false, state.ErrOvertaken
	}
	defer r.locked(func() { r.report.Revision = r.at })
	until := r.member.Now().Add(roundTime)
	for r.at < view.KV.Revision() {
		if r.member.Now().After(until) {
			return false, nil
		}
		if err := r.replayRevision(ctx, view, r.at+1); err != nil {
			return false, err
		}
	}
	if r.at > view.KV.Revision() {
		return false, errAhead(r.at)
	}
	if err := r.matchLeases(ctx, view); err != nil {
		return false, err
	}
	if compacted := view.KV.Compacted(); compacted > r.compacted {
		if _, err := r.etcd.Call(ctx, &pb.CompactionRequest{Revision: compacted}); err != nil && !errors.Is(err, rpctypes.ErrGRPCCompacted) {
			return false, err
		}
		r.compacted = compacted
	}
	return true, nil
}

func errAhead(revision int64) error {
	return fmt.Errorf("etcd has made a revision of its own by %d, so a client writes to it or a lease has expired there; %s", revision, startAgain)
}

func (r *replay) replayRevision(ctx context.Context, view *state.View, revision int64) error {
	txn, leases, err := txnFor(view.KV, revision)
	if errors.Is(err, rpctypes.ErrGRPCCompacted) {
		return fmt.Errorf("a client has compacted revision %d before it was replayed; %s", revision, startAgain)
	}
	if err != nil {
		return err
	}
	for _, id := range leases {
		if err := r.grant(ctx, view, id); err != nil {
			return err
		}
	}
	response, err := r.etcd.Call(ctx, txn)
	switch code := status.Code(err); {
	case code == codes.InvalidArgument || code == codes.ResourceExhausted && !errors.Is(err, rpctypes.ErrGRPCNoSpace):
		return fmt.Errorf("etcd cannot make revision %d in one transaction (%w); %s, or %s", revision, err, startAgain, orPause)
	case err != nil:
		return err
	case HeaderOf(response).GetRevision() != revision:
		return errAhead(HeaderOf(response).GetRevision())
	}
	r.at = revision
	return nil
}

// txnFor returns the transaction that makes a revision, and the leases that it names.
// It compares its first key, so that a second copy of it changes nothing, unless
// that key is new in the revision and has been deleted again.
func txnFor(kv *mvcc.View, revision int64) (txn *pb.TxnRequest, leases []int64, err error) {
	txn = new(pb.TxnRequest)
	var malformed error
	err = eachChange(kv, revision, func(e *mvcc.Event) {
		var change mvccpb.KeyValue
		malformed = errors.Join(malformed, proto.Unmarshal(e.KV, &change))
		before := &pb.Compare{Key: change.Key, TargetUnion: &pb.Compare_Version{Version: max(change.Version-1, 0)}}
		op := new(pb.RequestOp)
		if e.Deleted {
			before.Result = pb.Compare_GREATER
			op.Request = &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: &pb.DeleteRangeRequest{Key: change.Key}}
		} else {
			op.Request = &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: change.Key, Value: change.Value, Lease: change.Lease}}
		}
		if txn.Compare == nil {
			older := &pb.Compare{Key: change.Key, Target: pb.Compare_MOD, Result: pb.Compare_LESS, TargetUnion: &pb.Compare_ModRevision{ModRevision: revision}}
			txn.Compare = []*pb.Compare{before, older}
		}
		if change.Lease != 0 {
			leases = append(leases, change.Lease)
		}
		txn.Success = append(txn.Success, op)
	})
	for len(txn.Success) > txnWidth {
		var nested []*pb.RequestOp
		for ops := range slices.Chunk(txn.Success, txnWidth) {
			nested = append(nested, &pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: &pb.TxnRequest{Success: ops}}})
		}
		txn.Success = nested
	}
	return txn, leases, errors.Join(err, malformed)
}

// grant gives etcd a lease, unless it has it.
func (r *replay) grant(ctx context.Context, view *state.View, id int64) error {
	var has bool
	r.locked(func() { _, has = r.kept[id] })
	if has {
		return nil
	}
	request := &pb.LeaseGrantRequest{ID: id, TTL: endedTTL}
	if l, live := view.Leases.Get(id); live {
		request.TTL = l.TTL()
	}
	if _, err := r.etcd.Call(ctx, request); err != nil && !errors.Is(err, rpctypes.ErrGRPCLeaseExist) {
		return err
	}
	r.locked(func() { r.kept[id] = time.Time{} })
	return nil
}

// matchLeases needs etcd to be at the view's revision. The leases that the view
// lacks have no keys then, so revoking them takes no revision.
func (r *replay) matchLeases(ctx context.Context, view *state.View) error {
	for l := range view.Leases.All() {
		if err := r.grant(ctx, view, l.ID); err != nil {
			return err
		}
	}
	for _, id := range r.keptIDs() {
		if _, live := view.Leases.Get(id); live {
			continue
		}
		if _, err := r.etcd.Call(ctx, &pb.LeaseRevokeRequest{ID: id}); err != nil && !errors.Is(err, rpctypes.ErrGRPCLeaseNotFound) {
			return err
		}
		r.locked(func() { delete(r.kept, id) })
	}
	return nil
}
