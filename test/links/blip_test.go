package links_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func startBehindRelays(t *testing.T, flags ...string) (*testbed.Cluster, map[*testbed.Member]*relay) {
	c := layOut(t, testbed.Options{Flags: flags})
	relays := map[*testbed.Member]*relay{}
	for _, m := range c.Members {
		relays[m] = behindRelay(t, m)
	}
	c.Start()
	return c, relays
}

// awaitLinks waits until every member is connected to every other.
func awaitLinks(t *testing.T, c *testbed.Cluster) {
	t.Helper()
	testbed.Eventually(t, "every link", func() error {
		for _, m := range c.Members {
			if up := m.Metric("etcd_network_active_peers"); int(up) != len(c.Members)-1 {
				return fmt.Errorf("%s has %v", m.Name, up)
			}
		}
		return nil
	})
}

// wantNoElection restarts the relays, which stay away for the given time.
func wantNoElection(t *testing.T, c *testbed.Cluster, away time.Duration, relays ...*relay) {
	t.Helper()
	awaitLinks(t, c)
	before := c.Leader().Status().RaftTerm
	for _, r := range relays {
		r.stop()
	}
	time.Sleep(away)
	for _, r := range relays {
		r.start()
	}
	awaitLinks(t, c)
	wantService(t, c.Members...)
	if after := c.Leader().Status().RaftTerm; after != before {
		t.Errorf("the term went from %d to %d", before, after)
	}
}

func TestRestartOfTheLeadersProxyCausesNoElection(t *testing.T) {
	c, relays := startBehindRelays(t, patient...)
	// The leader's own streams show that it lives, however long this takes.
	wantNoElection(t, c, 400*time.Millisecond, relays[c.Leader()])
}

func TestRestartOfEveryProxyWithin100msCausesNoElection(t *testing.T) {
	if !*timed {
		t.Skip("needs -timed")
	}
	c, relays := startBehindRelays(t)
	for range 10 {
		wantNoElection(t, c, 100*time.Millisecond, relays[c.Members[0]], relays[c.Members[1]], relays[c.Members[2]])
		time.Sleep(time.Second)
	}
}

func TestDeadLeaderIsReplacedWithoutAnElectionTimeout(t *testing.T) {
	inParallel(t)
	rounds, limit, flags := 1, 4*time.Second, patient
	if *timed {
		rounds, limit, flags = 9, 300*time.Millisecond, nil
	}
	for name, start := range map[string]func(*testing.T) *testbed.Cluster{
		"direct": func(t *testing.T) *testbed.Cluster {
			c := layOut(t, testbed.Options{Flags: flags})
			c.Start()
			return c
		},
		"behind proxies": func(t *testing.T) *testbed.Cluster {
			c, _ := startBehindRelays(t, flags...)
			return c
		},
	} {
		t.Run(name, func(t *testing.T) {
			c := start(t)
			var times []time.Duration
			for range rounds {
				times = append(times, failOver(t, c, limit))
				c.Start()
			}
			t.Logf("from SIGKILL to a read: median %v, longest %v", percentile(times, 0.5), percentile(times, 1))
		})
	}
}

// failOver kills the leader, and returns how long a linearizable read then takes.
func failOver(t *testing.T, c *testbed.Cluster, limit time.Duration) time.Duration {
	awaitLinks(t, c)
	leader := c.Leader()
	client := c.Others(leader)[0].Client()
	_, err := client.Get(testbed.Context(t), "k")
	check(t, err)

	killed := time.Now()
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	defer cancel()
	leader.Kill()
	_, err = client.Get(ctx, "k")
	check(t, err)
	return time.Since(killed)
}
