package archive

import (
	"math"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/tenure-db/tenure/internal/feed"
)

type metrics struct {
	// newest is the newest restorable point, and feed is the one being read. Either may be nil.
	newest atomic.Pointer[Point]
	feed   atomic.Pointer[feed.Feed]

	writing        prometheus.Gauge
	gaps, failures prometheus.Counter
	stored         *prometheus.CounterVec
}

func newMetrics(registerer prometheus.Registerer) *metrics {
	with := promauto.With(registerer)
	m := &metrics{
		writing: with.NewGauge(prometheus.GaugeOpts{
			Name: "tenure_archive_writing",
			Help: "1 if this runner writes the backup, and 0 if it stands by.",
		}),
		gaps: with.NewCounter(prometheus.CounterOpts{
			Name: "tenure_archive_gaps_total",
			Help: "Times that this runner lost the source's history, and began a new span.",
		}),
		failures: with.NewCounter(prometheus.CounterOpts{
			Name: "tenure_archive_failures_total",
			Help: "Failed attempts to use the target, or to get a base or a hash.",
		}),
		stored: with.NewCounterVec(prometheus.CounterOpts{
			Name: "tenure_archive_stored_bytes_total",
			Help: "Bytes of new segments and bases, by the target's folder.",
		}, []string{"folder"}),
	}
	with.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "tenure_archive_newest_point_age_seconds",
		Help: "Age of the newest point that can be restored, or +Inf if there is none.",
	}, func() float64 {
		if newest := m.newest.Load(); newest != nil {
			return max(time.Since(newest.Time).Seconds(), 0)
		}
		return math.Inf(1)
	})
	with.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "tenure_archive_newest_revision",
		Help: "The newest revision that can be restored, or 0.",
	}, func() float64 {
		if newest := m.newest.Load(); newest != nil {
			return float64(newest.Revision)
		}
		return 0
	})
	with.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "tenure_archive_spool_bytes",
		Help: "Changes that wait on this runner's disk for the target.",
	}, func() float64 {
		if f := m.feed.Load(); f != nil {
			return float64(f.Backlog())
		}
		return 0
	})
	return m
}

// observe takes note of a segment that is in the target.
func (m *metrics) observe(h segmentHeader) {
	if h.Restorable {
		m.newest.Store(&Point{Revision: h.Revision, Time: h.Marked})
	}
}

func (m *metrics) describeNewest() string {
	if newest := m.newest.Load(); newest != nil {
		return newest.String()
	}
	return "none"
}
