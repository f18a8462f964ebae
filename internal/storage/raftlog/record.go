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
//	the log's state: term 8, vote 8, commit 8, base 8, the base's term 8, last index 8
//	entries: index 8, term 8, type 1, length 4, data
//
// An entry replaces any earlier one at or after its index. The newest state
// says which entries count, so old records can be dropped without a rewrite.
const (
	logStateBytes    = 6 * 8
	entryHeaderBytes = 8 + 8 + 1 + 4
)

var (
	castagnoli   = crc32.MakeTable(crc32.Castagnoli)
	errMalformed = fmt.Errorf("a record is %w", journal.ErrDamaged)
)

type logState struct {
	hard                 HardState
	base, baseTerm, last uint64
}

func (s *logState) numbers() [6]*uint64 {
	return [...]*uint64{&s.hard.Term, &s.hard.Vote, &s.hard.Commit, &s.base, &s.baseTerm, &s.last}
}

// encodeRecord returns a record in parts, which share the entries' data.
func encodeRecord(s logState, entries []*raftpb.Entry) [][]byte {
	b := make([]byte, 0, logStateBytes+entryHeaderBytes*len(entries))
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

// storedEntry is an entry whose data is still part of a record.
type storedEntry struct {
	index, term uint64
	kind        raftpb.EntryType
	data        []byte
	offset      int // Of the data in the record.
}

func decodeRecord(record []byte, visit func(storedEntry) error) (s logState, err error) {
	if len(record) < logStateBytes {
		return s, errMalformed
	}
	for i, n := range s.numbers() {
		*n = binary.BigEndian.Uint64(record[8*i:])
	}
	for rest := record[logStateBytes:]; len(rest) > 0; {
		if len(rest) < entryHeaderBytes {
			return s, errMalformed
		}
		header := rest[:entryHeaderBytes]
		rest = rest[entryHeaderBytes:]
		length := binary.BigEndian.Uint32(header[17:])
		if int64(length) > int64(len(rest)) {
			return s, errMalformed
		}
		err := visit(storedEntry{
			index: binary.BigEndian.Uint64(header), term: binary.BigEndian.Uint64(header[8:]), kind: raftpb.EntryType(header[16]),
			data: rest[:length], offset: len(record) - len(rest),
		})
		if err != nil {
			return s, err
		}
		rest = rest[length:]
	}
	return s, nil
}

// entryInfo is what the log keeps in memory about every entry.
type entryInfo struct {
	term uint64
	// end is a running total of sizes, up to and including this entry.
	end int64
	// position is where the data is in the journal.
	position         int64
	length, checksum uint32
	kind             raftpb.EntryType
}

func newEntryInfo(term uint64, kind raftpb.EntryType, data []byte, position int64) entryInfo {
	return entryInfo{term: term, kind: kind, position: position, length: uint32(len(data)), checksum: crc32.Checksum(data, castagnoli)}
}

func (m entryInfo) read(j *journal.Journal, index uint64) (*raftpb.Entry, error) {
	data := make([]byte, m.length)
	if err := j.ReadAt(data, m.position); err != nil {
		return nil, err
	}
	if crc32.Checksum(data, castagnoli) != m.checksum {
		return nil, fmt.Errorf("the file %s is %w", j.PathOf(m.position), journal.ErrDamaged)
	}
	return &raftpb.Entry{Index: &index, Term: &m.term, Type: &m.kind, Data: data}, nil
}

// recovery rebuilds a log from its records. The oldest may refer to entries that
// have been dropped since.
type recovery struct {
	logState
	first uint64 // The index of infos[0].
	infos []entryInfo
}

func (r *recovery) visit(position int64, record []byte) (err error) {
	r.logState, err = decodeRecord(record, func(e storedEntry) error {
		if len(r.infos) == 0 || e.index < r.first {
			r.first = e.index
		}
		if e.index-r.first > uint64(len(r.infos)) {
			return errMalformed
		}
		r.infos = append(r.infos[:e.index-r.first], newEntryInfo(e.term, e.kind, e.data, position+int64(e.offset)))
		return nil
	})
	from := r.countThrough(r.base)
	r.infos = r.infos[from:max(from, r.countThrough(r.last))]
	r.first += from
	return err
}

// countThrough returns how many infos are for entries up to and including index.
func (r *recovery) countThrough(index uint64) uint64 {
	return min(max(index+1, r.first)-r.first, uint64(len(r.infos)))
}

func (r *recovery) check(oldestFile string) error {
	if uint64(len(r.infos)) != r.last-r.base {
		return fmt.Errorf("it is %w: it has %d of the entries from %d to %d, so the file before %s is missing",
			journal.ErrDamaged, len(r.infos), r.base+1, r.last, oldestFile)
	}
	if r.hard.Commit > r.last {
		return fmt.Errorf("it is %w: entry %d was committed, but it ends at %d", journal.ErrDamaged, r.hard.Commit, r.last)
	}
	return nil
}
