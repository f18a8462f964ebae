package raftlog

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/tenure-db/tenure/internal/storage/journal"
)

// Each write is one record of the journal, with numbers big-endian:
//
//	summary: term 8, vote 8, commit 8, base 8, the base's term 8, last index 8
//	entries: index 8, term 8, type 1, length 4, data
//
// An entry replaces any earlier one at or after its index. The newest summary
// says which entries count, so old records can be dropped without a rewrite.
const (
	summaryBytes     = 6 * 8
	entryHeaderBytes = 8 + 8 + 1 + 4
)

var (
	castagnoli   = crc32.MakeTable(crc32.Castagnoli)
	errMalformed = fmt.Errorf("a record is %w", journal.ErrDamaged)
)

type summary struct {
	hard                 HardState
	base, baseTerm, last uint64
}

func (s *summary) numbers() [6]*uint64 {
	return [...]*uint64{&s.hard.Term, &s.hard.Vote, &s.hard.Commit, &s.base, &s.baseTerm, &s.last}
}

// encodeRecord returns a record in parts, which share the entries' data.
func encodeRecord(s summary, entries []*raftpb.Entry) [][]byte {
	b := make([]byte, 0, summaryBytes+entryHeaderBytes*len(entries))
	for _, n := range s.numbers() {
		b = binary.BigEndian.AppendUint64(b, *n)
	}
	parts := append(make([][]byte, 0, 1+2*len(entries)), b)
	for _, e := range entries {
		b = binary.BigEndian.AppendUint64(b[len(b):], e.GetIndex())
		b = append(binary.BigEndian.AppendUint64(b, e.GetTerm()), byte(e.GetType()))
		b = binary.BigEndian.AppendUint32(b, uint32(len(e.GetData())))
		parts = append(parts, b, e.GetData())
	}
	return parts
}

// mark is what the log keeps in memory about every entry.
type mark struct {
	term uint64
	// end is a running total of sizes, up to and including this entry.
	end int64
	// position is where the data is in the journal.
	position         int64
	length, checksum uint32
	kind             raftpb.EntryType
}

func newMark(term uint64, kind raftpb.EntryType, data []byte, position int64) mark {
	return mark{term: term, kind: kind, position: position, length: uint32(len(data)), checksum: crc32.Checksum(data, castagnoli)}
}

func (m mark) read(j *journal.Journal, index uint64) (*raftpb.Entry, error) {
	data := make([]byte, m.length)
	if err := j.ReadAt(data, m.position); err != nil {
		return nil, err
	}
	if crc32.Checksum(data, castagnoli) != m.checksum {
		return nil, fmt.Errorf("it is %w", journal.ErrDamaged)
	}
	return &raftpb.Entry{Index: &index, Term: &m.term, Type: &m.kind, Data: data}, nil
}

// recovery rebuilds a log from its records. The oldest may refer to entries that
// have been dropped since.
type recovery struct {
	summary
	first uint64 // The index of marks[0].
	marks []mark
}

func (r *recovery) visit(position int64, record []byte) error {
	if len(record) < summaryBytes {
		return errMalformed
	}
	for i, n := range r.numbers() {
		*n = binary.BigEndian.Uint64(record[8*i:])
	}
	for at := summaryBytes; at < len(record); {
		header := record[at:]
		if at += entryHeaderBytes; at > len(record) {
			return errMalformed
		}
		index, length := binary.BigEndian.Uint64(header), binary.BigEndian.Uint32(header[17:])
		if len(r.marks) == 0 || index < r.first {
			r.first = index
		}
		if int64(length) > int64(len(record)-at) || index-r.first > uint64(len(r.marks)) {
			return errMalformed
		}
		m := newMark(binary.BigEndian.Uint64(header[8:]), raftpb.EntryType(header[16]), record[at:][:length], position+int64(at))
		r.marks, at = append(r.marks[:index-r.first], m), at+int(length)
	}
	from, to := r.countThrough(r.base), r.countThrough(r.last)
	r.marks, r.first = r.marks[from:max(from, to)], r.first+from
	return nil
}

// countThrough returns how many marks are for entries up to and including index.
func (r *recovery) countThrough(index uint64) uint64 {
	return min(max(index+1, r.first)-r.first, uint64(len(r.marks)))
}

func (r *recovery) check() error {
	if uint64(len(r.marks)) != r.last-r.base {
		return fmt.Errorf("it is %w: it has %d of the entries from %d to %d", journal.ErrDamaged, len(r.marks), r.base+1, r.last)
	}
	if r.hard.Commit > r.last {
		return fmt.Errorf("it is %w: entry %d was committed, but it ends at %d", journal.ErrDamaged, r.hard.Commit, r.last)
	}
	return nil
}
