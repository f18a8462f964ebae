package e2e

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/tenure-db/tenure/internal/api/lockpb"
)

func newSession(t *testing.T, client *clientv3.Client) *concurrency.Session {
	t.Helper()
	session, err := concurrency.NewSession(client)
	check(t, err)
	t.Cleanup(session.Orphan)
	return session
}

// async starts a call that blocks, and returns where its error will arrive.
func async(t *testing.T, call func(context.Context) error) <-chan error {
	result := make(chan error, 1)
	background(t, func(ctx context.Context) { result <- call(ctx) })
	return result
}

func TestLockServiceAndGoMutexExcludeEachOther(t *testing.T) {
	ctx, c := start(t, 3, steady)
	clients := memberClients(c)
	var holders atomic.Int32
	hold := func(client *clientv3.Client) error {
		defer holders.Add(-1)
		if holders.Add(1) != 1 {
			return errors.New("the lock has two holders")
		}
		_, err := client.Put(ctx, "guarded", "v")
		return err
	}

	concurrently(t, 6, 60, func(i int) error {
		client := clients[i%3]
		session, err := concurrency.NewSession(client, concurrency.WithContext(ctx))
		if err != nil {
			return err
		}
		defer session.Orphan()
		if i%2 == 0 {
			mutex := concurrency.NewMutex(session, "lock")
			if err := mutex.Lock(ctx); err != nil {
				return err
			}
			if err := hold(client); err != nil {
				return err
			}
			return mutex.Unlock(ctx)
		}
		service := lockpb.NewLockClient(client.ActiveConnection())
		held, err := service.Lock(ctx, &lockpb.LockRequest{Name: []byte("lock"), Lease: int64(session.Lease())})
		if err != nil {
			return err
		}
		if err := hold(client); err != nil {
			return err
		}
		_, err = service.Unlock(ctx, &lockpb.UnlockRequest{Key: held.Key})
		return err
	})
	if left := count(t, clients[0], "lock/"); left != 0 {
		t.Fatalf("%d lock keys are left", left)
	}
}

func TestWaiterWhoseLeaseEndedDoesNotSucceed(t *testing.T) {
	ctx, c := start(t, 1)
	client, web := c.Client(), c.HTTP()
	for _, path := range []string{"/v3/lock/lock", "/v3/election/campaign"} {
		acquire := func(lease clientv3.LeaseID) error {
			body := fmt.Sprintf(`{"name": "bmFtZQ==", "lease": "%d"}`, lease)
			response, err := web.Post(c.Members[0].ClientURL+path, "application/x-www-form-urlencoded", strings.NewReader(body))
			if err != nil {
				t.Errorf("%s got no answer: %v", path, err)
				return err
			}
			if response.StatusCode != http.StatusOK {
				err = fmt.Errorf("%s: %s", path, response.Status)
			}
			_ = response.Body.Close()
			return err
		}
		holder, waiter := grant(t, client, 600), grant(t, client, 600)
		check(t, acquire(holder))
		waited := async(t, func(context.Context) error { return acquire(waiter) })
		awaitCount(t, client, "name/", 2)

		for _, lease := range []clientv3.LeaseID{waiter, holder} {
			_, err := client.Revoke(ctx, lease)
			check(t, err)
		}
		if err := <-waited; err == nil {
			t.Errorf("%s succeeded for a revoked lease", path)
		}
	}
}

func TestWaiterThatGivesUpLeavesTheQueue(t *testing.T) {
	ctx, c := start(t, 1)
	client := c.Client()
	check(t, concurrency.NewMutex(newSession(t, client), "lock").Lock(ctx))
	request := &lockpb.LockRequest{Name: []byte("lock"), Lease: int64(grant(t, client, 600))}
	giveUp := background(t, func(ctx context.Context) {
		if _, err := lockpb.NewLockClient(client.ActiveConnection()).Lock(ctx, request); err == nil {
			t.Error("acquired a lock that is held")
		}
	})
	awaitCount(t, client, "lock/", 2)
	giveUp()
	awaitCount(t, client, "lock/", 1)
}

func TestElectionServiceAndGoElectionShareOneQueue(t *testing.T) {
	ctx, c := start(t, 1)
	client, name := c.Client(), []byte("office")
	service := lockpb.NewElectionClient(c.Members[0].Conn())
	library := concurrency.NewElection(newSession(t, client), "office")
	if leader, err := service.Leader(ctx, &lockpb.LeaderRequest{Name: name}); err == nil || !strings.Contains(err.Error(), "election: no leader") {
		t.Fatalf("before any campaign, got %v, %v", leader, err)
	}

	first, err := service.Campaign(ctx, &lockpb.CampaignRequest{Name: name, Lease: int64(grant(t, client, 600)), Value: []byte("service")})
	check(t, err)
	observer, err := service.Observe(ctx, &lockpb.LeaderRequest{Name: name})
	check(t, err)
	requireLeader := func(want string) {
		t.Helper()
		observed, err := observer.Recv()
		check(t, err)
		byService, err := service.Leader(ctx, &lockpb.LeaderRequest{Name: name})
		check(t, err)
		byLibrary, err := library.Leader(ctx)
		check(t, err)
		if string(observed.Kv.Value) != want || string(byService.Kv.Value) != want || string(byLibrary.Kvs[0].Value) != want {
			t.Fatalf("want %q to lead, but Observe has %v, Leader %v and the library %v", want, observed.Kv, byService.Kv, byLibrary.Kvs)
		}
	}
	requireLeader("service")

	elected := async(t, func(ctx context.Context) error { return library.Campaign(ctx, "library") })
	awaitCount(t, client, "office/", 2)
	_, err = service.Proclaim(ctx, &lockpb.ProclaimRequest{Leader: first.Leader, Value: []byte("still service")})
	check(t, err)
	requireLeader("still service")

	_, err = service.Resign(ctx, &lockpb.ResignRequest{Leader: first.Leader})
	check(t, err)
	check(t, <-elected)
	requireLeader("library")
	_, err = service.Proclaim(ctx, &lockpb.ProclaimRequest{Leader: first.Leader, Value: []byte("usurper")})
	if err == nil || !strings.Contains(err.Error(), "election: not leader") {
		t.Fatalf("proclaiming after resigning gave %v", err)
	}
}
