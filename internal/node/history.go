package node

import (
	"sync/atomic"
	"time"

	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/state/mvcc"
)

const (
	// History dwarfs the live keys at historyRatio times their size, once it is
	// large enough to matter. tenure doctor and the alert rules use the same figures.
	historyRatio    = 10
	historyMinBytes = 32 << 20
	// A client that has compacted twice in compactionWindow is taken to go on doing
	// so. Kubernetes compacts every five minutes.
	compactionWindow       = 30 * time.Minute
	historyWarningInterval = time.Hour
)

// historyWatch follows compaction on the applier's goroutine.
type historyWatch struct {
	// sweepBegan is zero unless compacted versions are being removed.
	sweepBegan, lastSweep, warned time.Time
	// sweepBeforeLast is in Unix seconds. Scrapes read it too.
	sweepBeforeLast atomic.Int64
}

// sweep does one step of the applier's background work, and reports on it.
func (n *Node) sweep(a *replica.Applier) (more bool, err error) {
	h := &n.history
	keys := a.View().KV
	if keys.Swept() >= keys.Compacted() {
		return a.Sweep()
	}
	began := time.Now()
	if h.sweepBegan.IsZero() {
		h.sweepBegan = began
	}
	more, err = a.Sweep()
	n.metrics.sweepSteps.Observe(milliseconds(time.Since(began)))
	keys = a.View().KV
	if err == nil && keys.Swept() >= keys.Compacted() {
		n.finishCompaction(keys)
	}
	return more, err
}

func (n *Node) finishCompaction(keys *mvcc.View) {
	h := &n.history
	took := time.Since(h.sweepBegan)
	h.sweepBegan = time.Time{}
	h.sweepBeforeLast.Store(h.lastSweep.Unix())
	h.lastSweep = time.Now()
	n.metrics.sweeps.Observe(milliseconds(took))
	n.metrics.lastCompaction.Set(float64(h.lastSweep.Unix()))
	// The words and keys are etcd's, which log pipelines match.
	n.logger.Info("finished scheduled compaction", "compact-revision", keys.Compacted(), "took", took,
		"current-db-size-bytes", max(n.store.DiskBytes(), keys.LogicalBytes()), "current-db-size-in-use-bytes", keys.LogicalBytes())
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }

// compactsRegularly reports whether this member or some client bounds the history.
func (n *Node) compactsRegularly() bool {
	return n.cfg.CompactPeriod > 0 || n.cfg.CompactRevisions > 0 ||
		time.Since(time.Unix(n.history.sweepBeforeLast.Load(), 0)) < compactionWindow
}

// warnOfHistory is quick when there is nothing to say, since it follows every batch.
func (n *Node) warnOfHistory(keys *mvcc.View) {
	history := keys.HistoryBytes()
	live := keys.LogicalBytes() - history
	if history < historyMinBytes || history < historyRatio*live {
		return
	}
	if time.Since(n.history.warned) < historyWarningInterval || n.compactsRegularly() {
		return
	}
	n.history.warned = time.Now()
	n.logger.Warn("history dwarfs the live data, and will grow until the quota stops writes; set --auto-compaction-retention, or run etcdctl compact",
		"history-bytes", history, "live-bytes", live, "quota-bytes", n.cfg.QuotaBytes)
}
