package move_test

import (
	"context"
	"flag"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"

	"github.com/tenure-db/tenure/internal/testing/history"
	"github.com/tenure-db/tenure/internal/testing/testbed"
	"github.com/tenure-db/tenure/test/workload"
)

var phaseTime = flag.Duration("figures", 0, "measure each phase of a move under load for this long")

const (
	writesPerSecond = 1000
	leaseCount      = 20_000
	// Each lease is renewed three times in its TTL.
	leaseSeconds      = 60
	renewalsPerSecond = 3 * leaseCount / leaseSeconds
)

// timings are the durations of one kind of thing in one phase.
type timings struct {
	mu     sync.Mutex
	all    []time.Duration
	failed []error
}

func (m *timings) add(d time.Duration, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err != nil {
		m.failed = append(m.failed, err)
	} else {
		m.all = append(m.all, d)
	}
}

func (m *timings) percentile(p int) time.Duration {
	slices.Sort(m.all)
	return m.all[(len(m.all)-1)*p/100].Round(100 * time.Microsecond)
}

func (m *timings) String() string {
	return fmt.Sprintf("%d, median %v, p99 %v, longest %v, %d failed", len(m.all), m.percentile(50), m.percentile(99), m.percentile(100), len(m.failed))
}

// pace makes calls at a fixed rate until ctx ends, whether or not earlier ones have
// been answered. Each is timed from when it was due.
func pace(ctx context.Context, perSecond int, m *timings, call func(i int) error) {
	var calls sync.WaitGroup
	defer calls.Wait()
	began := time.Now()
	for i := 0; ctx.Err() == nil; i++ {
		due := began.Add(time.Duration(i) * time.Second / time.Duration(perSecond))
		time.Sleep(time.Until(due))
		calls.Go(func() {
			err := call(i)
			m.add(time.Since(due), err)
		})
	}
}

// loadedMove is the two clusters of the figures. Tenure is nil until it follows.
type loadedMove struct {
	t            *testing.T
	etcd, tenure *testbed.Cluster
	// renewed counts the renewals of earlier phases, so that each lease has its turn.
	renewed int
}

type phase struct{ writes, reads, renewals, lags timings }

func connsTo(c *testbed.Cluster) (conns []*grpc.ClientConn) {
	for _, m := range c.Members {
		conns = append(conns, m.Conn())
	}
	return conns
}

func (l *loadedMove) etcdCPU() (seconds float64) {
	for _, m := range l.etcd.Members {
		seconds += m.Metric("process_cpu_seconds_total")
	}
	return seconds
}

// renewer sends renewals on one stream, and reads the answers in the same order.
func renewer(t *testing.T, ctx context.Context, conn *grpc.ClientConn) (renew func(id int64) error) {
	stream := got(pb.NewLeaseClient(conn).LeaseKeepAlive(ctx))(t)
	var sending sync.Mutex
	last := make(chan struct{})
	close(last)
	return func(id int64) error {
		done := make(chan struct{})
		defer close(done)
		sending.Lock()
		previous := last
		last = done
		_ = stream.Send(&pb.LeaseKeepAliveRequest{ID: id}) // Recv has the cause.
		sending.Unlock()
		<-previous
		r, err := stream.Recv()
		if err == nil && r.TTL != leaseSeconds {
			return fmt.Errorf("the lease %d was renewed for %d s", id, r.TTL)
		}
		return err
	}
}

// arrivals notes when a watcher on a member sees each revision, until ctx ends.
func arrivals(ctx context.Context, m *testbed.Member, running *sync.WaitGroup) map[int64]time.Time {
	seen := map[int64]time.Time{}
	conn := m.Conn()
	running.Go(func() {
		_ = workload.WatchAll(ctx, conn, 0, func(_ int64, events []history.Event) bool {
			for _, e := range events {
				seen[e.Revision] = time.Now()
			}
			return true
		})
	})
	return seen
}

