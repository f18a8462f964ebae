package node

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/tenure-db/tenure/internal/node/replica"
)

type metrics struct {
	applyMetrics
	slowLogReads                                prometheus.Counter
	leaderChanges, failedProposals, failedReads prometheus.Counter
	slowReads, lateHeartbeats                   prometheus.Counter
	snapshotsSent, snapshotsInstalled           prometheus.Counter
	lostClock, logBytes                         prometheus.Counter
	classes                                     [replica.Classes]classMetrics
	pending, leaderQueueBytes                   prometheus.Gauge
	logSync, lateness                           prometheus.Histogram
}

func newCounter(f promauto.Factory, name, help string) prometheus.Counter {
	return f.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
}

func newGauge(f promauto.Factory, name, help string) prometheus.Gauge {
	return f.NewGauge(prometheus.GaugeOpts{Name: name, Help: help})
}

// newHistogram makes buckets that double from the first.
func newHistogram(f promauto.Factory, name, help string, first float64, buckets int) prometheus.Histogram {
	return f.NewHistogram(prometheus.HistogramOpts{Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(first, 2, buckets)})
}

func newMetrics(reg prometheus.Registerer) *metrics {
	f := promauto.With(reg)
	counter := func(name, help string) prometheus.Counter { return newCounter(f, name, help) }
	seconds := func(name, help string) prometheus.Histogram { return newHistogram(f, name, help, 0.001, 14) }
	return &metrics{
		applyMetrics:       newApplyMetrics(f),
		leaderChanges:      counter("etcd_server_leader_changes_seen_total", "Leaders that this member has learned of."),
		failedProposals:    counter("etcd_server_proposals_failed_total", "Commands that got no answer from the cluster in time."),
		failedReads:        counter("etcd_server_read_indexes_failed_total", "Read barriers that timed out."),
		slowReads:          counter("etcd_server_slow_read_indexes_total", "Read barriers that took over 500 ms."),
		lateHeartbeats:     counter("etcd_server_heartbeat_send_failures_total", "Times that this leader let two intervals pass between heartbeats."),
		logBytes:           counter("etcd_disk_wal_write_bytes_total", "Bytes of entries written to the raft log."),
		slowLogReads:       counter("tenure_raft_log_slow_reads_total", "Reads of the raft log for a lagging member that the leader did not wait for."),
		snapshotsSent:      counter("etcd_network_snapshot_send_success", "Snapshots sent to members that lagged."),
		snapshotsInstalled: counter("etcd_network_snapshot_receive_success", "Snapshots by which this member caught up."),
		lostClock:          counter("tenure_lease_clock_lost_seconds_total", "Real time that the lease clock missed before or during this member's terms as leader."),
		classes:            newClassMetrics(f),
		pending:            f.NewGauge(prometheus.GaugeOpts{Name: "etcd_server_proposals_pending", Help: "Commands accepted and not yet answered, renewals aside."}),
		leaderQueueBytes:   f.NewGauge(prometheus.GaugeOpts{Name: "tenure_leader_queue_bytes", Help: "Commands that wait for a place in this leader's log."}),
		logSync:            seconds("etcd_disk_wal_fsync_duration_seconds", "Time to write and sync one batch of the raft log."),
		lateness:           seconds("tenure_lease_expiry_lateness_seconds", "Real time by which a lease had outlived its TTL when this member removed it."),
	}
}

// classMetrics are the series for one class of command.
type classMetrics struct {
	refused      prometheus.Counter
	calls, bytes prometheus.Gauge
}

func newClassMetrics(f promauto.Factory) (classes [replica.Classes]classMetrics) {
	names := [replica.Classes]string{replica.Writes: "write", replica.Priority: "relief", replica.Renewals: "renewal"}
	for class, name := range names {
		labels := prometheus.Labels{"class": name}
		classes[class] = classMetrics{
			refused: f.NewCounter(prometheus.CounterOpts{
				Name: "tenure_admission_refused_total", Help: "Commands refused as too many requests.", ConstLabels: labels,
			}),
			calls: f.NewGauge(prometheus.GaugeOpts{
				Name: "tenure_admission_calls", Help: "Commands accepted and not yet answered.", ConstLabels: labels,
			}),
			bytes: f.NewGauge(prometheus.GaugeOpts{
				Name: "tenure_admission_bytes", Help: "Size of the commands accepted and not yet answered.", ConstLabels: labels,
			}),
		}
	}
	return classes
}

func (m *metrics) observeQueues(r *replica.Replica) {
	for class := range replica.Classes {
		load := r.Load(class)
		m.classes[class].calls.Set(float64(load.Calls))
		m.classes[class].bytes.Set(float64(load.Bytes))
	}
	m.pending.Set(float64(r.Load(replica.Writes).Calls + r.Load(replica.Priority).Calls))
	m.leaderQueueBytes.Set(float64(r.QueuedBytes()))
}

func one(condition bool) int64 {
	if condition {
		return 1
	}
	return 0
}

