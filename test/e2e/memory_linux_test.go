package e2e

import (
	"fmt"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
)

func TestWatchersThatDoNotReadCostBoundedMemory(t *testing.T) {
	ctx, c := start(t, 1)
	m, client := c.Members[0], c.Client()
	const values, readers, limit = 400, 24, 200 << 20
	for i := range values {
		put(t, client, fmt.Sprint("k", i), noise(64<<10))
	}
	before := m.AnonymousBytes()

	var stream pb.Watch_WatchClient
	for range readers {
		// A fixed window keeps the client from absorbing the backlog for the server.
		conn := m.Conn(grpc.WithInitialWindowSize(64<<10), grpc.WithInitialConnWindowSize(64<<10))
		stream = openWatch(ctx, t, conn, &pb.WatchCreateRequest{Key: []byte("k"), RangeEnd: []byte("l"), StartRevision: 1})
	}
	for range 20 {
		time.Sleep(100 * time.Millisecond)
		if grown := m.AnonymousBytes() - before; grown > limit {
			t.Fatalf("memory grew by %d MiB", grown>>20)
		}
	}

	// The stalled ones hold up neither a writer nor another watcher.
	receive(t, client.Watch(ctx, "k", clientv3.WithRev(put(t, client, "k", "last"))), 1)
	for next := int64(2); next <= values+2; {
		response, err := stream.Recv()
		check(t, err)
		requireConsecutive(t, response.Events, next)
		next += int64(len(response.Events))
	}
}
