package api

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/api/backend"
	"github.com/tenure-db/tenure/internal/api/reply"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/auth"
	"github.com/tenure-db/tenure/internal/state/lease"
	"github.com/tenure-db/tenure/internal/wire"
)

// renewalsAhead bounds the keep-alives that one stream has waiting behind the
// batch being committed.
const renewalsAhead = 4096

// Fields of LeaseKeepAliveResponse.
const (
	keepAliveID  = 2
	keepAliveTTL = 3
)

type leaseService struct {
	*API
	pb.UnsafeLeaseServer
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

func (s leaseService) LeaseTimeToLive(ctx context.Context, r *pb.LeaseTimeToLiveRequest) (*pb.LeaseTimeToLiveResponse, error) {
	view, err := s.node.Read(ctx)
	if err != nil {
		return nil, err
	}
	response := &pb.LeaseTimeToLiveResponse{Header: s.Header(view.KV.Revision()), ID: r.ID, TTL: -1}
	l, live := view.Leases.Get(r.ID)
	if !live {
		return response, nil
	}
	// The view's clock is from a moment ago. So, as in etcd, a lease that was
	// just granted or renewed has a little under its TTL, rounded down.
	response.TTL, response.GrantedTTL = l.Remaining(view.ClockMicros+1), l.TTL()
	if r.Keys {
		if err := view.Auth.CheckKeys(backend.Caller(ctx), auth.Read, r.ID, view.Leases.Keys); err != nil {
			return nil, err
		}
		response.Keys = view.Leases.Keys(r.ID)
	}
	return response, nil
}

// LeaseLeases lists the leases, soonest due first.
func (s leaseService) LeaseLeases(ctx context.Context, _ *pb.LeaseLeasesRequest) (*pb.LeaseLeasesResponse, error) {
	view, err := s.node.Read(ctx)
	if err != nil {
		return nil, err
	}
	leases := slices.AppendSeq(make([]lease.Lease, 0, view.Leases.Len()), view.Leases.All())
	slices.SortFunc(leases, func(a, b lease.Lease) int {
		return cmp.Or(cmp.Compare(a.DeadlineMicros, b.DeadlineMicros), cmp.Compare(a.ID, b.ID))
	})
	response := &pb.LeaseLeasesResponse{Header: s.Header(view.KV.Revision()), Leases: make([]*pb.LeaseStatus, len(leases))}
	for i, l := range leases {
		if err := view.Auth.CheckKeys(backend.Caller(ctx), auth.Read, l.ID, view.Leases.Keys); err != nil {
			return nil, err
		}
		response.Leases[i] = &pb.LeaseStatus{ID: l.ID}
	}
	return response, nil
}

// LeaseKeepAlive renews in batches: whatever arrives while one batch commits
// forms the next. It answers in order, and after a half-close answers the rest.
func (s leaseService) LeaseKeepAlive(client pb.Lease_LeaseKeepAliveServer) error {
	ctx := client.Context()
	var request pb.LeaseKeepAliveRequest
	requests := readAhead(ctx, renewalsAhead, func() (int64, error) {
		err := client.RecvMsg(&request)
		return request.ID, err
	})
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-requests.ready:
		}
		ids, ended := requests.take()
		if err := s.renew(client, ids); err != nil {
			return err
		}
		if errors.Is(ended, io.EOF) {
			return nil
		}
		if ended != nil {
			return ended
		}
	}
}

// renew renews and answers the IDs up to the first that the caller may not renew.
func (s leaseService) renew(client pb.Lease_LeaseKeepAliveServer, ids []int64) error {
	ctx := client.Context()
	ids, denied := s.renewable(ctx, ids)
	if len(ids) == 0 {
		return denied
	}
	result, err := s.node.Renew(ctx, ids).Wait(ctx)
	if err != nil {
		return err
	}
	header := reply.AppendHeader(nil, s.node.Status(), result.Revision)
	for i, id := range ids {
		m := reply.NewMessage(0)
		m.Varint(keepAliveID, id)
		m.Varint(keepAliveTTL, result.TTLs[i])
		if err := client.SendMsg(m.Finish(header, nil)); err != nil {
			return err
		}
	}
	return denied
}

func (s leaseService) renewable(ctx context.Context, ids []int64) ([]int64, error) {
	if len(ids) == 0 || !s.node.View().Auth.Enabled() {
		return ids, nil
	}
	// Identifying the caller anew also keeps a simple token from lapsing.
	caller, err := s.access.identify(ctx)
	if err != nil {
		return nil, err
	}
	for i, id := range ids {
		allowed := func(v *state.View) error { return v.Auth.CheckKeys(caller, auth.Write, id, v.Leases.Keys) }
		if err := s.ConfirmRefusal(ctx, allowed); err != nil {
			return ids[:i], err
		}
	}
	return ids, nil
}
