// Package workload keeps clients writing, reading, holding leases and watching
// while a test does things to a cluster, and then judges what they saw.
package workload

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/tenure-db/tenure/internal/testing/history"
	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// Workload is clients that record all they see. They use bare stubs, since the
// Go client would hide gaps and failures by retrying.
type Workload struct {
	epoch   time.Time
	conns   atomic.Pointer[conns]
	values  atomic.Int64
	answers atomic.Int64
	stop    func()

	mu      sync.Mutex
	ops     []history.Op
	batches []batch
	// promised holds, by key, the time before which its lease must not end, and
	// gone the time at which a watcher saw it deleted.
	promised, gone map[string]time.Duration
}

// conns lead to the members. The first readers of them serve reads too.
type conns struct {
	all     []*grpc.ClientConn
	readers int
}

// batch is one watch response: the events of the revisions (after, through].
type batch struct {
	after, through int64
	events         []history.Event
}

// Start runs clients against a new cluster until Check.
func Start(t *testing.T, c *testbed.Cluster) *Workload {
	w := &Workload{epoch: time.Now(), promised: map[string]time.Duration{}, gone: map[string]time.Duration{}}
	w.Use(c)
	ctx, cancel := context.WithCancel(t.Context())
	var clients sync.WaitGroup
	w.stop = func() { cancel(); clients.Wait() }
	t.Cleanup(w.stop)
	repeat := func(step func()) {
		clients.Go(func() {
			for ; ctx.Err() == nil; time.Sleep(rand.N(10 * time.Millisecond)) {
				step()
			}
		})
	}
	for range 8 {
		seen := map[string]int64{}
		repeat(func() { w.operate(ctx, seen) })
	}
	repeat(func() { w.putWithTTL(ctx) })
	for range 2 {
		cursor := int64(1)
		repeat(func() { w.holdLease(ctx) })
		repeat(func() { w.watch(ctx, &cursor) })
	}
	return w
}

// AwaitService waits until the clients have had another hundred answers.
func (w *Workload) AwaitService(t *testing.T) {
	t.Helper()
	target := w.answers.Load() + 100
	testbed.Eventually(t, "service to resume", func() error {
		if missing := target - w.answers.Load(); missing > 0 {
			return fmt.Errorf("%d answers are missing", missing)
		}
		return nil
	})
}

// Use turns the clients to the cluster's present members, and to some of another
// cluster that is to show the same history.
func (w *Workload) Use(c *testbed.Cluster, others ...*testbed.Member) {
	w.use(slices.Concat(c.Members, others), len(c.Members)+len(others))
}

// UseWithStragglers is Use for other members that are about to be fenced. Those get
// every call but reads, which would be stale.
func (w *Workload) UseWithStragglers(c *testbed.Cluster, others ...*testbed.Member) {
	w.use(slices.Concat(c.Members, others), len(c.Members))
}

func (w *Workload) use(members []*testbed.Member, readers int) {
	next := &conns{readers: readers}
	for _, m := range members {
		next.all = append(next.all, m.Conn())
	}
	if old := w.conns.Swap(next); old != nil {
		for _, conn := range old.all {
			_ = conn.Close()
		}
	}
}

func (w *Workload) anyMember() *grpc.ClientConn {
	c := w.conns.Load()
	return c.all[rand.N(len(c.all))]
}

func (w *Workload) anyReader() *grpc.ClientConn {
	c := w.conns.Load()
	return c.all[rand.N(c.readers)]
}

func (w *Workload) now() time.Duration { return time.Since(w.epoch) }

func (w *Workload) record(change func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change()
}

