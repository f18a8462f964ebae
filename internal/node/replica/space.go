package replica

import (
	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"
	"go.etcd.io/raft/v3/tracker"
)

// Room says how much space a member's disks have left. More is worse.
//
// A follower tells its room in each answer to a heartbeat, and the leader tells a
// follower that lacks room whether the others can do without it. Both use the
// field RejectHint, which raft, and so a release of format 1, ignores there.
type Room uint64

const (
	// Ample is a disk on which the store may grow.
	Ample Room = iota
	// Short is a disk that is down to its reserve. The member still takes entries
	// and serves, but does not lead while one with more room could.
	Short
	// Full is a disk that should take nothing more. The member is left out for as
	// long as the others have a quorum with ample room.
	Full
)

// QuorumRoom is a leader's finding on whether the store may grow.
type QuorumRoom int

const (
	// RoomUnknown is the finding of a follower, or of a leader that has not heard enough.
	RoomUnknown QuorumRoom = iota
	// QuorumHasRoom means that voters with ample room can commit by themselves.
	QuorumHasRoom
	// NoQuorumHasRoom means that every commit needs a voter that lacks room.
	NoQuorumHasRoom
)

// dispensable in a heartbeat means that a quorum without its receiver has ample room.
const dispensable = 1

// space is what a replica knows of its own disks and the others'.
type space struct {
	own        Room
	shortTicks int
	// logBytes, unless zero, is the most log that the disks have room to keep.
	logBytes int64
	// dispensableTicks counts down from the last word that the others have room.
	dispensableTicks int

	// reports are the followers' in the term that this member leads.
	reports   map[uint64]roomReport
	termTicks int
}

type roomReport struct {
	room Room
	tick int
}

// SetRoom reports the state of this member's disks, and how much log they can keep.
func (r *Replica) SetRoom(room Room, logBytes int64) {
	r.space.own = room
	r.space.logBytes = logBytes
}

// takeRoom reads the news of room in a message. It reports whether raft should
// have the message. To raft, a member that is left out is one that has fallen
// silent, so it gets heartbeats and no entries or snapshots.
func (r *Replica) takeRoom(m *raftpb.Message) bool {
	s := &r.space
	from := m.GetFrom()
	switch m.GetType() {
	case raftpb.MsgHeartbeat:
		if m.GetTerm() >= r.status.Term {
			s.dispensableTicks = 0
			if m.GetRejectHint() == dispensable {
				s.dispensableTicks = 2 * r.electionTicks()
			}
		}
		return true
	case raftpb.MsgHeartbeatResp:
		if s.reports != nil && m.GetTerm() == r.status.Term {
			s.reports[from] = roomReport{min(Room(m.GetRejectHint()), Full), s.termTicks}
		}
	case raftpb.MsgAppResp:
	default:
		return true
	}
	if m.GetTerm() == r.status.Term && r.LeavesOut(from) {
		r.raft.ReportUnreachable(from)
		return false
	}
	return true
}

// tellRoom adds the news of room to a message. It reports whether to send it.
func (r *Replica) tellRoom(m *raftpb.Message) bool {
	s := &r.space
	switch m.GetType() {
	case raftpb.MsgHeartbeat:
		if r.roomOf(m.GetTo()) != Ample && r.hasSpareQuorum() {
			m.RejectHint = new(uint64(dispensable))
		}
	case raftpb.MsgHeartbeatResp:
		if s.own != Ample {
			m.RejectHint = new(uint64(s.own))
		}
	case raftpb.MsgPreVote:
		return !r.status.Dispensable // Those with room go first.
	case raftpb.MsgPreVoteResp:
		// This member may have entries that they lack, and then it must lead.
		if m.GetReject() && r.status.Leader == raft.None {
			s.dispensableTicks = 0
		}
	}
	return true
}

// roomOf takes a follower that has not said otherwise to have ample room.
func (r *Replica) roomOf(id uint64) Room { return r.space.reports[id].room }

// LeavesOut reports whether this member leads, and keeps entries from one whose disk is full.
func (r *Replica) LeavesOut(id uint64) bool { return r.roomOf(id) == Full && r.hasSpareQuorum() }

// hasSpareQuorum reports whether the members that lack room can be done without.
// It stops counting on a silent voter well before raft would give up leading for
// lack of a quorum, so that a member which was left out is heard again in time.
func (r *Replica) hasSpareQuorum() bool {
	count := r.countVoters(max(r.electionTicks()/2, 2))
	return count.ample > count.all/2
}

// voterCount sorts the voters by their room. The silent ones count only in all.
type voterCount struct{ all, ample, lacking, unheard int }

func (r *Replica) countVoters(silenceTicks int) (count voterCount) {
	s := &r.space
	members := r.view.Cluster.Members
	for i := range members {
		if members[i].Learner {
			continue
		}
		count.all++
		report, heard := s.reports[members[i].ID]
		if members[i].ID == r.cfg.ID {
			report = roomReport{s.own, s.termTicks}
			heard = true
		}
		switch {
		case s.termTicks-report.tick >= silenceTicks:
		case !heard:
			count.unheard++
		case report.room == Ample:
			count.ample++
		default:
			count.lacking++
		}
	}
	return count
}

// reviewRoom brings the status up to date. It runs at every turn.
func (r *Replica) reviewRoom() {
	s := &r.space
	r.status.QuorumRoom = RoomUnknown
	r.status.Dispensable = r.leader == nil && s.own != Ample && s.dispensableTicks > 0
	r.status.LeftOut = r.status.Dispensable && s.own == Full
	if r.leader == nil {
		s.reports = nil
		return
	}
	if s.reports == nil {
		s.reports = map[uint64]roomReport{}
		s.termTicks = 0
		s.dispensableTicks = 0
	}
	switch count := r.countVoters(r.electionTicks()); {
	case count.ample > count.all/2:
		r.status.QuorumRoom = QuorumHasRoom
	case count.lacking > 0 && count.ample+count.unheard <= count.all/2:
		r.status.QuorumRoom = NoQuorumHasRoom
	}
}

func (r *Replica) tickRoom() {
	s := &r.space
	s.termTicks++
	s.dispensableTicks = max(s.dispensableTicks-1, 0)
	s.shortTicks++
	if s.own == Ample {
		s.shortTicks = 0
	} else if r.leader != nil && !r.status.HandingOver {
		r.handOverForRoom()
	}
}

// handOverForRoom lets a voter with more room lead. It waits out a brief shortage,
// such as a merge of the state's files makes.
func (r *Replica) handOverForRoom() {
	s := &r.space
	successor := r.Successor()
	report, heard := s.reports[successor]
	patience := r.electionTicks()
	if s.own == Full && report.room == Ample {
		patience = 3 // Time enough to hear if the others have filled up too.
	}
	if !heard || report.room >= s.own || s.shortTicks < patience {
		return
	}
	r.eachFollower(func(id uint64, p tracker.Progress) {
		// Nothing is proposed while a successor catches up.
		if id == successor && p.Match >= r.view.Index {
			r.cfg.Logger.Warn("giving up leadership, because this member's disk is nearly full")
			r.TransferLeadership(successor)
		}
	})
}

// affordable cuts a limit on the log to one part of what the disks have room for.
func (r *Replica) affordable(limitBytes, parts int64) int64 {
	if r.space.logBytes == 0 {
		return limitBytes
	}
	return min(limitBytes, r.space.logBytes/parts)
}
