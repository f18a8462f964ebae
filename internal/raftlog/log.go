// Package raftlog owns a member's raft log and vote: the only things synced on
// the write path. When a write returns, it is durable.
package raftlog

import (
	"errors"
	"fmt"
	"slices"
	"sort"
	"sync"

	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/tenure-db/tenure/internal/store"
)

// Disk is the part of a store that the log needs.
type Disk interface {
	store.Reader
	NewBatch() store.Batch
	Flush() error
}

// HardState is what raft must remember besides its entries.
type HardState struct{ Term, Vote, Commit uint64 }

// mark is what the log keeps in memory about every entry.
type mark struct {
	term uint64
	// end is a running total of sizes, up to and including this entry.
	end int64
}

// Log has one writer and any number of readers.
type Log struct {
	disk         Disk
	tailMaxBytes int64

	mu   sync.Mutex
	hard HardState
	// base is the index just before the first entry; marks[i] is for base+i.
	base  uint64
	marks []mark
	// tail is the newest entries. Older ones are read from the disk.
	tail []*raftpb.Entry
}

// Open reads the log on disk. It will keep up to tailBytes of entries in memory.
func Open(disk Disk, tailBytes int64) (*Log, error) {
	l := &Log{disk: disk, tailMaxBytes: tailBytes, marks: make([]mark, 1)}
	err := errors.Join(
		readNumbers(disk, hardStateKey, &l.hard.Term, &l.hard.Vote, &l.hard.Commit),
		readNumbers(disk, baseKey, &l.base, &l.marks[0].term),
	)
	if err == nil {
		err = scan(disk, l.base+1, endOfLog, func(r row) { l.mark(r.term, len(r.data)) })
	}
	if err == nil && l.hard.Commit > l.last() {
		err = fmt.Errorf("entry %d was committed, but the log ends at %d", l.hard.Commit, l.last())
	}
	if err != nil {
		return nil, fmt.Errorf("the raft log is damaged: %w", err)
	}
	return l, nil
}

func (l *Log) last() uint64 { return l.base + uint64(len(l.marks)) - 1 }

func (l *Log) mark(term uint64, dataBytes int) {
	l.marks = append(l.marks, mark{term, l.marks[len(l.marks)-1].end + entryOverheadBytes + int64(dataBytes)})
}

// bytesAfter is the size of the entries that follow index.
func (l *Log) bytesAfter(index uint64) int64 {
	return l.marks[len(l.marks)-1].end - l.marks[index-l.base].end
}

