package api

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/status"
)

// An observer is told how a call has ended.
type observer func(err error, took time.Duration)

// etcdSeries are those that etcd keeps for particular methods, beside gRPC's own.
type etcdSeries struct {
	requests *prometheus.CounterVec
	byMethod map[string][]observer
}

// requestTypes are the values of the label "type" on etcd's request durations.
var requestTypes = map[string]string{
	pb.KV_Range_FullMethodName:          "Range",
	pb.KV_Put_FullMethodName:            "Put",
	pb.KV_DeleteRange_FullMethodName:    "DeleteRange",
	pb.KV_Txn_FullMethodName:            "Txn",
	pb.KV_Compact_FullMethodName:        "Compaction",
	pb.Lease_LeaseGrant_FullMethodName:  "LeaseGrant",
	pb.Lease_LeaseRevoke_FullMethodName: "LeaseRevoke",
}

func newEtcdSeries(f promauto.Factory) etcdSeries {
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return f.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	histogram := func(name, help string, first float64, buckets int, labels ...string) *prometheus.HistogramVec {
		return f.NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(first, 2, buckets)}, labels)
	}
	s := etcdSeries{
		requests: counter("etcd_server_client_requests_total", "Client calls ended.", "type", "client_api_version"),
		byMethod: map[string][]observer{},
	}
	on := func(method string, observe observer) { s.byMethod[method] = append(s.byMethod[method], observe) }

	durations := histogram("etcd_server_request_duration_seconds", "Time that a call on keys or leases took.", 0.001, 14, "type", "success")
	for method, kind := range requestTypes {
		on(method, timeByOutcome(durations.MustCurryWith(prometheus.Labels{"type": kind})))
	}
	ranges := countSuccess(counter("etcd_mvcc_range_total", "Ranges that this member has served.").WithLabelValues())
	on(pb.KV_Range_FullMethodName, ranges)
	on(pb.KV_RangeStream_FullMethodName, ranges)

	for method, name := range map[string]string{
		pb.Maintenance_Hash_FullMethodName:       "etcd_mvcc_hash_duration_seconds",
		pb.Maintenance_HashKV_FullMethodName:     "etcd_mvcc_hash_rev_duration_seconds",
		pb.Maintenance_Defragment_FullMethodName: "etcd_disk_backend_defrag_duration_seconds",
		pb.Maintenance_Snapshot_FullMethodName:   "etcd_disk_backend_snapshot_duration_seconds",
	} {
		series := histogram(name, "Time that a call of "+method+" took.", 0.01, 17).WithLabelValues()
		on(method, func(_ error, took time.Duration) { series.Observe(took.Seconds()) })
	}

	promoted := counter("etcd_server_learner_promote_successes", "Promotions asked of this member that succeeded.")
	refused := counter("etcd_server_learner_promote_failures", "Promotions asked of this member that failed, by status code.", "Reason")
	on(pb.Cluster_MemberPromote_FullMethodName, countSuccess(promoted.WithLabelValues()))
	on(pb.Cluster_MemberPromote_FullMethodName, func(err error, _ time.Duration) {
		if err != nil {
			refused.WithLabelValues(status.Code(err).String()).Inc()
		}
	})
	return s
}

// observersOf leaves the client's version unknown: it is the client's own text,
// which would let it make series without limit.
func (s etcdSeries) observersOf(method string, unary bool) []observer {
	kind := "stream"
	if unary {
		kind = "unary"
	}
	calls := s.requests.WithLabelValues(kind, "unknown")
	return append([]observer{func(error, time.Duration) { calls.Inc() }}, s.byMethod[method]...)
}

func countSuccess(series prometheus.Counter) observer {
	return func(err error, _ time.Duration) {
		if err == nil {
			series.Inc()
		}
	}
}

func timeByOutcome(bySuccess prometheus.ObserverVec) observer {
	succeeded := bySuccess.WithLabelValues("true")
	failed := bySuccess.WithLabelValues("false")
	return func(err error, took time.Duration) {
		if err == nil {
			succeeded.Observe(took.Seconds())
		} else {
			failed.Observe(took.Seconds())
		}
	}
}
