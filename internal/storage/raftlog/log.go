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

	"github.com/tenure-db/tenure/internal/storage/journal"
)

// entryOverheadBytes is about what an entry with no data costs in memory.
const entryOverheadBytes = 128

// HardState is what raft must remember besides its entries.
type HardState struct{ Term, Vote, Commit uint64 }

// Log has one writer and any number of readers. A reader never waits for the
// writer's disk, and only Entries waits for a read.
type Log struct {
	disk         *journal.Journal
	tailMaxBytes int64
	// savedBase is the base in the newest record.
	savedBase uint64
	// forgotten is set between Forget and Reclaim.
	forgotten bool

	mu   sync.Mutex
	hard HardState
	// base is the index just before the first entry; infos[i] is for base+i.
	base  uint64
	infos []entryInfo
	// tail is the newest entries. Older ones are read from the disk.
	tail []*raftpb.Entry
}

// Open reads the log on disk. It will keep up to tailBytes of entries in memory.
func Open(o journal.Options, tailBytes int64) (*Log, error) {
	var r recovery
	disk, err := journal.Open(o, r.visit)
	if err != nil {
		return nil, err
	}
	if err := r.check(disk.PathOf(0)); err != nil {
		return nil, errors.Join(err, disk.Close())
	}
	l := &Log{disk: disk, tailMaxBytes: tailBytes, hard: r.hard, base: r.base, infos: []entryInfo{{term: r.baseTerm}}}
	for _, m := range r.infos {
		l.addInfo(m)
	}
	return l, nil
}

// Close releases the log's files.
func (l *Log) Close() error { return l.disk.Close() }

func (l *Log) last() uint64 { return l.base + uint64(len(l.infos)) - 1 }

func (l *Log) addInfo(m entryInfo) {
	m.end = l.infos[len(l.infos)-1].end + entryOverheadBytes + int64(m.length)
	l.infos = append(l.infos, m)
}

// bytesAfter is the size of the entries that follow index.
func (l *Log) bytesAfter(index uint64) int64 {
	return l.infos[len(l.infos)-1].end - l.infos[index-l.base].end
}

// Append saves the hard state and the entries with one sync. An entry replaces
// any at or after its index, so entries may step back, but not skip ahead.
func (l *Log) Append(hard HardState, entries []*raftpb.Entry) error {
	last := l.last()
	for _, e := range entries {
		if index := e.GetIndex(); index <= l.base || index > last+1 {
			return fmt.Errorf("entry %d does not fit a log that spans %d to %d", index, l.base+1, last)
		}
		last = e.GetIndex()
	}
	position, err := l.write(logState{hard, l.base, l.infos[0].term, last}, entries)
	if err != nil {
		return err
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	l.hard = hard
	position += logStateBytes
	for _, e := range entries {
		replaced := int(l.last() + 1 - e.GetIndex())
		l.infos = l.infos[:len(l.infos)-replaced]
		l.addInfo(newEntryInfo(e.GetTerm(), e.GetType(), e.GetData(), position+entryHeaderBytes))
		l.tail = append(l.tail[:max(0, len(l.tail)-replaced)], e)
		position += entryHeaderBytes + int64(len(e.GetData()))
	}
	l.trimTail()
	return nil
}

func (l *Log) write(s logState, entries []*raftpb.Entry) (position int64, err error) {
	position, err = l.disk.Append(encodeRecord(s, entries)...)
	if err != nil {
		return 0, fmt.Errorf("write the raft log: %w", err)
	}
	l.savedBase = s.base
	return position, nil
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
		hard.Term = term
		hard.Vote = 0
	}
	position, err := l.write(logState{hard, index, term, index}, nil)
	if err != nil {
		return err
	}
	l.mu.Lock()
	l.hard = hard
	l.base = index
	l.infos = []entryInfo{{term: term}}
	l.tail = nil
	l.mu.Unlock()
	return l.disk.Drop(position)
}

