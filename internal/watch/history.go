package watch

import (
	"cmp"
	"slices"

	"github.com/tenure-db/tenure/internal/mvcc"
	"github.com/tenure-db/tenure/internal/state"
)

// eventOverheadBytes is roughly what an event takes in the ring besides its
// encoded key-values.
const eventOverheadBytes = 208

// history is every event that a watcher can still get. It is immutable: its
// successor may append to the same array, but only past the end of ring.
type history struct {
	view *state.View
	// ring has all the events from the revision ringFrom on.
	ring      []mvcc.Event
	ringFrom  int64
	ringBytes int64
}

func newHistory(view *state.View) *history {
	return &history{view: view, ringFrom: view.KV.Revision() + 1}
}

func ringCost(e *mvcc.Event) int64 { return int64(len(e.KV) + len(e.Prev) + eventOverheadBytes) }

// extended returns the history after a batch, and how many events made way.
func (h *history) extended(view *state.View, events []mvcc.Event, limit int64) (next *history, evicted int) {
	next = &history{view: view, ring: h.ring, ringFrom: h.ringFrom, ringBytes: h.ringBytes}
	for i := range events {
		next.ringBytes += ringCost(&events[i])
	}
	if len(events) > 0 && next.ringBytes > limit {
		// Readers may be in the old array, so its events can be let go only by
		// moving the rest. Evicting a quarter at a time makes that cheap.
		for ; evicted < len(h.ring); evicted++ {
			e := &h.ring[evicted]
			if next.ringBytes <= limit-limit/4 && e.Revision >= next.ringFrom {
				break
			}
			next.ringBytes -= ringCost(e)
			next.ringFrom = e.Revision + 1
		}
		kept := h.ring[evicted:]
		next.ring = append(make([]mvcc.Event, 0, (len(kept)+len(events))*3/2), kept...)
	}
	next.ring = append(next.ring, events...)
	return next, evicted
}

// since returns the ring's events from a revision on.
func (h *history) since(revision int64) []mvcc.Event {
	// Most readers are near the end, which is also what the CPU has cached.
	tail := h.ring
	for n := 16; n < len(h.ring); n *= 8 {
		if h.ring[len(h.ring)-n].Revision < revision {
			tail = h.ring[len(h.ring)-n:]
			break
		}
	}
	i, _ := slices.BinarySearchFunc(tail, revision, func(e mvcc.Event, r int64) int { return cmp.Compare(e.Revision, r) })
	return tail[i:]
}
