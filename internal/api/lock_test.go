package api

import (
	"context"
	"fmt"
	"sync"
	"syscall"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/api/lock"
	"github.com/tenure-db/tenure/internal/api/lockpb"
)

var queueName = []byte("name")

func (s *served) awaitKeys(n int) {
	s.t.Helper()
	s.await(fmt.Sprint("there are ", n, " keys"), func() bool { return s.api.node.View().KV.Len() == n })
}

// queueUp starts a call that joins the queue, and returns where its error will go.
func queueUp[Request, Response, Option any](ctx context.Context, s *served, call func(context.Context, Request, ...Option) (Response, error), r Request) <-chan error {
	keys, result := s.api.node.View().KV.Len(), make(chan error, 1)
	go func() {
		_, err := call(ctx, r)
		result <- err
	}()
	s.awaitKeys(keys + 1)
	return result
}

func TestLockPassesInOrderToCallersThatAreStillThere(t *testing.T) {
	s := serve(t, Options{})
	first, doomed, third := s.lease(), s.lease(), s.lease()
	held := must(s.Lock(s.ctx, &lockpb.LockRequest{Name: queueName, Lease: first}))
	if again := must(s.Lock(s.ctx, &lockpb.LockRequest{Name: queueName, Lease: first})); string(again.Key) != fmt.Sprintf("name/%x", first) {
		t.Fatalf("key is %q", again.Key)
	}
	impatient, giveUp := context.WithCancel(s.ctx)
	expired := queueUp(s.ctx, s, s.Lock, &lockpb.LockRequest{Name: queueName, Lease: doomed})
	queueUp(impatient, s, s.Lock, &lockpb.LockRequest{Name: queueName, Lease: s.lease()})
	next := queueUp(s.ctx, s, s.Lock, &lockpb.LockRequest{Name: queueName, Lease: third})
	last := queueUp(s.ctx, s, s.Lock, &lockpb.LockRequest{Name: queueName})

	must(s.LeaseRevoke(s.ctx, &pb.LeaseRevokeRequest{ID: doomed}))
	s.wantError(<-expired, lock.ErrSessionExpired)
	giveUp()
	s.awaitKeys(3)
	if len(next)+len(last) > 0 {
		t.Fatal("a waiter returned while the lock was held")
	}
	must(s.Unlock(s.ctx, &lockpb.UnlockRequest{Key: held.Key}))
	s.wantError(<-next, nil)
	must(s.LeaseRevoke(s.ctx, &pb.LeaseRevokeRequest{ID: third}))
	s.wantError(<-last, nil)
}

func TestObserverFollowsLeadersAndADeposedOneCannotProclaim(t *testing.T) {
	s := serve(t, Options{})
	_, err := s.Leader(s.ctx, &lockpb.LeaderRequest{Name: queueName})
	s.wantError(err, lock.ErrNoneElected)
	observer := must(s.Observe(s.ctx, &lockpb.LeaderRequest{Name: queueName}))
	observe := func(want string) {
		t.Helper()
		if got := must(observer.Recv()).Kv.Value; string(got) != want {
			t.Fatalf("observed %q, want %q", got, want)
		}
	}
	a := must(s.Campaign(s.ctx, &lockpb.CampaignRequest{Name: queueName, Lease: s.lease(), Value: []byte("a")})).Leader
	observe("a")
	doomed := s.lease()
	expired := queueUp(s.ctx, s, s.Campaign, &lockpb.CampaignRequest{Name: queueName, Lease: doomed, Value: []byte("doomed")})
	b := queueUp(s.ctx, s, s.Campaign, &lockpb.CampaignRequest{Name: queueName, Lease: s.lease(), Value: []byte("b")})
	must(s.Proclaim(s.ctx, &lockpb.ProclaimRequest{Leader: a, Value: []byte("a again")}))
	observe("a again")

	must(s.LeaseRevoke(s.ctx, &pb.LeaseRevokeRequest{ID: doomed}))
	must(s.Resign(s.ctx, &lockpb.ResignRequest{Leader: a}))
	s.wantError(<-expired, lock.ErrNotElected)
	s.wantError(<-b, nil)
	observe("b")
	_, err = s.Proclaim(s.ctx, &lockpb.ProclaimRequest{Leader: a})
	s.wantError(err, lock.ErrNotElected)
	_, err = s.Resign(s.ctx, &lockpb.ResignRequest{})
	s.wantError(err, lock.ErrNoLeaderKey)
}

// BenchmarkLockWaiters gives the CPU time that each waiter takes to join a lock
// and to be given it, which must not grow with their number.
func BenchmarkLockWaiters(b *testing.B) {
	cpu := func() time.Duration {
		var usage syscall.Rusage
		_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	for _, waiters := range []int{500, 2000, 5000} {
		b.Run(fmt.Sprint(waiters), func(b *testing.B) {
			s := start(b, Options{})
			var joining, passing time.Duration
			for b.Loop() {
				held := must(s.Lock(s.ctx, &lockpb.LockRequest{Name: queueName}))
				before := cpu()
				var callers sync.WaitGroup
				for i := range waiters {
					callers.Go(func() {
						must(s.Unlock(s.ctx, &lockpb.UnlockRequest{Key: must(s.Lock(s.ctx, &lockpb.LockRequest{Name: queueName})).Key}))
					})
					if (i+1)%100 == 0 {
						s.awaitKeys(i + 2)
					}
				}
				joined := cpu()
				must(s.Unlock(s.ctx, &lockpb.UnlockRequest{Key: held.Key}))
				callers.Wait()
				joining += joined - before
				passing += cpu() - joined
			}
			b.ReportMetric(float64(joining.Microseconds())/float64(b.N*waiters), "cpu-µs/join")
			b.ReportMetric(float64(passing.Microseconds())/float64(b.N*waiters), "cpu-µs/pass")
		})
	}
}

func TestLockWaitsForEveryOlderKeyWhoeverMadeIt(t *testing.T) {
	s := serve(t, Options{})
	must(s.Txn(s.ctx, &pb.TxnRequest{Success: ops(put("name/z"), put("name/y"))}))
	waiter := queueUp(s.ctx, s, s.Lock, &lockpb.LockRequest{Name: queueName})
	must(s.Txn(s.ctx, &pb.TxnRequest{Success: ops(put("name/0"), put("name/y"), del("name/z", ""))}))
	must(s.Put(s.ctx, &pb.PutRequest{Key: []byte("name/z")}))
	if len(waiter) > 0 {
		t.Fatal("the waiter passed an older key")
	}
	must(s.DeleteRange(s.ctx, &pb.DeleteRangeRequest{Key: []byte("name/y")}))
	s.wantError(<-waiter, nil)
}
