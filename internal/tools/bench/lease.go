package bench

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/api/lockpb"
	"github.com/tenure-db/tenure/internal/tools/load"
)

// lastingTTL outlasts any run.
const lastingTTL = 7 * 24 * 3600

func (r *run) grant(ctx context.Context, client int, ttl int64) (int64, error) {
	resp, err := pb.NewLeaseClient(r.conn(client)).LeaseGrant(ctx, &pb.LeaseGrantRequest{TTL: ttl})
	return resp.GetID(), err
}

func (r *run) grantAndRevoke(ctx context.Context) ([]figure, error) {
	g := newGenerator(ctx)
	g.repeat(manyClients, func(ctx context.Context, client int) error {
		id, err := r.grant(ctx, client, lastingTTL)
		if err == nil {
			_, err = pb.NewLeaseClient(r.conn(client)).LeaseRevoke(ctx, &pb.LeaseRevokeRequest{ID: id})
		}
		return err
	})
	return r.throughput(ctx, g)
}

// lock leaves each lease to expire, as the clients that it imitates do. It measures
// once leases are expiring as they are granted.
func (r *run) lock(ctx context.Context) ([]figure, error) {
	const ttl = 5
	var names atomic.Int64
	g := newGenerator(ctx)
	g.repeat(64, func(ctx context.Context, client int) error {
		id, err := r.grant(ctx, client, ttl)
		if err != nil {
			return err
		}
		locks := lockpb.NewLockClient(r.conn(client))
		held, err := locks.Lock(ctx, &lockpb.LockRequest{Name: key(int(names.Add(1))), Lease: id})
		if err == nil {
			_, err = locks.Unlock(ctx, &lockpb.UnlockRequest{Key: held.Key})
		}
		return err
	})
	_ = load.Sleep(ctx, min(ttl*time.Second, r.duration)) // An interruption ends the next step too.
	return r.throughput(ctx, g)
}

// A holder renews some leases over one stream.
type holder struct {
	stream  pb.Lease_LeaseKeepAliveClient
	ids     []int64
	lost    int
	renewed time.Time
}

func (r *run) newHolders(ctx context.Context, n int) ([]holder, error) {
	holders := make([]holder, n)
	for i := range holders {
		stream, err := pb.NewLeaseClient(r.conn(i)).LeaseKeepAlive(ctx)
		if err != nil {
			return nil, err
		}
		holders[i].stream = stream
	}
	return holders, nil
}

// renew renews every lease once, and forgets those that are gone.
func (h *holder) renew() error {
	h.renewed = time.Now()
	for _, id := range h.ids {
		if err := h.stream.Send(&pb.LeaseKeepAliveRequest{ID: id}); err != nil {
			return err
		}
	}
	alive := make([]int64, 0, len(h.ids))
	for range h.ids {
		resp, err := h.stream.Recv()
		if err != nil {
			return err
		}
		if resp.TTL > 0 {
			alive = append(alive, resp.ID)
		}
	}
	h.lost += len(h.ids) - len(alive)
	h.ids = alive
	return nil
}

func (r *run) keepAlive(ctx context.Context) ([]figure, error) {
	g := newGenerator(ctx)
	defer g.stop()
	holders, err := r.newHolders(g.ctx, manyClients)
	if err != nil {
		return nil, err
	}
	err = forEach(ctx, manyClients, manyClients, func(ctx context.Context, _, i int) error {
		id, err := r.grant(ctx, i, lastingTTL)
		holders[i].ids = []int64{id}
		return err
	})
	if err != nil {
		return nil, err
	}
	g.repeat(manyClients, func(_ context.Context, client int) error {
		if err := holders[client].renew(); err != nil || holders[client].lost == 0 {
			return err
		}
		return errors.New("a lease that was being renewed is gone")
	})
	return r.throughput(ctx, g)
}

// holdLeases renews each lease three times in its TTL, as the Go client does.
// Granting them all takes longer than that, so renewals go on meanwhile.
func (r *run) holdLeases(ctx context.Context) ([]figure, error) {
	const ttl = 10
	const holderCount = 200
	const interval = ttl * time.Second / 3
	share := (r.scaled(100_000) + holderCount - 1) / holderCount
	before, err := r.heaps(ctx)
	if err != nil {
		return nil, err
	}
	g := newGenerator(ctx)
	defer g.stop()
	holders, err := r.newHolders(g.ctx, holderCount)
	if err != nil {
		return nil, err
	}
	var granted atomic.Int64
	g.loop(holderCount, func(ctx context.Context, client int) error {
		h := &holders[client]
		if time.Since(h.renewed) >= interval {
			return h.renew()
		}
		if len(h.ids)+h.lost == share {
			return load.Sleep(ctx, time.Until(h.renewed.Add(interval)))
		}
		id, err := r.grant(ctx, client, ttl)
		if err == nil {
			h.ids = append(h.ids, id)
			granted.Add(1)
		}
		return err
	})
	for began := time.Now(); granted.Load() < int64(share*holderCount); {
		if err := load.Sleep(ctx, 50*time.Millisecond); err != nil || time.Since(began) > patience {
			return nil, errors.Join(fmt.Errorf("only %d leases were granted", granted.Load()), err, g.tally.Load().err())
		}
	}
	cpuShare, err := r.cpuShare(ctx)
	if err != nil {
		return nil, err
	}
	after, err := r.heaps(ctx)
	if err != nil {
		return nil, err
	}
	// Listing is the proof: it also sees leases lost since their last renewal.
	listed, err := pb.NewLeaseClient(r.conn(0)).LeaseLeases(ctx, &pb.LeaseLeasesRequest{})
	var growth float64
	for i := range after {
		growth = max(growth, after[i]-before[i])
	}
	return []figure{
		{"leases", float64(granted.Load())},
		{"leases lost", float64(granted.Load() - int64(len(listed.GetLeases())))},
		{"heap growth per lease, B", growth / float64(granted.Load())},
		cpuShare,
	}, err
}
