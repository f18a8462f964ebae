package api

import (
	"cmp"
	"context"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/tenure-db/tenure/internal/api/reply"
	"github.com/tenure-db/tenure/internal/move"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/auth"
	"github.com/tenure-db/tenure/internal/state/lease"
	"github.com/tenure-db/tenure/internal/wire"
)

// Fields of LeaseTimeToLiveResponse, the first two of which are also those of
// LeaseKeepAliveResponse, and of LeaseLeasesResponse and LeaseStatus.
const (
	leaseID         = 2
	leaseTTL        = 3
	leaseGrantedTTL = 4
	leaseKeys       = 5
	listedLeases    = 2
	listedID        = 1
)

// listedLeaseBytes is what a lease takes in a list, sorted and then encoded.
const listedLeaseBytes = 40

type leaseService struct {
	*API
	pb.UnimplementedLeaseServer
}

// leaseServiceDesc describes the Lease service, whose lists are sized before
// they are built, and so return a *reply.Message.
func leaseServiceDesc() *grpc.ServiceDesc {
	desc := pb.Lease_ServiceDesc
	desc.Methods = slices.Clone(desc.Methods)
	for _, list := range []grpc.MethodDesc{
		encodingMethod("LeaseTimeToLive", leaseService.timeToLive),
		encodingMethod("LeaseLeases", leaseService.list),
	} {
		i := slices.IndexFunc(desc.Methods, func(d grpc.MethodDesc) bool { return d.MethodName == list.MethodName })
		desc.Methods[i] = list
	}
	return &desc
}

func (s leaseService) LeaseGrant(ctx context.Context, r *pb.LeaseGrantRequest) (*pb.LeaseGrantResponse, error) {
	ctx, err := s.WithRequestedTTL(ctx)
	if err != nil {
		return nil, err
	}
	return s.Grant(ctx, r.ID, r.TTL)
}

func (s leaseService) LeaseRevoke(ctx context.Context, r *pb.LeaseRevokeRequest) (*pb.LeaseRevokeResponse, error) {
	result, err := s.Propose(ctx, wire.LeaseRevoke, r)
	if err != nil {
		return nil, err
	}
	return &pb.LeaseRevokeResponse{Header: s.Header(result.Revision)}, nil
}

func (s leaseService) timeToLive(ctx context.Context, r *pb.LeaseTimeToLiveRequest, _ []byte) (*reply.Message, error) {
	return s.answerOrPass(ctx, r, false, func(view *state.View, c *call) (*reply.Message, error) {
		if view.Move.Mode.Follows() {
			return nil, move.ErrAskSource
		}
		m := reply.NewMessage(0)
		m.Varint(leaseID, r.ID)
		l, live := view.Leases.Get(r.ID)
		if !live {
			m.Varint(leaseTTL, -1)
			return m, nil
		}
		// The view's clock is from a moment ago. So, as in etcd, a lease that was
		// just granted or renewed has a little under its TTL, rounded down.
		m.Varint(leaseTTL, l.Remaining(view.ClockMicros+1))
		m.Varint(leaseGrantedTTL, l.TTL())
		if !r.Keys {
			return m, nil
		}
		var size int64
		for key := range view.Leases.EachKey(r.ID) {
			size += int64(reply.FieldBytes(len(key)))
		}
		if err := c.tryReserve(size); err != nil {
			return nil, err
		}
		if err := view.Auth.CheckKeys(c.caller, auth.Read, r.ID, view.Leases.Keys); err != nil {
			return nil, err
		}
		for key := range view.Leases.EachKey(r.ID) {
			m.Bytes(leaseKeys, key)
		}
		return m, nil
	})
}

// list lists the leases, soonest due first.
func (s leaseService) list(ctx context.Context, r *pb.LeaseLeasesRequest, _ []byte) (*reply.Message, error) {
	return s.answerOrPass(ctx, r, false, func(view *state.View, c *call) (*reply.Message, error) {
		if view.Move.Mode.Follows() {
			return nil, move.ErrAskSource
		}
		if err := c.tryReserve(int64(view.Leases.Len()) * listedLeaseBytes); err != nil {
			return nil, err
		}
		leases := slices.AppendSeq(make([]lease.Lease, 0, view.Leases.Len()), view.Leases.All())
		slices.SortFunc(leases, func(a, b lease.Lease) int {
			return cmp.Or(cmp.Compare(a.DeadlineMicros, b.DeadlineMicros), cmp.Compare(a.ID, b.ID))
		})
		m := reply.NewMessage(0)
		for _, l := range leases {
			if err := view.Auth.CheckKeys(c.caller, auth.Read, l.ID, view.Leases.Keys); err != nil {
				return nil, err
			}
			m.Open(listedLeases, 1+protowire.SizeVarint(uint64(l.ID)))
			m.Varint(listedID, l.ID)
		}
		return m, nil
	})
}
