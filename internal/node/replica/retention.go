package replica

import "go.etcd.io/raft/v3/tracker"

const (
	// catchUpBytes caps the log kept for members that are out of touch.
	catchUpBytes = 32 << 20
	// maxLogBytes caps the log kept for members that are catching up. One that
	// falls further behind gets a snapshot.
	maxLogBytes = 1 << 30
	// flushBytes is how much log may pile up that a restart would replay.
	flushBytes = 128 << 20
)

// retention decides how much of the log to keep.
type retention struct {
	durable  uint64
	flushing bool
}

func (r *Replica) considerFlush() {
	k := &r.retention
	if k.flushing || r.view.Index <= k.durable {
		return
	}
	base, _ := r.log.Span()
	if r.view.Index-k.durable >= r.cfg.FlushEntries || r.log.CutFor(r.affordable(flushBytes, 4)) > max(k.durable, base) {
		k.flushing = true
		r.work.Flush = true
	}
}

// Durable reports the index up to which the state would survive a crash. The
// caller reports it at the start, after each flush, and now and then, since
// the store also flushes by itself.
func (r *Replica) Durable(index uint64) {
	r.retention = retention{durable: index}
	r.considerFlush() // Entries may have applied during the flush, and no more may come.
	// Raft reads entries until it has been told that they applied.
	safe := min(index, r.view.Index)
	wanted := max(r.view.Index-min(r.view.Index, r.cfg.CatchUpEntries), r.log.CutFor(r.affordable(catchUpBytes, 4)))
	if r.leader != nil {
		r.eachFollower(func(_ uint64, p tracker.Progress) {
			wanted = min(wanted, max(p.Match, p.PendingSnapshot, r.log.CutFor(r.affordable(maxLogBytes, 1))))
		})
	}
	if base, _ := r.log.Span(); min(safe, wanted) > base {
		r.work.Truncate = min(safe, wanted)
	}
}
