package soak

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/tools/load"
	"github.com/tenure-db/tenure/internal/tools/probe"
)

const (
	// drainGrace is how long after the last deadline a lease may still be listed.
	drainGrace = 15 * time.Second
	// revokeSample bounds how many leftover leases are tried.
	revokeSample = 100
)

// leaseIDs numbers a run's leases from a random base, so that it can tell them
// from other clients' without remembering them.
type leaseIDs struct {
	base   int64
	issued atomic.Int64
}

func (l *leaseIDs) next() int64        { return l.base + l.issued.Add(1) }
func (l *leaseIDs) owns(id int64) bool { return id > l.base && id <= l.base+l.issued.Load() }

// grant takes a lease and names a key of its own for it.
func (r *rig) grant(ctx context.Context, m *probe.Member, ttl time.Duration) (id clientv3.LeaseID, key string, granted time.Duration, err error) {
	resp, err := clientv3.RetryLeaseClient(m.Client).LeaseGrant(ctx, &pb.LeaseGrantRequest{ID: r.leases.next(), TTL: int64(ttl.Seconds())})
	if err != nil {
		return 0, "", 0, fmt.Errorf("grant: %w", rpctypes.Error(err))
	}
	return clientv3.LeaseID(resp.ID), fmt.Sprintf("%s%x", r.prefix, resp.ID), time.Duration(resp.TTL) * time.Second, nil
}

// listed returns the run's leases that any member lists.
func (r *rig) listed(ctx context.Context) ([]int64, error) {
	ctx, cancel := context.WithTimeout(ctx, r.o.Access.Timeout)
	defer cancel()
	var ids []int64
	for _, m := range r.voters {
		resp, err := m.Leases(ctx)
		if err != nil {
			return nil, fmt.Errorf("listing leases on %s: %w", m.Endpoint, err)
		}
		for _, l := range resp.Leases {
			if r.leases.owns(int64(l.ID)) {
				ids = append(ids, int64(l.ID))
			}
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids), nil
}

func (r *rig) countKeys(ctx context.Context) (int64, error) {
	ctx, cancel := context.WithTimeout(ctx, r.o.Access.Timeout)
	defer cancel()
	resp, err := r.voters[0].Get(ctx, r.prefix, clientv3.WithPrefix(), clientv3.WithCountOnly())
	if err != nil {
		return 0, err
	}
	return resp.Count, nil
}

func (r *rig) revoke(ctx context.Context, id int64) error {
	ctx, cancel := context.WithTimeout(ctx, r.o.Access.Timeout)
	defer cancel()
	_, err := r.voters[0].Revoke(ctx, clientv3.LeaseID(id))
	return err
}

// checkLeftovers waits for leases of the given TTL to go, once the load has ended.
func (r *rig) checkLeftovers(ctx context.Context, ttl time.Duration) {
	l, err := r.findLeftovers(ctx, ttl+drainGrace)
	if ctx.Err() != nil {
		err = errors.New("interrupted")
	}
	if err != nil {
		r.add(Check{Name: "leases left", Verdict: probe.NotMeasured, Detail: err.Error()})
		return
	}
	r.add(judgeLeftovers(l))
}

func (r *rig) findLeftovers(ctx context.Context, patience time.Duration) (l leftovers, err error) {
	var ids []int64
	ended := time.Now()
	for {
		ids, err = r.listed(ctx)
		if err != nil {
			return l, err
		}
		l.listed = len(ids)
		l.waited = time.Since(ended)
		if l.listed == 0 || l.waited > patience {
			break
		}
		_ = load.Sleep(ctx, 500*time.Millisecond)
	}
	l.keys, err = r.countKeys(ctx)
	if err != nil {
		return l, err
	}
	var unknown []int64
	for _, id := range ids[:min(len(ids), revokeSample)] {
		if errors.Is(r.revoke(ctx, id), rpctypes.ErrLeaseNotFound) {
			unknown = append(unknown, id)
		}
	}
	if len(unknown) > 0 {
		// One that expired just before its revoke is unknown too, but soon unlisted.
		_ = load.Sleep(ctx, time.Second)
		ids, err = r.listed(ctx)
		if err != nil {
			return l, err
		}
		l.ghosts = slices.DeleteFunc(unknown, func(id int64) bool { return !slices.Contains(ids, id) })
	}
	return l, nil
}

// cleanUp removes the run's keys and leases from a cluster that stays.
func (r *rig) cleanUp(ctx context.Context) error {
	del, cancel := context.WithTimeout(ctx, r.o.Access.Timeout)
	defer cancel()
	if _, err := r.voters[0].Delete(del, r.prefix, clientv3.WithPrefix()); err != nil {
		return fmt.Errorf("keys may remain under %s: %w", r.prefix, err)
	}
	// The leases last seconds. Waiting costs the cluster less than revoking.
	ended := time.Now()
	for r.leases.issued.Load() > 0 {
		ids, err := r.listed(ctx)
		switch {
		case errors.Is(err, rpctypes.ErrPermissionDenied):
			return nil // a limited user cannot see them go
		case err != nil:
			return err
		case len(ids) == 0:
			return nil
		case time.Since(ended) > drainGrace:
			return fmt.Errorf("%d of the run's leases have not expired, such as %016x", len(ids), ids[0])
		}
		time.Sleep(500 * time.Millisecond)
	}
	return nil
}
