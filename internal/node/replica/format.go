package replica

import (
	"slices"

	"github.com/tenure-db/tenure/internal/wire"
)

// RaiseFormat has this member propose a new format, if it leads. A raise is
// never forwarded or sent again: the next leader decides for itself, and one of
// an older release would put it in an entry that its like only refuse.
func (r *Replica) RaiseFormat(format uint32) {
	if r.leader != nil {
		r.leader.wantedFormat = format
	}
}

// proposeRaise gives a raise an entry of its own.
func (r *Replica) proposeRaise() {
	l := r.leader
	if l.wantedFormat > r.logFormat() {
		l.proposedFormat = l.wantedFormat
		r.propose([]wire.Command{wire.Raise(l.wantedFormat)})
	}
}

// logFormat returns the format that the cluster will be at once this leader's
// log has applied. A follower may get there first, and send commands of that format.
func (r *Replica) logFormat() uint32 { return max(r.view.Cluster.Format, r.leader.proposedFormat) }

// withinFormat drops the commands that would stop every member that applied
// them. No member sends one, so they are left to time out.
func (r *Replica) withinFormat(commands []wire.Command) []wire.Command {
	format := r.logFormat()
	return slices.DeleteFunc(commands, func(c wire.Command) bool { return c.Format() > format })
}