func (w *Workload) operate(ctx context.Context, seen map[string]int64) {
	ctx, cancel := context.WithTimeout(ctx, 50*time.Millisecond+rand.N(time.Second))
	defer cancel()
	// Keys change with time, which keeps each one's history short.
	key := fmt.Sprintf("reg/%d/%d", w.now()/(10*time.Second), rand.N(4))
	op := history.Op{Kind: history.Kind(rand.N(3)), Key: key, Expect: seen[key], Call: w.now()}
	kv := pb.NewKVClient(w.anyMember())
	if op.Kind != history.Get {
		op.Value = fmt.Sprint(w.values.Add(1))
	}
	switch op.Kind {
	case history.Get:
		r, _ := pb.NewKVClient(w.anyReader()).Range(ctx, &pb.RangeRequest{Key: []byte(key)})
		op.Read(r.GetHeader().GetRevision(), r)
	case history.Put:
		r, _ := kv.Put(ctx, op.Put())
		op.Wrote(r.GetHeader().GetRevision(), true)
	case history.Swap:
		r, _ := kv.Txn(ctx, op.Txn())
		op.Wrote(r.GetHeader().GetRevision(), r.GetSucceeded())
	}
	op.Return = w.now()
	seen[key] = op.ModRevision
	if op.Revision != 0 {
		w.answers.Add(1)
	}
	w.record(func() { w.ops = append(w.ops, op) })
}

// holdLease puts a key on a lease, renews it once at some point, and leaves it.
func (w *Workload) holdLease(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	sent := w.now()
	granted, err := pb.NewLeaseClient(w.anyMember()).LeaseGrant(ctx, &pb.LeaseGrantRequest{TTL: 2})
	if err != nil {
		return
	}
	key := fmt.Sprint("held/", granted.ID)
	promise := func(ttl int64) { w.record(func() { w.promised[key] = sent + time.Duration(ttl)*time.Second }) }
	promise(granted.TTL)
	_, _ = pb.NewKVClient(w.anyMember()).Put(ctx, &pb.PutRequest{Key: []byte(key), Lease: granted.ID})

	time.Sleep(rand.N(time.Second))
	sent = w.now()
	stream, err := pb.NewLeaseClient(w.anyMember()).LeaseKeepAlive(ctx)
	if err == nil && stream.Send(&pb.LeaseKeepAliveRequest{ID: granted.ID}) == nil {
		if renewed, err := stream.Recv(); err == nil && renewed.TTL > 0 {
			promise(renewed.TTL)
		}
	}
}

// putWithTTL leaves a key to expire. A release of format 1 would ignore the TTL,
// so only an answer that names a lease promises anything.
func (w *Workload) putWithTTL(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	ttl := 50*time.Millisecond + rand.N(time.Second)
	key := fmt.Sprint("timed/", w.values.Add(1))
	sent := w.now()
	var header metadata.MD
	ctx = metadata.AppendToOutgoingContext(ctx, "tenure-ttl", ttl.String())
	_, err := pb.NewKVClient(w.anyMember()).Put(ctx, &pb.PutRequest{Key: []byte(key)}, grpc.Header(&header))
	if err == nil && header.Get("tenure-lease") != nil {
		w.record(func() { w.promised[key] = sent + ttl })
	}
	time.Sleep(ttl / 10)
}

// watch follows one member for a moment, from where the last one left off.
func (w *Workload) watch(ctx context.Context, cursor *int64) {
	ctx, cancel := context.WithTimeout(ctx, rand.N(time.Second))
	defer cancel()
	_ = WatchAll(ctx, w.anyMember(), *cursor+1, func(through int64, events []history.Event) bool {
		w.record(func() {
			w.batches = append(w.batches, batch{*cursor, through, events})
			for _, e := range events {
				if _, seen := w.gone[e.Key]; e.Deleted && !seen {
					w.gone[e.Key] = w.now()
				}
			}
		})
		*cursor = through
		return true
	})
}

// WatchAll passes on every key's events from a revision, until take returns false.
func WatchAll(ctx context.Context, conn *grpc.ClientConn, from int64, take func(through int64, events []history.Event) bool) error {
	stream, err := pb.NewWatchClient(conn).Watch(ctx)
	if err != nil {
		return err
	}
	create := &pb.WatchCreateRequest{Key: []byte{0}, RangeEnd: []byte{0}, StartRevision: from}
	if err := stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}); err != nil {
		return err
	}
	for {
		r, err := stream.Recv()
		if err != nil {
			return err
		}
		var events []history.Event
		for _, e := range r.Events {
			events = append(events, history.Event{Revision: e.Kv.ModRevision, Key: string(e.Kv.Key), Value: string(e.Kv.Value), Deleted: e.Type == mvccpb.Event_DELETE})
		}
		if len(events) > 0 && !take(r.Header.Revision, events) {
			return nil
		}
	}
}
