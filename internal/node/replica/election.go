package replica

import (
	"slices"
	"time"

	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/tracker"
)

// peer is a member to which the link is up.
type peer struct {
	silentTicks int
}

func (r *Replica) reachable(id uint64) bool { return r.peers[id] != nil }

// Connected reports a new link to a member. Whatever was sent on the previous
// one may have been lost.
func (r *Replica) Connected(id uint64) {
	r.peers[id], r.lastAck = &peer{}, ack{}
	switch r.status.Leader {
	case id:
		r.resend(isRenewal)
		r.reads.askAgain()
	case raft.None:
		r.startFastElection()
	}
}

// Disconnected reports that the link to a member is down.
func (r *Replica) Disconnected(id uint64) {
	delete(r.peers, id)
	r.Dropped(id)
}

// Dropped reports that messages to a member were not sent.
func (r *Replica) Dropped(id uint64) { r.raft.ReportUnreachable(id) }

// Gone reports evidence that a member's process has ended. If it led, there is
// no need to wait out the election timeout. A false report is harmless, as
// members that still hear from the leader ignore a pre-vote.
func (r *Replica) Gone(id uint64) {
	if r.raft.BasicStatus().Lead != id {
		return
	}
	if r.raft.ForgetLeader() == nil {
		r.fastElection.without = id
		r.startFastElection()
	}
}

// fastElection makes the voters campaign in turn, well before raft's timeout would,
// when there is reason to think that nobody leads. It ends with a leader or
// after one election timeout, and then raft's random timeouts take over.
type fastElection struct {
	active      bool
	next, until time.Duration
	without     uint64 // The leader that is gone, which takes no turn.
}

func (h *fastElection) wake() time.Duration {
	if !h.active {
		return never
	}
	return h.next
}

// turnOrder returns how long this member lets the others go first, and how long
// it takes for all to have had a turn.
func (r *Replica) turnOrder() (wait, round time.Duration, voter bool) {
	voters := slices.DeleteFunc(r.view.Cluster.Voters(), func(id uint64) bool { return id == r.fastElection.without })
	rank, slot := slices.Index(voters, r.cfg.ID), r.cfg.Heartbeat/3
	return time.Duration(rank) * slot, time.Duration(len(voters)) * slot, rank >= 0
}

func (r *Replica) startFastElection() {
	if wait, _, voter := r.turnOrder(); voter && !r.fastElection.active {
		// The times are relative until the next turn, which knows the time.
		r.fastElection.active, r.fastElection.next, r.fastElection.until = true, wait, 0
	}
}

// noteElection lets an election that has begun run its course.
func (r *Replica) noteElection(newTerm bool) {
	if wait, _, _ := r.turnOrder(); newTerm && r.fastElection.active && r.fastElection.until != 0 {
		r.fastElection.next = r.now + 2*r.cfg.Heartbeat + wait
	}
}

func (r *Replica) campaignIfDue() {
	h := &r.fastElection
	if h.active && h.until == 0 {
		h.next, h.until = r.now+h.next, r.now+r.cfg.ElectionTimeout
	}
	if r.status.Leader != raft.None || r.now > h.until {
		*h = fastElection{}
	}
	if !h.active || r.now < h.next {
		return
	}
	_, round, _ := r.turnOrder()
	h.next = r.now + max(round, time.Millisecond)
	// A vote that is still being synced would be wasted by a new campaign.
	if r.logBacklog.count == 0 {
		_ = r.raft.Campaign() // Fails only by doing nothing.
	}
}

// TransferLeadership asks this member, if it leads, to let the given voter take over.
func (r *Replica) TransferLeadership(to uint64) {
	if r.leader != nil {
		r.leader.successor = to
	}
}

// Successor returns the voter that this leader could hand over to soonest, and
// the last entry which that voter has synced. It returns zero if there is none.
func (r *Replica) Successor() (id, match uint64) {
	if r.leader == nil {
		return raft.None, 0
	}
	r.eachFollower(func(candidate uint64, p tracker.Progress) {
		if !p.IsLearner && p.Match > match {
			id, match = candidate, p.Match
		}
	})
	return id, match
}

// eachFollower visits, in order of ID, the members that are in touch.
func (r *Replica) eachFollower(visit func(uint64, tracker.Progress)) {
	r.raft.WithProgress(func(id uint64, _ raft.ProgressType, p tracker.Progress) {
		if r.reachable(id) && r.peers[id].silentTicks < r.electionTicks() {
			visit(id, p)
		}
	})
}

// backlog counts work given to a disk and not yet done.
type backlog struct {
	count        int
	stalledTicks int
}

func (b *backlog) finish() { b.count, b.stalledTicks = b.count-1, 0 }

func (b *backlog) stalledFor(ticks int) bool {
	if b.count > 0 {
		b.stalledTicks++
	}
	return b.stalledTicks > ticks
}

// watchDisk gives up leadership when this member's disk has stalled, which raft
// cannot see, since heartbeats never touch the disk. The log counts as stalled
// only if a follower's is ahead: if all are slow, moving would not help.
func (r *Replica) watchDisk() {
	logStalled := r.logBacklog.stalledFor(r.electionTicks())
	stateStalled := r.stateBacklog.stalledFor(3 * r.electionTicks())
	if r.leader == nil || r.status.HandingOver || (!logStalled && !stateStalled) {
		return
	}
	successor, match := r.Successor()
	if _, synced := r.log.Span(); successor != raft.None && (stateStalled || match > synced) {
		r.cfg.Logger.Warn("giving up leadership, because this member's disk has stalled")
		r.TransferLeadership(successor)
	}
}