// exportGauges registers the series that are read when scraped.
func (n *Node) exportGauges() {
	f := promauto.With(n.cfg.Metrics)
	labelled := func(name, help string, labels prometheus.Labels, read func() int64) {
		f.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help, ConstLabels: labels}, func() float64 { return float64(read()) })
	}
	gauge := func(name, help string, read func() int64) { labelled(name, help, nil, read) }

	labelled("etcd_server_id", "This member's ID, as a label.", prometheus.Labels{"server_id": hex(n.id.MemberID)}, func() int64 { return 1 })
	gauge("etcd_server_has_leader", "1 if this member knows of a leader.", func() int64 { return one(n.Status().Leader != 0) })
	gauge("etcd_server_is_leader", "1 if this member leads.", func() int64 { return one(n.leads()) })
	gauge("etcd_server_is_learner", "1 if this member is a learner.", func() int64 { return one(n.Status().Learner) })
	gauge("etcd_server_proposals_committed_total", "Index of the last entry known to be committed.", func() int64 { return int64(n.Status().Commit) })
	gauge("etcd_server_proposals_applied_total", "Index of the last entry applied.", func() int64 { return int64(n.View().Index) })
	gauge("etcd_server_quota_backend_bytes", "The limit on logical size.", func() int64 { return n.cfg.QuotaBytes })

	// Alerts divide the total by the quota, and the part in use by the total to
	// call for defragmenting. Both mean what they should only on logical bytes.
	logical := func() int64 { return n.View().LogicalBytes() }
	gauge("etcd_mvcc_db_total_size_in_bytes", "The size that the quota counts: live keys and uncompacted history.", logical)
	gauge("etcd_mvcc_db_total_size_in_use_in_bytes", "The same as the total size, since nothing needs defragmenting.", logical)
	gauge("tenure_history_bytes", "The part of the total size that compaction would give back.", func() int64 { return n.View().KV.HistoryBytes() })
	gauge("tenure_compacts_regularly", "1 with auto-compaction, or after two compactions in the last half hour.", func() int64 { return one(n.compactsRegularly()) })
	gauge("etcd_debugging_auth_revision", "The revision of the users and roles.", func() int64 { return int64(n.View().Auth.Revision()) })
	gauge("tenure_state_disk_bytes", "Space that the state takes on disk.", n.store.DiskBytes)
	gauge("tenure_value_cache_bytes", "Values held in memory.", func() int64 { return n.View().KV.CachedBytes() })
	gauge("tenure_value_cache_offered_bytes", "Values that readers have loaded, on their way into the cache.", func() int64 { return n.View().KV.OfferedBytes() })
	gauge("tenure_cached_revisions", "Past revisions whose keys are held in memory for paged lists.", func() int64 { return int64(n.View().KV.CachedRevisions()) })
	gauge("tenure_cached_history_positions", "Places in the history remembered for paged lists and for watchers that are catching up.", func() int64 { return int64(n.View().KV.CachedPositions()) })
	gauge("etcd_debugging_mvcc_keys_total", "Live keys.", func() int64 { return int64(n.View().KV.Len()) })
	gauge("etcd_debugging_mvcc_current_revision", "The store's revision.", func() int64 { return n.View().KV.Revision() })
	gauge("etcd_debugging_mvcc_compact_revision", "The revision of the last compaction.", func() int64 { return max(n.View().KV.Compacted(), 0) })
	gauge("tenure_leases", "Live leases.", func() int64 { return int64(n.View().Leases.Len()) })

	gauge("tenure_raft_log_entries", "Entries in the raft log.", func() int64 { base, last := n.log.Span(); return int64(last - base) })
	gauge("tenure_raft_log_bytes", "Size of the raft log's entries.", func() int64 { all, _ := n.log.Bytes(); return all })
	gauge("tenure_raft_log_disk_bytes", "Space that the raft log takes on disk.", n.log.DiskBytes)
	gauge("tenure_raft_log_tail_bytes", "Entries of the raft log held in memory.", func() int64 { _, tail := n.log.Bytes(); return tail })
	f.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "tenure_raft_log_sync_age_seconds", Help: "Time for which the write to the raft log that is under way has waited for the disk.",
	}, func() float64 { return n.syncAge().Seconds() })
	gauge("tenure_loop_events", "Messages and disk results that wait for the raft loop.", func() int64 { return int64(len(n.events)) })
	if n.cfg.Metrics != nil {
		n.cfg.Metrics.MustRegister(prometheus.CollectorFunc(n.collectCluster))
	}
}

var (
	knownPeers   = prometheus.NewDesc("etcd_network_known_peers", "1 for each member of the cluster.", []string{"Local", "Remote"}, nil)
	raisedAlarms = prometheus.NewDesc("etcd_debugging_server_alarms", "1 for each alarm that is raised.", []string{"server_id", "alarm_type"}, nil)
)

// collectCluster reads the series whose labels follow the membership.
func (n *Node) collectCluster(series chan<- prometheus.Metric) {
	cluster := n.View().Cluster
	for _, m := range cluster.Members {
		series <- prometheus.MustNewConstMetric(knownPeers, prometheus.GaugeValue, 1, hex(n.id.MemberID), hex(m.ID))
	}
	for _, a := range cluster.Alarms {
		series <- prometheus.MustNewConstMetric(raisedAlarms, prometheus.GaugeValue, 1, hex(a.Member), a.Type.String())
	}
}
