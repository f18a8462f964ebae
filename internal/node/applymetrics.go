package node

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/time/rate"

	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/state/mvcc"
)

// slowApply is etcd's default for --warning-apply-duration.
const slowApply = 100 * time.Millisecond

// applyMetrics are the series that the applier moves, once for each batch.
type applyMetrics struct {
	commit, leaseTTLs                            prometheus.Histogram
	slow, puts, deletes, txns, swept             prometheus.Counter
	granted, renewed, revoked                    prometheus.Counter
	expired, expiredAsLeader                     prometheus.Counter
	putBytes, installingSnapshot, lastCompaction prometheus.Gauge
	sweepSteps, sweeps                           prometheus.Histogram

	slowWarnings *rate.Sometimes
}

func newApplyMetrics(f promauto.Factory) applyMetrics {
	return applyMetrics{
		commit:   newHistogram(f, "etcd_disk_backend_commit_duration_seconds", "Time to apply one batch of entries and commit it to the state.", 0.001, 14),
		slow:     newCounter(f, "etcd_server_slow_apply_total", "Batches of entries that took over 100 ms to apply."),
		puts:     newCounter(f, "etcd_mvcc_put_total", "Puts applied, those of transactions included."),
		deletes:  newCounter(f, "etcd_mvcc_delete_total", "Deletes applied, those of transactions and of leases' keys included."),
		txns:     newCounter(f, "etcd_mvcc_txn_total", "Transactions applied that may write."),
		putBytes: newGauge(f, "etcd_debugging_mvcc_total_put_size_in_bytes", "Size of all the keys and values that were put."),

		granted:         newCounter(f, "etcd_debugging_lease_granted_total", "Leases granted."),
		renewed:         newCounter(f, "etcd_debugging_lease_renewed_total", "Renewals applied while this member led."),
		revoked:         newCounter(f, "etcd_debugging_lease_revoked_total", "Leases revoked or expired."),
		leaseTTLs:       newHistogram(f, "etcd_debugging_lease_ttl_total", "TTLs of the leases granted, in seconds.", 1, 24),
		expired:         newCounter(f, "etcd_server_lease_expired_total", "Leases that expired."),
		expiredAsLeader: newCounter(f, "etcd_debugging_server_lease_expired_total", "Leases that expired while this member led."),

		swept:          newCounter(f, "etcd_debugging_mvcc_db_compaction_keys_total", "Versions that compaction has removed."),
		sweepSteps:     newHistogram(f, "etcd_debugging_mvcc_db_compaction_pause_duration_milliseconds", "Time for which one step of compaction kept writes waiting.", 1, 13),
		sweeps:         newHistogram(f, "etcd_debugging_mvcc_db_compaction_total_duration_milliseconds", "Time from a compaction until its versions were removed.", 100, 14),
		lastCompaction: newGauge(f, "etcd_debugging_mvcc_db_compaction_last", "Unix time at which the last compaction ended, or 0."),

		installingSnapshot: newGauge(f, "etcd_server_snapshot_apply_in_progress_total", "1 while a snapshot from the leader is being installed."),
		slowWarnings:       &rate.Sometimes{Interval: time.Second},
	}
}

func (n *Node) observeApply(took time.Duration, applied replica.ApplyResult) {
	m := &n.metrics.applyMetrics
	m.commit.Observe(took.Seconds())
	if took > slowApply {
		m.slow.Inc()
		m.slowWarnings.Do(func() { n.logger.Warn("apply request took too long", "took", took, "expected-duration", slowApply) })
	}
	leases := applied.Leases
	for _, micros := range leases.GrantedMicros {
		m.leaseTTLs.Observe(float64(micros) / 1e6)
	}
	add(m.granted, len(leases.GrantedMicros))
	add(m.revoked, leases.Revoked+len(applied.Expired))
	add(m.expired, len(applied.Expired))
	// In etcd only the leader sees these, so dashboards add up the members.
	if n.leads() {
		add(m.renewed, leases.Renewed)
		add(m.expiredAsLeader, len(applied.Expired))
	}
}

func (m *applyMetrics) observeKeys(counts mvcc.Counts) {
	add(m.puts, counts.Puts)
	add(m.putBytes, counts.PutBytes)
	add(m.deletes, counts.Deletes)
	add(m.txns, counts.Txns)
	add(m.swept, counts.Swept)
}

// add spares most batches the atomic operations on series that they do not move.
func add[N int | int64](series interface{ Add(float64) }, count N) {
	if count != 0 {
		series.Add(float64(count))
	}
}
