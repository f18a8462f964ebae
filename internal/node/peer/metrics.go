package peer

import (
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct {
	sent, received, dropped, disconnects *prometheus.CounterVec
	active, queueBytes                   *prometheus.GaugeVec
	roundTrip                            *prometheus.HistogramVec
	overflows, unreadable                *prometheus.CounterVec
	sending, receiving                   transferVecs
}

type linkMetrics struct {
	sent, received, dropped, disconnects prometheus.Counter
	active, queueBytes                   prometheus.Gauge
	roundTrip                            prometheus.Observer
	unreadable                           prometheus.Counter
	sending, receiving                   transferMetrics
}

// transferVecs are the series for snapshots in one direction, and transferMetrics
// those of one member.
type transferVecs struct {
	underWay *prometheus.GaugeVec
	failed   *prometheus.CounterVec
	took     *prometheus.HistogramVec
}

type transferMetrics struct {
	underWay prometheus.Gauge
	failed   prometheus.Counter
	took     prometheus.Observer
}

func (v transferVecs) with(member string) transferMetrics {
	return transferMetrics{v.underWay.WithLabelValues(member), v.failed.WithLabelValues(member), v.took.WithLabelValues(member)}
}

func (m transferMetrics) measure(transfer func() error) error {
	began := time.Now()
	m.underWay.Inc()
	defer m.underWay.Dec()
	if err := transfer(); err != nil {
		m.failed.Inc()
		return err
	}
	m.took.Observe(time.Since(began).Seconds())
	return nil
}

func newMetrics(reg prometheus.Registerer) *metrics {
	f := promauto.With(reg)
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return f.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	gauge := func(name, help string, labels ...string) *prometheus.GaugeVec {
		return f.NewGaugeVec(prometheus.GaugeOpts{Name: name, Help: help}, labels)
	}
	transfers := func(verb, label string) transferVecs {
		prefix := "etcd_network_snapshot_" + verb
		return transferVecs{
			underWay: gauge(prefix+"_inflights_total", "Snapshots under way.", label),
			failed:   counter(prefix+"_failures", "Snapshots that did not arrive.", label),
			took: f.NewHistogramVec(prometheus.HistogramOpts{
				Name: prefix + "_total_duration_seconds", Help: "Time to transfer a snapshot.", Buckets: prometheus.ExponentialBuckets(0.1, 2, 10),
			}, []string{label}),
		}
	}
	m := &metrics{
		sending:     transfers("send", "To"),
		receiving:   transfers("receive", "From"),
		unreadable:  counter("etcd_network_peer_received_failures_total", "Frames from a member that could not be decoded.", "From"),
		sent:        counter("etcd_network_peer_sent_bytes_total", "Bytes sent to a member.", "To"),
		received:    counter("etcd_network_peer_received_bytes_total", "Bytes received from a member.", "From"),
		dropped:     counter("etcd_network_peer_sent_failures_total", "Messages dropped because the link was down or its queue full.", "To"),
		disconnects: counter("etcd_network_disconnected_peers_total", "Times that the link to a member was lost.", "Local", "Remote"),
		active:      gauge("etcd_network_active_peers", "1 while the link to a member is up.", "Local", "Remote"),
		queueBytes:  gauge("tenure_peer_queue_bytes", "Messages waiting to be sent to a member.", "To"),
		overflows:   counter("tenure_peer_overflows_total", "Callers and requests that a limit of the peer port turned away.", "limit"),
		roundTrip: f.NewHistogramVec(prometheus.HistogramOpts{
			Name: "etcd_network_peer_round_trip_time_seconds", Help: "Time for a ping to a member to come back.",
			Buckets: prometheus.ExponentialBuckets(0.0001, 2, 16),
		}, []string{"To"}),
	}
	for _, limit := range []string{greetingLimit, guestLimit, contactLimit, callBackLimit} {
		m.overflows.WithLabelValues(limit)
	}
	return m
}

// The values of the label "limit".
const (
	greetingLimit = "greeting"
	guestLimit    = "unknown_members"
	contactLimit  = "streams"
	callBackLimit = "call_backs"
)

func (m *metrics) overflowed(limit string) { m.overflows.WithLabelValues(limit).Inc() }

func hex(id uint64) string { return strconv.FormatUint(id, 16) }

func (m *metrics) forLink(from, to uint64) linkMetrics {
	local := hex(from)
	remote := hex(to)
	return linkMetrics{
		sent: m.sent.WithLabelValues(remote), received: m.received.WithLabelValues(remote),
		dropped: m.dropped.WithLabelValues(remote), disconnects: m.disconnects.WithLabelValues(local, remote),
		active: m.active.WithLabelValues(local, remote), queueBytes: m.queueBytes.WithLabelValues(remote),
		roundTrip: m.roundTrip.WithLabelValues(remote), unreadable: m.unreadable.WithLabelValues(remote),
		sending: m.sending.with(remote), receiving: m.receiving.with(remote),
	}
}

// forget drops a member's series, so that replacing members adds none for good.
func (m *metrics) forget(id uint64) {
	for _, vec := range []*prometheus.MetricVec{
		m.sent.MetricVec, m.received.MetricVec, m.dropped.MetricVec, m.disconnects.MetricVec,
		m.active.MetricVec, m.queueBytes.MetricVec, m.roundTrip.MetricVec, m.unreadable.MetricVec,
		m.sending.underWay.MetricVec, m.sending.failed.MetricVec, m.sending.took.MetricVec,
		m.receiving.underWay.MetricVec, m.receiving.failed.MetricVec, m.receiving.took.MetricVec,
	} {
		for _, label := range []string{"To", "From", "Remote"} {
			vec.DeletePartialMatch(prometheus.Labels{label: hex(id)})
		}
	}
}
