package replica

import (
	"errors"
	"fmt"
	"slices"

	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/storage/journal"
	"github.com/tenure-db/tenure/internal/storage/raftlog"
	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/wire"
)

// Committed is a run of committed entries.
type Committed struct{ message *raftpb.Message }

// ApplyResult is the outcome of applying entries or installing a snapshot.
type ApplyResult struct {
	state.Outcome
	runs      []Committed
	installed bool
}

// Applier feeds committed entries to the state machine. One goroutine uses it,
// which need not be the replica's.
type Applier struct {
	*state.Machine
	store   store.Store
	options state.Options
	origin  uint64
	entry   wire.Entry
}

// Recover opens the state after any kind of stop, squares the log with it, and
// replays the entries known to be committed.
func Recover(log *raftlog.Log, s store.Store, options state.Options, origin uint64) (*Applier, error) {
	a := &Applier{store: s, options: options, origin: origin}
	if err := a.open(); err != nil {
		return nil, err
	}
	view := a.View()
	base, _ := log.Span()
	term, err := log.Term(view.Index)
	switch {
	case view.Index < base:
		return nil, fmt.Errorf("the state is %w: it ends at entry %d, but the raft log starts after %d", store.ErrDamaged, view.Index, base)
	case view.Index > 1 && log.HardState().Term == 0:
		return nil, fmt.Errorf("it is %w: the raft log is missing, and with it this member's votes and newest writes", journal.ErrDamaged)
	case view.Index > 1 && (view.Term > log.HardState().Term || err != nil && ledAlone(view, log)):
		// A snapshot's term is saved before its rows, and nobody sends one to a
		// member that leads alone.
		return nil, fmt.Errorf("the raft log is %w: it is older than the state, which has entry %d of term %d",
			journal.ErrDamaged, view.Index, view.Term)
	case err != nil || term != view.Term:
		// The state is new: just founded or restored, or a snapshot whose
		// install was cut short before the log was reset.
		if err := log.Reset(view.Index, view.Term); err != nil {
			return nil, err
		}
	}
	return a, a.replay(log, log.HardState().Commit)
}

func ledAlone(view *state.View, log *raftlog.Log) bool {
	return len(view.Cluster.Members) == 1 && view.Cluster.Members[0].ID == log.HardState().Vote
}

func (a *Applier) open() (err error) {
	a.Machine, err = state.Open(a.store, a.options)
	return err
}

func (a *Applier) replay(log *raftlog.Log, upTo uint64) error {
	for a.View().Index < upTo {
		entries, err := log.Entries(a.View().Index+1, upTo+1, maxApplyingBytes)
		if err != nil {
			return err
		}
		if _, err := a.Apply([]Committed{{&raftpb.Message{Entries: entries}}}); err != nil {
			return err
		}
	}
	return nil
}

// ForceNewCluster makes the given member the only one, for recovery from the loss of a
// quorum. Every entry in its log is kept, as any may have been acknowledged.
func (a *Applier) ForceNewCluster(log *raftlog.Log, id uint64) error {
	_, last := log.Span()
	if err := a.replay(log, last); err != nil {
		return err
	}
	view := a.View()
	if _, ok := view.Cluster.Get(id); !ok {
		return errors.New("this member was removed from its cluster, or never received its data")
	}
	// The log goes first: members added later must get this change, which is in
	// no entry, by snapshot.
	if err := a.store.Flush(); err != nil {
		return err
	}
	if err := log.Reset(view.Index, view.Term); err != nil {
		return err
	}
	batch := a.store.NewBatch()
	view.Cluster.Only(id).Save(batch)
	if err := batch.Commit(); err != nil {
		return err
	}
	if err := a.store.Flush(); err != nil {
		return err
	}
	return a.open()
}

// Apply applies the entries as one batch. An error is fatal to the member.
func (a *Applier) Apply(runs []Committed) (ApplyResult, error) {
	// Two things must not depend on the lazily saved commit index. One is that
	// the member has run at all, by which a lost log is noticed. The other is
	// membership: a member that forgot a removal, or a new address,
	// could wait for ever for a member that it will never reach.
	before := a.View()
	for _, run := range runs {
		for _, e := range run.message.GetEntries() {
			if err := a.applyEntry(e); err != nil {
				return ApplyResult{}, fmt.Errorf("apply entry %d: %w", e.GetIndex(), err)
			}
		}
	}
	outcome, err := a.Commit()
	if err == nil && (before.Index <= 1 || changesQuorum(before.Cluster, outcome.View.Cluster)) {
		err = a.store.Flush()
	}
	return ApplyResult{Outcome: outcome, runs: runs}, err
}

// changesQuorum reports whether two clusters differ in who takes part, where they
// are, or what they speak. Names and alarms are not worth holding up apply for.
func changesQuorum(before, after *member.Cluster) bool {
	same := func(a, b member.Member) bool {
		return a.ID == b.ID && a.Learner == b.Learner && slices.Equal(a.PeerURLs, b.PeerURLs)
	}
	return before != after && (before.Format != after.Format || !slices.EqualFunc(before.Members, after.Members, same))
}

func (a *Applier) applyEntry(e *raftpb.Entry) error {
	if err := Decode(e, &a.entry); err != nil {
		return err
	}
	defer func() { clear(a.entry.Commands) }()
	return a.Machine.Apply(e.GetIndex(), e.GetTerm(), &a.entry, a.origin)
}

// Decode reads the payload of a raft entry.
func Decode(e *raftpb.Entry, into *wire.Entry) error {
	if e.GetType() == raftpb.EntryNormal {
		return into.Unmarshal(e.GetData())
	}
	var change raftpb.ConfChange
	if err := proto.Unmarshal(e.GetData(), &change); err != nil {
		return err
	}
	return into.Unmarshal(change.GetContext())
}

// Install switches to the staged snapshot of the given index.
func (a *Applier) Install(staged store.Replacement, index uint64) (ApplyResult, error) {
	if err := staged.Install(); err != nil {
		return ApplyResult{}, fmt.Errorf("install a snapshot: %w", err)
	}
	if err := a.open(); err != nil {
		return ApplyResult{}, fmt.Errorf("load a snapshot: %w", err)
	}
	if got := a.View().Index; got != index {
		return ApplyResult{}, fmt.Errorf("the snapshot of entry %d holds the state of entry %d", index, got)
	}
	return ApplyResult{Outcome: state.Outcome{View: a.View()}, installed: true}, nil
}
