package api

import (
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/api/reply"
)

type metrics struct {
	factory promauto.Factory

	started, handled         *prometheus.CounterVec
	handling                 *prometheus.HistogramVec
	sentBytes, receivedBytes prometheus.Counter
	slow                     prometheus.Counter

	methods sync.Map // Full method name to *methodMetrics.
}

// methodMetrics holds one method's series, so that a call looks up no labels.
type methodMetrics struct {
	started, succeeded prometheus.Counter
	handled            *prometheus.CounterVec // By code.
	handling           prometheus.Observer
}

func newMetrics(r prometheus.Registerer) *metrics {
	f := promauto.With(r)
	counter := func(name, help string) prometheus.Counter {
		return f.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	return &metrics{
		factory: f,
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

// declare creates the series of every method, so that they read zero until used.
func (m *metrics) declare(services map[string]grpc.ServiceInfo) {
	for service, info := range services {
		for _, method := range info.Methods {
			m.method("/"+service+"/"+method.Name, method.IsClientStream, method.IsServerStream)
		}
	}
}

// method returns a method's series. gRPC refuses an unknown method before any
// interceptor runs, so clients cannot add to them.
func (m *metrics) method(fullName string, clientStream, serverStream bool) *methodMetrics {
	if known, ok := m.methods.Load(fullName); ok {
		return known.(*methodMetrics)
	}
	kind := "unary"
	switch {
	case clientStream && serverStream:
		kind = "bidi_stream"
	case clientStream:
		kind = "client_stream"
	case serverStream:
		kind = "server_stream"
	}
	service, name, _ := strings.Cut(strings.TrimPrefix(fullName, "/"), "/")
	labels := prometheus.Labels{"grpc_type": kind, "grpc_service": service, "grpc_method": name}
	mm := &methodMetrics{started: m.started.With(labels), handled: m.handled.MustCurryWith(labels), handling: m.handling.With(labels)}
	mm.succeeded = mm.handled.WithLabelValues(codes.OK.String())
	m.methods.Store(fullName, mm)
	return mm
}

func (mm *methodMetrics) finish(err error, took time.Duration) {
	mm.handling.Observe(took.Seconds())
	if err == nil {
		mm.succeeded.Inc()
		return
	}
	mm.handled.WithLabelValues(status.Code(err).String()).Inc()
}

func (m *metrics) newQuota(resource string, limit int) *quota {
	q := &quota{limit: int64(limit)}
	q.refused = m.bounded(resource, q.limit, q.used.Load)
	return q
}

func (m *metrics) newBudget(resource string, limit int64) *reply.Budget {
	var b *reply.Budget
	b = reply.NewBudget(limit, m.bounded(resource, limit, func() int64 { return b.Lent() }))
	return b
}

// bounded exports a resource's fill and limit, and returns its overflow counter.
func (m *metrics) bounded(resource string, limit int64, used func() int64) prometheus.Counter {
	labels := prometheus.Labels{"resource": resource}
	m.factory.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "tenure_api_resource_used", Help: "How much of a bounded resource clients hold.", ConstLabels: labels,
	}, func() float64 { return float64(used()) })
	m.factory.NewGauge(prometheus.GaugeOpts{
		Name: "tenure_api_resource_limit", Help: "The bound on a resource that clients hold.", ConstLabels: labels,
	}).Set(float64(limit))
	return m.factory.NewCounter(prometheus.CounterOpts{
		Name: "tenure_api_resource_overflows_total", Help: "Requests that found a bounded resource used up.", ConstLabels: labels,
	})
}
