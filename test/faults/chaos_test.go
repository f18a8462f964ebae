// Package faults_test puts real processes through faults and overload.
package faults_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/tenure-db/tenure/internal/testing/testbed"
	"github.com/tenure-db/tenure/test/workload"
)

var chaosTime = flag.Duration("chaos", 0, "how long to keep injecting faults; each kind is injected at least once")

func TestHistoryIsCleanThroughFaults(t *testing.T) {
	for _, size := range []int{3, 5} {
		t.Run(fmt.Sprint(size, " members"), func(t *testing.T) {
			t.Parallel()
			c := testbed.Start(t, testbed.Options{Size: size, Proxy: true, Flags: []string{
				"--heartbeat-interval=50", "--election-timeout=500", "--snapshot-count=50", "--snapshot-catchup-entries=10",
			}})
			w := workload.Start(t, c)
			began := time.Now()
			faults, injected := faultsOf(t, c, w), 0
			for ; injected < len(faults) || time.Since(began) < *chaosTime; injected++ {
				victim := c.Members[rand.N(size)]
				if rand.N(2) == 0 {
					victim = c.Leader()
				}
				faults[injected%len(faults)](victim)
				w.AwaitService(t)
			}
			t.Logf("%d faults", injected)
			w.Check(t, c)
		})
	}
}

func lacking(what string, got, want int64) error {
	if got < want {
		return fmt.Errorf("%d %s of %d", got, what, want)
	}
	return nil
}

func faultsOf(t *testing.T, c *testbed.Cluster, w *workload.Workload) []func(*testbed.Member) {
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
			w.Use(c)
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
