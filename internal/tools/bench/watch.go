package bench

import (
	"context"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/tools/load"
)

const (
	watchStreams      = 100
	watchersPerStream = 10
	watchers          = watchStreams * watchersPerStream
	watchWriters      = 8
	// putsAhead is how far the writers may run ahead of the deliveries. It makes
	// delivery set the pace, and keeps a backlog from growing without end.
	putsAhead = 16
)

// watch counts deliveries, each timed from when its put was sent.
func (r *run) watch(ctx context.Context) ([]figure, error) {
	g := newGenerator(ctx)
	defer g.stop()
	streams := make([]pb.Watch_WatchClient, watchStreams)
	for i := range streams {
		stream, err := r.openWatchers(g.ctx, i)
		if err != nil {
			return nil, err
		}
		streams[i] = stream
	}

	began := time.Now()
	undelivered := make(chan struct{}, putsAhead)
	var deliveries atomic.Int64
	receive := scanner(func(message []byte) {
		now := time.Since(began)
		latency := &g.tally.Load().latency
		eachField(message, fieldEvents, func(event []byte) {
			if value := field(event, fieldKV, fieldValue); len(value) == smallValue {
				latency.add(now - time.Duration(binary.LittleEndian.Uint64(value)))
			}
			if deliveries.Add(1)%watchers == 0 {
				release(undelivered)
			}
		})
	})
	g.loop(watchStreams, func(_ context.Context, client int) error { return streams[client].RecvMsg(receive) })
	g.loop(watchWriters, func(ctx context.Context, client int) error {
		select {
		case undelivered <- struct{}{}:
		case <-ctx.Done():
			return ctx.Err()
		}
		value := load.Noise(smallValue)
		binary.LittleEndian.PutUint64(value, uint64(time.Since(began)))
		_, err := pb.NewKVClient(r.conn(client)).Put(ctx, &pb.PutRequest{Key: key(rand.IntN(r.keyCount())), Value: value})
		if err != nil {
			release(undelivered)
		}
		return err
	})
	return r.throughput(ctx, g)
}

// release never blocks, because a put that failed may still be delivered.
func release(slots chan struct{}) {
	select {
	case <-slots:
	default:
	}
}

func (r *run) openWatchers(ctx context.Context, client int) (pb.Watch_WatchClient, error) {
	stream, err := pb.NewWatchClient(r.conn(client)).Watch(ctx)
	if err != nil {
		return nil, err
	}
	create := &pb.WatchCreateRequest{Key: []byte(keyPrefix), RangeEnd: []byte(keysEnd)}
	for range watchersPerStream {
		if err := stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}); err != nil {
			return nil, err
		}
		resp, err := stream.Recv()
		if err != nil {
			return nil, err
		}
		if !resp.Created || resp.Canceled {
			return nil, fmt.Errorf("a watch was refused: %s", resp.CancelReason)
		}
	}
	return stream, nil
}
