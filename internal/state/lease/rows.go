package lease

import (
	"encoding/binary"
	"slices"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// A row is the ID, mapped to the TTL in seconds and the deadline. From format 2,
// the TTL in microseconds may follow, and then the lease's Life. Attachments have
// no rows: each key names its lease.
const rowKeyBytes = 1 + 8

// Load reads the leases from a store. The caller then attaches their keys.
func Load(r store.Reader) (*Table, error) {
	t := &Table{}
	if err := t.history.load(r); err != nil {
		return nil, err
	}
	if err := t.loadGuards(r); err != nil {
		return nil, err
	}
	return t, Scan(r, func(l Lease) error {
		t.index(l)
		return nil
	})
}

// Scan calls visit with each stored lease.
func Scan(r store.Reader, visit func(Lease) error) error {
	return scanRows(r, store.LeaseRows, func(key, value []byte) error {
		if len(key) != rowKeyBytes {
			return damagedRow(key)
		}
		f := fields{rest: value}
		l := Lease{ID: int64(binary.BigEndian.Uint64(key[1:])), TTLMicros: Micros(int64(f.fixed())), DeadlineMicros: int64(f.fixed())}
		if len(f.rest) > 0 {
			l.TTLMicros = int64(f.fixed())
		}
		if len(f.rest) > 0 {
			l.Life = f.life()
		}
		if err := f.check(key); err != nil {
			return err
		}
		return visit(l)
	})
}

// Save writes the rows of the leases that have changed since the last Save. They
// go together and in order, which costs the store far less than rows strewn among
// those of the keys.
func (t *Table) Save(b store.Batch) {
	slices.Sort(t.unsaved)
	for _, id := range slices.Compact(t.unsaved) {
		key := append(t.row[:0], store.LeaseRows)
		key = binary.BigEndian.AppendUint64(key, uint64(id))
		if l, live := t.now.Get(id); live {
			t.row = l.appendRow(key)
			b.Set(t.row[:rowKeyBytes], t.row[rowKeyBytes:])
		} else {
			b.Delete(key)
		}
	}
	t.unsaved = nil
	t.saveGuards(b)
	t.history.save(b)
	t.locks.save(b)
}

func (l Lease) appendRow(value []byte) []byte {
	value = binary.BigEndian.AppendUint64(value, uint64(l.TTL()))
	value = binary.BigEndian.AppendUint64(value, uint64(l.DeadlineMicros))
	if !l.wholeSeconds() || l.Life != nil {
		value = binary.BigEndian.AppendUint64(value, uint64(l.TTLMicros))
	}
	if l.Life != nil {
		value = l.Life.appendTo(value)
	}
	return value
}
