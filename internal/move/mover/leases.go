package mover

import (
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/status"
)

const (
	// maxStreams bounds the keep-alive streams to the source, and the questions about
	// leases that are out at once. Further ones wait. Streams are kept, because the
	// client logs in anew for each.
	maxStreams = 32
	// streamBatch is how many renewals are sent before their answers are read. It is
	// small enough that neither side can fill the other's window.
	streamBatch = 512
	// etcd takes a stream's renewals one by one. So a call with more than smallestBatch
	// spreads them over as many as callStreams.
	smallestBatch = 16
	callStreams   = maxStreams / 4
)

// renewalStream outlives the calls that use it. It opens at its first use.
type renewalStream struct {
	client pb.Lease_LeaseKeepAliveClient
	ctx    context.Context
	end    context.CancelFunc
}

func (l *link) Renew(ctx context.Context, ids []int64) ([]int64, error) {
	ctx, cancel := l.whileFollowing(ctx)
	defer cancel()
	l.metrics.passed.Add(float64(len(ids)))
	ttls := make([]int64, len(ids))
	renew := func(c *conn) error {
		group, ctx := errgroup.WithContext(ctx)
		group.SetLimit(callStreams)
		size := min(max(len(ids)/callStreams+1, smallestBatch), streamBatch)
		for start := 0; start < len(ids); start += size {
			end := min(start+size, len(ids))
			group.Go(func() error { return c.renew(ctx, ids[start:end], ttls[start:end]) })
		}
		return group.Wait()
	}
	err := l.use(ctx, renew)
	if errors.As(err, new(*unreachable)) && ctx.Err() == nil {
		// A renewal can be repeated. So a member of the source that dies fails none.
		err = l.use(ctx, renew)
	}
	if err != nil {
		return nil, err
	}
	return ttls, nil
}

// renew tries a kept stream once, since its token may have lapsed, and then a new one.
func (c *conn) renew(ctx context.Context, ids, ttls []int64) error {
	var stream *renewalStream
	select {
	case stream = <-c.streams:
		defer func() { c.streams <- stream }()
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
	if stream != nil && stream.renew(ctx, c, ids, ttls) == nil {
		return nil
	}
	stream = new(renewalStream)
	stream.ctx, stream.end = context.WithCancel(context.Background())
	err := stream.renew(ctx, c, ids, ttls)
	if err != nil {
		stream = nil
	}
	return err
}

// renew ends the stream if it fails, since answers may still be on their way.
func (s *renewalStream) renew(ctx context.Context, c *conn, ids, ttls []int64) error {
	keep := context.AfterFunc(ctx, s.end)
	err := s.exchange(c, ids, ttls)
	if !keep() {
		err = status.FromContextError(ctx.Err()).Err()
	}
	if err != nil {
		s.end()
	}
	return err
}

func (s *renewalStream) exchange(c *conn, ids, ttls []int64) (err error) {
	if s.client == nil {
		s.client, err = pb.NewLeaseClient(c).LeaseKeepAlive(s.ctx)
		if err != nil {
			return err
		}
	}
	for _, id := range ids {
		if s.client.Send(&pb.LeaseKeepAliveRequest{ID: id}) != nil {
			break // Recv has the cause.
		}
	}
	for i := range ids {
		response, err := s.client.Recv()
		if err != nil {
			return err
		}
		ttls[i] = max(response.TTL, 0)
	}
	return nil
}

// TimesToLive goes by the term before and after. A leader that has been deposed
// still counts its leases down, while its successor has filled them.
func (l *link) TimesToLive(ctx context.Context, ids []int64) ([]int64, uint64, error) {
	seconds := make([]int64, len(ids))
	var term uint64
	err := l.use(ctx, func(c *conn) error {
		before, err := c.read(ctx)
		if err != nil {
			return err
		}
		term = before.RaftTerm
		var group errgroup.Group
		group.SetLimit(maxStreams)
		for i, id := range ids {
			group.Go(func() error {
				response, err := pb.NewLeaseClient(c).LeaseTimeToLive(ctx, &pb.LeaseTimeToLiveRequest{ID: id})
				seconds[i] = response.GetTTL()
				return err
			})
		}
		if err := group.Wait(); err != nil {
			return err
		}
		after, err := c.read(ctx)
		if err == nil && after.RaftTerm != term {
			return rpctypes.ErrGRPCLeaderChanged
		}
		return err
	})
	if err != nil {
		return nil, 0, err
	}
	return seconds, term, nil
}
