package watch

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// slowRevisions is how far behind a stream may be before its watchers count as
// slow, even though the ring still has their events.
const slowRevisions = 5000

type metrics struct {
	watchers                                  prometheus.Gauge
	delivered, evicted, storeReads, compacted prometheus.Counter
}

func newMetrics(r prometheus.Registerer) metrics {
	f := promauto.With(r)
	counter := func(name, help string) prometheus.Counter {
		return f.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	return metrics{
		watchers:   f.NewGauge(prometheus.GaugeOpts{Name: "etcd_debugging_mvcc_watcher_total", Help: "Open watchers."}),
		delivered:  counter("etcd_debugging_mvcc_events_total", "Events sent to watchers."),
		evicted:    counter("tenure_watch_ring_evicted_total", "Events that left the ring to make room."),
		storeReads: counter("tenure_watch_store_reads_total", "Reads of the store for watchers that are catching up."),
		compacted:  counter("tenure_watch_compacted_total", "Watchers ended because their events were compacted."),
	}
}

func (h *Hub) exportGauges(r prometheus.Registerer) {
	f := promauto.With(r)
	gauge := func(name, help string, value func() int64) {
		f.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 { return float64(value()) })
	}
	gauge("etcd_debugging_mvcc_watch_stream_total", "Open watch streams.", func() int64 { return h.census().streams })
	gauge("etcd_debugging_mvcc_slow_watcher_total", "Watchers that are well behind.", func() int64 { return h.census().slow })
	gauge("tenure_watch_lag_revisions", "Revisions by which the slowest watcher is behind.", func() int64 { return h.census().lag })
	gauge("tenure_watch_ring_bytes", "Bytes of recent events kept for watchers.", func() int64 { return h.history.Load().ringBytes })
	gauge("tenure_watch_ring_limit_bytes", "The bound on recent events kept for watchers.", func() int64 { return h.ringBytes })
}

type census struct{ streams, slow, lag int64 }

func (h *Hub) census() census {
	h.lock()
	defer h.unlock()
	history := h.history.Load()
	c := census{streams: int64(len(h.streams))}
	for s := range h.streams {
		if s.oldestOwed == 0 {
			continue
		}
		lag := history.view.KV.Revision() - s.oldestOwed + 1
		c.lag = max(c.lag, lag)
		if lag > slowRevisions || s.oldestOwed < history.ringFrom {
			c.slow += int64(max(s.owing, len(s.woken)))
		}
	}
	return c
}
