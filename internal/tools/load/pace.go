// Package load holds what the soak test and the benchmark both do to a cluster:
// pacing requests, following leases until they expire, disturbing the leader,
// compacting, and taking snapshots.
//
// It uses only etcd's public API, and judges nothing.
package load

import (
	"context"
	"sync"
	"time"

	"golang.org/x/time/rate"
)

// catchUp is how much of a stall a pacer makes up for.
const catchUp = 100 * time.Millisecond

// Pacer hands out evenly spaced turns to any number of goroutines.
type Pacer struct {
	now func() time.Time

	mu      sync.Mutex
	limiter *rate.Limiter
	turns   int64
}

// Turn is the right to start one operation.
type Turn struct {
	// Number counts from zero.
	Number int64
	Due    time.Time
}

// NewPacer returns a pacer that drops the turns missed in a stall, so that a
// struggling cluster is not met with a burst when it recovers.
func NewPacer(perSecond float64) *Pacer {
	burst := max(int(perSecond*catchUp.Seconds()), 1)
	p := &Pacer{now: time.Now, limiter: rate.NewLimiter(rate.Limit(perSecond), burst)}
	p.limiter.ReserveN(time.Now(), burst-1) // A limiter starts full.
	return p
}

// NewSchedule returns a pacer that drops no turn and moves none. An operation
// that is timed from its turn's Due thus pays for every stall that delays it.
func NewSchedule(perSecond float64) *Pacer {
	start := time.Now()
	return &Pacer{now: func() time.Time { return start }, limiter: rate.NewLimiter(rate.Limit(perSecond), 1)}
}

// Wait takes the next turn and sleeps until it is due.
func (p *Pacer) Wait(ctx context.Context) (Turn, error) {
	turn := p.take()
	return turn, Sleep(ctx, time.Until(turn.Due))
}

func (p *Pacer) take() Turn {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := p.now()
	turn := Turn{Number: p.turns, Due: now.Add(p.limiter.ReserveN(now, 1).DelayFrom(now))}
	p.turns++
	return turn
}

// Sleep waits for d, or until ctx ends. It returns ctx's error.
func Sleep(ctx context.Context, d time.Duration) error {
	if d > 0 {
		select {
		case <-ctx.Done():
		case <-time.After(d):
		}
	}
	return ctx.Err()
}

// Repeat calls do at once, and again a pause after each return, until ctx ends.
func Repeat(ctx context.Context, pause time.Duration, do func()) {
	for {
		do()
		if Sleep(ctx, pause) != nil {
			return
		}
	}
}
