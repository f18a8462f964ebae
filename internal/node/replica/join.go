package replica

import (
	"maps"

	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/wire"
)

// downAfterElections is for how many election timeouts a leader must have heard
// nothing from a member before another may take its place.
const downAfterElections = 3

// attendance is what a leader needs in order to let members join. It is counted
// in ticks, so a leader that was itself paused gives nobody up.
type attendance struct {
	// silentTicks is by member. It starts at zero with the term, and with each
	// new member, so that each gets its full time to be heard.
	silentTicks map[uint64]int
	ticks       int
	// recentCommit was the commit index at most an election timeout ago. A
	// learner that has applied it is keeping up.
	recentCommit uint64
}

// tickAttendance runs before the tick adds to the silence of each link.
func (r *Replica) tickAttendance() {
	if r.leader == nil {
		return
	}
	a := &r.leader.attendance
	if a.silentTicks == nil {
		a.silentTicks = map[uint64]int{}
	}
	if a.ticks%r.electionTicks() == 0 {
		a.recentCommit = r.status.Commit
		maps.DeleteFunc(a.silentTicks, func(id uint64, _ int) bool { return r.view.Cluster.IsRemoved(id) })
	}
	a.ticks++
	for _, m := range r.view.Cluster.Members {
		if m.ID == r.cfg.ID || r.justHeard(m.ID) {
			a.silentTicks[m.ID] = 0
		} else {
			a.silentTicks[m.ID]++
		}
	}
}

// justHeard reports whether a member has connected or sent anything since the last tick.
func (r *Replica) justHeard(id uint64) bool { return r.reachable(id) && r.peers[id].silentTicks == 0 }

// contact says which members this leader can count on, and which it has given up.
func (r *Replica) contact() member.Contact {
	var contact member.Contact
	for _, m := range r.view.Cluster.Members {
		switch {
		case m.ID == r.cfg.ID, r.inTouch(m.ID):
			contact.Up = append(contact.Up, m.ID)
		case !r.justHeard(m.ID) && r.leader.attendance.silentTicks[m.ID] >= downAfterElections*r.electionTicks():
			contact.Down = append(contact.Down, m.ID)
		}
	}
	return contact
}

// inTouch reports whether a member answers, and has room to take entries.
func (r *Replica) inTouch(id uint64) bool {
	return r.reachable(id) && r.peers[id].silentTicks < r.electionTicks() && !r.LeavesOut(id)
}

// proposePromotion promotes a member that has joined and caught up. It is due
// by the replicated state alone, so it outlasts a crash of the learner or the leader.
func (r *Replica) proposePromotion() {
	l := r.leader
	if l.reconfigIndex > r.view.Index {
		return
	}
	for i := range r.view.Cluster.Members {
		m := &r.view.Cluster.Members[i]
		if m.Joining && r.keepsUp(m.ID) && r.view.Cluster.MayPromote(r.contact()) {
			promotion := member.Promote(m.ID)
			promotion.Caller.System = true
			r.propose([]wire.Command{promotion})
			return
		}
	}
}

func (r *Replica) keepsUp(id uint64) bool {
	a := &r.leader.attendance
	f := r.leader.followers[id]
	return f != nil && a.ticks > 0 && f.applied > 0 && f.applied >= a.recentCommit && r.inTouch(id)
}
