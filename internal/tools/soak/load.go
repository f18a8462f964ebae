package soak

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"time"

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
	if t.f.failed++; t.f.first == nil {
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

// pacer hands out evenly spaced turns. Turns missed in a stall are dropped, so
// that a struggling cluster is not met with a burst when it recovers.
type pacer struct {
	mu    sync.Mutex
	next  time.Time
	step  time.Duration
	taken int64
}

func (p *pacer) turn(now time.Time) (n int64, at time.Time) {
	const catchUp = 100 * time.Millisecond
	p.mu.Lock()
	defer p.mu.Unlock()
	if oldest := now.Add(-catchUp); p.next.Before(oldest) {
		p.next = oldest
	}
	n, at = p.taken, p.next
	p.taken, p.next = n+1, at.Add(p.step)
	return n, at
}

// load is a stream of operations, spread over the members.
type load struct {
	rate int
	// It ends at whichever limit comes first; zero is no limit.
	duration time.Duration
	count    int64
	// hold, if set, delays operations while it is true.
	hold func() bool
	op   func(ctx context.Context, m *probe.Member, n int64) error
}

// steady is the load that the options ask for.
func (r *rig) steady(op func(context.Context, *probe.Member, int64) error) load {
	return load{rate: r.rate, duration: r.duration, count: r.o.Count, op: op}
}

// length estimates how long the load will last.
func (l load) length() time.Duration {
	counted := time.Duration(min(l.count/int64(l.rate), 1<<32)) * time.Second
	if l.duration > 0 && (l.count == 0 || l.duration < counted) {
		return l.duration
	}
	return counted
}

// drive runs a load. Operations under way when it ends are allowed to finish,
// so that none counts as failed or lands after the clean-up.
func (r *rig) drive(ctx context.Context, l load) {
	requests := context.WithoutCancel(ctx)
	if l.duration > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, l.duration)
		defer cancel()
	}
	p := &pacer{next: time.Now(), step: time.Second / time.Duration(l.rate)}
	var wg sync.WaitGroup
	for range min(max(l.rate/10, 16), 1024) {
		wg.Go(func() {
			for ctx.Err() == nil {
				if l.hold != nil && l.hold() {
					sleep(ctx, 20*time.Millisecond)
					continue
				}
				n, at := p.turn(time.Now())
				if l.count > 0 && n >= l.count || !sleep(ctx, time.Until(at)) {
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
