package soak

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/tools/probe"
)

const (
	expiryTTL = 3 * time.Second
	// A phase grants leases for this long, and then waits for them.
	minPhase, maxPhase = 2 * time.Second, 6 * time.Second
	// expiryPatience is how long past its deadline a key is waited for.
	expiryPatience = 30 * time.Second
	// faultTimeout gives up on a member quickly enough to try another within a TTL.
	faultTimeout = 700 * time.Millisecond
	heldLeases   = 20
	burstLeases  = 5000
)

type expiryPhase struct {
	name  string
	limit time.Duration
	burst bool
	fault func(*rig, context.Context) error // lasts until its context ends
}

var expiryPhases = []expiryPhase{
	{name: "at rest", limit: 250 * time.Millisecond},
	{name: "in a burst", limit: time.Second, burst: true},
	{name: "leader moved", limit: time.Second, fault: (*rig).moveLeaders},
	{name: "leader killed", limit: 3 * time.Second, fault: (*rig).killLeader},
	{name: "leader paused", limit: 4 * time.Second, fault: (*rig).pauseLeader},
}

// expiry is the state of the scenario of that name.
type expiry struct {
	*rig
	phaseLength time.Duration
	deadlines   deadlines
	lastRound   int64 // the revision at which the round before ended
}

func runExpiry(ctx context.Context, r *rig) error {
	if err := r.open(ctx); err != nil {
		return err
	}
	e := &expiry{rig: r}
	watched, blind := context.WithCancelCause(ctx)
	defer blind(nil)
	err := e.watchDeletions(watched, blind)
	if err != nil {
		return err
	}
	phases := expiryPhases
	if r.guest() || len(r.members) < 3 {
		phases = slices.DeleteFunc(slices.Clone(phases), func(p expiryPhase) bool { return p.fault != nil })
		defer r.add(Check{Name: "leader faults", Verdict: probe.Skipped, Detail: "injected only into a cluster of three or more that soak starts"})
	}
	e.phaseLength = min(max(r.duration/time.Duration(len(phases))-expiryTTL, minPhase), maxPhase)
	sums := make([]expiries, len(phases))
	defer r.record(ctx, 0, false)()
	// A long run repeats the phases, which bounds the keys to be remembered.
	rounds := max(int(r.duration/(time.Duration(len(phases))*(maxPhase+expiryTTL))), 1)
	for round := 0; round < rounds && err == nil && (round == 0 || time.Since(r.began) < r.duration); round++ {
		for i := 0; i < len(phases) && err == nil; i++ {
			if round == 0 {
				r.beginPhase(phases[i].name)
			}
			sums[i].limit, sums[i].waited = phases[i].limit, expiryPatience
			err = e.runPhase(watched, phases[i], &sums[i])
		}
		if !r.guest() && err == nil {
			e.compact(ctx)
		}
	}
	for i, p := range phases {
		r.add(sums[i].judge(p.name))
	}
	if ctx.Err() != nil {
		return nil // the phases that were cut short say so
	}
	return err
}

// watchDeletions watches through every member, so that a fault on one does not
// delay the news. If a watch ends it calls blind, which must end ctx.
func (e *expiry) watchDeletions(ctx context.Context, blind context.CancelCauseFunc) error {
	for i, m := range e.members {
		if !slices.Contains(e.voters, m) {
			continue
		}
		timeout := time.AfterFunc(m.Timeout, func() { blind(context.DeadlineExceeded) })
		events := m.Watch(ctx, e.prefix, clientv3.WithPrefix(), clientv3.WithFilterPut(), clientv3.WithCreatedNotify())
		created := <-events
		timeout.Stop()
		if err := errors.Join(created.Err(), context.Cause(ctx)); err != nil {
			return fmt.Errorf("watching through %s: %w", m.Endpoint, err)
		}
		e.background.Go(func() {
			var err error
			for resp := range events {
				now := time.Now()
				for _, event := range resp.Events {
					if late, ok := e.deadlines.saw(string(event.Kv.Key), now); ok {
						e.lateness.raise(i, late)
					}
				}
				err = resp.Err()
			}
			blind(errors.Join(fmt.Errorf("the watch through %s ended", m.Endpoint), err))
		})
	}
	return nil
}

