package api

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/api/lockpb"
	"github.com/tenure-db/tenure/internal/share"
)

type metrics struct {
	factory promauto.Factory

	started, handled         *prometheus.CounterVec
	sent, received           *prometheus.CounterVec
	etcd                     etcdSeries
	handling                 *prometheus.HistogramVec
	sentBytes, receivedBytes prometheus.Counter
	slow                     prometheus.Counter
}

// methodMetrics holds one method's series, so that a call looks up no labels.
type methodMetrics struct {
	started, succeeded prometheus.Counter
	handled            *prometheus.CounterVec // By code.
	handling           prometheus.Observer
	// sent and received count messages.
	sent, received prometheus.Counter
	// observers move the series that etcd keeps for this method alone.
	observers []observer
}

func newMetrics(r prometheus.Registerer) *metrics {
	f := promauto.With(r)
	counter := func(name, help string) prometheus.Counter {
		return f.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	return &metrics{
		factory: f,
		etcd:    newEtcdSeries(f),
		sent: f.NewCounterVec(prometheus.CounterOpts{
			Name: "grpc_server_msg_sent_total", Help: "Messages sent to clients.",
		}, []string{"grpc_type", "grpc_service", "grpc_method"}),
		received: f.NewCounterVec(prometheus.CounterOpts{
			Name: "grpc_server_msg_received_total", Help: "Messages received from clients.",
		}, []string{"grpc_type", "grpc_service", "grpc_method"}),
		started: f.NewCounterVec(prometheus.CounterOpts{
			Name: "grpc_server_started_total", Help: "Client calls begun.",
		}, []string{"grpc_type", "grpc_service", "grpc_method"}),
		handled: f.NewCounterVec(prometheus.CounterOpts{
			Name: "grpc_server_handled_total", Help: "Client calls ended, by status code.",
		}, []string{"grpc_type", "grpc_service", "grpc_method", "grpc_code"}),
		handling: f.NewHistogramVec(prometheus.HistogramOpts{
			Name: "grpc_server_handling_seconds", Help: "Time from a client call's start to its end.",
			Buckets: append([]float64{.0005, .001, .0025}, prometheus.DefBuckets...),
		}, []string{"grpc_type", "grpc_service", "grpc_method"}),
		sentBytes:     counter("etcd_network_client_grpc_sent_bytes_total", "Bytes of messages sent to clients."),
		receivedBytes: counter("etcd_network_client_grpc_received_bytes_total", "Bytes of messages received from clients."),
		slow:          counter("tenure_api_slow_requests_total", "Unary calls that took longer than the warning threshold."),
	}
}

// method creates a method's series, so that they read zero until it is used.
func (m *metrics) method(service string, d grpc.StreamDesc) *methodMetrics {
	kind := "unary"
	switch {
	case d.ClientStreams && d.ServerStreams:
		kind = "bidi_stream"
	case d.ClientStreams:
		kind = "client_stream"
	case d.ServerStreams:
		kind = "server_stream"
	}
	labels := prometheus.Labels{"grpc_type": kind, "grpc_service": service, "grpc_method": d.StreamName}
	name := "/" + service + "/" + d.StreamName
	mm := &methodMetrics{
		started: m.started.With(labels), handled: m.handled.MustCurryWith(labels),
		sent: m.sent.With(labels), received: m.received.With(labels),
		observers: m.etcd.observersOf(name, kind == "unary"),
	}
	// etcd's critical alert on slow requests covers every unary call, and the time
	// that these take is up to whoever holds the lock.
	if name == lockpb.Lock_Lock_FullMethodName || name == lockpb.Election_Campaign_FullMethodName {
		labels["grpc_type"] = "blocking"
	}
	mm.handling = m.handling.With(labels)
	mm.succeeded = mm.handled.WithLabelValues(codes.OK.String())
	return mm
}

func (mm *methodMetrics) finish(err error, took time.Duration) {
	mm.handling.Observe(took.Seconds())
	for _, observe := range mm.observers {
		observe(err, took)
	}
	if err == nil {
		mm.succeeded.Inc()
		return
	}
	mm.handled.WithLabelValues(status.Code(err).String()).Inc()
}

// export adds the series of a resource that clients share.
func (m *metrics) export(resource string, p *share.Pool) {
	labels := prometheus.Labels{"resource": resource}
	gauge := func(name, help string, value func() int64) {
		m.factory.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help, ConstLabels: labels}, func() float64 { return float64(value()) })
	}
	counter := func(name, help string, value func() int64) {
		m.factory.NewCounterFunc(prometheus.CounterOpts{Name: name, Help: help, ConstLabels: labels}, func() float64 { return float64(value()) })
	}
	gauge("tenure_api_resource_used", "How much of a bounded resource clients hold.", p.Used)
	gauge("tenure_api_resource_limit", "The bound on a resource that clients hold.", p.Limit)
	gauge("tenure_api_resource_waiting", "Calls that wait for room in a bounded resource.", p.Waiting)
	counter("tenure_api_resource_overflows_total", "Requests that found a bounded resource used up.", p.Overflows)
	counter("tenure_api_resource_evictions_total", "Streams and connections ended to make room in a bounded resource.", p.Evictions)
}
