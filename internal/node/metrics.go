package node

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct {
	leaderChanges, failedProposals, failedReads prometheus.Counter
	snapshotsSent, snapshotsInstalled           prometheus.Counter
	expired, lostClock                          prometheus.Counter
	refused                                     *prometheus.CounterVec
	leaderQueueBytes                            prometheus.Gauge
	logSync, commit, lateness                   prometheus.Histogram
}

func newMetrics(reg prometheus.Registerer) *metrics {
	f := promauto.With(reg)
	counter := func(name, help string) prometheus.Counter {
		return f.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	seconds := func(name, help string) prometheus.Histogram {
		return f.NewHistogram(prometheus.HistogramOpts{Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(0.001, 2, 14)})
	}
	return &metrics{
		leaderChanges:      counter("etcd_server_leader_changes_seen_total", "Leaders that this member has learned of."),
		failedProposals:    counter("etcd_server_proposals_failed_total", "Commands that got no answer from the cluster in time."),
		failedReads:        counter("etcd_server_read_indexes_failed_total", "Read barriers that timed out."),
		snapshotsSent:      counter("etcd_network_snapshot_send_success", "Snapshots sent to members that lagged."),
		snapshotsInstalled: counter("etcd_network_snapshot_receive_success", "Snapshots by which this member caught up."),
		expired:            counter("etcd_server_lease_expired_total", "Leases that expired."),
		lostClock:          counter("tenure_lease_clock_lost_seconds_total", "Real time that the lease clock missed before or during this member's terms as leader."),
		refused: f.NewCounterVec(prometheus.CounterOpts{
			Name: "tenure_admission_refused_total", Help: "Commands refused as too many requests.",
		}, []string{"class"}),
		leaderQueueBytes: f.NewGauge(prometheus.GaugeOpts{Name: "tenure_leader_queue_bytes", Help: "Commands that wait for a place in this leader's log."}),
		logSync:          seconds("etcd_disk_wal_fsync_duration_seconds", "Time to write and sync one batch of the raft log."),
		commit:           seconds("etcd_disk_backend_commit_duration_seconds", "Time to apply one batch of entries and commit it to the state."),
		lateness:         seconds("tenure_lease_expiry_lateness_seconds", "How far the lease clock was past a lease's deadline when it expired."),
	}
}

func (m *metrics) observeApply(took time.Duration, lateMicros []int64) {
	m.commit.Observe(took.Seconds())
	m.expired.Add(float64(len(lateMicros)))
	for _, late := range lateMicros {
		m.lateness.Observe(float64(late) / 1e6)
	}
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
	gauge("etcd_server_proposals_pending", "Commands accepted and not yet answered, renewals aside.", func() int64 {
		return int64(n.admission.load(writes).calls + n.admission.load(priority).calls)
	})
	gauge("etcd_server_quota_backend_bytes", "The limit on logical size.", func() int64 { return n.cfg.QuotaBytes })

	// Alerts divide the total by the quota, and the part in use by the total to
	// call for defragmenting. Both mean what they should only on logical bytes.
	logical := func() int64 { return n.View().LogicalBytes() }
	gauge("etcd_mvcc_db_total_size_in_bytes", "The size that the quota counts: live keys and uncompacted history.", logical)
	gauge("etcd_mvcc_db_total_size_in_use_in_bytes", "The same as the total size, since nothing needs defragmenting.", logical)
	gauge("tenure_state_disk_bytes", "Space that the state takes on disk.", n.store.DiskBytes)
	gauge("tenure_value_cache_bytes", "Values held in memory.", func() int64 { return n.View().KV.CachedBytes() })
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
	gauge("tenure_loop_events", "Messages and disk results that wait for the raft loop.", func() int64 { return int64(len(n.events)) })
	for c := range classes {
		labels := prometheus.Labels{"class": classNames[c]}
		n.metrics.refused.With(labels)
		labelled("tenure_admission_calls", "Commands accepted and not yet answered.", labels, func() int64 { return int64(n.admission.load(c).calls) })
		labelled("tenure_admission_bytes", "Size of the commands accepted and not yet answered.", labels, func() int64 { return int64(n.admission.load(c).bytes) })
	}
}
