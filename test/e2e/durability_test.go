package e2e

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// ledger records the writes that a cluster has acknowledged.
type ledger struct {
	t         *testing.T
	mu        sync.Mutex
	revisions map[string]int64
}

// keepWriting writes new keys from several goroutines until the test ends or stop is called.
func keepWriting(t *testing.T, client *clientv3.Client, writers int) (l *ledger, stop func()) {
	l = &ledger{t: t, revisions: map[string]int64{}}
	return l, background(t, func(ctx context.Context) {
		var group sync.WaitGroup
		for range writers {
			group.Go(func() {
				for ctx.Err() == nil {
					l.write(ctx, client)
					time.Sleep(2 * time.Millisecond) // leaves some CPU for the other tests
				}
			})
		}
		group.Wait()
	})
}

func (l *ledger) write(ctx context.Context, client *clientv3.Client) {
	key := "ledger/" + rand.Text()
	if response, err := client.Put(ctx, key, key); err == nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.revisions[key] = response.Header.Revision
	}
}

func (l *ledger) acknowledged() map[string]int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return maps.Clone(l.revisions)
}

func (l *ledger) awaitMore(writes int) {
	l.t.Helper()
	target := len(l.acknowledged()) + writes
	testbed.Eventually(l.t, "more acknowledged writes", func() error {
		if got := len(l.acknowledged()); got < target {
			return fmt.Errorf("%d of %d", got, target)
		}
		return nil
	})
}

// requireOn checks that a member has every acknowledged key, at the revision its writer was told.
func (l *ledger) requireOn(m *testbed.Member) {
	l.t.Helper()
	missing := l.acknowledged()
	for _, kv := range get(l.t, m.Client(), "ledger/", clientv3.WithPrefix()).Kvs {
		if missing[string(kv.Key)] == kv.ModRevision && string(kv.Value) == string(kv.Key) {
			delete(missing, string(kv.Key))
		}
	}
	if len(missing) != 0 {
		l.t.Fatalf("%s lost or changed %d acknowledged writes: %.500s", m.Name, len(missing), fmt.Sprint(missing))
	}
}

func TestAcknowledgedWritesSurviveSIGKILLOfEveryMember(t *testing.T) {
	for _, size := range []int{1, 3} {
		t.Run(fmt.Sprint("members=", size), func(t *testing.T) {
			_, c := start(t, size, "--snapshot-count=100")
			writes, _ := keepWriting(t, c.Client(), 16)
			for range 3 {
				writes.awaitMore(300)
				c.Kill()
				c.Start()
				for _, m := range c.Members {
					writes.requireOn(m)
				}
			}
			requireEqualMembers(t, c.Members...)
		})
	}
}

func TestWatchMissesNothingWhileLeadersAreKilled(t *testing.T) {
	ctx, c := start(t, 3)
	watch := c.Client().Watch(ctx, "ledger/", clientv3.WithPrefix(), clientv3.WithRev(1))
	writes, stop := keepWriting(t, c.Client(), 4)
	for range 3 {
		writes.awaitMore(50)
		leader := c.Leader()
		leader.Kill()
		writes.awaitMore(50)
		leader.Start()
	}
	stop()

	for _, m := range c.Members {
		writes.requireOn(m)
	}
	requireEqualMembers(t, c.Members...)
	requireConsecutive(t, receive(t, watch, int(count(t, c.Client(), "ledger/"))), 2)
}

func TestFiveMembersServeWithTwoDownButNotThree(t *testing.T) {
	ctx, c := start(t, 5)
	leader := c.Leader()
	followers := c.Others(leader)
	leader.Kill()
	followers[0].Kill()
	client := followers[3].Client()
	putEventually(t, client, "k", "with three")

	followers[1].Kill()
	requireUnavailable(ctx, t, client)
	if got := get(t, client, "k", clientv3.WithSerializable()); got.Count != 1 {
		t.Fatalf("a serializable read without a quorum gave %v", got)
	}

	c.Start()
	putEventually(t, leader.Client(), "k", "with five")
	requireEqualMembers(t, c.Members...)
}

// requireUnavailable checks that a member without a quorum answers no write or linearizable read.
func requireUnavailable(ctx context.Context, t *testing.T, client *clientv3.Client) {
	t.Helper()
	concurrently(t, 2, 2, func(i int) error {
		ctx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		if _, err := client.Do(ctx, []clientv3.Op{clientv3.OpGet("k"), clientv3.OpPut("unacknowledged", "v")}[i]); err == nil {
			return errors.New("a request succeeded without a quorum")
		}
		return nil
	})
}

func TestIsolatedLeaderAnswersNothingAndDropsWhatItAloneLogged(t *testing.T) {
	ctx, c := startWith(t, testbed.Options{Size: 3, Proxy: true})
	old := c.Leader()
	client := old.Client()
	put(t, client, "k", "old")
	c.Isolate(old)
	requireUnavailable(ctx, t, client)
	put(t, c.Leader(c.Others(old)...).Client(), "k", "new")

	c.Heal()
	old.WaitReady()
	if got := get(t, client, "k"); string(got.Kvs[0].Value) != "new" {
		t.Fatalf("the old leader reads %v", got.Kvs)
	}
	requireEqualMembers(t, c.Members...)
}

func TestLaggingMemberCatchesUpBySnapshotWithLeasesAndWatchers(t *testing.T) {
	ctx, c := startWith(t, testbed.Options{Size: 3, Proxy: true, Flags: []string{"--snapshot-count=20", "--snapshot-catchup-entries=10"}})
	leader := c.Leader()
	lagging, client := c.Others(leader)[0], leader.Client()
	revoked := grant(t, client, 600)
	before := put(t, client, "revoked", "v", clientv3.WithLease(revoked))
	awaitCount(t, lagging.Client(), "revoked", 1)
	watch := lagging.Client().Watch(ctx, "", clientv3.WithPrefix(), clientv3.WithRev(before+1), clientv3.WithCreatedNotify())
	<-watch

	c.Isolate(lagging)
	_, err := client.Revoke(ctx, revoked)
	check(t, err)
	granted := grant(t, client, 600)
	last := put(t, client, "granted", "v", clientv3.WithLease(granted))
	for i := range 400 {
		last = put(t, client, fmt.Sprint("k", i%100), noise(8<<10))
	}
	// A leader keeps the log for a follower until it has been silent for an
	// election timeout, which the writes may not have taken.
	testbed.Eventually(t, "the others to truncate their logs", func() error {
		return testbed.LogsWithin(c.Others(lagging), 200)
	})
	c.Heal()

	requireConsecutive(t, receive(t, watch, int(last-before)), before+1)
	if installed := lagging.Metric("etcd_network_snapshot_receive_success"); installed == 0 {
		t.Fatal("the member caught up without a snapshot")
	}
	lagging.Restart()
	requireEqualMembers(t, c.Members...)
	client = lagging.Client()
	if leases, err := client.Leases(ctx); err != nil || len(leases.Leases) != 1 || leases.Leases[0].ID != granted {
		t.Fatalf("got %v, %v, want only lease %d", leases, err, granted)
	}
	_, err = client.Revoke(ctx, granted)
	check(t, err)
	awaitCount(t, client, "granted", 0)
}
