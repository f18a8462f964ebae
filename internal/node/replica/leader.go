package replica

import (
	"time"

	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/tenure-db/tenure/internal/wire"
)

const (
	maxEntryBytes    = 1 << 20
	maxEntryCommands = 1024
	// Commands that arrive while an entry is uncommitted share the next, since
	// an entry costs far more than a command. They wait no longer than maxLinger,
	// which keeps up to maxUncommitted entries on their way to distant members.
	maxLinger      = 10 * time.Millisecond
	maxUncommitted = 16
	// maxUnappliedBytes keeps the log from running far ahead of the state, where
	// renewals and expiry would queue behind it.
	maxUnappliedBytes = 4 << 20
	// maxQueuedBytes is above what five members admit together. Beyond it,
	// commands are dropped and time out where they came from.
	maxQueuedBytes = 512 << 20
	// maxOrigins bounds the record of batches taken, which grows by one each
	// time that a follower restarts.
	maxOrigins = 1024
)

// leaderState is what a leader holds for the length of its term.
type leaderState struct {
	term uint64
	// proposing is set once the term's first entry has applied. Nothing is proposed
	// before then.
	proposing bool
	clock     leaseClock

	// Renewals go first, so that no load can starve them, and changes of
	// membership go one at a time, since raft would discard an overlapping one.
	renewals, commands, reconfigs []wire.Command
	queuedBytes                   int
	lastBatch                     map[uint64]uint64 // By origin.

	lastIndex, reconfigIndex uint64
	lastProposed             time.Duration
	inflight                 []proposal
	inflightBytes            int
	successor                uint64 // Asked to take over at the next turn.

	wantedFormat, proposedFormat uint32
}

// proposal is an entry that has been proposed and not yet applied.
type proposal struct {
	index         uint64
	bytes         int
	elapsedMicros int64
}

func newLeaderState(term uint64) *leaderState {
	return &leaderState{term: term, lastBatch: map[uint64]uint64{}}
}

func (r *Replica) startProposing() {
	l := r.leader
	l.proposing, l.lastIndex, l.clock = true, r.view.Index, leaseClock{read: r.now}
	if r.view.Leases.Len() > 0 {
		r.work.LostClock += r.now - r.clockMoved
	}
}

func (r *Replica) takeForward(f *wire.Forward) {
	l := r.leader
	if l == nil || f.Term != l.term || f.Number <= l.lastBatch[f.Origin] {
		return
	}
	if len(l.lastBatch) >= maxOrigins {
		clear(l.lastBatch)
	}
	l.lastBatch[f.Origin] = f.Number
	for _, c := range f.Commands {
		l.enqueue(c)
	}
}

func (l *leaderState) enqueue(c wire.Command) {
	if l.queuedBytes+c.Size() > maxQueuedBytes {
		return
	}
	l.queuedBytes += c.Size()
	switch {
	case c.Kind == wire.LeaseRenew:
		l.renewals = append(l.renewals, c)
	case c.Kind.Reconfigures():
		l.reconfigs = append(l.reconfigs, c)
	default:
		l.commands = append(l.commands, c)
	}
}

// settle forgets the proposals that have applied.
func (l *leaderState) settle(applied uint64) {
	for len(l.inflight) > 0 && l.inflight[0].index <= applied {
		l.inflightBytes -= l.inflight[0].bytes
		l.clock.unappliedMicros -= l.inflight[0].elapsedMicros
		l.inflight = l.inflight[1:]
	}
}

// lead proposes whatever is ready.
func (r *Replica) lead() {
	l := r.leader
	if l == nil || r.status.HandingOver {
		return
	}
	if l.proposing {
		r.proposeRaise()
		r.proposeQueued()
	}
	if l.successor != raft.None {
		// Time not yet in the log would be lost with the term.
		if l.proposing && r.view.Leases.Len() > 0 && l.clock.pendingMicros() > 0 {
			r.propose(nil)
		}
		r.raft.TransferLeader(l.successor)
		l.successor = raft.None
	}
}

func (r *Replica) proposeQueued() {
	l := r.leader
	if len(l.reconfigs) > 0 && l.reconfigIndex <= r.view.Index {
		change := l.reconfigs[0]
		l.reconfigs, l.queuedBytes = l.reconfigs[1:], l.queuedBytes-change.Size()
		if r.removesLeader(&change) {
			// The removal comes again in the next term. Made by the leader itself,
			// it would leave the others to wait for an election.
			l.successor, _ = r.Successor()
		} else {
			r.propose([]wire.Command{change})
		}
	}
	for r.now >= r.batchWake() {
		r.propose(l.nextBatch(l.hasRoom()))
	}
	if r.now >= r.clockWake() {
		r.propose(l.nextBatch(false))
	}
}

func (l *leaderState) hasRoom() bool { return l.inflightBytes < maxUnappliedBytes }

// batchWake returns when the queued commands are to be proposed, unless an input
// comes first.
func (r *Replica) batchWake() time.Duration {
	l := r.leader
	if l == nil || !l.proposing || r.status.HandingOver || l.lastIndex >= r.status.Commit+maxUncommitted {
		return never
	}
	waiting := len(l.renewals)
	if l.hasRoom() {
		waiting += len(l.commands)
	}
	switch {
	case waiting == 0:
		return never
	case l.lastIndex <= r.status.Commit, waiting >= maxEntryCommands, l.queuedBytes >= maxEntryBytes:
		return r.now
	}
	return l.lastProposed + maxLinger
}

// nextBatch takes one entry's worth from the queues.
func (l *leaderState) nextBatch(withCommands bool) []wire.Command {
	batch := make([]wire.Command, 0, min(len(l.renewals)+len(l.commands), maxEntryCommands))
	size := 0
	take := func(queue []wire.Command) []wire.Command {
		n := 0
		for ; n < len(queue) && len(batch) < maxEntryCommands && size < maxEntryBytes; n++ {
			batch, size = append(batch, queue[n]), size+queue[n].Size()
		}
		if n == len(queue) {
			return emptied(queue)
		}
		clear(queue[:n])
		return queue[n:]
	}
	l.renewals = take(l.renewals)
	if withCommands {
		l.commands = take(l.commands)
	}
	l.queuedBytes -= size
	return batch
}

// propose makes an entry of the commands and of all the time that is pending.
func (r *Replica) propose(commands []wire.Command) {
	l := r.leader
	commands = r.withinFormat(commands)
	entry := wire.Entry{
		ElapsedMicros: l.clock.take(), ExpiryBudget: expiryBudget, QuotaBytes: r.cfg.QuotaBytes, Commands: commands,
	}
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
	l.lastIndex, l.lastProposed = l.lastIndex+1, r.now
	if reconfigures {
		l.reconfigIndex = l.lastIndex
	}
	l.inflight = append(l.inflight, proposal{l.lastIndex, len(data), entry.ElapsedMicros})
	l.inflightBytes += len(data)
	l.clock.unappliedMicros += entry.ElapsedMicros
}

// QueuedBytes is the size of the commands that wait for this leader's log.
func (r *Replica) QueuedBytes() int {
	if r.leader == nil {
		return 0
	}
	return r.leader.queuedBytes
}
