package lease

import (
	"encoding/binary"
	"errors"
	"fmt"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/state/cowtree"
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

// Table is the changing set of leases. It belongs to one goroutine.
type Table struct {
	now       View
	deadlines cowtree.Tree[deadline, deadline]
	weights   cowtree.Tree[int64, weight]
	published *View // nil once the table has changed
	row       [rowKeyBytes + rowValueBytes + exactTTLBytes]byte
}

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
		key, value := it.Key(), it.Value()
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

// View returns the table as it is now.
func (t *Table) View() *View {
	if t.published == nil {
		next, _ := t.deadlines.At(0)
		t.published = &View{leases: t.now.leases.Freeze(), keys: t.now.keys.Freeze(), nextDeadline: next.micros}
	}
	return t.published
}

// Len returns the number of live leases.
func (t *Table) Len() int { return t.now.Len() }

// Has reports whether a lease is live.
func (t *Table) Has(id int64) bool {
	_, ok := t.now.Get(id)
	return ok
}

// Keys returns the keys attached to a lease, sorted.
func (t *Table) Keys(id int64) [][]byte { return t.now.Keys(id) }

// Grant adds a lease. A refusal writes nothing.
func (t *Table) Grant(b store.Batch, id, ttlMicros, clockMicros int64) (Lease, error) {
	switch {
	case id == 0:
		return Lease{}, rpctypes.ErrGRPCLeaseNotFound
	case ttlMicros > MaxTTLMicros:
		return Lease{}, rpctypes.ErrGRPCLeaseTTLTooLarge
	case t.Has(id):
		return Lease{}, rpctypes.ErrGRPCLeaseExist
	}
	return t.fill(b, Lease{ID: id, TTLMicros: ttlMicros}, clockMicros), nil
}

// Renew gives a lease its whole TTL again and returns that TTL in seconds, or
// zero if the lease is gone.
func (t *Table) Renew(b store.Batch, id, clockMicros int64) int64 {
	l, ok := t.now.Get(id)
	if ok && l.DeadlineMicros != clockMicros+l.TTLMicros {
		t.deadlines.Delete(deadline{l.DeadlineMicros, id})
		t.fill(b, l, clockMicros)
	}
	return l.TTL()
}

// Remove drops a lease and detaches its keys, which the caller deletes.
func (t *Table) Remove(b store.Batch, id int64) {
	if l, ok := t.now.leases.Delete(id); ok {
		t.deadlines.Delete(deadline{l.DeadlineMicros, id})
		t.detachAll(id)
		t.published = nil
		b.Delete(t.rowKey(id))
	}
}

// Due returns the first lease, in order of deadline and then ID, whose deadline
// has come.
func (t *Table) Due(clockMicros int64) (Lease, bool) {
	d, ok := t.deadlines.At(0)
	if !ok || d.micros > clockMicros {
		return Lease{}, false
	}
	return t.now.Get(d.id)
}

func (t *Table) fill(b store.Batch, l Lease, clockMicros int64) Lease {
	l.DeadlineMicros = clockMicros + l.TTLMicros
	t.index(l)
	value := t.row[rowKeyBytes:rowKeyBytes]
	value = binary.BigEndian.AppendUint64(value, uint64(l.TTL()))
	value = binary.BigEndian.AppendUint64(value, uint64(l.DeadlineMicros))
	if !l.wholeSeconds() {
		value = binary.BigEndian.AppendUint64(value, uint64(l.TTLMicros))
	}
	b.Set(t.rowKey(l.ID), value)
	return l
}

func (t *Table) index(l Lease) {
	t.now.leases.Set(byID(l))
	t.deadlines.Set(deadline{l.DeadlineMicros, l.ID})
	t.published = nil
}

func (t *Table) rowKey(id int64) []byte {
	t.row[0] = store.LeaseRows
	binary.BigEndian.PutUint64(t.row[1:], uint64(id))
	return t.row[:rowKeyBytes]
}
