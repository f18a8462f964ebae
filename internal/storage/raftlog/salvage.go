package raftlog

import (
	"errors"

	"github.com/cockroachdb/pebble/v2/vfs"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/tenure-db/tenure/internal/storage/journal"
)

// Salvage returns a log, held in memory, with the entries of a damaged one that
// still follow without a break on a state at the given index and term. It
// changes nothing on the disk.
func Salvage(damaged journal.Options, index, term uint64) (*Log, error) {
	hard := HardState{Term: term}
	var entries []*raftpb.Entry
	// After a gap, an entry with the next index may belong to another history.
	broken := false
	take := func(e storedEntry) error {
		switch {
		case e.index <= index:
			entries = nil
			broken = false
		case e.index == index+1 && e.term >= term, !broken && e.index > index+1 && e.index-index-1 <= uint64(len(entries)):
			entry := &raftpb.Entry{Index: &e.index, Term: &e.term, Type: &e.kind, Data: e.data}
			entries = append(entries[:e.index-index-1], entry)
			broken = false
		}
		return nil
	}
	visit := func(_ int64, record []byte) error {
		s, err := decodeRecord(record, take)
		hard.Term = max(hard.Term, s.hard.Term)
		return err
	}
	if err := journal.Salvage(damaged, visit, func() { broken = true }); err != nil {
		return nil, err
	}
	l, err := Open(journal.Options{FS: vfs.NewMem(), Dir: "/"}, 0)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(l.Reset(index, term), l.Append(hard, entries)); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}
