package lease

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"iter"
	"slices"

	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/wire"
)

// The leases that ended last are kept in the store, and nowhere in memory. Each
// takes the next row of a ring, so the oldest is written over and nothing is ever
// swept. Leases that were renewed or held a lock key have a ring of their own,
// where a flood of leases that only time a key out cannot displace them.
const (
	// EndedPerRing is how many leases each ring remembers.
	EndedPerRing = 8192
	// endedKeysBytes bounds the keys that one row lists.
	endedKeysBytes = 512
	// MaxEndedBytes bounds the rows of both rings together.
	MaxEndedBytes = rings * EndedPerRing * (160 + 2*wire.MaxClientBytes + endedKeysBytes)
)

const (
	timerRing = iota
	sessionRing
	rings
)

// A row's key is the ring and a place in it. Its value starts with the lease's ID
// and the number of leases that the ring has taken, so that a search decodes no more.
const (
	endedKeyBytes  = 1 + 1 + 2
	endedHeadBytes = 8 + 8
)

// Ended is the record of a lease that expired or was revoked.
type Ended struct {
	// Lease is the lease as it was at its end. Its Life is never nil.
	Lease
	End Act
	// ClockMicros is the lease clock at the end.
	ClockMicros int64
	// KeyCount keys were deleted with it, at Revision. Keys are the first of them.
	KeyCount, Revision int64
	Keys               [][]byte

	number uint64
}

// Expired reports whether the lease ran out, as opposed to being revoked.
func (e *Ended) Expired() bool { return e.End.Member == 0 }

// history is the part of the rings that a Table needs.
type history struct {
	// taken counts the leases that each ring has ever taken.
	taken [rings]uint64
	// unsaved holds keys and values in turn, each after its length.
	unsaved []byte
	row     []byte
}

// Removal sums up the keys that went with a lease.
type Removal struct {
	ID int64
	// KeyCount keys, from First to Last, were deleted at Revision.
	KeyCount, Revision int64
	First, Last        []byte
	// UnixMillis is the leader's time of day at the end, or zero.
	UnixMillis int64
}

// End is Remove for a lease whose keys were deleted at the given revision. It
// records the end as the current act's.
func (t *Table) End(id, revision, clockMicros int64) Removal {
	from, to := t.now.attached(id)
	removal := Removal{ID: id, KeyCount: int64(to - from), Revision: revision, UnixMillis: t.act.UnixMillis}
	if from < to {
		first, _ := t.now.keys.At(from)
		last, _ := t.now.keys.At(to - 1)
		removal.First = first.key
		removal.Last = last.key
	}
	if l, live := t.now.Get(id); live && t.act.UnixMillis != 0 {
		t.recordEnd(l, t.now.keys.Slice(from, to), removal, clockMicros)
	}
	t.Remove(id)
	return removal
}

func (t *Table) recordEnd(l Lease, keys iter.Seq[attachment], removal Removal, clockMicros int64) {
	if l.Life == nil {
		l.Life = newLife(Act{})
	}
	ring := timerRing
	if l.Life.RenewedMillis != 0 || t.locks.anyOf(l.ID) {
		ring = sessionRing
	}
	h := &t.history
	h.taken[ring]++

	b := binary.BigEndian.AppendUint64(h.row[:0], uint64(l.ID))
	b = binary.BigEndian.AppendUint64(b, h.taken[ring])
	b = binary.AppendVarint(b, l.TTLMicros)
	b = binary.AppendVarint(b, l.DeadlineMicros)
	b = l.Life.appendTo(b)
	b = t.act.appendTo(b)
	b = binary.AppendVarint(b, clockMicros)
	b = binary.AppendVarint(b, removal.KeyCount)
	b = binary.AppendVarint(b, removal.Revision)
	limit := len(b) + endedKeysBytes
	for a := range keys {
		if len(b)+binary.MaxVarintLen16+len(a.key) > limit {
			break
		}
		b = appendBytes(b, a.key)
	}
	h.row = b

	key := [endedKeyBytes]byte{store.EndedLeaseRows, byte(ring)}
	binary.BigEndian.PutUint16(key[2:], uint16(h.taken[ring]%EndedPerRing))
	h.unsaved = appendBytes(appendBytes(h.unsaved, key[:]), b)
}

func (h *history) save(b store.Batch) {
	for f := (fields{rest: h.unsaved}); len(f.rest) > 0; {
		key := f.bytes()
		b.Set(key, f.bytes())
	}
	// The buffer is kept for the next batch, unless a crowd of leases has grown it.
	const keptBytes = 64 << 10
	h.unsaved = h.unsaved[:0]
	if cap(h.unsaved) > keptBytes {
		h.unsaved = nil
	}
}

func (h *history) load(r store.Reader) error {
	return scanEnded(r, func(key, value []byte) error {
		ring := key[1]
		h.taken[ring] = max(h.taken[ring], binary.BigEndian.Uint64(value[8:]))
		return nil
	})
}

func scanEnded(r store.Reader, visit func(key, value []byte) error) error {
	return scanRows(r, store.EndedLeaseRows, func(key, value []byte) error {
		if len(key) != endedKeyBytes || key[1] >= rings || len(value) < endedHeadBytes {
			return damagedRow(key)
		}
		return visit(key, value)
	})
}

// FindEnded returns the remembered leases whose IDs are wanted, the latest to end
// first. An ID that was granted again may appear more than once.
func FindEnded(r store.Reader, wanted func(id int64) bool) ([]Ended, error) {
	var found []Ended
	err := scanEnded(r, func(key, value []byte) error {
		if !wanted(int64(binary.BigEndian.Uint64(value))) {
			return nil
		}
		f := fields{rest: bytes.Clone(value)}
		found = append(found, f.ended())
		return f.check(key)
	})
	slices.SortStableFunc(found, func(a, b Ended) int {
		return cmp.Or(cmp.Compare(b.ClockMicros, a.ClockMicros), cmp.Compare(b.number, a.number))
	})
	return found, err
}

func (f *fields) ended() Ended {
	var e Ended
	e.ID = int64(f.fixed())
	e.number = f.fixed()
	e.TTLMicros = f.int()
	e.DeadlineMicros = f.int()
	e.Life = f.life()
	e.End = f.act()
	e.ClockMicros = f.int()
	e.KeyCount = f.int()
	e.Revision = f.int()
	for len(f.rest) > 0 && !f.damaged {
		e.Keys = append(e.Keys, f.bytes())
	}
	return e
}
