package soak

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/tools/load"
	"github.com/tenure-db/tenure/internal/tools/probe"
)

const (
	leaseTTL = 2 * time.Second
	// fewLeases is how many it takes for a leak of one small object each to show.
	fewLeases = 30_000
	// ampleLeases ends a default run. Its time limit matters only on a slow cluster.
	ampleLeases = 60_000
)

func runLeases(ctx context.Context, r *rig) error {
	if err := r.open(ctx); err != nil {
		return err
	}
	r.tendHistory(ctx)
	l := r.steady(r.cycleLease)
	l.hold = r.expiryBehind(ctx)
	if r.defaultLength() {
		l.count = ampleLeases
	}

	stop := r.record(ctx, l.length(), true)
	judge := r.judgeMembers(0, func(s stretch) []Check { return []Check{s.judgeLeaseMemory()} })
	r.add(r.untilConclusive(ctx, func() { r.drive(ctx, l) }, judge)...)
	stop()

	r.add(judgeRequests(r.tally.ops.Load(), r.tally.failures()))
	r.checkLeftovers(ctx, leaseTTL)
	return nil
}

func (s stretch) judgeLeaseMemory() Check {
	c := s.judgeMemory("memory")
	if c.Verdict == probe.OK && s.samples[len(s.samples)-1].Ops < fewLeases {
		c.Verdict = probe.Inconclusive
		c.Detail += fmt.Sprintf("; a small leak takes %d leases to show, so run longer", fewLeases)
	}
	return c
}

func (r *rig) cycleLease(ctx context.Context, m *probe.Member, _ int64) error {
	// A lease lasts at least its TTL from the moment it is asked for.
	safe := time.Now().Add(leaseTTL)
	id, key, _, err := r.grant(ctx, m, leaseTTL)
	if err != nil {
		return err
	}
	if _, err := m.Put(ctx, key, "v", clientv3.WithLease(id)); err != nil {
		return fmt.Errorf("put: %w", err)
	}
	resp, err := m.Get(ctx, key)
	if err != nil {
		return fmt.Errorf("get: %w", err)
	}
	if len(resp.Kvs) == 0 && time.Now().Before(safe) {
		return fmt.Errorf("get: %s is gone before its lease is due", key)
	}
	return nil
}

// expiryBehind returns a test for a backlog of overdue leases. The load waits
// for it, since leases that merely pile up would look like a leak.
func (r *rig) expiryBehind(ctx context.Context) func() bool {
	ctx = r.untilClose(ctx)
	limit := int64(r.rate) * int64((leaseTTL + time.Second).Seconds())
	var behind atomic.Bool
	r.background.Go(func() {
		for load.Sleep(ctx, 250*time.Millisecond) == nil {
			keys, err := r.countKeys(ctx)
			behind.Store(err == nil && keys > limit)
		}
	})
	return behind.Load
}
