package replica

import (
	"time"

	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"
	"go.etcd.io/raft/v3/tracker"
)

// TransferLeadership asks this member, if it leads, to let the given voter take over.
func (r *Replica) TransferLeadership(to uint64) {
	if r.leader != nil {
		r.leader.successor = to
	}
}

func (r *Replica) handOver() {
	l := r.leader
	// Time that is not yet in the log would be lost with the term. Entries in flight
	// may grant leases that the view does not show.
	leasesMayExist := r.view.Leases.Len() > 0 || len(l.inflight) > 0
	if l.proposing && leasesMayExist && l.clock.now > l.clock.taken {
		r.propose(nil)
	}
	r.raft.TransferLeader(l.successor)
	l.successor = raft.None
}

// Successor returns the voter that is best placed to take over from this leader, or
// zero. Of those with the most room, it is the furthest along in log and state.
func (r *Replica) Successor() (id uint64) {
	if r.leader == nil {
		return raft.None
	}
	var best uint64
	r.eachFollower(func(candidate uint64, p tracker.Progress) {
		progress := p.Match + r.leader.appliedBy(candidate)
		better := r.roomOf(candidate) < r.roomOf(id) || (r.roomOf(candidate) == r.roomOf(id) && progress > best)
		if !p.IsLearner && progress > 0 && (id == raft.None || better) {
			id = candidate
			best = progress
		}
	})
	return id
}

func (l *leaderState) appliedBy(id uint64) uint64 {
	if f := l.followers[id]; f != nil {
		return f.applied
	}
	return 0
}

// fadeTime is how many times its own length a slow commit takes to be forgotten.
const fadeTime = 20

// diskWatch compares a leader's disks with its followers'. Raft cannot, since
// heartbeats never touch a disk. A leader applies only what it has synced itself,
// so a slow one holds up its clients and the end of every lease.
//
// Only the difference counts. If all members are slow, or all are busy with the
// same long entry, moving the leadership would not help.
type diskWatch struct {
	// synced is the end of this leader's own log.
	synced uint64
	// committed is the commit index, and committedAt is when it was reached.
	committed   uint64
	committedAt time.Duration
	// commitDelay is the longest that a commit has lately taken. It fades slowly, so
	// that followers who are only slow at other moments do not pass for fast.
	commitDelay time.Duration

	log, state lag
	// owed is what had committed at owedAt. A follower that does not soon apply
	// that much is only ahead by where its batches happened to end.
	owed   uint64
	owedAt time.Duration
}

// lag adds up the time for which a leader has been well behind others. Keeping up
// once clears it. Times are on the lease clock, which leaves out a pause.
type lag struct {
	reached uint64
	// target is the index that others had reached at since, and the leader has
	// not. It is zero while the leader keeps up.
	target           uint64
	since, tolerance time.Duration
	earlier          time.Duration
}

// follow takes how far the leader and the others have got. Being behind for less
// than the tolerance counts as keeping up.
func (g *lag) follow(own, others uint64, now, tolerance time.Duration) {
	switch {
	case g.target != 0 && own >= g.target:
		g.earlier = g.total(now)
		g.target = 0
	case g.target == 0 && own > g.reached:
		g.earlier = 0
	}
	g.reached = own
	if g.target == 0 && others > own {
		g.target = others
		g.since = now
		g.tolerance = tolerance
	}
}

// total is zero unless the leader is well behind now.
func (g *lag) total(now time.Duration) time.Duration {
	if g.target == 0 || now-g.since <= g.tolerance {
		return 0
	}
	return g.earlier + now - g.since
}

// noteOwnSync takes the message by which raft learns what this member has synced.
func (r *Replica) noteOwnSync(m *raftpb.Message) {
	if l := r.leader; l != nil && m.GetType() == raftpb.MsgAppResp && m.GetTerm() == l.term {
		l.disk.synced = m.GetIndex()
	}
}

// watchLog runs at every turn. The commit index passes the leader's own log only
// when a quorum of followers has synced more.
func (r *Replica) watchLog() {
	l := r.leader
	if l == nil {
		return
	}
	d := &l.disk
	if r.status.Commit > d.committed {
		d.committed = r.status.Commit
		delay := l.clock.now // That of the term's first entry.
		if p := l.proposalAt(d.committed); p != nil {
			delay -= p.at
		}
		d.commitDelay = max(delay, d.commitDelay-(l.clock.now-d.committedAt)/fadeTime)
		d.committedAt = l.clock.now
	}
	d.log.follow(d.synced, d.committed, l.clock.now, max(r.cfg.Heartbeat/2, 2*d.commitDelay))
}

// handOverIfSlow runs at every tick.
func (r *Replica) handOverIfSlow() {
	l := r.leader
	if l == nil || r.status.HandingOver {
		return
	}
	// The state cannot pass the log, and the log has its own watch.
	successor := r.Successor()
	ahead := min(l.appliedBy(successor), l.disk.synced)
	l.disk.state.follow(r.view.Index, ahead, l.clock.now, r.cfg.ElectionTimeout/2)
	if l.clock.now-l.disk.owedAt >= r.cfg.ElectionTimeout/2 {
		if l.appliedBy(successor) < l.disk.owed {
			l.disk.state = lag{}
		}
		l.disk.owed = r.status.Commit
		l.disk.owedAt = l.clock.now
	}

	// One slow sync may be chance, and counts only once it is twice as long.
	patience := r.cfg.ElectionTimeout
	if l.disk.log.earlier == 0 {
		patience *= 2
	}
	slowLog := l.disk.log.total(l.clock.now) >= patience
	slowState := l.disk.state.total(l.clock.now) >= 3*r.cfg.ElectionTimeout
	if successor != raft.None && (slowLog || slowState) {
		r.cfg.Logger.Warn("giving up leadership, because this member's disk has stalled or is much slower than the others'")
		r.TransferLeadership(successor)
	}
}
