package soak

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/tenure-db/tenure/internal/tools/load"
	"github.com/tenure-db/tenure/internal/tools/probe"
)

const (
	expiryTTL = 3 * time.Second
	// A phase grants leases for this long, and then waits for them.
	minPhase = 2 * time.Second
	maxPhase = 6 * time.Second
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
	deadlines   load.Deadlines
	compactor   load.Compactor
}

func runExpiry(ctx context.Context, r *rig) error {
	if err := r.open(ctx); err != nil {
		return err
	}
	e := &expiry{rig: r}
	watched, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	if err := e.watchDeletions(watched, abort); err != nil {
		return err
	}
	phases := expiryPhases
	if r.guest() || len(r.members) < 3 {
		phases = slices.DeleteFunc(slices.Clone(phases), func(p expiryPhase) bool { return p.fault != nil })
		defer r.add(Check{Name: "leader faults", Verdict: probe.Skipped, Detail: "injected only into a cluster of three or more that soak starts"})
	}
	e.phaseLength = min(max(r.duration/time.Duration(len(phases))-expiryTTL, minPhase), maxPhase)
	sums := make([]expiries, len(phases))
	for i, p := range phases {
		sums[i] = expiries{limit: p.limit, waited: expiryPatience}
	}
	defer r.record(ctx, 0, false)()
	drive := func() {
		if err := e.runRounds(watched, phases, sums); err != nil {
			abort(err)
		}
	}
	judge := func() []Check {
		var checks []Check
		for i, p := range phases {
			checks = append(checks, sums[i].judge(p.name))
		}
		return checks
	}
	r.add(r.untilConclusive(watched, drive, judge)...)
	if ctx.Err() != nil {
		return nil // The phases that were cut short say so.
	}
	return context.Cause(watched)
}

// runRounds runs every phase. A long run repeats them, which bounds the keys to be remembered.
func (e *expiry) runRounds(ctx context.Context, phases []expiryPhase, sums []expiries) error {
	rounds := max(int(e.duration/(time.Duration(len(phases))*(maxPhase+expiryTTL))), 1)
	for range rounds {
		for i, p := range phases {
			if len(e.result.Phases) < len(phases) {
				e.beginPhase(p.name)
			}
			if err := e.runPhase(ctx, p, &sums[i]); err != nil {
				return err
			}
		}
		if !e.guest() {
			e.compact(ctx)
		}
		if time.Since(e.began) >= e.duration {
			break
		}
	}
	return nil
}

// watchDeletions watches through every member, so that a fault on one does not
// delay the news. If a watch ends it calls abort, which must end ctx.
func (e *expiry) watchDeletions(ctx context.Context, abort context.CancelCauseFunc) error {
	for i, m := range e.members {
		if !slices.Contains(e.voters, m) {
			continue
		}
		deletions, err := load.WatchDeletions(ctx, m.Client, e.prefix, m.Timeout)
		if err != nil {
			return fmt.Errorf("watching through %s: %w", m.Endpoint, err)
		}
		e.background.Go(func() {
			err := deletions.Each(func(key string, at time.Time) {
				if late, ok := e.deadlines.Saw(key, at); ok {
					e.lateness.raise(i, late)
				}
			})
			abort(errors.Join(fmt.Errorf("the watch through %s ended", m.Endpoint), err))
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
			if load.Sleep(ctx, time.Second) == nil {
				faulting, stop := context.WithTimeout(ctx, e.phaseLength-time.Second)
				defer stop()
				faultErr = p.fault(e.rig, faulting)
			}
		})
	}
	e.drive(active, e.grants(p))
	wg.Wait()

	e.deadlines.Wait(ctx, expiryPatience)
	sum.settle(e.deadlines.Take(), ctx.Err() == nil)
	if p.fault != nil && faultErr == nil {
		faultErr = e.local.WaitHealthy(ctx)
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return faultErr
}

// grants is a phase's load. In a burst, each TTL is cut to end in the same second.
func (e *expiry) grants(p expiryPhase) workload {
	due := time.Now().Add(e.phaseLength + expiryTTL)
	l := workload{rate: e.rate, op: func(ctx context.Context, m *probe.Member, _ int64) error {
		ttl := expiryTTL
		if p.burst {
			ttl = max(time.Until(due), expiryTTL)
		}
		if p.fault != nil {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, faultTimeout)
			defer cancel()
		}
		_, err := e.plant(ctx, m, ttl)
		return err
	}}
	if p.burst && !e.guest() {
		l.rate = max(e.rate, burstLeases/2)
		l.count = burstLeases
	}
	return l
}

// plant puts a key on a new lease, and expects it to go.
func (e *expiry) plant(ctx context.Context, m *probe.Member, ttl time.Duration) (load.Lease, error) {
	sent := time.Now()
	id, key, granted, err := e.grant(ctx, m, ttl)
	if err != nil {
		return load.Lease{}, err
	}
	lease := load.Lease{ID: int64(id), Key: key, TTL: granted}
	if err := e.deadlines.Attach(ctx, m.ActiveConnection(), lease, sent); err != nil {
		return load.Lease{}, err
	}
	return lease, nil
}

// hold renews one lease through the members in turn, and then lets it expire.
// It is these keys that a deposed leader deletes early.
func (e *expiry) hold(ctx context.Context, turn int) {
	var lease load.Lease
	for {
		turn++
		m := e.voters[turn%len(e.voters)]
		if lease.ID == 0 {
			request, cancel := context.WithTimeout(context.WithoutCancel(ctx), faultTimeout)
			lease, _ = e.plant(request, m, expiryTTL) // It is tried again on the next turn.
			cancel()
		} else if !e.deadlines.Renew(ctx, m.ActiveConnection(), lease, faultTimeout) {
			return
		}
		if load.Sleep(ctx, 300*time.Millisecond) != nil {
			return
		}
	}
}

// compact keeps one round of history, which watchers need to resume after a fault.
func (e *expiry) compact(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, e.o.Access.Timeout)
	defer cancel()
	_ = e.compactor.Step(ctx, e.voters[0].ActiveConnection()) // The next round makes up for a failure.
}
