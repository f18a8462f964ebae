package replica

import (
	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/tenure-db/tenure/internal/storage/raftlog"
	"github.com/tenure-db/tenure/internal/wire"
)

// storage shows raft the log, and the applied view as its snapshot.
type storage struct {
	*raftlog.Log
	r *Replica
}

func (s storage) InitialState() (*raftpb.HardState, *raftpb.ConfState, error) {
	hard := s.r.hard
	return &raftpb.HardState{Term: &hard.Term, Vote: &hard.Vote, Commit: &hard.Commit}, confState(s.r.view.Cluster), nil
}

func (s storage) FirstIndex() (uint64, error) {
	base, _ := s.Span()
	return base + 1, nil
}

func (s storage) LastIndex() (uint64, error) {
	_, last := s.Span()
	return last, nil
}

// Entries lets a leader go on without entries that only a lagging follower needs.
// Raft then sends that follower none, and tries again at its next answer.
func (s storage) Entries(lo, hi, maxBytes uint64) ([]*raftpb.Entry, error) {
	r := s.r
	if r.cfg.ReadApplied == nil || r.leader == nil || lo > r.view.Index || s.InMemory(lo) {
		return s.Log.Entries(lo, hi, maxBytes)
	}
	return r.cfg.ReadApplied(lo, min(hi, r.view.Index+1), maxBytes), nil
}

func (s storage) Snapshot() (*raftpb.Snapshot, error) {
	return SnapshotAt(s.r.view.Index, s.r.view.Term, s.r.view.Cluster), nil
}

// Append is a write to the log.
type Append struct {
	hard    raftlog.HardState
	message *raftpb.Message
	// votes is set if it changes the term or the vote.
	votes bool
}

// Syncs reports whether there is anything to write. A new commit index alone is
// not worth a write: it goes with the next one.
func (a Append) Syncs() bool { return a.votes || len(a.message.GetEntries()) > 0 || a.Snapshot() != 0 }

// Bytes returns the size of the entries' payloads.
func (a Append) Bytes() (size int) {
	for _, e := range a.message.GetEntries() {
		size += len(e.GetData())
	}
	return size
}

// Snapshot returns the index of the offered snapshot that this append installs,
// or zero.
func (a Append) Snapshot() uint64 { return a.message.GetSnapshot().GetMetadata().GetIndex() }

func (r *Replica) queueAppend(m *raftpb.Message) {
	before := r.hard
	if m.Term != nil {
		r.hard = raftlog.HardState{Term: m.GetTerm(), Vote: m.GetVote(), Commit: m.GetCommit()}
	}
	a := Append{hard: r.hard, message: m, votes: r.hard.Term != before.Term || r.hard.Vote != before.Vote}
	r.configFrom = max(r.configFrom, a.Snapshot())
	if !a.Syncs() && r.queuedAppends == 0 {
		r.deliver(m.GetResponses())
		return
	}
	r.queuedAppends++
	if a.votes {
		r.queuedVotes++
	}
	if entries := m.GetEntries(); len(entries) > 0 {
		r.timeline.arrived(entries[len(entries)-1].GetIndex(), r.now)
	}
	r.work.Appends = append(r.work.Appends, a)
}

// Persisted reports that Persist has returned for the given appends.
func (r *Replica) Persisted(appends []Append) {
	for _, a := range appends {
		r.queuedAppends--
		if a.votes {
			r.queuedVotes--
		}
		r.deliver(a.message.GetResponses())
	}
}

// deliver releases the messages that were waiting for a disk.
func (r *Replica) deliver(responses []*raftpb.Message) {
	for _, m := range responses {
		if m.GetTo() == r.cfg.ID {
			r.noteOwnSync(m)
			r.step(m)
		} else if !r.repeatsAck(m) {
			r.send(m.GetTo(), wire.Message{Raft: m})
		}
	}
}

// ack is a follower's word that its log matches the leader's up to index.
type ack struct{ term, index uint64 }

// repeatsAck picks out raft's answer to a new commit index, which tells the
// leader nothing. If the first ack was lost, the leader asks again after a
// heartbeat, and each heartbeat clears lastAck.
func (r *Replica) repeatsAck(m *raftpb.Message) bool {
	if m.GetType() != raftpb.MsgAppResp || m.GetReject() {
		return false
	}
	before := r.lastAck
	r.lastAck = ack{m.GetTerm(), m.GetIndex()}
	return r.lastAck == before
}

// Persist makes the appends durable, with one sync unless a snapshot is among
// them. For a snapshot it calls install, which must have the Applier install it
// after all the applies that were handed out before.
func Persist(log *raftlog.Log, appends []Append, install func(index uint64) error) error {
	var entries []*raftpb.Entry
	hard := log.HardState()
	for _, a := range appends {
		if index := a.Snapshot(); index != 0 {
			// The term goes first, so that a crash cannot leave a state from a
			// term that the log has never heard of.
			hard.Term = a.hard.Term
			hard.Vote = a.hard.Vote
			if err := log.Append(hard, entries); err != nil {
				return err
			}
			if err := install(index); err != nil {
				return err
			}
			if err := log.Reset(index, a.message.GetSnapshot().GetMetadata().GetTerm()); err != nil {
				return err
			}
			entries = nil
		}
		hard = a.hard
		entries = append(entries, a.message.GetEntries()...)
	}
	if saved := log.HardState(); len(entries) == 0 && hard.Term == saved.Term && hard.Vote == saved.Vote {
		return nil
	}
	return log.Append(hard, entries)
}

// OfferSnapshot takes a MsgSnap whose rows have been staged. If it returns true,
// an Append will ask for them to be installed; if not, they are not needed.
func (r *Replica) OfferSnapshot(from uint64, m *raftpb.Message) bool {
	if m.GetType() != raftpb.MsgSnap || m.GetFrom() != from || m.GetTo() != r.cfg.ID || m.GetTerm() == 0 {
		return false
	}
	before := r.configFrom
	r.step(m)
	r.observe()
	for r.raft.HasReady() {
		r.takeReady()
	}
	return r.configFrom != before
}

// SnapshotSent reports the end of a transfer that Work.Send asked for.
func (r *Replica) SnapshotSent(to uint64, ok bool) {
	status := raft.SnapshotFailure
	if ok {
		status = raft.SnapshotFinish
	}
	r.raft.ReportSnapshot(to, status)
}
