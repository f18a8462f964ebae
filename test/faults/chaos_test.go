package faults_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/testing/history"
	"github.com/tenure-db/tenure/internal/testing/testbed"
)

var chaosTime = flag.Duration("chaos", 0, "how long to keep injecting faults; each kind is injected at least once")

func TestHistoryIsCleanThroughFaults(t *testing.T) {
	for _, size := range []int{3, 5} {
		t.Run(fmt.Sprint(size, " members"), func(t *testing.T) {
			t.Parallel()
			c := testbed.Start(t, testbed.Options{Size: size, Proxy: true, Flags: []string{
				"--heartbeat-interval=50", "--election-timeout=500", "--snapshot-count=50", "--snapshot-catchup-entries=10",
			}})
			w := startWorkload(t, c)
			faults, injected := faultsOf(t, c, w), 0
			for ; injected < len(faults) || w.now() < *chaosTime; injected++ {
				victim := c.Members[rand.N(size)]
				if rand.N(2) == 0 {
					victim = c.Leader()
				}
				faults[injected%len(faults)](victim)
				target := w.answers.Load() + 100
				testbed.Eventually(t, "service to resume", func() error { return lacking("answers", w.answers.Load(), target) })
			}
			w.stop()
			w.check(t, c)
			t.Logf("%d faults, %d answered operations, %d leases, %d watch responses", injected, w.answers.Load(), len(w.promised), len(w.batches))
		})
	}
}

func lacking(what string, got, want int64) error {
	if got < want {
		return fmt.Errorf("%d %s of %d", got, what, want)
	}
	return nil
}

func faultsOf(t *testing.T, c *testbed.Cluster, w *workload) []func(*testbed.Member) {
	lasting := func(begin, end func()) {
		begin()
		time.Sleep(300*time.Millisecond + rand.N(2*time.Second))
		end()
	}
	return []func(*testbed.Member){
		func(m *testbed.Member) { lasting(m.Kill, m.Start) },
		func(m *testbed.Member) { lasting(m.Pause, m.Resume) },
		func(m *testbed.Member) { lasting(func() { c.Isolate(m) }, c.Heal) },
		func(m *testbed.Member) { lasting(func() { c.Cut(m, c.Others(m)[0]) }, c.Heal) },
		func(m *testbed.Member) {
			other := c.Others(m)[0]
			lasting(func() { m.Kill(); other.Pause() }, func() { other.Resume(); m.Start() })
		},
		func(*testbed.Member) { lasting(c.Kill, c.Start) },
		func(m *testbed.Member) {
			replace(t, c, m)
			w.use(c)
		},
	}
}

// replace swaps a member for a new one. A change whose answer was lost may have
// happened all the same, so each step goes by the member list.
func replace(t *testing.T, c *testbed.Cluster, old *testbed.Member) {
	id, size := old.ID(), len(c.Members)
	c.Forget(old)
	client := testbed.Connect(t, c.ClientConfig(c.Endpoints()...))
	defer client.Close()
	changeUntil := func(members int, change func() error) {
		testbed.Eventually(t, "the membership to change", func() error {
			list, err := client.MemberList(testbed.Context(t))
			if err != nil || len(list.Members) == members {
				return err
			}
			return change()
		})
	}
	changeUntil(size-1, func() error { _, err := client.MemberRemove(testbed.Context(t), id); return err })
	fresh := c.NewMember()
	changeUntil(size, func() error { _, err := client.MemberAdd(testbed.Context(t), []string{fresh.PeerURL}); return err })
	fresh.Start()
}

func (w *workload) check(t *testing.T, c *testbed.Cluster) {
	var final int64
	testbed.Eventually(t, "every lease to expire", func() error {
		leases, err := pb.NewLeaseClient(w.anyMember()).LeaseLeases(testbed.Context(t), &pb.LeaseLeasesRequest{})
		if final = leases.GetHeader().GetRevision(); len(leases.GetLeases()) > 0 {
			return fmt.Errorf("%d are left", len(leases.Leases))
		}
		return err
	})
	var log history.Log
	err := watchAll(testbed.Context(t), w.anyMember(), 1, func(through int64, events []history.Event) bool {
		log = append(log, events...)
		return through < final
	})
	if err != nil {
		t.Fatal(err)
	}
	if err := log.Check(w.ops); err != nil {
		t.Error(err)
	}
	for _, b := range w.batches {
		if err := log.CheckWatch("", b.after, b.through, b.events); err != nil {
			t.Fatal(err)
		}
	}
	for key, gone := range w.gone {
		if gone < w.promised[key] {
			t.Errorf("%s was seen deleted at %v, and was promised until %v", key, gone, w.promised[key])
		}
	}
	if len(w.gone) == 0 {
		t.Error("no watcher saw a lease expire")
	}

	hashes := map[uint32][]string{}
	for _, m := range c.Members {
		testbed.Eventually(t, m.Name+" to catch up", func() error {
			held, err := m.Client().Get(testbed.Context(t), "held/", clientv3.WithPrefix())
			if err != nil {
				return err
			}
			if held.Count > 0 {
				t.Errorf("%s has %d keys that outlived their leases", m.Name, held.Count)
			}
			hash, err := m.Client().HashKV(testbed.Context(t), m.ClientURL, final)
			if err == nil {
				hashes[hash.Hash] = append(hashes[hash.Hash], m.Name)
			}
			return err
		})
	}
	if len(hashes) != 1 {
		t.Errorf("the members differ: %v", hashes)
	}
}