// Append saves the hard state and the entries with one sync. An entry replaces
// any at or after its index, so entries may step back, but not skip ahead.
func (l *Log) Append(hard HardState, entries []*raftpb.Entry) error {
	batch, last := l.disk.NewBatch(), l.last()
	var value []byte
	for _, e := range entries {
		index := e.GetIndex()
		if index <= l.base || index > last+1 {
			return fmt.Errorf("entry %d does not fit a log that spans %d to %d", index, l.base+1, last)
		}
		if index < last {
			batch.DeleteRange(entryKey(index+1), entryKey(last+1))
		}
		value = appendEntry(value[:0], e)
		batch.Set(entryKey(index), value)
		last = index
	}
	if err := l.sync(batch, hard); err != nil {
		return err
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	l.hard = hard
	for _, e := range entries {
		replaced := int(l.last() + 1 - e.GetIndex())
		l.marks = l.marks[:len(l.marks)-replaced]
		l.mark(e.GetTerm(), len(e.GetData()))
		l.tail = append(l.tail[:max(0, len(l.tail)-replaced)], e)
	}
	l.trimTail()
	return nil
}

func (l *Log) sync(batch store.Batch, hard HardState) error {
	batch.Set(hardStateKey, numbers(hard.Term, hard.Vote, hard.Commit))
	if err := batch.Commit(); err != nil {
		return fmt.Errorf("write the raft log: %w", err)
	}
	if err := l.disk.Flush(); err != nil {
		return fmt.Errorf("sync the raft log: %w", err)
	}
	return nil
}

func (l *Log) trimTail() {
	for len(l.tail) > 0 {
		if first := l.tail[0].GetIndex(); first > l.base && l.bytesAfter(first-1) <= l.tailMaxBytes {
			return
		}
		l.tail[0] = nil
		l.tail = l.tail[1:]
	}
}

// Reset empties the log, so that it continues from a snapshot of the state.
func (l *Log) Reset(index, term uint64) error {
	hard := l.hard
	hard.Commit = index
	if hard.Term < term {
		hard.Term, hard.Vote = term, 0
	}
	batch := l.disk.NewBatch()
	batch.DeleteRange(entryKey(0), entryKey(endOfLog))
	batch.Set(baseKey, numbers(index, term))
	if err := l.sync(batch, hard); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.hard, l.base, l.marks, l.tail = hard, index, []mark{{term: term}}, nil
	return nil
}

// Truncate drops the entries up to and including index, whose effects must be
// durable in the state. It need not sync: a crash only brings them back.
func (l *Log) Truncate(index uint64) error {
	from := l.base
	if index <= from || index > l.last() {
		return nil
	}
	// Readers must learn that the entries are gone before they can miss them.
	l.mu.Lock()
	l.marks, l.base = slices.Clone(l.marks[index-from:]), index
	l.trimTail()
	l.mu.Unlock()

	batch := l.disk.NewBatch()
	// Ranges from zero overlap, which is what prompts Pebble to merge them away.
	batch.DeleteRange(entryKey(0), entryKey(index+1))
	batch.Set(baseKey, numbers(index, l.marks[0].term))
	if err := batch.Commit(); err != nil {
		return fmt.Errorf("truncate the raft log: %w", err)
	}
	return nil
}

// HardState returns what was last saved.
func (l *Log) HardState() HardState {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.hard
}

// Span returns the index before the first entry, and that of the last.
func (l *Log) Span() (base, last uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.base, l.last()
}

// Bytes returns the size of the whole log, and of the part held in memory.
func (l *Log) Bytes() (all, tail int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.bytesAfter(l.base), l.bytesAfter(l.last() - uint64(len(l.tail)))
}

// CutFor returns the lowest index whose truncation leaves at most keepBytes.
func (l *Log) CutFor(keepBytes int64) uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.base + uint64(sort.Search(len(l.marks), func(i int) bool {
		return l.bytesAfter(l.base+uint64(i)) <= keepBytes
	}))
}

// Term is as in raft.Storage.
func (l *Log) Term(index uint64) (uint64, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case index < l.base:
		return 0, raft.ErrCompacted
	case index > l.last():
		return 0, raft.ErrUnavailable
	}
	return l.marks[index-l.base].term, nil
}

// Entries is as in raft.Storage: those in [lo, hi) that fit maxBytes, but at
// least one.
func (l *Log) Entries(lo, hi, maxBytes uint64) ([]*raftpb.Entry, error) {
	entries, hi, err := l.fromTail(lo, hi, maxBytes)
	if err != nil || entries != nil {
		return entries, err
	}
	err = scan(l.disk, lo, hi, func(r row) { entries = append(entries, r.entry()) })
	if err == nil && uint64(len(entries)) == hi-lo {
		return entries, nil
	}
	if base, _ := l.Span(); lo <= base {
		return nil, raft.ErrCompacted
	}
	if err == nil {
		err = errors.New("some are missing")
	}
	return nil, fmt.Errorf("read raft entries %d to %d: %w", lo, hi-1, err)
}

// fromTail narrows [lo, hi) to maxBytes, and returns it if it is in memory.
func (l *Log) fromTail(lo, hi, maxBytes uint64) ([]*raftpb.Entry, uint64, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case lo <= l.base:
		return nil, 0, raft.ErrCompacted
	case hi > l.last()+1 || lo >= hi:
		return nil, 0, raft.ErrUnavailable
	}
	start, marks := l.marks[lo-1-l.base].end, l.marks[lo-l.base:hi-l.base]
	fit := sort.Search(len(marks), func(i int) bool { return uint64(marks[i].end-start) > maxBytes })
	hi = lo + uint64(max(fit, 1))
	if first := l.last() + 1 - uint64(len(l.tail)); lo >= first {
		return slices.Clone(l.tail[lo-first : hi-first]), hi, nil
	}
	return nil, hi, nil
}
