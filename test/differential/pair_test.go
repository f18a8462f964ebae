// Package differential sends the same requests to Tenure and to etcd and
// requires the same responses, errors and watch events.
//
// The comparison is exact but for what normalize names. The requests stay clear
// of the deliberate differences in docs/differences.md, and each place that
// does so says which.
package differential

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/api/lockpb"
	"github.com/tenure-db/tenure/internal/testing/testbed"
)

const (
	// longTTL outlasts any run, so that no lease expires at a different step on the two sides.
	longTTL = 100_000
	// shownSteps is how many of the preceding requests a failure prints.
	shownSteps = 12
)

// pair is an etcd and a Tenure cluster that have been sent the same requests.
type pair struct {
	t       *testing.T
	cluster *testbed.Cluster
	etcd    *grpc.ClientConn
	tenure  []*grpc.ClientConn // requests go to each member in turn

	steps []proto.Message
	// revision and compacted follow etcd's answers, so that requests can aim at the edges.
	revision, compacted int64
	compactions         []int64
}

func startPair(t *testing.T, options testbed.Options) *pair {
	reference := testbed.New(t, testbed.Options{Program: testbed.Etcd(t), Flags: []string{"--unsafe-no-fsync"}})
	reference.Members[0].Launch()
	p := &pair{t: t, cluster: testbed.Start(t, options), etcd: reference.Members[0].Conn(), revision: 1}
	reference.Start()
	p.connect()
	return p
}

func (p *pair) connect() {
	p.tenure = nil
	for _, m := range p.cluster.Members {
		p.tenure = append(p.tenure, m.Conn())
	}
}

// crashTenure checks that nothing the comparison sees lives only in memory.
func (p *pair) crashTenure() {
	p.cluster.Kill()
	p.cluster.Start()
	p.connect()
}

// same sends a request to both sides, fails unless they agree, and returns the
// response, or nil if both refused.
func (p *pair) same(request proto.Message) proto.Message {
	p.t.Helper()
	return p.compare(request, func(ctx context.Context, conn *grpc.ClientConn) (proto.Message, error) {
		return send(ctx, conn, request)
	})
}

func (p *pair) compare(request proto.Message, call func(context.Context, *grpc.ClientConn) (proto.Message, error)) proto.Message {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(p.t.Context(), testbed.Patience)
	defer cancel()
	if !mayBeStale(request) {
		p.tenure = append(p.tenure[1:], p.tenure[0])
	} else {
		p.catchUp(p.tenure[0])
	}
	p.steps = append(p.steps, request)

	var want proto.Message
	var wantErr error
	var reference sync.WaitGroup
	reference.Go(func() { want, wantErr = call(ctx, p.etcd) })
	got, gotErr := call(ctx, p.tenure[0])
	reference.Wait()

	if wantErr != nil && gotErr != nil && proto.MessageName(request).Parent() != "etcdserverpb" {
		// etcd's Lock and Election services turn the codes of inner errors into Unknown.
		gotErr, wantErr = errors.New(status.Convert(gotErr).Message()), errors.New(status.Convert(wantErr).Message())
	}
	if ctx.Err() != nil || !proto.Equal(status.Convert(gotErr).Proto(), status.Convert(wantErr).Proto()) {
		p.fail("errors differ\ntenure: %v\n  etcd: %v", gotErr, wantErr)
	}
	if wantErr != nil {
		return nil
	}
	p.equal("responses", got, want)
	p.revision = max(p.revision, want.(response).GetHeader().GetRevision())
	if compaction, ok := request.(*pb.CompactionRequest); ok {
		p.compacted = compaction.Revision
		p.compactions = append(p.compactions, p.compacted)
	}
	return want
}

// catchUp returns once the member has applied every acknowledged write.
func (p *pair) catchUp(conn *grpc.ClientConn) {
	if _, err := send(p.t.Context(), conn, &pb.RangeRequest{Key: []byte("any")}); err != nil {
		p.fail("linearizable read: %v", err)
	}
}

// mayBeStale reports whether a member may answer from its own state, which can
// trail a write that another member has acknowledged.
func mayBeStale(request proto.Message) bool {
	switch r := request.(type) {
	case *pb.RangeRequest:
		return r.Serializable
	case *pb.TxnRequest:
		return !slices.ContainsFunc(slices.Concat(r.Success, r.Failure), func(op *pb.RequestOp) bool {
			return !op.GetRequestRange().GetSerializable()
		})
	}
	_, hash := request.(*pb.HashKVRequest)
	return hash
}

func (p *pair) equal(what string, got, want proto.Message) {
	p.t.Helper()
	if !proto.Equal(normalize(got), normalize(want)) {
		p.fail("%s differ\ntenure: %s\n  etcd: %s", what, text(got), text(want))
	}
}

