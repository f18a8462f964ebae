package watch

import (
	"iter"
	"slices"
	"sort"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/mvcc"
)

// eventOverheadBytes is roughly what an event takes in the ring besides its
// encoded key-values.
const eventOverheadBytes = 208

// history is every event that a watcher can still get. It is immutable: its
// successor may append to the same array, but only past the end of ring.
type history struct {
	view *state.View
	// ring has all the events from the revision ringFrom on, in their batches.
	ring      [][]mvcc.Event
	ringFrom  int64
	ringBytes int64
}

func newHistory(view *state.View) *history {
	return &history{view: view, ringFrom: view.KV.Revision() + 1}
}

func (h *history) revision() int64 { return h.view.KV.Revision() }

func ringCost(batch []mvcc.Event) int64 {
	bytes := cap(batch) * eventOverheadBytes
	for i := range batch {
		bytes += len(batch[i].KV) + len(batch[i].Prev)
	}
	return int64(bytes)
}

func lastRevision(batch []mvcc.Event) int64 { return batch[len(batch)-1].Revision }

// extended returns the history after a batch, and how many events made way.
func (h *history) extended(view *state.View, events []mvcc.Event, limit int64) (next *history, evicted int) {
	if len(events) == 0 && view.KV.Revision() != h.revision() {
		return newHistory(view), 0 // The ring cannot span the gap that a snapshot leaves.
	}
	next = &history{view: view, ring: h.ring, ringFrom: h.ringFrom, ringBytes: h.ringBytes}
	if len(events) == 0 {
		return next, 0
	}
	if next.ringBytes += ringCost(events); next.ringBytes > limit {
		// Readers may be in the old array, so its batches can be let go only by
		// moving the rest. Evicting a sixteenth at a time makes that cheap.
		for len(next.ring) > 0 && next.ringBytes > limit-limit/16 {
			oldest := next.ring[0]
			next.ring, next.ringFrom, next.ringBytes = next.ring[1:], lastRevision(oldest)+1, next.ringBytes-ringCost(oldest)
			evicted += len(oldest)
		}
		next.ring = slices.Clip(next.ring) // The append below moves it.
	}
	next.ring = append(next.ring, events)
	return next, evicted
}

// since returns the ring's batches from the one that has a revision on.
func (h *history) since(revision int64) [][]mvcc.Event {
	// Most readers are near the end, which is also what the CPU has cached.
	tail := h.ring
	for n := 2; n < len(h.ring); n *= 8 {
		if lastRevision(h.ring[len(h.ring)-n]) < revision {
			tail = h.ring[len(h.ring)-n:]
			break
		}
	}
	return tail[sort.Search(len(tail), func(i int) bool { return lastRevision(tail[i]) >= revision }):]
}

// eachEvent yields the events of some batches, from a revision on.
func eachEvent(batches [][]mvcc.Event, revision int64) iter.Seq[*mvcc.Event] {
	return func(yield func(*mvcc.Event) bool) {
		for _, batch := range batches {
			for i := sort.Search(len(batch), func(i int) bool { return batch[i].Revision >= revision }); i < len(batch); i++ {
				if !yield(&batch[i]) {
					return
				}
			}
		}
	}
}
