package lease

import (
	"cmp"
	"encoding/binary"
	"iter"
	"slices"

	"github.com/tenure-db/tenure/internal/state/cowtree"
	"github.com/tenure-db/tenure/internal/storage/store"
)

// A lease that came from another cluster is guarded: its holder may be renewing it
// there, so it never falls due. It has a deadline like any other, but stays out of
// the index of deadlines until it is released.

// UnknownTTLMicros is the TTL of a lease that is known only from a key that names
// it. No list of leases can give this value, which is not whole seconds.
const UnknownTTLMicros = 60*microsPerSecond - 1

type guard int64

func (g guard) Key() int64           { return int64(g) }
func (g guard) Compare(id int64) int { return cmp.Compare(int64(g), id) }

type guards = cowtree.Tree[int64, guard]

// IsGuarded reports whether a lease is.
func (v *View) IsGuarded(id int64) bool {
	_, guarded := v.guards.Get(id)
	return guarded
}

// GuardedLen returns the number of guarded leases.
func (v *View) GuardedLen() int { return v.guards.Len() }

// Guarded yields the guarded leases in order of ID.
func (v *View) Guarded() iter.Seq[Lease] {
	return func(yield func(Lease) bool) {
		for g := range v.guards.Slice(0, v.guards.Len()) {
			if l, _ := v.Get(int64(g)); !yield(l) {
				return
			}
		}
	}
}

// HasKeys reports whether any key is attached to a lease.
func (v *View) HasKeys(id int64) bool {
	from, to := v.attached(id)
	return from < to
}

// HasKeys reports whether any key is attached to a lease.
func (t *Table) HasKeys(id int64) bool { return t.now.HasKeys(id) }

// Inherit guards a lease and gives it the whole of a TTL, whether or not it exists.
func (t *Table) Inherit(id, ttlMicros, clockMicros int64) {
	l, _ := t.now.Get(id)
	t.deadlines.Delete(deadline{l.DeadlineMicros, id})
	t.now.guards.Set(guard(id))
	t.unsavedGuards = append(t.unsavedGuards, id)
	l.ID = id
	l.TTLMicros = ttlMicros
	t.fill(l, clockMicros)
}

// GuardAll guards every lease, and gives each its whole TTL.
func (t *Table) GuardAll(clockMicros int64) {
	for l := range t.View().All() {
		t.Inherit(l.ID, l.TTLMicros, clockMicros)
	}
}

// Release ends a lease's guard, if it has one. It keeps its deadline.
func (t *Table) Release(id int64) {
	if t.dropGuard(id) {
		l, _ := t.now.Get(id)
		t.index(l)
	}
}

// ReleaseAll ends every guard, and gives each of those leases its whole TTL.
func (t *Table) ReleaseAll(clockMicros int64) {
	for l := range t.View().Guarded() {
		t.dropGuard(l.ID)
		t.fill(l, clockMicros)
	}
}

// RemoveAll drops every lease.
func (t *Table) RemoveAll() {
	for l := range t.View().All() {
		t.Remove(l.ID)
	}
}

func (t *Table) dropGuard(id int64) bool {
	_, guarded := t.now.guards.Delete(id)
	if guarded {
		t.unsavedGuards = append(t.unsavedGuards, id)
	}
	return guarded
}

// A guard's row has the lease's ID in its key, and no value.
func (t *Table) saveGuards(b store.Batch) {
	slices.Sort(t.unsavedGuards)
	for _, id := range slices.Compact(t.unsavedGuards) {
		key := binary.BigEndian.AppendUint64([]byte{store.GuardRows}, uint64(id))
		if t.now.IsGuarded(id) {
			b.Set(key, nil)
		} else {
			b.Delete(key)
		}
	}
	t.unsavedGuards = nil
}

func (t *Table) loadGuards(r store.Reader) error {
	return scanRows(r, store.GuardRows, func(key, _ []byte) error {
		if len(key) != rowKeyBytes {
			return damagedRow(key)
		}
		t.now.guards.Set(guard(binary.BigEndian.Uint64(key[1:])))
		return nil
	})
}