func (p *pair) fail(format string, args ...any) {
	p.t.Helper()
	var recent strings.Builder
	for i := max(0, len(p.steps)-shownSteps); i < len(p.steps); i++ {
		fmt.Fprintf(&recent, "%5d %s\n", i, text(p.steps[i]))
	}
	p.t.Fatalf("%s\nat revision %d, compacted at %d, after:\n%s", fmt.Sprintf(format, args...), p.revision, p.compacted, &recent)
}

func text(m proto.Message) string {
	return fmt.Sprintf("%s{%.1500s}", proto.MessageName(m).Name(), prototext.MarshalOptions{}.Format(m))
}

type response interface{ GetHeader() *pb.ResponseHeader }

// normalize removes what two correct servers may disagree on: their IDs and terms
// (which must still be set), the seconds a lease has used, and the order of sets.
func normalize(m proto.Message) proto.Message {
	if r, ok := m.(response); ok && r.GetHeader() != nil {
		h := r.GetHeader()
		h.ClusterId, h.MemberId, h.RaftTerm = min(h.ClusterId, 1), min(h.MemberId, 1), min(h.RaftTerm, 1)
	}
	switch r := m.(type) {
	case *pb.LeaseTimeToLiveResponse:
		slices.SortFunc(r.Keys, bytes.Compare)
		if used := r.GrantedTTL - r.TTL; r.TTL > 0 && used > 0 && used < longTTL/10 {
			r.TTL = r.GrantedTTL
		}
	case *pb.LeaseLeasesResponse:
		slices.SortFunc(r.Leases, func(a, b *pb.LeaseStatus) int { return cmp.Compare(a.ID, b.ID) })
	}
	return m
}

func send(ctx context.Context, conn *grpc.ClientConn, request proto.Message) (proto.Message, error) {
	kv, lease, election := pb.NewKVClient(conn), pb.NewLeaseClient(conn), lockpb.NewElectionClient(conn)
	switch r := request.(type) {
	case *pb.RangeRequest:
		return kv.Range(ctx, r)
	case *pb.PutRequest:
		return kv.Put(ctx, r)
	case *pb.DeleteRangeRequest:
		return kv.DeleteRange(ctx, r)
	case *pb.TxnRequest:
		return kv.Txn(ctx, r)
	case *pb.CompactionRequest:
		return kv.Compact(ctx, r)
	case *pb.LeaseGrantRequest:
		return lease.LeaseGrant(ctx, r)
	case *pb.LeaseRevokeRequest:
		return lease.LeaseRevoke(ctx, r)
	case *pb.LeaseTimeToLiveRequest:
		return lease.LeaseTimeToLive(ctx, r)
	case *pb.LeaseLeasesRequest:
		return lease.LeaseLeases(ctx, r)
	case *pb.LeaseKeepAliveRequest:
		stream, err := lease.LeaseKeepAlive(ctx)
		if err != nil {
			return nil, err
		}
		if err := errors.Join(stream.Send(r), stream.CloseSend()); err != nil {
			return nil, err
		}
		return stream.Recv()
	case *pb.HashKVRequest:
		return pb.NewMaintenanceClient(conn).HashKV(ctx, r)
	case *lockpb.LockRequest:
		return lockpb.NewLockClient(conn).Lock(ctx, r)
	case *lockpb.UnlockRequest:
		return lockpb.NewLockClient(conn).Unlock(ctx, r)
	case *lockpb.CampaignRequest:
		return election.Campaign(ctx, r)
	case *lockpb.ProclaimRequest:
		return election.Proclaim(ctx, r)
	case *lockpb.LeaderRequest:
		return election.Leader(ctx, r)
	case *lockpb.ResignRequest:
		return election.Resign(ctx, r)
	}
	return nil, fmt.Errorf("no call takes %T", request)
}

// sameStream is same for RangeStream. Servers may cut chunks where they like, but
// only the last may carry the header, more and count.
func (p *pair) sameStream(request *pb.RangeRequest) {
	p.t.Helper()
	p.compare(request, func(ctx context.Context, conn *grpc.ClientConn) (proto.Message, error) {
		stream, err := pb.NewKVClient(conn).RangeStream(ctx, request)
		whole := &pb.RangeResponse{}
		for err == nil {
			var chunk *pb.RangeStreamResponse
			if chunk, err = stream.Recv(); err != nil {
				break
			}
			if whole.Header != nil || whole.More || whole.Count != 0 {
				return nil, errors.New("a chunk followed the summary")
			}
			proto.Merge(whole, chunk.RangeResponse)
		}
		if errors.Is(err, io.EOF) {
			return whole, nil
		}
		return nil, fmt.Errorf("RangeStream: %w", err)
	})
}
