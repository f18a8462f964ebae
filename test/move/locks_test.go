package move_test

import (
	"context"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func TestMutexKeepsItsHolderThroughAMoveAndBack(t *testing.T) {
	t.Parallel()
	ctx := testbed.Context(t)
	etcd := startEtcd(t, 1)
	first := got(lock(t, ctx, etcd, 10))(t)
	tenure := etcd.StartFollower(1)
	first.client.SetEndpoints(tenure.Endpoints()...)
	waiter := got(concurrency.NewSession(tenure.Client(), concurrency.WithTTL(10)))(t)
	acquired := make(chan error, 1)
	go func() { acquired <- concurrency.NewMutex(waiter, "lock").Lock(ctx) }()

	first.wantStillHolding(t)
	tenure.MustMove("cutover", "--ignore-stragglers")
	first.wantStillHolding(t)
	etcd.Kill()
	tenure.MustMove("finish")
	fresh := tenure.MoveBack(1, testbed.Etcd(t), testbed.Etcdutl(t), "--pause")
	first.wantStillHolding(t)
	first.client.SetEndpoints(fresh.Endpoints()...)
	first.wantStillHolding(t)
	select {
	case err := <-acquired:
		t.Fatalf("the waiter's call ended with %v while the mutex was held", err)
	default:
	}
	check(t, first.mutex.Unlock(ctx))
	check(t, <-acquired)
}

func TestStragglerIsReportedAndKeepsItsLockForAsLongAsItRenews(t *testing.T) {
	t.Parallel()
	ctx := testbed.Context(t)
	etcd := startEtcd(t, 1)
	straggler := got(lock(t, ctx, etcd, 5))(t)
	tenure := etcd.StartFollower(1)
	awaitStatus(t, tenure, "1 leases are renewed straight on the source")
	straggler.wantStillHolding(t)
	awaitStatus(t, tenure, `1 recent writes went straight to the source, the last to "fenced"`)
	wantRefusal(t, tenure, "written to the source directly", "cutover")
	tenure.MustMove("cutover", "--ignore-stragglers")

	// The lease falls due on Tenure, where nobody renews it.
	awaitStatus(t, tenure, "1 of those are due but kept")
	brief, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	if _, err := lock(t, brief, tenure, 5); err == nil {
		t.Fatal("two clients hold the lock")
	}
	renewed := time.Now()
	got(straggler.client.KeepAliveOnce(ctx, straggler.session.Lease()))(t)
	straggler.session.Orphan()
	got(lock(t, ctx, tenure, 5))(t)
	if waited := time.Since(renewed); waited < 5*time.Second {
		t.Errorf("the lock changed hands %v after a renewal for 5 s", waited)
	}

	got(straggler.client.AlarmDisarm(ctx, &clientv3.AlarmMember{}))(t)
	got(straggler.client.Put(ctx, "late", ""))(t)
	awaitStatus(t, tenure, "the old source has taken writes that this cluster lacks")
}
