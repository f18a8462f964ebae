package api

import (
	"context"
	"fmt"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/client/pkg/v3/types"
	"google.golang.org/grpc/metadata"

	"github.com/tenure-db/tenure/internal/address"
	"github.com/tenure-db/tenure/internal/api/backend"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/wire"
)

// ClusterOptions configures the checks on membership changes.
type ClusterOptions struct {
	// MaxLearners is the most learners that this member will agree to. Zero
	// allows none.
	MaxLearners int
	// SkipQuorumChecks allows changes that leave the cluster without a quorum.
	SkipQuorumChecks bool
}

// clusterService serves etcd's Cluster service. As in etcd, its headers carry
// no revision.
type clusterService struct {
	*API
	pb.UnsafeClusterServer
}

func (s clusterService) MemberList(ctx context.Context, r *pb.MemberListRequest) (*pb.MemberListResponse, error) {
	v, err := s.View(ctx, !r.Linearizable)
	if err != nil {
		return nil, err
	}
	if err := v.Auth.Admit(backend.Caller(ctx)); err != nil {
		return nil, err
	}
	return &pb.MemberListResponse{Header: s.Header(0), Members: v.Cluster.Proto()}, nil
}

func (s clusterService) MemberAdd(ctx context.Context, r *pb.MemberAddRequest) (*pb.MemberAddResponse, error) {
	if requests := metadata.ValueFromIncomingContext(ctx, wire.JoinKey); len(requests) > 0 {
		return s.join(ctx, requests[0])
	}
	urls, err := types.NewURLs(r.PeerURLs)
	if err != nil {
		return nil, rpctypes.ErrGRPCMemberBadURLs
	}
	added := member.Member{ID: newMemberID(), PeerURLs: s.asRecorded(urls.StringSlice(), 0), Learner: r.IsLearner}
	members, err := s.change(ctx, member.Add(added, s.opts.Cluster.MaxLearners), func(c *member.Cluster) error {
		return c.SafeToAdd(r.IsLearner, s.reachable)
	})
	return &pb.MemberAddResponse{Header: s.Header(0), Member: added.Proto(), Members: members}, err
}

func (s clusterService) MemberRemove(ctx context.Context, r *pb.MemberRemoveRequest) (*pb.MemberRemoveResponse, error) {
	members, err := s.change(ctx, member.Remove(r.ID), func(c *member.Cluster) error {
		return c.SafeToRemove(r.ID, s.reachable)
	})
	return &pb.MemberRemoveResponse{Header: s.Header(0), Members: members}, err
}

func (s clusterService) MemberUpdate(ctx context.Context, r *pb.MemberUpdateRequest) (*pb.MemberUpdateResponse, error) {
	if _, err := types.NewURLs(r.PeerURLs); err != nil {
		return nil, rpctypes.ErrGRPCMemberBadURLs
	}
	members, err := s.change(ctx, member.Update(r.ID, s.asRecorded(r.PeerURLs, r.ID)), nil)
	return &pb.MemberUpdateResponse{Header: s.Header(0), Members: members}, err
}

// MemberPromote leaves it to the leader, which alone knows, to refuse a learner
// that has not caught up.
func (s clusterService) MemberPromote(ctx context.Context, r *pb.MemberPromoteRequest) (*pb.MemberPromoteResponse, error) {
	members, err := s.change(ctx, member.Promote(r.ID), (*member.Cluster).SafeToPromote)
	return &pb.MemberPromoteResponse{Header: s.Header(0), Members: members}, err
}

// asRecorded spells each URL as a member other than except does, if one has it.
// Apply compares URLs as text, and must go on doing so on every release.
func (s clusterService) asRecorded(urls []string, except uint64) []string {
	urls = slices.Clone(urls)
	for _, m := range s.node.View().Cluster.Members {
		for _, recorded := range m.PeerURLs {
			i := slices.IndexFunc(urls, func(u string) bool { return address.Same(u, recorded) })
			if i >= 0 && m.ID != except {
				urls[i] = recorded
			}
		}
	}
	return urls
}

func (s clusterService) reachable(id uint64) bool {
	return id == s.node.Status().MemberID || s.node.Connected(id)
}

// change replicates a membership command that passes its quorum check, if it
// has one, and returns the members that result.
func (s clusterService) change(ctx context.Context, cmd wire.Command, safe func(*member.Cluster) error) ([]*pb.Member, error) {
	if safe != nil && !s.opts.Cluster.SkipQuorumChecks {
		if err := s.ConfirmRefusal(ctx, func(v *state.View) error { return safe(v.Cluster) }); err != nil {
			return nil, err
		}
	}
	result, err := s.Do(ctx, cmd)
	if err != nil {
		return nil, err
	}
	response, ok := result.Response.(interface{ GetMembers() []*pb.Member })
	if !ok {
		return nil, fmt.Errorf("a membership change gave a %T", result.Response)
	}
	return response.GetMembers(), nil
}
