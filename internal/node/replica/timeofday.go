package replica

import (
	"slices"

	"github.com/tenure-db/tenure/internal/wire"
)

// SetTimeOfDay gives the time that the next turn's entries carry into the
// histories of leases and locks. Nothing is decided by it, so it may be wrong.
func (r *Replica) SetTimeOfDay(unixMillis int64) { r.unixMillis = max(unixMillis, 0) }

// timeOfDayFor returns the time for the next entry, or zero if that entry can
// touch no lease or the cluster is at format 1.
func (r *Replica) timeOfDayFor(commands []wire.Command) int64 {
	l := r.leader
	// A command that names its client shows that the format has been raised, and
	// may grant a lease that the view will lack until the entry applies.
	if slices.ContainsFunc(commands, func(c wire.Command) bool { return c.Client != "" }) {
		l.grantIndex = l.lastIndex + 1
	}
	if l.grantIndex > r.view.Index || (r.view.Cluster.Format >= wire.Format2 && r.view.Leases.Len() > 0) {
		return r.unixMillis
	}
	return 0
}
