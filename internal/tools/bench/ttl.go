package bench

import (
	"context"
	"math/rand/v2"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/tenure-db/tenure/internal/tools/load"
)

// putWithTTL is put with a TTL. With a short one, most keys expire before they are
// written again. Leases then end as fast as they begin, so the rate includes their end.
func putWithTTL(ttl string) func(*run, context.Context) ([]figure, error) {
	return func(r *run, ctx context.Context) ([]figure, error) {
		return r.putWithMetadata(ctx, metadata.Pairs("tenure-ttl", ttl))
	}
}

func (r *run) putWithMetadata(ctx context.Context, ttl metadata.MD) ([]figure, error) {
	var header metadata.MD
	_, err := pb.NewKVClient(r.conn(0)).Put(metadata.NewOutgoingContext(ctx, ttl), &pb.PutRequest{Key: key(0)}, grpc.Header(&header))
	if err != nil {
		return nil, err
	}
	if header.Get("tenure-lease") == nil {
		return r.grantAndPut(ctx)
	}
	put := r.overwrite(r.keyCount(), smallValue)
	return r.onKeys(ctx, manyClients, func(ctx context.Context, client int) error {
		return put(metadata.NewOutgoingContext(ctx, ttl), client)
	})
}

// grantAndPut is how a server without that metadata is made to do the same.
func (r *run) grantAndPut(ctx context.Context) ([]figure, error) {
	const shortestTTL = 2
	if _, err := r.preload(ctx, r.keyCount(), smallValue); err != nil {
		return nil, err
	}
	g := newGenerator(ctx)
	defer g.stop()
	g.repeat(manyClients, func(ctx context.Context, client int) error {
		id, err := r.grant(ctx, client, shortestTTL)
		if err != nil {
			return err
		}
		put := &pb.PutRequest{Key: key(rand.IntN(r.keyCount())), Value: load.Noise(smallValue), Lease: id}
		return r.conn(client).Invoke(ctx, pb.KV_Put_FullMethodName, put, discard)
	})
	if err := load.Sleep(ctx, shortestTTL*time.Second); err != nil {
		return nil, err
	}
	return r.throughput(ctx, g)
}
