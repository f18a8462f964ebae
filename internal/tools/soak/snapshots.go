package soak

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/tenure-db/tenure/internal/tools/load"
	"github.com/tenure-db/tenure/internal/tools/probe"
)

const (
	snapshotPause      = 500 * time.Millisecond
	guestSnapshotPause = 10 * time.Second
	snapshotTimeout    = 10 * time.Minute
	minSnapshots       = 4
)

func runSnapshots(ctx context.Context, r *rig) error {
	if err := r.open(ctx); err != nil {
		return err
	}
	r.tendHistory(ctx)
	l := r.steady(r.rewrite(1024))

	stop := r.record(ctx, l.length(), false)
	saving, stopSaving := context.WithCancel(ctx)
	var saved tally
	var wg sync.WaitGroup
	wg.Go(func() { r.saveSnapshots(saving, &saved) })
	judgeMembers := r.judgeMembers(0, func(s stretch) []Check { return append([]Check{s.judgeCPU()}, s.judgeStorage()...) })
	judge := func() []Check {
		overall := []Check{judgeSnapshots(saved.ops.Load(), saved.failures()), judgeRequests(r.tally.ops.Load(), r.tally.failures())}
		return append(overall, judgeMembers()...)
	}
	r.add(r.untilConclusive(ctx, func() { r.drive(ctx, l) }, judge)...)
	stopSaving()
	wg.Wait()
	stop()
	return nil
}

// rewrite returns an operation that overwrites a fixed set of keys with random
// values. The set is full after three seconds, well inside the warm-up.
func (r *rig) rewrite(valueBytes int) func(context.Context, *probe.Member, int64) error {
	return func(ctx context.Context, m *probe.Member, n int64) error {
		if _, err := m.Put(ctx, r.rewrittenKey(n), string(load.Noise(valueBytes))); err != nil {
			return fmt.Errorf("put: %w", err)
		}
		return nil
	}
}

func (r *rig) rewrittenKey(n int64) string {
	return fmt.Sprintf("%s%d", r.prefix, n%min(3*int64(r.rate), 10_000))
}

// saveSnapshots downloads and discards one snapshot at a time, from each member in turn.
func (r *rig) saveSnapshots(ctx context.Context, saved *tally) {
	if r.guest() {
		fmt.Fprintf(r.o.Progress, "%s: one snapshot at a time, at least %v apart\n", r.name, guestSnapshotPause)
	}
	for i := 0; ; i++ {
		began := time.Now()
		err := download(ctx, r.voters[i%len(r.voters)])
		if ctx.Err() != nil {
			return
		}
		saved.count(err)
		pause := snapshotPause
		if r.guest() {
			pause = max(guestSnapshotPause, 4*time.Since(began))
		}
		if load.Sleep(ctx, pause) != nil {
			return
		}
	}
}

func download(ctx context.Context, m *probe.Member) error {
	ctx, cancel := context.WithTimeout(ctx, snapshotTimeout)
	defer cancel()
	return load.DownloadSnapshot(ctx, m.ActiveConnection())
}

func judgeSnapshots(saved int64, f failures) Check {
	c := judgeRequests(saved, f)
	c.Name = "snapshots"
	if c.Verdict == probe.OK {
		c.Detail = fmt.Sprintf("%d saved", saved)
		if saved < minSnapshots {
			c.Verdict = probe.Inconclusive
			c.Detail = fmt.Sprintf("only %d saved; run longer", saved)
		}
	}
	return c
}
