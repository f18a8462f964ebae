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

// office is what a leader holds for the length of its term.
type office struct {
	term uint64
	// open is set once the term's first entry has applied. Nothing is proposed
	// before then.
	open  bool
	clock leaseClock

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
}

// proposal is an entry that has been proposed and not yet applied.
type proposal struct {
	index         uint64
	bytes         int
	elapsedMicros int64
}

func newOffice(term uint64) *office {
	return &office{term: term, lastBatch: map[uint64]uint64{}}
}

func (r *Replica) openOffice() {
	o := r.office
	o.open, o.lastIndex, o.clock = true, r.view.Index, leaseClock{read: r.now}
	if r.view.Leases.Len() > 0 {
		r.work.LostClock += r.now - r.clockMoved
	}
}

func (r *Replica) takeForward(f *wire.Forward) {
	o := r.office
	if o == nil || f.Term != o.term || f.Number <= o.lastBatch[f.Origin] {
		return
	}
	if len(o.lastBatch) >= maxOrigins {
		clear(o.lastBatch)
	}
	o.lastBatch[f.Origin] = f.Number
	for _, c := range f.Commands {
		o.enqueue(c)
	}
}

func (o *office) enqueue(c wire.Command) {
	if o.queuedBytes+c.Size() > maxQueuedBytes {
		return
	}
	o.queuedBytes += c.Size()
	switch {
	case c.Kind == wire.LeaseRenew:
		o.renewals = append(o.renewals, c)
	case c.Kind.Reconfigures():
		o.reconfigs = append(o.reconfigs, c)
	default:
		o.commands = append(o.commands, c)
	}
}

// settle forgets the proposals that have applied.
func (o *office) settle(applied uint64) {
	for len(o.inflight) > 0 && o.inflight[0].index <= applied {
		o.inflightBytes -= o.inflight[0].bytes
		o.clock.unappliedMicros -= o.inflight[0].elapsedMicros
		o.inflight = o.inflight[1:]
	}
}

// lead proposes whatever is ready.
func (r *Replica) lead() {
	o := r.office
	if o == nil || r.status.HandingOver {
		return
	}
	if o.open {
		r.proposeQueued()
	}
	if o.successor != raft.None {
		// Time not yet in the log would be lost with the office.
		if o.open && r.view.Leases.Len() > 0 && o.clock.pendingMicros() > 0 {
			r.propose(nil)
		}
		r.raft.TransferLeader(o.successor)
		o.successor = raft.None
	}
}

func (r *Replica) proposeQueued() {
	o := r.office
	if len(o.reconfigs) > 0 && o.reconfigIndex <= r.view.Index {
		change := o.reconfigs[0]
		o.reconfigs, o.queuedBytes = o.reconfigs[1:], o.queuedBytes-change.Size()
		if r.removesLeader(&change) {
			// The removal comes again in the next term. Made by the leader itself,
			// it would leave the others to wait for an election.
			o.successor, _ = r.Successor()
		} else {
			r.propose([]wire.Command{change})
		}
	}
	for r.now >= r.batchWake() {
		r.propose(o.nextBatch(o.hasRoom()))
	}
	if r.now >= r.clockWake() {
		r.propose(o.nextBatch(false))
	}
}

func (o *office) hasRoom() bool { return o.inflightBytes < maxUnappliedBytes }

// batchWake returns when the queued commands are to be proposed, unless an input
// comes first.
func (r *Replica) batchWake() time.Duration {
	o := r.office
	if o == nil || !o.open || r.status.HandingOver || o.lastIndex >= r.status.Commit+maxUncommitted {
		return never
	}
	waiting := len(o.renewals)
	if o.hasRoom() {
		waiting += len(o.commands)
	}
	switch {
	case waiting == 0:
		return never
	case o.lastIndex <= r.status.Commit, waiting >= maxEntryCommands, o.queuedBytes >= maxEntryBytes:
		return r.now
	}
	return o.lastProposed + maxLinger
}

// nextBatch takes one entry's worth from the queues.
func (o *office) nextBatch(withCommands bool) []wire.Command {
	batch := make([]wire.Command, 0, min(len(o.renewals)+len(o.commands), maxEntryCommands))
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
	o.renewals = take(o.renewals)
	if withCommands {
		o.commands = take(o.commands)
	}
	o.queuedBytes -= size
	return batch
}

// propose makes an entry of the commands and of all the time that is pending.
func (r *Replica) propose(commands []wire.Command) {
	o := r.office
	entry := wire.Entry{
		ElapsedMicros: o.clock.take(), ExpiryBudget: expiryBudget, QuotaBytes: r.cfg.QuotaBytes, Commands: commands,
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
	o.lastIndex, o.lastProposed = o.lastIndex+1, r.now
	if reconfigures {
		o.reconfigIndex = o.lastIndex
	}
	o.inflight = append(o.inflight, proposal{o.lastIndex, len(data), entry.ElapsedMicros})
	o.inflightBytes += len(data)
	o.clock.unappliedMicros += entry.ElapsedMicros
}

// QueuedBytes is the size of the commands that wait for this leader's log.
func (r *Replica) QueuedBytes() int {
	if r.office == nil {
		return 0
	}
	return r.office.queuedBytes
}
