// Package backend is the member as the services use it. It reads and writes on
// behalf of the caller in a context, and heads responses as etcd does.
package backend

import (
	"context"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/move/mover"
	"github.com/tenure-db/tenure/internal/node"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/wire"
)

// secondLookTimeout bounds what confirming a refusal can add to a call.
const secondLookTimeout = time.Second

// Backend serves requests that have been validated.
type Backend struct {
	node            *node.Node
	mover           *mover.Mover
	maxRequestBytes int
	lastLeaseID     atomic.Int64
}

// New returns the backend of n, which refuses writes over maxRequestBytes.
func New(n *node.Node, m *mover.Mover, maxRequestBytes int) *Backend {
	b := &Backend{node: n, mover: m, maxRequestBytes: maxRequestBytes}
	b.lastLeaseID.Store(firstLeaseID())
	return b
}

// Header returns a response header that names the given revision.
func (b *Backend) Header(revision int64) *pb.ResponseHeader {
	s := b.node.Status()
	return &pb.ResponseHeader{ClusterId: s.ClusterID, MemberId: s.MemberID, Revision: revision, RaftTerm: s.Term}
}

// Do replicates a command on behalf of the caller in ctx.
func (b *Backend) Do(ctx context.Context, cmd wire.Command) (state.Result, error) {
	if len(cmd.Body) > b.maxRequestBytes {
		return state.Result{}, rpctypes.ErrGRPCRequestTooLarge
	}
	cmd.Caller = Caller(ctx)
	cmd.TTL = requestedTTL(ctx)
	cmd.Client = b.describeClient(ctx, &cmd)
	result, err := b.replicate(ctx, cmd)
	if result.Lease != 0 {
		announceLease(ctx, result.Lease)
	}
	return result, err
}

// Propose is Do for a request that has yet to be encoded.
func (b *Backend) Propose(ctx context.Context, kind wire.Kind, request proto.Message) (state.Result, error) {
	body, err := proto.Marshal(request)
	if err != nil {
		return state.Result{}, err
	}
	return b.Do(ctx, wire.Command{Kind: kind, Body: body})
}

// ProposeEncoded is Propose for a request whose encoding is at hand, unless
// body is nil.
func (b *Backend) ProposeEncoded(ctx context.Context, kind wire.Kind, request proto.Message, body []byte) (state.Result, error) {
	if body == nil {
		return b.Propose(ctx, kind, request)
	}
	return b.Do(ctx, wire.Command{Kind: kind, Body: body})
}

// Delete replicates a deletion.
func (b *Backend) Delete(ctx context.Context, r *pb.DeleteRangeRequest) (*pb.DeleteRangeResponse, error) {
	result, err := b.Propose(ctx, wire.DeleteRange, r)
	if err != nil {
		return nil, err
	}
	response := result.Response.(*pb.DeleteRangeResponse)
	response.Header = b.Header(result.Revision)
	return response, nil
}

// AwaitView returns the member's first view that is good enough.
func (b *Backend) AwaitView(ctx context.Context, good func(*state.View) bool) (*state.View, error) {
	return b.node.Await(ctx, good)
}

// ConfirmRefusal runs check on the member's own view, which needs no quorum.
// That view may lack a change that another member has just acknowledged, so a
// refusal stands only if a current view agrees, or none can be had.
func (b *Backend) ConfirmRefusal(ctx context.Context, check func(*state.View) error) error {
	refusal := check(b.node.View())
	if refusal == nil || b.node.Status().Leader == 0 {
		return refusal
	}
	ctx, cancel := context.WithTimeout(ctx, secondLookTimeout)
	defer cancel()
	current, err := b.node.Read(ctx)
	if err != nil {
		return refusal
	}
	return check(current)
}
