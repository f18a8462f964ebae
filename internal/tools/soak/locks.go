package soak

import (
	"context"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/tools/probe"
)

const (
	lockTTL = 5 * time.Second
	// revokeEvery makes some leases end by revoke, while most expire.
	revokeEvery = 8
)

func runLocks(ctx context.Context, r *rig) error {
	if err := r.open(ctx); err != nil {
		return err
	}
	r.tendHistory(ctx)
	l := r.steady(r.cycleLock)

	stop := r.record(ctx, l.length(), true)
	judge := r.judgeMembers(0, func(s stretch) []Check {
		return append([]Check{s.judgeMemory("memory"), s.judgeCPU()}, s.judgeStorage()...)
	})
	checks := r.untilConclusive(ctx, func() { r.drive(ctx, l) }, judge)
	stop()

	r.add(judgeRequests(r.tally.ops.Load(), r.tally.failures()))
	r.checkLeftovers(ctx, lockTTL)
	r.add(checks...)
	return nil
}

// cycleLock sends what the Go client's mutex sends for an uncontended lock.
func (r *rig) cycleLock(ctx context.Context, m *probe.Member, n int64) error {
	id, name, _, err := r.grant(ctx, m, lockTTL)
	if err != nil {
		return err
	}
	key := fmt.Sprintf("%s/%x", name, int64(id))
	resp, err := m.Txn(ctx).
		If(clientv3.Compare(clientv3.CreateRevision(key), "=", 0)).
		Then(clientv3.OpPut(key, "", clientv3.WithLease(id)), clientv3.OpGet(name+"/", clientv3.WithFirstCreate()...)).
		Commit()
	if err != nil {
		return fmt.Errorf("lock: %w", err)
	}
	if len(resp.Responses) != 2 {
		return fmt.Errorf("lock: %s was already taken", name)
	}
	if owners := resp.Responses[1].GetResponseRange().GetKvs(); len(owners) != 1 || string(owners[0].Key) != key {
		return fmt.Errorf("lock: %s is not held by its only contender", name)
	}
	if _, err := m.Delete(ctx, key); err != nil {
		return fmt.Errorf("unlock: %w", err)
	}
	if n%revokeEvery == 0 {
		if _, err := m.Revoke(ctx, id); err != nil {
			return fmt.Errorf("revoke: %w", err)
		}
	}
	return nil
}
