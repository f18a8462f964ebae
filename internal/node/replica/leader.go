package replica

import (
	"maps"
	"slices"
	"time"

	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/wire"
)

const (
	// Commands that arrive while an entry is uncommitted share the next, since an
	// entry costs far more than a command. They wait no longer than maxLinger, so
	// that many entries can be on their way to distant members or slow disks.
	maxLinger      = 10 * time.Millisecond
	maxUncommitted = 256
	// maxOrigins bounds the record of batches taken, which grows by one each
	// time that a follower restarts.
	maxOrigins = 1024
)

// leaderState is what a leader holds for the length of its term.
type leaderState struct {
	term uint64
	// proposing is set once the term's first entry has applied. Until then the
	// view may lack leases, members and formats that the log has.
	proposing bool
	clock     leaseClock
	queue     leaderQueue
	lastBatch map[uint64]batchID // By origin.
	followers map[uint64]*follower

	lastIndex, reconfigIndex uint64
	grantIndex               uint64 // The last entry that may grant a lease.
	lastProposed             time.Duration
	// inflight holds the proposals that have yet to apply, in order and with no gap.
	inflight               []proposal
	smallBytes, largeBytes int
	unappliedMicros        int64

	attendance attendance

	disk      diskWatch
	successor uint64 // Asked to take over at the next turn.

	wantedFormat, proposedFormat uint32
}

// batchID names a batch that a follower forwarded.
type batchID struct{ member, number uint64 }

// proposal is an entry that has been proposed and not yet applied.
type proposal struct {
	index                  uint64
	smallBytes, largeBytes int
	elapsedMicros          int64
	at                     time.Duration // On the lease clock.
	// renewals are the entry's renewals that came from followers.
	renewals []wire.Command
}

// follower is what a leader has heard from another member in its term.
type follower struct {
	// answered is set by an answer. The next turn, which knows the time, turns
	// that into answeredAt.
	answered   bool
	answeredAt time.Duration
	// applied is zero if the member's release does not report it.
	applied uint64
}

func (r *Replica) startLeading() {
	r.leader = &leaderState{
		term:      r.status.Term,
		clock:     leaseClock{read: r.now, stopsAt: r.now + r.clockWindow()},
		queue:     leaderQueue{entryBytes: r.entryBytes()},
		lastBatch: map[uint64]batchID{},
		followers: map[uint64]*follower{},
		disk:      diskWatch{synced: r.status.Commit, committed: r.status.Commit},
	}
	if r.view.Leases.Len() > 0 {
		r.work.LostClock += r.now - r.clockMoved
	}
}

// noteAnswer takes a follower's answer to a heartbeat or an append.
func (r *Replica) noteAnswer(m *raftpb.Message) {
	l := r.leader
	if l == nil || m.GetTerm() != l.term {
		return
	}
	f := l.followers[m.GetFrom()]
	if f == nil {
		f = &follower{}
		l.followers[m.GetFrom()] = f
	}
	f.answered = true
	if m.GetType() == raftpb.MsgHeartbeatResp {
		f.applied = m.GetIndex()
	}
}

// quorumContact returns the latest time since which a quorum of voters has answered.
func (r *Replica) quorumContact() time.Duration {
	times := make([]time.Duration, 0, 8)
	for i := range r.view.Cluster.Members {
		m := &r.view.Cluster.Members[i]
		f := r.leader.followers[m.ID]
		switch {
		case m.Learner:
		case m.ID == r.cfg.ID:
			times = append(times, r.now)
		case f == nil:
			times = append(times, 0)
		default:
			if f.answered {
				f.answered = false
				f.answeredAt = r.now
			}
			times = append(times, f.answeredAt)
		}
	}
	if len(times) == 0 {
		return 0
	}
	slices.Sort(times)
	return times[(len(times)-1)/2]
}

// takeForward queues a follower's commands, unless it has had that batch before.
// Renewals may overtake other batches, and do no harm if they come twice.
func (r *Replica) takeForward(from uint64, f *wire.Forward) {
	l := r.leader
	if l == nil || f.Term != l.term {
		return
	}
	if !f.OnlyRenews() {
		last, known := l.lastBatch[f.Origin]
		if f.Number <= last.number {
			return
		}
		if !known && len(l.lastBatch) >= maxOrigins {
			// The member's earlier processes have ended, and will send no more.
			maps.DeleteFunc(l.lastBatch, func(_ uint64, b batchID) bool { return b.member == from })
		}
		l.lastBatch[f.Origin] = batchID{from, f.Number}
	}
	for _, c := range f.Commands {
		l.queue.add(c)
	}
}

// proposalAt returns the proposal with the given index, or nil if it is not in flight.
func (l *leaderState) proposalAt(index uint64) *proposal {
	if len(l.inflight) == 0 || index < l.inflight[0].index || index > l.lastIndex {
		return nil
	}
	return &l.inflight[index-l.inflight[0].index]
}

// stalled reports whether the entry after the given one is taking far longer than
// entries usually do.
func (l *leaderState) stalled(reached uint64) bool {
	next := l.proposalAt(reached + 1)
	return next != nil && l.clock.excess(next.at) > 0
}

