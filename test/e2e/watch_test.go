package e2e

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// receive reads a watch until it has at least count events.
func receive(t *testing.T, watch clientv3.WatchChan, count int) (events []*clientv3.Event) {
	t.Helper()
	for len(events) < count {
		response, open := <-watch
		if !open || response.Err() != nil {
			t.Fatalf("the watch ended after %d of %d events: %v", len(events), count, response.Err())
		}
		events = append(events, response.Events...)
	}
	return events
}

// requireEvents compares events with descriptions like "PUT key=value @revision".
func requireEvents(t *testing.T, events []*clientv3.Event, want ...string) {
	t.Helper()
	var got []string
	for _, e := range events {
		got = append(got, fmt.Sprintf("%s %s=%s @%d", e.Type, e.Kv.Key, e.Kv.Value, e.Kv.ModRevision))
	}
	if !slices.Equal(got, want) {
		t.Fatalf("got events %q, want %q", got, want)
	}
}

func requireConsecutive(t *testing.T, events []*clientv3.Event, first int64) {
	t.Helper()
	for i, e := range events {
		if want := first + int64(i); e.Kv.ModRevision != want {
			t.Fatalf("event %d has revision %d, want %d", i, e.Kv.ModRevision, want)
		}
	}
}

// openWatch creates one watcher on a bare stream, which no client library reads ahead on.
func openWatch(ctx context.Context, t *testing.T, conn *grpc.ClientConn, request *pb.WatchCreateRequest) pb.Watch_WatchClient {
	t.Helper()
	stream, err := pb.NewWatchClient(conn).Watch(ctx)
	check(t, err)
	check(t, stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: request}}))
	if response, err := stream.Recv(); err != nil || !response.Created || response.Canceled {
		t.Fatalf("creating a watcher gave %v, %v", response, err)
	}
	return stream
}

func TestWatchAtTheCompactionEdge(t *testing.T) {
	ctx, c := start(t, 1)
	client := c.Client()
	put(t, client, "k", "first")
	_, err := client.Delete(ctx, "k")
	check(t, err)
	put(t, client, "k", "second")
	_, err = client.Compact(ctx, 3, clientv3.WithCompactPhysical())
	check(t, err)

	for range 2 {
		requireEvents(t, receive(t, client.Watch(ctx, "k", clientv3.WithRev(3)), 2), "DELETE k= @3", "PUT k=second @4")
		early := <-client.Watch(ctx, "k", clientv3.WithRev(2))
		if len(early.Events) != 0 || !errors.Is(early.Err(), rpctypes.ErrCompacted) || early.CompactRevision != 3 {
			t.Fatalf("a watch from before the compaction got %+v", early)
		}
		c.Members[0].Restart() // now the events must come from disk
		client = c.Client()
	}
}

func TestPrevKVIsNeverSilentlyLeftOut(t *testing.T) {
	ctx, c := start(t, 1)
	client := c.Client()
	put(t, client, "k", "first")
	second := put(t, client, "k", "second")
	_, err := client.Compact(ctx, second, clientv3.WithCompactPhysical())
	check(t, err)

	for range 2 {
		response := <-client.Watch(ctx, "k", clientv3.WithRev(second), clientv3.WithPrevKV())
		whole := len(response.Events) == 1 && string(response.Events[0].PrevKv.GetValue()) == "first"
		if !whole && !errors.Is(response.Err(), rpctypes.ErrCompacted) {
			t.Fatalf("got %v, %v, want the first value or the compacted error", response.Events, response.Err())
		}
		c.Members[0].Restart()
		client = c.Client()
	}
}

func TestProgressNeverOvertakesEvents(t *testing.T) {
	ctx, c := start(t, 1)
	client := c.Client()
	const writes = 1500
	concurrently(t, 16, writes, func(int) error {
		_, err := client.Put(ctx, "k", noise(2<<10))
		return err
	})
	stream := openWatch(ctx, t, c.Members[0].Conn(), &pb.WatchCreateRequest{Key: []byte("k"), StartRevision: 1})
	background(t, func(context.Context) {
		progress := &pb.WatchRequest{RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}}
		for stream.Send(progress) == nil { // fails when the test ends
			time.Sleep(5 * time.Millisecond)
		}
	})

	delivered := int64(1)
	for notified := int64(0); notified != writes+1; {
		response, err := stream.Recv()
		check(t, err)
		requireConsecutive(t, response.Events, delivered+1)
		delivered += int64(len(response.Events))
		if len(response.Events) == 0 {
			notified = response.Header.Revision
		}
		// Some clients resume after the header's revision even when it came with events.
		if response.Header.Revision > delivered {
			t.Fatalf("a response with %d events names revision %d, but events have reached only %d", len(response.Events), response.Header.Revision, delivered)
		}
	}
}

