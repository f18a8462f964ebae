package watch

import (
	"errors"
	"slices"
	"sort"

	"github.com/prometheus/client_golang/prometheus"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/mvcc"
)

const (
	// eventOverheadBytes is roughly what an event takes in memory besides its
	// encoded key-values.
	eventOverheadBytes = 208

	// A scan of the ring may pass over freeMisses events of other keys, and
	// missesPerHit more for each that it wanted. Past that, the store's index by
	// key is the quicker way.
	freeMisses   = 2048
	missesPerHit = 256
)

// history is every event that a watcher can still get. It is immutable: its
// successor may append to the same array, but only past the end of ring.
type history struct {
	view *state.View
	// ring has all the events from the revision ringFrom on, in their batches.
	ring      [][]mvcc.Event
	ringFrom  int64
	ringBytes int64

	storeReads prometheus.Counter
}

func newHistory(view *state.View, storeReads prometheus.Counter) *history {
	return &history{view: view, ringFrom: view.KV.Revision() + 1, storeReads: storeReads}
}

func (h *history) revision() int64 { return h.view.KV.Revision() }

func ringCost(batch []mvcc.Event) int64 {
	bytes := int64(cap(batch) * eventOverheadBytes)
	for i := range batch {
		if e := &batch[i]; e.Bulk != nil {
			bytes += e.Bulk.Bytes()
		} else {
			bytes += int64(len(e.KV) + len(e.Prev))
		}
	}
	return bytes
}

func lastRevision(batch []mvcc.Event) int64 { return batch[len(batch)-1].Revision }

// extended returns the history after a batch, and how many events made way.
func (h *history) extended(view *state.View, events []mvcc.Event, limit int64) (next *history, evicted int) {
	if len(events) == 0 && view.KV.Revision() != h.revision() {
		return newHistory(view, h.storeReads), 0 // The ring cannot span the gap that a snapshot leaves.
	}
	next = new(*h)
	next.view = view
	if len(events) == 0 {
		return next, 0
	}
	next.ringBytes += ringCost(events)
	// The store holds a backlog's deletions in memory anyway, and bounds what follows them.
	if next.ringBytes > limit && !view.KV.Backlogged() {
		// Readers may be in the old array, so its batches can be let go only by
		// moving the rest. Evicting a sixteenth at a time makes that cheap.
		for len(next.ring) > 0 && next.ringBytes > limit-limit/16 {
			oldest := next.ring[0]
			next.ring = next.ring[1:]
			next.ringFrom = lastRevision(oldest) + 1
			next.ringBytes -= ringCost(oldest)
			evicted += len(oldest)
		}
		next.ring = slices.Clip(next.ring) // The append below moves it.
	}
	next.ring = append(next.ring, events)
	return next, evicted
}

// scan visits the events of a span as mvcc.View.Events does, but from the ring
// where that has them.
func (h *history) scan(keys span, from mvcc.Position, through int64, visit func(*mvcc.Event) bool) (mvcc.Position, error) {
	inRing := from.Revision >= h.ringFrom
	if inRing {
		var sparse bool
		from, sparse = h.scanRing(keys, from, through, visit)
		if !sparse {
			return from, nil
		}
	}
	h.storeReads.Inc()
	next, err := h.view.KV.Events(keys.begin, keys.end, from, through, visit)
	if inRing && errors.Is(err, rpctypes.ErrGRPCCompacted) {
		return from, errOvertaken
	}
	return next, err
}

// errOvertaken means that a compaction, which the view does not show yet, spoiled
// a read of the store. The ring has the events, so the watcher has lost nothing.
var errOvertaken = errors.New("watch: a compaction overtook the read")

// scanRing also stops once the events of keys prove to be sparse.
func (h *history) scanRing(keys span, from mvcc.Position, through int64, visit func(*mvcc.Event) bool) (next mvcc.Position, sparse bool) {
	misses := freeMisses
	for _, batch := range h.since(from.Revision) {
		for i := firstAt(batch, from); i < len(batch) && batch[i].Revision <= through; i++ {
			switch e := &batch[i]; {
			case e.Bulk != nil:
				if next, stopped := scanBulk(e, keys, from, visit); stopped {
					return next, false
				}
			case keys.contains(e.Key):
				misses += missesPerHit
				if !visit(e) {
					return e.Position, false
				}
			case misses > 0:
				misses--
			case e.Revision > h.view.KV.Compacted() && !h.view.KV.Backlogged():
				return e.Position, true
			}
		}
		if lastRevision(batch) > through {
			break
		}
	}
	return mvcc.Position{Revision: through + 1}, false
}

func scanBulk(e *mvcc.Event, keys span, from mvcc.Position, visit func(*mvcc.Event) bool) (next mvcc.Position, stopped bool) {
	low := e.Bulk.Rank(keys.begin)
	if e.Compare(from) < 0 {
		low = max(low, int(from.Sub-e.Sub))
	}
	var one mvcc.Event
	for i := low; i < e.Bulk.Len() && before(e.Bulk.Key(i), keys.end); i++ {
		one = e.Bulk.Event(i)
		if !visit(&one) {
			return one.Position, true
		}
	}
	return next, false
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

// firstAt returns the index of a batch's first event that does not end before a position.
func firstAt(batch []mvcc.Event, from mvcc.Position) int {
	return sort.Search(len(batch), func(i int) bool {
		last := batch[i].Position
		if bulk := batch[i].Bulk; bulk != nil {
			last.Sub += uint32(bulk.Len() - 1)
		}
		return last.Compare(from) >= 0
	})
}
