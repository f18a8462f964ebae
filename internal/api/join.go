package api

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/client/pkg/v3/types"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/wire"
)

// newMemberID is random, so that a member can be replaced at once under the same URL.
func newMemberID() uint64 { return 1 + rand.Uint64N(math.MaxUint64-2) }

// join serves a MemberAdd that carries a wire.JoinRequest.
func (s clusterService) join(ctx context.Context, encoded string) (*pb.MemberAddResponse, error) {
	var request wire.JoinRequest
	if err := json.Unmarshal([]byte(encoded), &request); err != nil {
		return nil, status.Error(codes.InvalidArgument, "tenure: the request to join is malformed")
	}
	urls, err := types.NewURLs(request.PeerURLs)
	if err != nil {
		return nil, status.Errorf(codes.InvalidArgument, "tenure: the peer URLs cannot be used: %v", err)
	}
	if s.opts.Cluster.MaxLearners == 0 {
		return nil, status.Error(codes.FailedPrecondition, "tenure: a member joins as a learner, and --max-learners is 0")
	}
	joiner := member.Member{ID: newMemberID(), Name: request.Name, PeerURLs: s.asRecorded(urls.StringSlice(), 0), DiskID: request.DiskID}
	// The leader decides who is down, but this member may hear one that it cannot.
	for _, old := range s.node.View().Cluster.Predecessors(joiner) {
		if old.DiskID != joiner.DiskID && s.reachable(old.ID) {
			return nil, member.ErrNameInUse
		}
	}
	result, err := s.Do(ctx, member.Join(joiner, s.opts.Cluster.MaxLearners))
	if err != nil {
		return nil, err
	}
	response, ok := result.Response.(*pb.MemberAddResponse)
	if !ok {
		return nil, fmt.Errorf("a join gave a %T", result.Response)
	}
	response.Header = s.Header(0)
	return response, nil
}
