package mvcc

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// The store holds three kinds of row:
//
//	'e' position                → eventRow: every change, in order
//	'k' escaped key, ^position  → metadata, or nothing for a deletion
//	'm' "kv"                    → totals
//
// Key rows let a restart, or a read far in the past, find versions without
// reading values.

// ErrDamaged means that the rows contradict themselves.
var ErrDamaged = errors.New("mvcc: the store is damaged")

func damaged(rowKey []byte) error { return fmt.Errorf("%w at row %.64x", ErrDamaged, rowKey) }

// A Position orders changes: by revision, then by place within the revision.
type Position struct {
	Revision int64
	Sub      uint32
}

const (
	positionBytes = 8 + 4
	eventKeyBytes = 1 + positionBytes
)

// Compare is negative, zero or positive as p is before, at or after o.
func (p Position) Compare(o Position) int {
	return cmp.Or(cmp.Compare(p.Revision, o.Revision), cmp.Compare(p.Sub, o.Sub))
}

func (p Position) appendTo(b []byte) []byte {
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(b, uint64(p.Revision)), p.Sub)
}

func (p Position) inverted() Position { return Position{^p.Revision, ^p.Sub} }

func parsePosition(b []byte) Position {
	return Position{int64(binary.BigEndian.Uint64(b)), binary.BigEndian.Uint32(b[8:])}
}

func startOf(revision int64) Position { return Position{Revision: max(revision, 0)} }
func endOf(revision int64) Position   { return Position{revision, math.MaxUint32} }

func appendEventKey(b []byte, p Position) []byte { return p.appendTo(append(b, store.EventRows)) }

// appendKeyPrefix escapes key so that rows sort as their keys do, even where
// one key is a prefix of another: 00 becomes 00 ff, and 00 01 ends the key.
func appendKeyPrefix(b, key []byte) []byte {
	b = append(b, store.KeyRows)
	for _, c := range key {
		b = append(b, c)
		if c == 0 {
			b = append(b, 0xff)
		}
	}
	return append(b, 0, 1)
}

// appendKeyRowKey inverts the position, so that a key's newest row comes first.
func appendKeyRowKey(b, key []byte, p Position) []byte {
	return p.inverted().appendTo(appendKeyPrefix(b, key))
}

// parseKeyRowKey appends the unescaped key to buffer.
func parseKeyRowKey(buffer, rowKey []byte) (key []byte, p Position, ok bool) {
	end := len(rowKey) - positionBytes - 2
	if end < 2 || rowKey[0] != store.KeyRows || rowKey[end] != 0 || rowKey[end+1] != 1 {
		return nil, p, false
	}
	escaped := rowKey[1:end]
	for {
		zero := bytes.IndexByte(escaped, 0)
		if zero < 0 {
			break
		}
		if zero+1 == len(escaped) || escaped[zero+1] != 0xff {
			return nil, p, false
		}
		buffer = append(buffer, escaped[:zero+1]...)
		escaped = escaped[zero+2:]
	}
	buffer = append(buffer, escaped...)
	return buffer, parsePosition(rowKey[end+2:]).inverted(), true
}

// metadata is all of a version but its key and value. The zero value means
// that there is no such version.
type metadata struct {
	at                     Position
	create, version, lease int64
	size                   int // of the whole encoded KeyValue
}

func (m *metadata) exists() bool { return m.at.Revision != 0 }

func (m *metadata) appendTo(b []byte) []byte {
	return appendVarints(b, m.at.Revision, int64(m.at.Sub), m.create, m.version, m.lease, int64(m.size))
}

func parseMetadata(b []byte) (m metadata, rest []byte, ok bool) {
	var sub, size int64
	rest, ok = parseVarints(b, &m.at.Revision, &sub, &m.create, &m.version, &m.lease, &size)
	m.at.Sub = uint32(sub)
	m.size = int(uint32(size))
	return m, rest, ok
}

// record returns the version without its value.
func (m *metadata) record(key []byte) record {
	if !m.exists() {
		return nil
	}
	kv := m.keyValue(key)
	return newRecord(&kv, m.at.Sub, m.size)
}

func (m *metadata) keyValue(key []byte) keyValue {
	return keyValue{key: key, create: m.create, mod: m.at.Revision, version: m.version, lease: m.lease}
}

// An eventRow is one change.
type eventRow struct {
	at      Position
	deleted bool
	// superseded is the running total of bytes that a compaction up to this
	// change frees. It lets every member know the logical size as soon as a
	// compaction applies, however far its own sweep has got.
	superseded int64
	previous   metadata
	// encoded is the KeyValue as etcd stores it: for a deletion, the key alone.
	encoded []byte
	kv      keyValue // parsed from encoded; not used for writing
}

func (e *eventRow) appendTo(b []byte) []byte {
	var deleted int64
	if e.deleted {
		deleted = 1
	}
	return append(e.previous.appendTo(appendVarints(b, deleted, e.superseded)), e.encoded...)
}

// parse aliases value.
func (e *eventRow) parse(rowKey, value []byte) error {
	var deleted int64
	rest, ok := parseVarints(value, &deleted, &e.superseded)
	if ok {
		e.previous, e.encoded, ok = parseMetadata(rest)
	}
	if ok {
		e.kv, ok = parseKeyValue(e.encoded)
	}
	if !ok || len(e.kv.key) == 0 || len(rowKey) != eventKeyBytes {
		return damaged(rowKey)
	}
	e.at = parsePosition(rowKey[1:])
	e.deleted = deleted != 0
	return nil
}

// made reports whether the change has the key and size of a record.
func (e *eventRow) made(r record) bool {
	return r.Compare(e.kv.key) == 0 && len(e.encoded) == r.wholeSize()
}

// totals is what the rows do not show at a glance.
type totals struct {
	revision, compacted, swept int64
	// cursor is where the sweep resumes.
	cursor Position
	// Running totals of logical bytes: all changes ever written, those that a
	// later change replaced, and those of them that compaction gave up.
	written, superseded, freed int64
}

var totalsKey = []byte{store.MetaRows, 'k', 'v'}

func (t *totals) save(b store.Batch) {
	b.Set(totalsKey, appendVarints(make([]byte, 0, 64),
		t.revision, t.compacted, t.swept, t.cursor.Revision, int64(t.cursor.Sub), t.written, t.superseded, t.freed))
}

func loadTotals(r store.Reader) (totals, error) {
	t := totals{revision: 1, compacted: -1, swept: -1}
	value, err := r.Get(totalsKey)
	if err != nil || value == nil {
		return t, err
	}
	var sub int64
	if _, ok := parseVarints(value, &t.revision, &t.compacted, &t.swept, &t.cursor.Revision, &sub, &t.written, &t.superseded, &t.freed); !ok {
		return t, damaged(totalsKey)
	}
	t.cursor.Sub = uint32(sub)
	return t, nil
}

func appendVarints(b []byte, values ...int64) []byte {
	for _, v := range values {
		b = binary.AppendUvarint(b, uint64(v))
	}
	return b
}

func parseVarints(b []byte, values ...*int64) (rest []byte, ok bool) {
	for _, v := range values {
		u, n := binary.Uvarint(b)
		if n <= 0 {
			return nil, false
		}
		*v = int64(u)
		b = b[n:]
	}
	return b, true
}
