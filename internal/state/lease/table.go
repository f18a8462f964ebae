package lease

import (
	"math"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/state/cowtree"
)

// Table is the changing set of leases. It belongs to one goroutine.
type Table struct {
	now       View
	deadlines cowtree.Tree[deadline, deadline]
	weights   cowtree.Tree[int64, weight]
	published *View // nil once the table has changed
	// unsaved holds the IDs of the leases whose rows are out of date.
	unsaved, unsavedGuards []int64
	row                    []byte

	act     Act
	history history
	locks   locks
}

// View returns the table as it is now.
func (t *Table) View() *View {
	if t.published == nil {
		next, exists := t.deadlines.At(0)
		if !exists {
			next.micros = math.MaxInt64
		}
		t.published = &View{
			leases: t.now.leases.Freeze(), keys: t.now.keys.Freeze(), queues: t.now.queues.Freeze(), guards: t.now.guards.Freeze(),
			nextDeadline: next.micros,
		}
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

// Grant adds a lease. A refusal changes nothing.
func (t *Table) Grant(id, ttlMicros, clockMicros int64) (Lease, error) {
	switch {
	case id == 0:
		return Lease{}, rpctypes.ErrGRPCLeaseNotFound
	case ttlMicros > MaxTTLMicros:
		return Lease{}, rpctypes.ErrGRPCLeaseTTLTooLarge
	case t.Has(id):
		return Lease{}, rpctypes.ErrGRPCLeaseExist
	}
	l := Lease{ID: id, TTLMicros: ttlMicros}
	if t.act.UnixMillis != 0 {
		l.Life = newLife(t.act)
	}
	return t.fill(l, clockMicros), nil
}

// Renew gives a lease its whole TTL again and returns that TTL in seconds, or
// zero if the lease is gone.
func (t *Table) Renew(id, clockMicros int64) int64 {
	l, ok := t.now.Get(id)
	if !ok {
		return 0
	}
	if t.act.UnixMillis != 0 {
		l.Life = l.Life.renewed(t.act, l.DeadlineMicros-clockMicros)
	}
	t.deadlines.Delete(deadline{l.DeadlineMicros, id})
	t.fill(l, clockMicros)
	return l.TTL()
}

// Remove drops a lease and detaches its keys, which the caller deletes.
func (t *Table) Remove(id int64) {
	if l, ok := t.now.leases.Delete(id); ok {
		t.deadlines.Delete(deadline{l.DeadlineMicros, id})
		t.dropGuard(id)
		t.detachAll(id)
		t.published = nil
		t.unsaved = append(t.unsaved, id)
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

func (t *Table) fill(l Lease, clockMicros int64) Lease {
	l.DeadlineMicros = clockMicros + l.TTLMicros
	t.index(l)
	t.unsaved = append(t.unsaved, l.ID)
	return l
}

func (t *Table) index(l Lease) {
	t.now.leases.Set(byID(l))
	if !t.now.IsGuarded(l.ID) {
		t.deadlines.Set(deadline{l.DeadlineMicros, l.ID})
	}
	t.published = nil
}
