package backend

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/wire"
)

// firstLeaseID is where a process starts to count the leases whose IDs it chooses.
// Those that are granted together mostly end together, and with neighbouring IDs
// they share the pages of every index that they are in.
func firstLeaseID() int64 { return rand.Int64N(math.MaxInt64 / 2) }

// Grant grants a lease, choosing its ID if that is zero. A TTL in ctx stands in
// for the seconds and their minimum.
func (b *Backend) Grant(ctx context.Context, id, ttl int64) (*pb.LeaseGrantResponse, error) {
	if id != 0 {
		return b.grant(ctx, id, ttl)
	}
	response, err := b.grant(ctx, b.lastLeaseID.Add(1), ttl)
	if errors.Is(err, rpctypes.ErrGRPCLeaseExist) {
		// A client can tell which ID comes next, and may have taken it.
		return b.grant(ctx, 1+rand.Int64N(math.MaxInt64), ttl)
	}
	return response, err
}

func (b *Backend) grant(ctx context.Context, id, ttl int64) (*pb.LeaseGrantResponse, error) {
	result, err := b.Propose(ctx, wire.LeaseGrant, &pb.LeaseGrantRequest{ID: id, TTL: max(ttl, b.node.MinLeaseTTL())})
	if err != nil {
		return nil, err
	}
	response := result.Response.(*pb.LeaseGrantResponse)
	response.Header = b.Header(result.Revision)
	return response, nil
}