func TestOneClientsExitHarmsNoOtherWatcher(t *testing.T) {
	ctx, c := start(t, 1)
	client := c.Client()
	before := put(t, client, "k", "before")
	lasting := client.Watch(ctx, "k", clientv3.WithCreatedNotify())
	<-lasting

	const visitors = 20
	for range visitors {
		conn := c.Members[0].Conn()
		stream := openWatch(ctx, t, conn, &pb.WatchCreateRequest{Key: []byte("k")})
		revision := put(t, client, "k", "seen")
		response, err := stream.Recv()
		check(t, err)
		requireEvents(t, response.Events, fmt.Sprint("PUT k=seen @", revision))
		check(t, conn.Close())
		put(t, client, "k", "unseen")
	}
	requireConsecutive(t, receive(t, lasting, 2*visitors), before+1)
}

func TestLargeRevisionIsSplitOnlyForWatchersThatAsk(t *testing.T) {
	ctx, c := start(t, 1)
	client := c.Client()
	const keys = 8
	for i := range keys {
		put(t, client, fmt.Sprint("k", i), noise(512<<10))
	}
	deleted, err := client.Delete(ctx, "k", clientv3.WithPrefix())
	check(t, err)

	for _, fragment := range []bool{false, true} {
		stream := openWatch(ctx, t, c.Members[0].Conn(), &pb.WatchCreateRequest{
			Key: []byte("k"), RangeEnd: []byte("l"), StartRevision: deleted.Header.Revision, PrevKv: true, Fragment: fragment,
		})
		responses, events := 0, 0
		for more := true; more; responses++ {
			response, err := stream.Recv()
			check(t, err)
			more, events = response.Fragment, events+len(response.Events)
		}
		if events != keys || (responses > 1) != fragment {
			t.Errorf("with fragment=%v, got %d of %d events in %d responses", fragment, events, keys, responses)
		}
	}
}

func TestIdleWatcherIsToldOfProgress(t *testing.T) {
	ctx, c := start(t, 1, "--watch-progress-notify-interval=200ms")
	client := c.Client()
	watch := client.Watch(ctx, "idle", clientv3.WithProgressNotify())
	revision := put(t, client, "other", "v")
	for response := range watch {
		if !response.IsProgressNotify() || response.Header.Revision > revision {
			t.Fatalf("got %+v", response)
		}
		if response.Header.Revision == revision {
			return
		}
	}
	t.Fatal("no notification named the newest revision")
}

func TestIsolatedMemberEndsWatchesThatRequireALeaderAndCatchesUpTheRest(t *testing.T) {
	ctx, c := startWith(t, testbed.Options{Size: 3, Proxy: true})
	leader := c.Leader()
	isolated := c.Others(leader)[0]
	client := isolated.Client()
	strict := client.Watch(clientv3.WithRequireLeader(ctx), "k", clientv3.WithCreatedNotify())
	patient := client.Watch(ctx, "k", clientv3.WithCreatedNotify())
	<-strict
	<-patient

	c.Isolate(isolated)
	revision := put(t, leader.Client(), "k", "v")
	if response := <-strict; !errors.Is(response.Err(), rpctypes.ErrNoLeader) {
		t.Fatalf("the watch that requires a leader got %+v", response)
	}
	_, err := pb.NewKVClient(isolated.Conn()).Put(clientv3.WithRequireLeader(ctx), &pb.PutRequest{Key: []byte("k")})
	if !errors.Is(err, rpctypes.ErrGRPCNoLeader) {
		t.Fatalf("a put that requires a leader got %v", err)
	}

	c.Heal()
	requireEvents(t, receive(t, patient, 1), fmt.Sprint("PUT k=v @", revision))
}
