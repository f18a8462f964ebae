package raftlog

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/tenure-db/tenure/internal/store"
)

// The rows of the log. Numbers are eight bytes, big-endian.
//
//	b       → index and term of the entry before the first
//	e index → term, one byte of type, data
//	h       → term, vote, commit
var (
	baseKey      = []byte{'b'}
	hardStateKey = []byte{'h'}
)

const (
	endOfLog = math.MaxUint64
	// entryOverheadBytes is about what an entry with no data costs in memory.
	entryOverheadBytes = 128
)

func entryKey(index uint64) []byte {
	return binary.BigEndian.AppendUint64(append(make([]byte, 0, 9), 'e'), index)
}

func appendEntry(b []byte, e *raftpb.Entry) []byte {
	b = binary.BigEndian.AppendUint64(b, e.GetTerm())
	return append(append(b, byte(e.GetType())), e.GetData()...)
}

// row is a stored entry. Its data belongs to the iterator that found it.
type row struct {
	index, term uint64
	kind        raftpb.EntryType
	data        []byte
}

func (r row) entry() *raftpb.Entry {
	return &raftpb.Entry{Index: &r.index, Term: &r.term, Type: &r.kind, Data: bytes.Clone(r.data)}
}

// scan visits the entries in [lo, hi), which must start at lo and have no gap.
func scan(disk store.Reader, lo, hi uint64, visit func(row)) (err error) {
	it, err := disk.Scan(entryKey(lo), entryKey(hi))
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, it.Close()) }()
	for ok, index := it.First(), lo; ok; ok, index = it.Next(), index+1 {
		value := it.Value()
		if !bytes.Equal(it.Key(), entryKey(index)) || len(value) < 9 {
			return fmt.Errorf("entry %d is missing or cut short", index)
		}
		visit(row{index, binary.BigEndian.Uint64(value), raftpb.EntryType(value[8]), value[9:]})
	}
	return nil
}

func numbers(values ...uint64) []byte {
	b := make([]byte, 0, 8*len(values))
	for _, v := range values {
		b = binary.BigEndian.AppendUint64(b, v)
	}
	return b
}

// readNumbers leaves the numbers as they are if there is no such row.
func readNumbers(disk store.Reader, key []byte, into ...*uint64) error {
	value, err := disk.Get(key)
	if err != nil || value == nil {
		return err
	}
	if len(value) != 8*len(into) {
		return fmt.Errorf("row %q has %d bytes", key, len(value))
	}
	for i, n := range into {
		*n = binary.BigEndian.Uint64(value[8*i:])
	}
	return nil
}
