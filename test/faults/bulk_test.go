package faults_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// With -overload this reports how long a million keys that go at once hold up
// other writes and leases.
func TestManyKeysGoInOneRevisionWithNoElection(t *testing.T) {
	keys := sized(10_000, 1_000_000)
	for name, end := range map[string]func(context.Context, *clientv3.Client, clientv3.LeaseID) error{
		"revoke": func(ctx context.Context, c *clientv3.Client, id clientv3.LeaseID) error {
			_, err := c.Revoke(ctx, id)
			return err
		},
		"expiry": func(context.Context, *clientv3.Client, clientv3.LeaseID) error { return nil },
		"delete": func(ctx context.Context, c *clientv3.Client, _ clientv3.LeaseID) error {
			_, err := c.Delete(ctx, "bulk/", clientv3.WithPrefix())
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			if !*fullOverload {
				t.Parallel()
			}
			s, stop := newStrain(t)
			defer stop()
			leader := s.cluster.Leader()
			c := leader.Client()
			held, release := context.WithCancel(s.ctx)
			defer release()
			granted, err := c.Grant(s.ctx, 5)
			s.must(err)
			_, err = c.KeepAlive(held, granted.ID)
			s.must(err)
			s.attach(keys, int64(granted.ID))
			before := leader.Status()
			first := c.Watch(s.ctx, bulkKey(0), clientv3.WithRev(before.Header.Revision+1))
			last := c.Watch(s.ctx, bulkKey(keys-1), clientv3.WithRev(before.Header.Revision+1))

			var revision int64
			s.beside(name, c, func() {
				release()
				s.must(end(s.ctx, c, granted.ID))
				revision = (<-first).Events[0].Kv.ModRevision
			})
			if other := (<-last).Events[0].Kv.ModRevision; other != revision {
				t.Errorf("the first key went at revision %d, and the last at %d", revision, other)
			}
			for at, want := range map[int64]int{revision - 1: keys, revision: 0} {
				got, err := c.Get(s.ctx, "bulk/", clientv3.WithPrefix(), clientv3.WithCountOnly(), clientv3.WithRev(at))
				s.must(err)
				if got.Count != int64(want) {
					t.Errorf("revision %d has %d keys, want %d", at, got.Count, want)
				}
			}
			s.beside("compaction", c, func() {
				_, err := c.Compact(s.ctx, leader.Status().Header.Revision, clientv3.WithCompactPhysical())
				s.must(err)
			})
			elections := s.cluster.Leader().Status().RaftTerm - before.RaftTerm
			t.Logf("%d keys, %d elections", keys, elections)
			if elections > 0 {
				t.Error("the leader was replaced")
			}
		})
	}
}

func TestLeaseTakesKeysUpToItsLimitAndStillEnds(t *testing.T) {
	if !*fullOverload {
		t.Skip("needs -overload")
	}
	c, ctx := testbed.Start(t, testbed.Options{}).Members[0].Client(), t.Context()
	granted, err := c.Grant(ctx, 600)
	if err != nil {
		t.Fatal(err)
	}
	taken := -1
	for err == nil && taken < 300 {
		taken++
		_, err = c.Put(ctx, bulkKey(taken)+strings.Repeat("k", 1<<20), "", clientv3.WithLease(granted.ID))
	}
	if taken != 256 || !strings.Contains(fmt.Sprint(err), "too many keys") {
		t.Errorf("after %d keys of 1 MiB: %v", taken, err)
	}
	if _, err := c.Revoke(ctx, granted.ID); err != nil {
		t.Fatal(err)
	}
	if left, err := c.Get(ctx, "bulk/", clientv3.WithPrefix(), clientv3.WithCountOnly()); err != nil || left.Count != 0 {
		t.Errorf("after the revocation: %v, %v", left, err)
	}
}

func bulkKey(i int) string { return fmt.Sprintf("bulk/%020d", i) }

// attach puts keys on a lease, in no order.
func (s *strain) attach(keys int, lease int64) {
	const writers, perTxn = 8, 125
	var all sync.WaitGroup
	for w := range writers {
		all.Go(func() {
			for from := w * perTxn; from < keys && !s.Failed(); from += writers * perTxn {
				txn := &pb.TxnRequest{}
				for i := from; i < from+perTxn; i++ {
					put := &pb.PutRequest{Key: []byte(bulkKey(i * 7919 % keys)), Value: value[:16], Lease: lease}
					txn.Success = append(txn.Success, &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: put}})
				}
				if _, err := s.kv(w).Txn(s.ctx, txn); err != nil {
					s.Error(err)
				}
			}
		})
	}
	all.Wait()
}

// beside runs a step among other writes and short leases, and reports how long
// those were held up.
func (s *strain) beside(what string, c *clientv3.Client, step func()) {
	var mu sync.Mutex
	var slowest, latest time.Duration
	note := func(worst *time.Duration, d time.Duration) {
		mu.Lock()
		defer mu.Unlock()
		*worst = max(*worst, d)
	}
	var probes sync.WaitGroup
	probing, stop := context.WithCancel(s.ctx)
	repeat := func(interval time.Duration, probe func(i int) error) {
		probes.Go(func() {
			for i := 0; probing.Err() == nil; i++ {
				probes.Go(func() {
					if err := probe(i); err != nil {
						s.Errorf("beside the %s: %v", what, err)
					}
				})
				time.Sleep(interval)
			}
		})
	}
	repeat(20*time.Millisecond, func(i int) error {
		began := time.Now()
		_, err := s.kv(i).Put(s.ctx, &pb.PutRequest{Key: []byte("other"), Value: value})
		note(&slowest, time.Since(began))
		return err
	})
	if *fullOverload {
		repeat(200*time.Millisecond, func(i int) error {
			late, err := lateness(testbed.Context(s), c, fmt.Sprint("short/", i))
			note(&latest, late)
			return err
		})
	}
	// Leases must be falling due when the step begins, and the store's own work follows it.
	margin := sized(0, 3*time.Second)
	func() {
		defer probes.Wait()
		defer stop()
		time.Sleep(margin)
		step()
		time.Sleep(margin)
	}()
	s.Logf("%s: the slowest write took %v", what, slowest.Round(time.Millisecond))
	if *fullOverload {
		s.Logf("%s: the latest lease ended %v late", what, latest.Round(time.Millisecond))
	}
}

// lateness returns how long the key of a new lease outlives its TTL, counted
// from when the grant was asked for.
func lateness(ctx context.Context, c *clientv3.Client, key string) (time.Duration, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	began := time.Now()
	granted, err := c.Grant(ctx, 2)
	if err != nil {
		return 0, err
	}
	put, err := c.Put(ctx, key, "", clientv3.WithLease(granted.ID))
	if err == nil {
		r := <-c.Watch(ctx, key, clientv3.WithRev(put.Header.Revision+1))
		err = r.Err()
	} else if errors.Is(err, rpctypes.ErrLeaseNotFound) {
		err = nil // The put was held up for longer than the TTL.
	}
	return time.Since(began) - time.Duration(granted.TTL)*time.Second, err
}
