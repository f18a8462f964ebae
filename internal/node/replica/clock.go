package replica

import (
	"math"
	"time"
)

const (
	// ClockWindow is the most time that a leader may hold outside the applied
	// state. A leader that is paused, cut off or stalled uses up no more than
	// this of any lease.
	ClockWindow = 500 * time.Millisecond
	// expiryBudget is the most leases that one entry expires.
	expiryBudget = 2048
	// expiryGap spaces entries that carry nothing but time, so that leases
	// falling due one after another share a sync.
	expiryGap = 5 * time.Millisecond

	never = time.Duration(math.MaxInt64)
)

// leaseClock turns a leader's monotonic time into the deltas that entries
// carry. No two deltas, in any terms, cover the same real moment.
type leaseClock struct {
	read            time.Duration // When pending was last brought up to date.
	pending         time.Duration
	unappliedMicros int64
}

func micros(n int64) time.Duration { return time.Duration(n) * time.Microsecond }

func (c *leaseClock) room() time.Duration { return ClockWindow - micros(c.unappliedMicros) }

func (c *leaseClock) pendingMicros() int64 { return c.pending.Microseconds() }

// advance returns the time that did not fit the window.
func (c *leaseClock) advance(now time.Duration) (lost time.Duration) {
	all := c.pending + now - c.read
	c.read, c.pending = now, min(all, c.room())
	return all - c.pending
}

// take empties the clock. The part under a microsecond is dropped, since
// carrying it over would charge a renewal for time before it.
func (c *leaseClock) take() int64 {
	elapsed := c.pendingMicros()
	c.pending = 0
	return elapsed
}

func (r *Replica) advanceClock() {
	if l := r.leader; l != nil && l.proposing {
		if lost := l.clock.advance(r.now); r.view.Leases.Len() > 0 {
			r.work.LostClock += lost
		}
	}
}

// clockWake says when the clock needs an entry of its own, if no command brings
// one sooner.
func (r *Replica) clockWake() time.Duration {
	l := r.leader
	if l == nil || !l.proposing || r.status.HandingOver {
		return never
	}
	deadline, exists := r.view.Leases.NextDeadline()
	if !exists {
		return never
	}
	need := ClockWindow / 2
	// While entries are in flight, the view does not show what is still due.
	if left := deadline - r.view.ClockMicros; len(l.inflight) == 0 && left < need.Microseconds() {
		if left <= 0 {
			return r.now // The last entry's budget ran out.
		}
		need = max(micros(left), expiryGap)
	}
	if need > l.clock.room() {
		return never // The window is full until an entry applies.
	}
	return r.now + need - l.clock.pending
}
