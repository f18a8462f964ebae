package replica

import (
	"slices"
	"time"

	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"
)

// Gone reports evidence that a member's process has ended. If it led, there is
// no need to wait out the election timeout. A false report is harmless, as
// members that still hear from the leader ignore a pre-vote.
func (r *Replica) Gone(id uint64) {
	if r.raft.BasicStatus().Lead != id {
		return
	}
	if r.raft.ForgetLeader() == nil {
		r.fastElection.without = id
		r.fastElection.wanted = true
	}
}

// fastElection makes the voters campaign in turn, well before raft's timeout would,
// when there is reason to think that nobody leads. It ends with a leader or after
// one election timeout, and then raft's random timeouts take over.
type fastElection struct {
	// wanted asks the next turn to start one, unless one is running.
	wanted, running bool
	// next is when this member campaigns, and until is when the fast election ends.
	next, until time.Duration
	without     uint64 // The leader that is gone, which takes no turn.
}

func (e *fastElection) wake() time.Duration {
	if !e.running {
		return never
	}
	return e.next
}

// turnOrder returns how long this member lets the others go first, and how long
// it takes for all to have had a turn.
func (r *Replica) turnOrder() (wait, round time.Duration, voter bool) {
	voters := slices.DeleteFunc(r.view.Cluster.Voters(), func(id uint64) bool { return id == r.fastElection.without })
	rank := slices.Index(voters, r.cfg.ID)
	slot := r.cfg.Heartbeat / 3
	return time.Duration(rank) * slot, time.Duration(len(voters)) * slot, rank >= 0
}

// noteNewTerm lets an election that has begun run its course.
func (r *Replica) noteNewTerm() {
	if r.fastElection.running {
		wait, _, _ := r.turnOrder()
		r.fastElection.next = r.now + 2*r.cfg.Heartbeat + wait
	}
}

func (r *Replica) campaignIfDue() {
	e := &r.fastElection
	if r.status.Leader != raft.None || (e.running && r.now > e.until) {
		*e = fastElection{}
	}
	if !e.wanted && !e.running {
		return
	}
	wait, round, voter := r.turnOrder()
	if voter && !e.running {
		e.running = true
		e.next = r.now + wait
		e.until = r.now + r.cfg.ElectionTimeout
	}
	e.wanted = false
	if !e.running || r.now < e.next {
		return
	}
	e.next = r.now + max(round, time.Millisecond)
	// A vote that is still being synced would be wasted by a new campaign.
	if r.queuedAppends == 0 {
		_ = r.raft.Campaign() // Fails only by doing nothing.
	}
}

// tickRaft holds the election timeout while this member's vote is on its way to
// the disk. Otherwise, disks slower than the timeout could never elect anyone.
func (r *Replica) tickRaft() {
	if r.queuedVotes == 0 || r.status.Leader != raft.None {
		r.raft.Tick()
	}
}

// A leader may die having told only some members that a change of membership
// committed. They can then block each other for ever: the one with the longest log
// may not campaign, or counts on a member that has left, and refuses its vote to the
// rest. So pre-votes and their refusals say how far their sender has applied, in
// two fields that raft ignores there.
func carriesCommit(m *raftpb.Message) bool {
	return m.GetType() == raftpb.MsgPreVote || m.GetType() == raftpb.MsgPreVoteResp && m.GetReject()
}

func (r *Replica) tellCommit(m *raftpb.Message) {
	if carriesCommit(m) {
		m.Commit = new(r.view.Index)
		m.RejectHint = new(r.view.Term)
	}
}

// takeCommit commits up to an entry that another member has applied, if this member
// has the same one and no leader to hear it from.
func (r *Replica) takeCommit(m *raftpb.Message) {
	if !carriesCommit(m) {
		return
	}
	index := m.GetCommit()
	s := r.raft.BasicStatus()
	if index <= s.GetCommit() || s.Lead != raft.None || s.RaftState == raft.StateCandidate || r.queuedAppends > 0 {
		return
	}
	term, err := r.log.Term(index)
	if err != nil || term != m.GetRejectHint() {
		return
	}
	// Raft takes a commit index only in an append, and takes its sender for the leader.
	self := r.cfg.ID
	r.step(&raftpb.Message{
		Type: raftpb.MsgApp.Enum(), From: &self, To: &self, Term: new(s.GetTerm()),
		Index: &index, LogTerm: &term, Commit: &index,
	})
	_ = r.raft.ForgetLeader() // Fails only by doing nothing.
}
