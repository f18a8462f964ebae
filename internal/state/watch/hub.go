// Package watch delivers events to watchers: in order, with no gap or repeat,
// and never half a revision.
//
// A watcher is a cursor and holds no queue. Publishing marks the watchers that
// a batch concerns, and each stream then reads for itself, from one shared ring
// of recent events or, once it has fallen off that, from the store. So a slow
// watcher costs no memory here and delays nobody. The package starts no
// goroutine and reads no clock.
package watch

import (
	"cmp"
	"sync"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/mvcc"
)

// Options configures a Hub.
type Options struct {
	// RingBytes bounds the recent events kept in memory, apart from the latest
	// batch and those that the store has yet to take. Zero means 32 MiB.
	RingBytes int64
	// Metrics receives the package's series. Nil exports none.
	Metrics prometheus.Registerer
}

// Hub connects one member's applier to its watchers.
//
// The applier publishes a view in three steps: it calls Prepare, makes the view
// the member's current one, and calls Wake. Streams take up a prepared view at
// the moment that it becomes current, so neither watches nor reads are ever
// ahead of the other.
type Hub struct {
	current   func() *state.View
	ringBytes int64
	metrics   metrics

	// prepared is the latest notice. It belongs to the applier.
	prepared *notice
	// history is that of dispatched. It may be read without the lock.
	history atomic.Pointer[history]

	// mu is taken through lock and unlock. The applier never waits for it.
	mu         sync.Mutex
	dispatched *notice
	index      index
	streams    map[*Stream]struct{}
	touched    []*group // Scratch for dispatch.
}

// A notice tells of one view. Notices form a queue that the applier adds to
// without a lock, and that whoever holds the hub's lock empties.
type notice struct {
	history *history
	events  []mvcc.Event
	next    atomic.Pointer[notice]
}

// NewHub returns a hub that follows a member's current view, and whose first
// events will be those after it.
func NewHub(current func() *state.View, o Options) *Hub {
	h := &Hub{current: current, ringBytes: cmp.Or(o.RingBytes, 32<<20), streams: map[*Stream]struct{}{}}
	h.metrics = newMetrics(o.Metrics)
	h.prepared = &notice{history: newHistory(current(), h.metrics.storeReads)}
	h.dispatched = h.prepared
	h.history.Store(h.prepared.history)
	h.exportGauges(o.Metrics)
	return h
}

// Prepare takes the view that is about to become current, and the events, in
// order, that led to it from the last. It keeps events, which must not change.
//
// A view from a snapshot comes with none. Watchers read the events that it
// skipped from the store, or end as compacted if those are gone.
func (h *Hub) Prepare(view *state.View, events []mvcc.Event) {
	history, evicted := h.prepared.history.extended(view, events, h.ringBytes)
	h.metrics.evicted.Add(float64(evicted))
	n := &notice{history: history, events: events}
	h.prepared.next.Store(n)
	h.prepared = n
}

// Wake tells the watchers of the current view. It never waits: if a stream holds
// the lock, that stream does the work when it lets go.
func (h *Hub) Wake() {
	for h.history.Load().view != h.current() && h.mu.TryLock() {
		h.dispatch()
		h.mu.Unlock()
	}
}

// lock returns with the hub at the current view.
func (h *Hub) lock() {
	h.mu.Lock()
	h.dispatch()
}

func (h *Hub) unlock() {
	h.mu.Unlock()
	h.Wake()
}

// dispatch wakes the watchers that the notices up to the current view concern.
func (h *Hub) dispatch() {
	view := h.current()
	before := h.dispatched.history.view
	if view == before {
		return
	}
	for h.dispatched.history.view != view {
		first := h.dispatched.history.revision() + 1
		h.dispatched = h.dispatched.next.Load()
		h.touchAll(h.dispatched, first)
	}
	h.history.Store(h.dispatched.history)

	for _, g := range h.touched {
		for _, w := range g.watchers {
			w.wake(g.first, g.last)
		}
		g.first = 0
	}
	clear(h.touched)
	h.touched = h.touched[:0]

	if view.Auth != before.Auth {
		for s := range h.streams {
			s.ready.Raise()
		}
	}
}

// touchAll notes the groups that a notice concerns. Its revisions start at first.
func (h *Hub) touchAll(n *notice, first int64) {
	last := n.history.revision()
	if len(n.events) == 0 && first <= last {
		// A snapshot skipped these revisions, and they may concern anyone.
		h.index.root.each(func(g *group) { h.touch(g, first, last) })
	}
	for i := range n.events {
		e := &n.events[i]
		touch := func(g *group) { h.touch(g, e.Revision, e.Revision) }
		if e.Bulk != nil {
			h.index.root.visitBulk(e.Bulk, 0, touch)
		} else {
			h.index.root.visit(e.Key, touch)
		}
	}
}

func (h *Hub) touch(g *group, first, last int64) {
	if g.first == 0 {
		g.first = first
		h.touched = append(h.touched, g)
	}
	g.last = last
}
