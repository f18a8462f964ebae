package e2e

import (
	"context"
	"errors"
	"fmt"
	"io"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func TestMovingLeadershipDoesNotRefillALease(t *testing.T) {
	ctx, c := start(t, 3)
	client := c.Client()
	sent := time.Now()
	lease := grant(t, client, 4)
	granted := time.Now()
	deletions := client.Watch(ctx, "k", clientv3.WithRev(put(t, client, "k", "v", clientv3.WithLease(lease))+1))

	var deleted time.Time
	gone := make(chan struct{})
	background(t, func(context.Context) {
		<-deletions // closed, at the latest, when the test ends
		deleted = time.Now()
		close(gone)
	})
	for moves := time.Tick(1500 * time.Millisecond); time.Since(granted) < 10*time.Second; {
		select {
		case <-gone:
			if deleted.Sub(sent) < 4*time.Second || deleted.Sub(granted) > 8*time.Second {
				t.Fatalf("a 4 s lease lasted %v", deleted.Sub(sent))
			}
			awaitCount(t, client, "k", 0)
			return
		case <-moves:
			leader := c.Leader()
			_, err := leader.Client().MoveLeader(ctx, c.Others(leader)[0].ID())
			check(t, err)
		}
	}
	t.Fatal("a 4 s lease outlived 10 s of leadership moves")
}

func TestPausedLeaderExpiresNoRenewedLease(t *testing.T) {
	_, c := start(t, 3)
	leader := c.Leader()
	client := c.Others(leader)[0].Client()
	const leases = 10
	for i := range leases {
		lease := grant(t, client, 5)
		put(t, client, fmt.Sprint("k", i), "v", clientv3.WithLease(lease))
		background(t, func(ctx context.Context) {
			for tick := time.Tick(500 * time.Millisecond); ctx.Err() == nil; <-tick {
				attempt, cancel := context.WithTimeout(ctx, time.Second)
				_, _ = client.KeepAliveOnce(attempt, lease) // fails during the election
				cancel()
			}
		})
	}

	leader.Pause()
	time.Sleep(6500 * time.Millisecond)
	leader.Resume()
	time.Sleep(2 * time.Second)

	for _, m := range c.Members {
		if got := count(t, m.Client(), "k"); got != leases {
			t.Errorf("%s has %d of %d keys", m.Name, got, leases)
		}
	}
}

// This test is not parallel, since it times the server.
func TestTenThousandLeasesDueTogetherExpireTogether(t *testing.T) {
	const leases, ttl = 10_000, 4
	ctx, m := testbed.Context(t), testbed.Start(t, testbed.Options{}).Members[0]
	client := m.Client()
	concurrently(t, 200, leases, func(i int) error {
		lease, err := pb.NewLeaseClient(client.ActiveConnection()).LeaseGrant(ctx, &pb.LeaseGrantRequest{ID: int64(i + 1), TTL: ttl})
		if err == nil {
			_, err = client.Put(ctx, fmt.Sprint("k", i), "v", clientv3.WithLease(clientv3.LeaseID(lease.ID)))
		}
		return err
	})

	// One burst of renewals lines the deadlines up.
	stream, err := pb.NewLeaseClient(m.Conn()).LeaseKeepAlive(ctx)
	check(t, err)
	background(t, func(context.Context) {
		for id := int64(1); id <= leases && stream.Send(&pb.LeaseKeepAliveRequest{ID: id}) == nil; id++ {
		}
	})
	for id := int64(1); id <= leases; id++ {
		if response, err := stream.Recv(); err != nil || response.ID != id {
			t.Fatalf("renewal %d was answered with %v, %v", id, response, err)
		}
	}
	lastDeadline := time.Now().Add(ttl * time.Second)

	awaitCount(t, client, "k", 0)
	if late := time.Since(lastDeadline); late > 3*time.Second {
		t.Errorf("the last key went %v after the last deadline", late)
	}
	if left, err := client.Leases(ctx); err != nil || len(left.Leases) != 0 {
		t.Errorf("leases left: %v, %v", left, err)
	}
}

func TestRestartingEveryMemberDoesNotRefillALease(t *testing.T) {
	ctx, c := start(t, 3)
	client := c.Client()
	const ttl, used = 1000, 3
	sent := time.Now()
	lease := grant(t, client, ttl)
	put(t, client, "k", "v", clientv3.WithLease(lease))
	testbed.Eventually(t, "the lease to age", func() error {
		life, err := client.TimeToLive(ctx, lease)
		if err == nil && life.TTL >= ttl-used {
			return fmt.Errorf("%d s are left", life.TTL)
		}
		return err
	})

	c.Kill()
	c.Start()

	for _, m := range c.Members {
		life, err := m.Client().TimeToLive(ctx, lease, clientv3.WithAttachedKeys())
		check(t, err)
		// TimeToLive may count up to half a second that the log has yet to record.
		least := ttl - int64(time.Since(sent).Seconds()) - 1
		if life.TTL > ttl-used || life.TTL < least || life.GrantedTTL != ttl || len(life.Keys) != 1 {
			t.Errorf("%s reports %d of %d s and keys %q, want one key and %d to %d s", m.Name, life.TTL, life.GrantedTTL, life.Keys, least, ttl-used)
		}
	}
}

func TestExpiryDeletesALeasesKeysInOneRevisionAndNeverEarly(t *testing.T) {
	ctx, c := start(t, 3)
	client := c.Followers()[0].Client()
	const ttl = 4
	lease := grant(t, client, ttl)
	leased := clientv3.WithLease(lease)
	written, err := client.Txn(ctx).Then(clientv3.OpPut("k/c", "", leased), clientv3.OpPut("k/a", "", leased), clientv3.OpPut("k/b", "", leased)).Commit()
	check(t, err)
	detached := put(t, client, "k/b", "no lease now")
	time.Sleep(time.Second)
	sent := time.Now()
	_, err = client.KeepAliveOnce(ctx, lease)
	check(t, err)

	events := receive(t, client.Watch(ctx, "k/", clientv3.WithPrefix(), clientv3.WithRev(detached+1)), 2)
	if lasted := time.Since(sent); lasted < ttl*time.Second {
		t.Errorf("the lease lasted %v after its renewal", lasted)
	}
	requireEvents(t, events, fmt.Sprint("DELETE k/a= @", written.Header.Revision+2), fmt.Sprint("DELETE k/c= @", written.Header.Revision+2))

	for _, m := range c.Members {
		client := m.Client()
		if life, err := client.TimeToLive(ctx, lease); err != nil || life.TTL != -1 {
			t.Errorf("%s: TimeToLive gives %v, %v", m.Name, life, err)
		}
		if _, err := client.KeepAliveOnce(ctx, lease); !errors.Is(err, rpctypes.ErrLeaseNotFound) {
			t.Errorf("%s: KeepAlive gives %v", m.Name, err)
		}
	}
}

func TestLeaseThatFallsDueWithoutAQuorumExpiresOnceItReturns(t *testing.T) {
	_, c := start(t, 3)
	leader := c.Leader()
	client := leader.Client()
	put(t, client, "k", "v", clientv3.WithLease(grant(t, client, 3)))
	for _, m := range c.Others(leader) {
		m.Pause()
	}
	time.Sleep(4 * time.Second)
	for _, m := range c.Others(leader) {
		m.Resume()
	}
	leader.WaitReady()
	awaitCount(t, client, "k", 0)
}

func TestHalfClosedKeepAliveStreamAnswersEverythingInOrder(t *testing.T) {
	ctx, c := start(t, 1)
	live := int64(grant(t, c.Client(), 600))
	stream, err := pb.NewLeaseClient(c.Members[0].Conn()).LeaseKeepAlive(ctx)
	check(t, err)
	ttls := map[int64]int64{live: 600, live + 1: 0}
	ids := []int64{live, live + 1, live, live, live + 1}
	for _, id := range ids {
		check(t, stream.Send(&pb.LeaseKeepAliveRequest{ID: id}))
	}
	check(t, stream.CloseSend())

	for _, id := range ids {
		if response, err := stream.Recv(); err != nil || response.ID != id || response.TTL != ttls[id] {
			t.Fatalf("got %v, %v, want ID %d with TTL %d", response, err, id, ttls[id])
		}
	}
	if _, err := stream.Recv(); !errors.Is(err, io.EOF) {
		t.Fatalf("the stream ended with %v", err)
	}
}
