package faults_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"

	"github.com/tenure-db/tenure/internal/testing/history"
	"github.com/tenure-db/tenure/internal/testing/testbed"
	"github.com/tenure-db/tenure/test/workload"
)

var fullOverload = flag.Bool("overload", false, "overload at full size, for longer and with shorter leases; needs the machine to itself")

// sized picks a figure for a run beside other tests, or for one at full size.
func sized[T any](short, full T) T {
	if *fullOverload {
		return full
	}
	return short
}

// strain is a cluster under a load, with leases that must survive it.
type strain struct {
	*testing.T
	ctx     context.Context
	cluster *testbed.Cluster
	conns   []*grpc.ClientConn
	load    sync.WaitGroup
	// served and shed count the load's calls.
	served, shed atomic.Int64
}

func newStrain(t *testing.T, flags ...string) (s *strain, stop func()) {
	flags = append(flags, sized([]string{"--heartbeat-interval=300", "--election-timeout=3000"}, nil)...)
	ctx, cancel := context.WithCancel(t.Context())
	s = &strain{T: t, ctx: ctx, cluster: testbed.Start(t, testbed.Options{Size: 3, Flags: flags})}
	for _, m := range s.cluster.Members {
		s.conns = append(s.conns, m.Conn(), m.Conn())
	}
	return s, func() { cancel(); s.load.Wait() }
}

func TestOverloadLeavesLeaderLeasesAndMemoryAlone(t *testing.T) {
	for _, c := range []struct {
		name     string
		keys     int
		load     func(*strain)
		maxBytes int64
	}{
		{"more writes than fit", 0, (*strain).flood, 1536 << 20},
		{"100 whole-store reads", sized(20_000, 300_000), (*strain).readEverything, 1536 << 20},
		{"1,000 stalled watchers", 0, (*strain).stallWatchers, 1024 << 20},
		{"a watcher far behind", 0, (*strain).watchFromTheStart, 1024 << 20},
	} {
		t.Run(c.name, func(t *testing.T) {
			s, stop := newStrain(t)
			defer stop()
			s.fill(c.keys)
			term := s.cluster.Leader().Status().RaftTerm
			s.keepLeases()
			c.load(s)

			var peak int64
			for end := time.Now().Add(sized(2*time.Second, 20*time.Second)); time.Now().Before(end); time.Sleep(100 * time.Millisecond) {
				for _, m := range s.cluster.Members {
					peak = max(peak, m.AnonymousBytes())
				}
			}
			t.Logf("%d served, %d shed, peak memory %d MiB", s.served.Load(), s.shed.Load(), peak>>20)
			if peak > c.maxBytes {
				t.Errorf("a member reached %d MiB", peak>>20)
			}
			if now := s.cluster.Leader().Status().RaftTerm; now != term {
				t.Errorf("the term went from %d to %d", term, now)
			}
			if expired := s.cluster.Members[0].Metric("etcd_server_lease_expired_total"); expired > 0 {
				t.Errorf("%v renewed leases expired", expired)
			}
		})
	}
}

func (s *strain) must(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

func (s *strain) kv(i int) pb.KVClient { return pb.NewKVClient(s.conns[i%len(s.conns)]) }

var value = []byte(strings.Repeat("v", 256))

func (s *strain) fill(keys int) {
	for from := 0; from < keys; from += 100 {
		txn := &pb.TxnRequest{}
		for i := range 100 {
			put := &pb.PutRequest{Key: fmt.Append(nil, "key/", from+i), Value: value}
			txn.Success = append(txn.Success, &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: put}})
		}
		_, err := s.kv(0).Txn(testbed.Context(s), txn)
		s.must(err)
	}
}

// keepLeases renews some leases through each member, as the Go client does.
func (s *strain) keepLeases() {
	for _, m := range s.cluster.Members {
		for range 10 {
			granted, err := m.Client().Grant(s.ctx, sized[int64](10, 5))
			s.must(err)
			_, err = m.Client().KeepAlive(s.ctx, granted.ID)
			s.must(err)
		}
	}
}

// callers each repeat a call, whose only allowed failure is being shed.
func (s *strain) callers(n int, call func(kv pb.KVClient, i int) error) {
	for i := range n {
		s.load.Go(func() {
			for {
				switch err := call(s.kv(i), i); {
				case s.ctx.Err() != nil:
					return
				case err == nil:
					s.served.Add(1)
				case errors.Is(err, rpctypes.ErrGRPCRequestTooManyRequests):
					s.shed.Add(1)
					time.Sleep(100 * time.Millisecond)
				default:
					s.Errorf("a call failed: %v", err)
					return
				}
			}
		})
	}
}

func (s *strain) write(callers int) {
	s.callers(callers, func(kv pb.KVClient, i int) error {
		_, err := kv.Put(s.ctx, &pb.PutRequest{Key: fmt.Append(nil, "key/", i), Value: value})
		return err
	})
}

func (s *strain) await(what string, counter *atomic.Int64, want int64) {
	for counter.Load() < want && !s.Failed() {
		before := counter.Load()
		testbed.Eventually(s, what, func() error { return lacking(what, counter.Load(), before+1) })
	}
}

// flood aims five times as many calls at one member as it admits. The followers
// stop for a moment, as under a slow disk: on a small machine the callers could
// not otherwise outrun the cluster.
func (s *strain) flood() {
	leader := s.cluster.Leader()
	s.conns = []*grpc.ClientConn{leader.Conn(), leader.Conn(), leader.Conn(), leader.Conn()}
	s.write(sized(8000, 25_000))
	for deadline := time.Now().Add(testbed.Patience); s.shed.Load() == 0 && time.Now().Before(deadline); time.Sleep(300 * time.Millisecond) {
		for _, m := range s.cluster.Others(leader) {
			m.Pause()
		}
		time.Sleep(300 * time.Millisecond)
		for _, m := range s.cluster.Others(leader) {
			m.Resume()
		}
	}
	s.must(lacking("calls shed", s.shed.Load(), 1))
	s.await("writes", &s.served, 10_000)
}

func (s *strain) readEverything() {
	s.conns = s.conns[:2]
	s.callers(100, func(kv pb.KVClient, _ int) error {
		// Decoding the answers would cost the test more than the server.
		return s.conns[0].Invoke(s.ctx, pb.KV_Range_FullMethodName,
			&pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}}, &pb.CompactionResponse{})
	})
	s.await("reads", &s.served, 10)
}

func (s *strain) stallWatchers() {
	// With a fixed window the client holds little, and the server must hold back.
	conn := s.cluster.Members[0].Conn(grpc.WithStaticStreamWindowSize(64 << 10))
	for range 1000 {
		stream, err := pb.NewWatchClient(conn).Watch(s.ctx)
		s.must(err)
		create := &pb.WatchCreateRequest{Key: []byte{0}, RangeEnd: []byte{0}, StartRevision: 1}
		s.must(stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}))
	}
	s.write(sized(8, 64))
	// A thousand queues of these events would pass the limit on memory.
	s.await("writes", &s.served, 5000)
}

func (s *strain) watchFromTheStart() {
	behind := sized[int64](20_000, 1_000_000)
	s.write(256)
	s.await("writes", &s.served, behind)
	next := int64(2)
	s.must(workload.WatchAll(s.ctx, s.conns[0], 1, func(through int64, events []history.Event) bool {
		for _, e := range events {
			if e.Revision != next {
				s.Fatalf("got revision %d, want %d", e.Revision, next)
			}
			next++
		}
		return through < behind
	}))
}
