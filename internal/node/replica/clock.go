package replica

import (
	"math"
	"time"
)

const (
	// ClockWindow is the most time that a leader counts after it last heard from
	// a quorum. One that is paused or cut off uses up no more than this of any
	// lease. With heartbeats that are far apart, the window is two of them.
	ClockWindow = 500 * time.Millisecond
	// clockInterval is how often the time goes into the log while there are
	// leases. A leader that dies takes no more than this with it.
	clockInterval = ClockWindow / 2
	// expiryGap spaces entries that carry nothing but time, so that leases
	// falling due one after another share a sync.
	expiryGap = 5 * time.Millisecond

	// An entry may expire expiryBatch leases for each expiryBatchTime that a commit
	// takes, and at least once that. Fast commits thus keep other work moving
	// between batches, and slow ones do not make a crowd of leases wait for many.
	expiryBatch     = 2048
	expiryBatchTime = 20 * time.Millisecond
	maxExpiryBudget = 64 * expiryBatch

	// maxGrace is the most that expiry is put off after a stall. In a longer one,
	// holders' renewals have timed out, and they are already trying again.
	maxGrace = 3 * time.Second

	never = time.Duration(math.MaxInt64)
)

// leaseClock turns a leader's monotonic time into the deltas that entries carry.
// It starts when the leader wins its term. Every entry of an earlier term that can
// still commit was made before then, so no two deltas cover the same real moment.
//
// It counts all the time in which the leader is in touch with a quorum, however
// slowly entries commit. Holders who could not renew during a stall are spared by
// putting off expiry for a while afterwards. Unlike dropping the time, that does
// not add up over the life of a long lease.
type leaseClock struct {
	// These two are in the process's time: when the clock was last brought up to
	// date, and when it stops unless a quorum is heard from again.
	read, stopsAt time.Duration

	// The rest are in the clock's own time, which starts at zero.
	now   time.Duration
	taken time.Duration // What entries have carried.
	// lastDelay is how long the latest entry took from its proposal to the view.
	lastDelay time.Duration
	// stall is the excess of the latest delay that was out of the ordinary, and
	// stallEnd is when that entry applied.
	stall, stallEnd time.Duration
}

func micros(n int64) time.Duration { return time.Duration(n) * time.Microsecond }

// advance returns the real time that was not counted.
func (c *leaseClock) advance(now time.Duration) (lost time.Duration) {
	counted := max(min(now, c.stopsAt)-c.read, 0)
	lost = now - c.read - counted
	c.now += counted
	c.read = now
	return lost
}

// take returns the time that no entry has carried yet. The part under a microsecond
// is dropped, since carrying it over would charge a renewal for time before it.
func (c *leaseClock) take() int64 {
	elapsed := c.now - c.taken
	c.taken = c.now
	return elapsed.Microseconds()
}

// excess returns by how much the wait for an entry is out of the ordinary.
func (c *leaseClock) excess(proposed time.Duration) time.Duration {
	return c.now - proposed - c.lastDelay - ClockWindow
}

// applied takes the time at which the oldest of the entries just applied was proposed.
func (c *leaseClock) applied(proposed time.Duration) {
	if excess := c.excess(proposed); excess > 0 {
		c.stall = excess
		c.stallEnd = c.now
	}
	c.lastDelay = c.now - proposed
}

// graceEnd returns when expiry may go on after the latest stall, given when the
// first lease fell due. Holders get half the stall's length to renew. That is cut
// short for a lease that has waited through earlier stalls, which bounds lateness.
func (c *leaseClock) graceEnd(due time.Duration) time.Duration {
	return min(c.stallEnd, due+c.stall) + min(c.stall/2, maxGrace)
}

func (r *Replica) clockWindow() time.Duration { return max(ClockWindow, 2*r.cfg.Heartbeat) }

// advanceClock counts the time since the last turn. It goes by the contact that the
// leader had then: answers that waited through a pause say nothing about the pause.
func (r *Replica) advanceClock() {
	l := r.leader
	if l == nil {
		return
	}
	lost := l.clock.advance(r.now)
	if r.view.Leases.Len() > 0 {
		r.work.LostClock += lost
	}
	l.clock.stopsAt = max(l.clock.stopsAt, r.quorumContact()+r.clockWindow())
}

// nextDue returns when the view's first lease falls due, in the clock's own time.
// A lease that is decades away is taken to be due in a day.
func (r *Replica) nextDue() (due time.Duration, exists bool) {
	if !r.view.Move.Mode.Writes() {
		return 0, false
	}
	deadline, exists := r.view.Leases.NextDeadline()
	left := min(deadline-r.view.ClockMicros-r.leader.unappliedMicros, (24 * time.Hour).Microseconds())
	return r.leader.clock.taken + micros(left), exists
}

// expiryBudget returns the most leases that an entry proposed now may expire.
func (r *Replica) expiryBudget() int {
	l := r.leader
	if l.stalled(r.view.Index) {
		return 0
	}
	if due, _ := r.nextDue(); l.clock.stall > 0 && l.clock.now < l.clock.graceEnd(due) {
		return 0
	}
	return min(expiryBatch*int(1+l.clock.lastDelay/expiryBatchTime), maxExpiryBudget)
}

// clockWake says when the clock needs an entry of its own, if no command brings
// one sooner.
func (r *Replica) clockWake() time.Duration {
	if !r.mayPropose() {
		return never
	}
	l := r.leader
	due, exists := r.nextDue()
	if !exists {
		return never
	}
	at := l.clock.taken + clockInterval
	if l.clock.stall > 0 {
		due = max(due, l.clock.graceEnd(due))
	}
	switch {
	case due > l.clock.taken:
		at = min(at, max(due, l.clock.taken+expiryGap))
	case len(l.inflight) == 0:
		return r.now // The last entry's budget ran out.
	}
	wake := r.now + at - l.clock.now
	if wake > max(l.clock.stopsAt, r.now) {
		// The clock will have stopped by then, unless an answer brings a turn.
		return never
	}
	return wake
}
