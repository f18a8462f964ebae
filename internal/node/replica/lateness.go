package replica

import (
	"slices"
	"sort"
	"time"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/lease"
)

const (
	// offsetStep is the least loss of time that is worth a record.
	offsetStep = 5 * time.Millisecond
	// maxOffsets bounds the records. Beyond it, the two most alike become one.
	maxOffsets = 256
	// maxArrivals bounds the record of entries that have yet to apply. A member
	// that is further behind takes the entries to have come when they apply.
	maxArrivals = 4096
)

// timeline says when, on this process's clock, the lease clock had each of its
// readings. That gives a lease's real lateness, with the commit delay and any time
// that the lease clock lost during its life. Every member keeps one.
type timeline struct {
	arrivals []arrival
	// offsets ascend in both fields, since the lease clock only ever loses time.
	offsets []offset
}

// arrival is when the log came to end at an index. The leader read its clock for
// that entry at most a trip through the network earlier.
type arrival struct {
	index uint64
	at    time.Duration
}

// offset is this process's time less the lease clock's, for the readings after one.
type offset struct {
	afterMicros int64
	by          time.Duration
}

func (t *timeline) arrived(index uint64, now time.Duration) {
	// A new leader's entries may replace those of an old one.
	for len(t.arrivals) > 0 && t.arrivals[len(t.arrivals)-1].index >= index {
		t.arrivals = t.arrivals[:len(t.arrivals)-1]
	}
	if len(t.arrivals) < maxArrivals {
		t.arrivals = append(t.arrivals, arrival{index, now})
	}
}

// applied follows the view from one batch to the next.
func (t *timeline) applied(before, after *state.View, now time.Duration) {
	at := now
	for len(t.arrivals) > 0 && t.arrivals[0].index < after.Index {
		t.arrivals = t.arrivals[1:]
	}
	if len(t.arrivals) > 0 {
		at = t.arrivals[0].at
	}
	if before.Leases.Len() == 0 {
		t.offsets = t.offsets[:0]
	}
	// An entry that carries no time, such as a term's first, reads no clock.
	if after.ClockMicros != before.ClockMicros || len(t.offsets) == 0 {
		t.record(offset{before.ClockMicros, at - micros(after.ClockMicros)})
	}
}

func (t *timeline) record(o offset) {
	// A smaller offset shows that the larger ones before it were only late arrivals.
	for n := len(t.offsets); n > 0 && t.offsets[n-1].by > o.by; n-- {
		o.afterMicros = t.offsets[n-1].afterMicros
		t.offsets = t.offsets[:n-1]
	}
	if n := len(t.offsets); n > 0 && o.by < t.offsets[n-1].by+offsetStep {
		return
	}
	t.offsets = append(t.offsets, o)
	if len(t.offsets) <= maxOffsets {
		return
	}
	rise := func(i int) time.Duration { return t.offsets[i].by - t.offsets[i-1].by }
	least := 1
	for i := 2; i < len(t.offsets); i++ {
		if rise(i) < rise(least) {
			least = i
		}
	}
	t.offsets = slices.Delete(t.offsets, least, least+1)
}

// lateness returns by how much an expired lease has outlived its TTL. For a lease
// that is older than this process, time lost before the start is not known.
func (t *timeline) lateness(e lease.Lease, now time.Duration) time.Duration {
	filled := e.DeadlineMicros - e.TTLMicros
	later := sort.Search(len(t.offsets), func(i int) bool { return t.offsets[i].afterMicros >= filled })
	return max(now-t.offsets[max(later-1, 0)].by-micros(e.DeadlineMicros), 0)
}