func (e *expiry) runPhase(ctx context.Context, p expiryPhase, sum *expiries) error {
	active, stop := context.WithTimeout(ctx, e.phaseLength)
	defer stop()
	var wg sync.WaitGroup
	var faultErr error
	if p.fault != nil {
		for i := range heldLeases {
			wg.Go(func() { e.hold(active, i) })
		}
		wg.Go(func() {
			// The fault should find leases under way.
			if sleep(ctx, time.Second) {
				faulting, stop := context.WithTimeout(ctx, e.phaseLength-time.Second)
				defer stop()
				faultErr = p.fault(e.rig, faulting)
			}
		})
	}
	e.drive(active, e.grants(p))
	wg.Wait()

	for due, remain := e.deadlines.lastDue(); remain && time.Since(due) < expiryPatience; due, remain = e.deadlines.lastDue() {
		if !sleep(ctx, 50*time.Millisecond) {
			break
		}
	}
	e.deadlines.settle(sum, ctx.Err() == nil)
	if p.fault != nil && faultErr == nil {
		faultErr = e.local.WaitHealthy(ctx)
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return faultErr
}

// grants is a phase's load. In a burst, each TTL is cut to end in the same second.
func (e *expiry) grants(p expiryPhase) load {
	due := time.Now().Add(e.phaseLength + expiryTTL)
	l := load{rate: e.rate, op: func(ctx context.Context, m *probe.Member, _ int64) error {
		ttl := expiryTTL
		if p.burst {
			ttl = max(time.Until(due), expiryTTL)
		}
		if p.fault != nil {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, faultTimeout)
			defer cancel()
		}
		_, _, err := e.plant(ctx, m, ttl)
		return err
	}}
	if p.burst && !e.guest() {
		l.rate, l.count = max(e.rate, burstLeases/2), burstLeases
	}
	return l
}

// plant puts a key on a new lease, and expects it to go.
func (e *expiry) plant(ctx context.Context, m *probe.Member, ttl time.Duration) (clientv3.LeaseID, string, error) {
	sent := time.Now()
	id, key, ttl, err := e.grant(ctx, m, ttl)
	if err != nil {
		return 0, "", err
	}
	e.deadlines.expect(key, sent.Add(ttl), time.Now().Add(ttl))
	if _, err := m.Put(ctx, key, "v", clientv3.WithLease(id)); err != nil {
		e.deadlines.forget(key)
		return 0, "", fmt.Errorf("put: %w", err)
	}
	return id, key, nil
}

// hold renews one lease through the members in turn, and then lets it expire.
// It is these keys that a deposed leader deletes early.
func (e *expiry) hold(ctx context.Context, turn int) {
	var id clientv3.LeaseID
	var key string
	for ok := true; ok; ok = sleep(ctx, 300*time.Millisecond) {
		turn++
		m := e.voters[turn%len(e.voters)]
		request, cancel := context.WithTimeout(context.WithoutCancel(ctx), faultTimeout)
		if id == 0 {
			id, key, _ = e.plant(request, m, expiryTTL) // tried again on the next turn
			cancel()
			continue
		}
		sent := time.Now()
		resp, err := m.KeepAliveOnce(request, id)
		cancel()
		switch {
		case errors.Is(err, rpctypes.ErrLeaseNotFound):
			return
		case err != nil:
			e.deadlines.extend(key, time.Time{}, time.Now().Add(expiryTTL))
		default:
			ttl := time.Duration(resp.TTL) * time.Second
			e.deadlines.extend(key, sent.Add(ttl), time.Now().Add(ttl))
		}
	}
}

// compact keeps one round of history, which watchers need to resume after a fault.
func (e *expiry) compact(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, e.o.Access.Timeout)
	defer cancel()
	st, err := e.voters[0].Status(ctx)
	if err != nil {
		return
	}
	if e.lastRound > 0 {
		_, _ = e.voters[0].Compact(ctx, e.lastRound) // the next round makes up for a failure
	}
	e.lastRound = st.Header.GetRevision()
}