// Truncate drops the entries up to and including index, whose effects must be
// durable in the state. A crash may bring them back.
func (l *Log) Truncate(index uint64) error {
	l.Forget(index)
	return l.Reclaim()
}

// Forget is the first half of Truncate, and touches no disk. An Append before the
// second half saves the log's new start, which spares that half a sync.
func (l *Log) Forget(index uint64) {
	if index <= l.base || index > l.last() {
		return
	}
	// Readers must learn that the entries are gone before they can miss them.
	l.mu.Lock()
	l.infos = slices.Clone(l.infos[index-l.base:])
	l.base = index
	l.trimTail()
	l.mu.Unlock()
	l.forgotten = true
}

// Reclaim drops the files that hold only forgotten entries.
func (l *Log) Reclaim() error {
	if !l.forgotten {
		return nil
	}
	l.forgotten = false
	needed := l.disk.End()
	if len(l.infos) > 1 {
		needed = l.infos[1].position - entryHeaderBytes
	}
	if !l.disk.CanDrop(needed) {
		return nil
	}
	if l.savedBase != l.base {
		if err := l.Append(l.hard, nil); err != nil {
			return err
		}
	}
	return l.disk.Drop(needed)
}

// Shrink gives back the space that truncation keeps for new entries.
func (l *Log) Shrink() error { return l.disk.DropSpares() }

// Stretch is as in journal.Journal.
func (l *Log) Stretch(bytes int64) { l.disk.Stretch(bytes) }

// UseFormat2 is as in journal.Journal.
func (l *Log) UseFormat2() error { return l.disk.UseFormat2() }

// Verify is as in journal.Journal.
func (l *Log) Verify() error { return l.disk.Verify() }

// DiskBytes returns the space that the log's files take.
func (l *Log) DiskBytes() int64 { return l.disk.DiskBytes() }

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
	return l.base + uint64(sort.Search(len(l.infos), func(i int) bool {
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
	return l.infos[index-l.base].term, nil
}

// Entries is as in raft.Storage: those in [lo, hi) that fit maxBytes, but at
// least one.
func (l *Log) Entries(lo, hi, maxBytes uint64) ([]*raftpb.Entry, error) {
	onDisk, inMemory, err := l.locate(lo, hi, maxBytes)
	if len(onDisk) == 0 {
		return inMemory, err
	}
	entries := make([]*raftpb.Entry, len(onDisk), len(onDisk)+len(inMemory))
	for i, m := range onDisk {
		index := lo + uint64(i)
		entries[i], err = m.read(l.disk, index)
		if err == nil {
			continue
		}
		if base, _ := l.Span(); lo <= base {
			return nil, raft.ErrCompacted
		}
		return nil, fmt.Errorf("read raft entry %d: %w", index, err)
	}
	return append(entries, inMemory...), nil
}

// InMemory reports whether Entries can answer from index on without the disk.
func (l *Log) InMemory(index uint64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return index <= l.base || index > l.last()-uint64(len(l.tail))
}

// locate narrows [lo, hi) to maxBytes, and splits it where the tail begins.
func (l *Log) locate(lo, hi, maxBytes uint64) (onDisk []entryInfo, inMemory []*raftpb.Entry, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case lo <= l.base:
		return nil, nil, raft.ErrCompacted
	case hi > l.last()+1 || lo >= hi:
		return nil, nil, raft.ErrUnavailable
	}
	start := l.infos[lo-1-l.base].end
	infos := l.infos[lo-l.base : hi-l.base]
	fit := sort.Search(len(infos), func(i int) bool { return uint64(infos[i].end-start) > maxBytes })
	hi = lo + uint64(max(fit, 1))
	first := l.last() + 1 - uint64(len(l.tail))
	if hi <= first {
		return slices.Clone(infos[:hi-lo]), nil, nil
	}
	split := max(lo, first)
	return slices.Clone(infos[:split-lo]), slices.Clone(l.tail[split-first : hi-first]), nil
}
