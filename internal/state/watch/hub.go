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
	// batch. Zero means 32 MiB.
	RingBytes int64
	// Metrics receives the package's series. Nil exports none.
	Metrics prometheus.Registerer
}

// Hub connects one member's applier to its watchers.
type Hub struct {
	ringBytes int64
	metrics   metrics
	// history changes only under mu, but may be read without it.
	history atomic.Pointer[history]

	mu      sync.Mutex
	index   index
	streams map[*Stream]struct{}
	touched []*group // Scratch for Publish.
}

// NewHub returns a hub whose first events will be those after view.
func NewHub(view *state.View, o Options) *Hub {
	h := &Hub{ringBytes: cmp.Or(o.RingBytes, 32<<20), streams: map[*Stream]struct{}{}}
	h.history.Store(newHistory(view))
	h.metrics = newMetrics(o.Metrics, h)
	return h
}

// View returns the state as of the newest events that any watcher can have seen.
func (h *Hub) View() *state.View { return h.history.Load().view }

// Publish announces a view and the events, in order, that led to it from the
// last one. Call it before anyone else can learn of the view, or a watch "from
// now" could repeat a write that its client has seen. It never waits for a
// watcher, and keeps events, which must not change.
func (h *Hub) Publish(view *state.View, events []mvcc.Event) {
	h.mu.Lock()
	defer h.mu.Unlock()
	old := h.history.Load()
	next, evicted := old.extended(view, events, h.ringBytes)
	h.history.Store(next)
	h.metrics.evicted.Add(float64(evicted))

	for i := range events {
		e := &events[i]
		h.index.root.visit(e.Key, func(g *group) {
			if g.first == 0 {
				g.first = e.Revision
				h.touched = append(h.touched, g)
			}
			g.last = e.Revision
		})
	}
	for _, g := range h.touched {
		for _, w := range g.watchers {
			w.wake(g.first, g.last)
		}
		g.first, g.last = 0, 0
	}
	clear(h.touched)
	h.touched = h.touched[:0]

	if view.Auth != old.view.Auth {
		h.signalAll()
	}
}

// Reset announces a view that came from a snapshot. Watchers read the events
// that it skipped from the store, or end as compacted if those are gone.
func (h *Hub) Reset(view *state.View) {
	h.mu.Lock()
	defer h.mu.Unlock()
	first := h.history.Swap(newHistory(view)).view.KV.Revision() + 1
	h.index.root.each(func(w *watcher) { w.wake(first, view.KV.Revision()) })
	h.signalAll()
}

func (h *Hub) signalAll() {
	for s := range h.streams {
		s.signal()
	}
}