// settleProposals forgets the proposals that have applied. Once the view is of a
// later term, the entries at their indexes may be another leader's.
func (r *Replica) settleProposals() {
	l := r.leader
	if l == nil || r.view.Term != l.term || len(l.inflight) == 0 || l.inflight[0].index > r.view.Index {
		return
	}
	l.clock.applied(l.inflight[0].at)
	for len(l.inflight) > 0 && l.inflight[0].index <= r.view.Index {
		p := &l.inflight[0]
		l.smallBytes -= p.smallBytes
		l.largeBytes -= p.largeBytes
		l.unappliedMicros -= p.elapsedMicros
		r.answerRenewals(p.renewals)
		p.renewals = nil
		l.inflight = l.inflight[1:]
	}
}

// mayPropose reports whether this member leads and its log is moving. While the
// quorum's is stalled, commands are better off in the queue: a write can still be
// dropped there, and a renewal is not charged for the rest of the stall.
func (r *Replica) mayPropose() bool {
	l := r.leader
	if l == nil || !l.proposing || r.status.HandingOver {
		return false
	}
	return l.lastIndex < r.status.Commit+maxUncommitted && !l.stalled(r.status.Commit)
}

// lead proposes whatever is ready.
func (r *Replica) lead() {
	l := r.leader
	if l == nil || r.status.HandingOver {
		return
	}
	if r.mayPropose() {
		r.proposeRaise()
		r.proposePromotion()
		r.proposeReconfig()
	}
	for r.now >= r.batchWake() {
		r.propose(l.queue.nextBatch(r.pipelineRoom()))
	}
	if r.now >= r.clockWake() {
		r.propose(l.queue.nextBatch(pipelineRoom{}))
	}
	if l.successor != raft.None {
		r.handOver()
	}
}

// proposeReconfig proposes one change of membership at a time, since raft would
// discard one that overlapped another.
func (r *Replica) proposeReconfig() {
	l := r.leader
	if l.reconfigIndex > r.view.Index {
		return
	}
	change, ok := l.queue.nextReconfig()
	switch {
	case !ok:
	case change.Kind == wire.MemberJoin:
		r.propose([]wire.Command{member.WithContact(change, r.contact())})
	case r.removesLeader(&change):
		// The removal comes again in the next term. Made by the leader itself,
		// it would leave the others to wait for an election.
		l.successor = r.Successor()
	default:
		r.propose([]wire.Command{change})
	}
}

// pipelineRoom keeps the log from running far ahead of the state, where renewals and
// expiry would queue behind it. Small and large commands have a pipeline's worth
// each, so that neither waits for the other's room.
func (r *Replica) pipelineRoom() pipelineRoom {
	l := r.leader
	return pipelineRoom{small: l.smallBytes < r.cfg.PipelineBytes, large: l.largeBytes < r.cfg.PipelineBytes}
}

// batchWake returns when the queued commands are to be proposed, unless an input
// comes first.
func (r *Replica) batchWake() time.Duration {
	if !r.mayPropose() {
		return never
	}
	l := r.leader
	waiting, fillsEntry := l.queue.ready(r.pipelineRoom())
	switch {
	case !waiting:
		return never
	case fillsEntry, l.lastIndex <= r.status.Commit:
		return r.now
	}
	return l.lastProposed + maxLinger
}

// propose makes an entry of the commands and of all the time that is pending.
func (r *Replica) propose(commands []wire.Command) {
	l := r.leader
	commands = r.withinFormat(commands)
	entry := wire.Entry{ExpiryBudget: r.expiryBudget(), QuotaBytes: r.cfg.QuotaBytes, Commands: commands}
	entry.ElapsedMicros = l.clock.take()
	entry.UnixMillis = r.timeOfDayFor(commands)
	data := entry.Marshal()
	reconfigures := len(commands) == 1 && commands[0].Kind.Reconfigures()
	var err error
	if reconfigures {
		// Raft only needs to know that membership may change here. What changes
		// is decided by apply, which can refuse.
		err = r.raft.ProposeConfChange(&raftpb.ConfChange{Type: raftpb.ConfChangeUpdateNode.Enum(), Context: data})
	} else {
		err = r.raft.Propose(data)
	}
	if err != nil {
		r.cfg.Logger.Warn("raft dropped a proposal", "commands", len(commands), "error", err)
		return
	}
	l.lastIndex++
	l.lastProposed = r.now
	if reconfigures {
		l.reconfigIndex = l.lastIndex
	}
	p := proposal{index: l.lastIndex, elapsedMicros: entry.ElapsedMicros, at: l.clock.now, renewals: r.followersRenewals(commands)}
	for i := range commands {
		if c := &commands[i]; l.queue.isSmall(c) {
			p.smallBytes += c.Size()
		} else {
			p.largeBytes += c.Size()
		}
	}
	l.inflight = append(l.inflight, p)
	l.smallBytes += p.smallBytes
	l.largeBytes += p.largeBytes
	l.unappliedMicros += entry.ElapsedMicros
}

// QueuedBytes is the size of the commands that wait for this leader's log.
func (r *Replica) QueuedBytes() int {
	if r.leader == nil {
		return 0
	}
	return r.leader.queue.bytes()
}