// measure loads a cluster for as long as meanwhile takes.
func (l *loadedMove) measure(name string, c *testbed.Cluster, meanwhile func()) *phase {
	t := l.t
	calls, endCalls := context.WithCancel(t.Context())
	defer endCalls()
	conns := connsTo(c)
	var renewers []func(int64) error
	for _, conn := range conns {
		renewers = append(renewers, renewer(t, calls, conn))
	}
	var watchers, load sync.WaitGroup
	onEtcd := arrivals(calls, l.etcd.Leader(), &watchers)
	var onTenure map[int64]time.Time
	if l.tenure != nil {
		onTenure = arrivals(calls, l.tenure.Followers()[0], &watchers)
	}

	p := new(phase)
	cpu := l.etcdCPU()
	began := time.Now()
	loading, endLoad := context.WithCancel(calls)
	value := make([]byte, 256)
	kv := func(i int) pb.KVClient { return pb.NewKVClient(conns[i%len(conns)]) }
	key := func(i int) []byte { return fmt.Append(nil, "written/", i%10_000) }
	load.Go(func() {
		pace(loading, writesPerSecond, &p.writes, func(i int) error {
			_, err := kv(i).Put(calls, &pb.PutRequest{Key: key(i), Value: value})
			return err
		})
	})
	load.Go(func() {
		pace(loading, writesPerSecond/10, &p.reads, func(i int) error {
			_, err := kv(i).Range(calls, &pb.RangeRequest{Key: key(i)})
			return err
		})
	})
	load.Go(func() {
		pace(loading, renewalsPerSecond, &p.renewals, func(i int) error {
			return renewers[i%len(renewers)](int64((l.renewed+i)%leaseCount + 1))
		})
	})
	meanwhile()
	endLoad()
	load.Wait()
	cores := (l.etcdCPU() - cpu) / time.Since(began).Seconds()
	l.renewed += len(p.renewals.all)
	time.Sleep(500 * time.Millisecond) // The last revisions count too.
	endCalls()
	watchers.Wait()

	t.Logf("%s: etcd took %.2f cores\n  writes: %v\n  reads: %v\n  renewals: %v", name, cores, &p.writes, &p.reads, &p.renewals)
	for revision, there := range onEtcd {
		if here, ok := onTenure[revision]; ok {
			p.lags.add(here.Sub(there), nil)
		}
	}
	if len(p.lags.all) > 0 {
		t.Logf("  lag: %v", &p.lags)
	}
	if failed := slices.Concat(p.writes.failed, p.reads.failed, p.renewals.failed); len(failed) > 0 {
		t.Errorf("%d requests failed, the first with: %v", len(failed), failed[0])
	}
	return p
}

func TestFiguresOfAMoveUnderLoad(t *testing.T) {
	if *phaseTime == 0 {
		t.Skip("needs -figures")
	}
	l := &loadedMove{t: t, etcd: startEtcd(t, 3)}
	conn := l.etcd.Leader().Conn()
	var grants errgroup.Group
	grants.SetLimit(256)
	for id := int64(1); id <= leaseCount; id++ {
		grants.Go(func() error {
			_, err := pb.NewLeaseClient(conn).LeaseGrant(t.Context(), &pb.LeaseGrantRequest{ID: id, TTL: leaseSeconds})
			if err == nil {
				_, err = pb.NewKVClient(conn).Put(t.Context(), &pb.PutRequest{Key: fmt.Append(nil, "leased/", id), Lease: id})
			}
			return err
		})
	}
	check(t, grants.Wait())

	wait := func() { time.Sleep(*phaseTime) }
	l.measure("etcd alone", l.etcd, wait)
	tenure := l.etcd.NewFollower(3)
	l.measure("the first load", l.etcd, tenure.Start)
	l.tenure = tenure
	direct := l.measure("followed, with the clients on etcd", l.etcd, wait)
	passed := l.measure("followed, with the clients on Tenure", tenure, wait)
	cutover := l.measure("the cutover", tenure, func() {
		time.Sleep(time.Second)
		tenure.MustMove("cutover", "--ignore-stragglers")
		wantText(t, tenure.MustMove("status"), "agree at revision")
		time.Sleep(time.Second)
	})
	l.measure("on Tenure, guarding", tenure, wait)

	if lag := max(direct.lags.percentile(99), passed.lags.percentile(99)); lag >= 100*time.Millisecond {
		t.Errorf("the lag is %v at p99", lag)
	}
	if longest := max(cutover.writes.percentile(100), cutover.reads.percentile(100), cutover.renewals.percentile(100)); longest > 500*time.Millisecond {
		t.Errorf("a request took %v in the cutover", longest)
	}
}
