package lease

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// A row is the ID, mapped to the TTL in seconds and the deadline. From format 2,
// a TTL that is not whole seconds follows in microseconds. Attachments have no
// rows: each key names its lease.
const (
	rowKeyBytes   = 1 + 8
	rowValueBytes = 8 + 8
	exactTTLBytes = 8
)

// Load reads the leases from a store. The caller then attaches their keys.
func Load(r store.Reader) (*Table, error) {
	t := &Table{}
	return t, Scan(r, func(l Lease) error {
		t.index(l)
		return nil
	})
}

// Scan calls visit with each stored lease.
func Scan(r store.Reader, visit func(Lease) error) error {
	it, err := r.Scan([]byte{store.LeaseRows}, []byte{store.LeaseRows + 1})
	if err != nil {
		return err
	}
	for ok := it.First(); ok && err == nil; ok = it.Next() {
		key := it.Key()
		value := it.Value()
		if len(key) != rowKeyBytes || (len(value) != rowValueBytes && len(value) != rowValueBytes+exactTTLBytes) {
			err = fmt.Errorf("lease: damaged row %x", key)
			break
		}
		l := Lease{
			ID:             int64(binary.BigEndian.Uint64(key[1:])),
			TTLMicros:      Micros(int64(binary.BigEndian.Uint64(value))),
			DeadlineMicros: int64(binary.BigEndian.Uint64(value[8:])),
		}
		if len(value) > rowValueBytes {
			l.TTLMicros = int64(binary.BigEndian.Uint64(value[rowValueBytes:]))
		}
		err = visit(l)
	}
	return errors.Join(err, it.Close())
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
			b.Set(key, l.appendRow(key[len(key):]))
		} else {
			b.Delete(key)
		}
	}
	t.unsaved = nil
}

func (l Lease) appendRow(value []byte) []byte {
	value = binary.BigEndian.AppendUint64(value, uint64(l.TTL()))
	value = binary.BigEndian.AppendUint64(value, uint64(l.DeadlineMicros))
	if !l.wholeSeconds() {
		value = binary.BigEndian.AppendUint64(value, uint64(l.TTLMicros))
	}
	return value
}
