package soak

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tenure-db/tenure/internal/tools/load"
	"github.com/tenure-db/tenure/internal/tools/probe"
)

// tally counts operations.
type tally struct {
	ops atomic.Int64

	mu sync.Mutex
	f  failures
}

func (t *tally) count(err error) {
	if err == nil {
		t.ops.Add(1)
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.f.failed++
	if t.f.first == nil {
		t.f.first = err
	}
	// The server has several timeout errors, and gRPC its own.
	if text := err.Error(); errors.Is(err, context.DeadlineExceeded) || strings.Contains(text, "timed out") || strings.Contains(text, "DeadlineExceeded") {
		t.f.timeouts++
	}
}

func (t *tally) failures() failures {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.f
}

// workload is a stream of operations, spread over the members.
type workload struct {
	rate int
	// It ends at whichever limit comes first; zero is no limit.
	duration time.Duration
	count    int64
	// hold, if set, delays operations while it is true.
	hold func() bool
	op   func(ctx context.Context, m *probe.Member, n int64) error
}

// steady is the load that the options ask for.
func (r *rig) steady(op func(context.Context, *probe.Member, int64) error) workload {
	return workload{rate: r.rate, duration: r.duration, count: r.o.Count, op: op}
}

// length estimates how long the load will last.
func (l workload) length() time.Duration {
	counted := time.Duration(min(l.count/int64(l.rate), 1<<32)) * time.Second
	if l.duration > 0 && (l.count == 0 || l.duration < counted) {
		return l.duration
	}
	return counted
}

// drive runs a load. Operations under way when it ends are allowed to finish,
// so that none counts as failed or lands after the clean-up.
func (r *rig) drive(ctx context.Context, l workload) {
	requests := context.WithoutCancel(ctx)
	if l.duration > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, l.duration)
		defer cancel()
	}
	pacer := load.NewPacer(float64(l.rate))
	var wg sync.WaitGroup
	for range min(max(l.rate/10, 16), 1024) {
		wg.Go(func() {
			for ctx.Err() == nil {
				if l.hold != nil && l.hold() {
					_ = load.Sleep(ctx, 20*time.Millisecond)
					continue
				}
				turn, err := pacer.Wait(ctx)
				n := turn.Number
				if err != nil || (l.count > 0 && n >= l.count) {
					return
				}
				r.quiet.RLock()
				opCtx, cancel := context.WithTimeout(requests, r.o.Access.Timeout)
				r.tally.count(l.op(opCtx, r.voters[n%int64(len(r.voters))], n))
				cancel()
				r.quiet.RUnlock()
			}
		})
	}
	wg.Wait()
}
