package lease

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"iter"
	"math"
	"slices"
	"strconv"

	"github.com/tenure-db/tenure/internal/state/cowtree"
	"github.com/tenure-db/tenure/internal/storage/store"
)

// LockKey is one place in the queue of a lock or an election. The Go client and
// the Lock service both make such a key from a name, a slash, and the ID of the
// key's lease in hexadecimal. The oldest key of a name holds the lock. It is immutable.
type LockKey struct {
	Key []byte
	// Created is the revision that created the key.
	Lease, Created int64
	// QueuedMillis is when the key was put, and FirstMillis when it became the
	// oldest of its name. Each is zero if that has not happened, or is not known.
	QueuedMillis, FirstMillis int64

	prefixBytes int
}

// Prefix returns the lock's name and the slash.
func (k *LockKey) Prefix() []byte { return k.Key[:k.prefixBytes] }

// IsLockKey reports whether a key with the given lease has the form of a LockKey.
func IsLockKey(key []byte, id int64) bool {
	if id == 0 {
		return false
	}
	var buffer [len("/-8000000000000000")]byte
	return bytes.HasSuffix(key, strconv.AppendInt(append(buffer[:0], '/'), id, 16))
}

// lockByLease orders lock keys as attachments are ordered.
type lockByLease struct{ *LockKey }

func (k lockByLease) Key() attachment          { return attachment{k.Lease, k.LockKey.Key} }
func (k lockByLease) Compare(a attachment) int { return k.Key().Compare(a) }

// lockInQueue orders lock keys by name, and then as they will hold the lock.
type lockInQueue struct{ *LockKey }

func (k lockInQueue) Key() *LockKey { return k.LockKey }
func (k lockInQueue) Compare(o *LockKey) int {
	return cmp.Or(bytes.Compare(k.Prefix(), o.Prefix()), cmp.Compare(k.Created, o.Created), cmp.Compare(k.Lease, o.Lease))
}

// queueStart and queueEnd sort before and after every key of a queue.
func queueStart(prefix []byte) *LockKey { return &LockKey{Key: prefix, prefixBytes: len(prefix)} }

func queueEnd(prefix []byte) *LockKey {
	return &LockKey{Key: prefix, prefixBytes: len(prefix), Created: math.MaxInt64}
}

// locks is the part of the index of lock keys that only a Table needs. The index
// follows from the keys, at any format. Only the times have rows.
type locks struct {
	byLease cowtree.Tree[attachment, lockByLease]
	// unsaved holds the latest times of keys whose rows are out of date, in order.
	unsaved []*LockKey
}

func (l *locks) anyOf(id int64) bool {
	for k := range l.byLease.From(attachment{id: id}) {
		return k.Lease == id
	}
	return false
}

// Enqueue adds a key for which IsLockKey holds, once Move has attached it. It
// leaves the queue when it leaves the lease.
func (t *Table) Enqueue(key []byte, id, created int64) {
	k := &LockKey{
		Key: bytes.Clone(key), Lease: id, Created: created, QueuedMillis: t.act.UnixMillis,
		prefixBytes: bytes.LastIndexByte(key, '/') + 1,
	}
	if first := t.now.firstInQueue(k.Prefix()); first == nil || first.Created >= created {
		k.FirstMillis = t.act.UnixMillis
	}
	t.setLockKey(k)
}

func (t *Table) setLockKey(k *LockKey) {
	t.indexLockKey(k)
	if k.hasRow() {
		t.locks.unsaved = append(t.locks.unsaved, k)
	}
}

func (t *Table) indexLockKey(k *LockKey) {
	t.locks.byLease.Set(lockByLease{k})
	t.now.queues.Set(lockInQueue{k})
	t.published = nil
}

// dequeue forgets an attachment's place in a queue, if it has one, and notes the
// time on the key that this makes the first.
func (t *Table) dequeue(a attachment) {
	gone, had := t.locks.byLease.Delete(a)
	if !had {
		return
	}
	t.now.queues.Delete(gone.LockKey)
	if gone.hasRow() {
		t.locks.unsaved = append(t.locks.unsaved, &LockKey{Key: gone.LockKey.Key})
	}
	if first := t.now.firstInQueue(gone.Prefix()); first != nil && first.Created >= gone.Created {
		next := *first
		next.FirstMillis = cmp.Or(t.act.UnixMillis, first.FirstMillis)
		t.setLockKey(&next)
	}
}

func (t *Table) dequeueAll(id int64) {
	for t.locks.anyOf(id) {
		k, _ := t.locks.byLease.At(t.locks.byLease.Rank(attachment{id: id}))
		t.dequeue(k.Key())
	}
}

func (v *View) firstInQueue(prefix []byte) *LockKey {
	k, found := v.queues.At(v.queues.Rank(queueStart(prefix)))
	if !found || !bytes.Equal(k.Prefix(), prefix) {
		return nil
	}
	return k.LockKey
}

// Queue is the lock keys of one name.
type Queue struct {
	// Prefix is the name and a slash.
	Prefix []byte
	Len    int
	// Keys yields the holder and then the waiters, in order.
	Keys iter.Seq[*LockKey]
}

// Queues yields in order the queues whose prefixes sort at or after from. Each
// costs the same, however many keys there are.
func (v *View) Queues(from []byte) iter.Seq[Queue] {
	return func(yield func(Queue) bool) {
		for start := v.queues.Rank(queueStart(from)); start < v.queues.Len(); {
			first, _ := v.queues.At(start)
			end := v.queues.Rank(queueEnd(first.Prefix()))
			if !yield(Queue{Prefix: first.Prefix(), Len: end - start, Keys: v.lockKeys(start, end)}) {
				return
			}
			start = end
		}
	}
}

func (v *View) lockKeys(from, to int) iter.Seq[*LockKey] {
	return func(yield func(*LockKey) bool) {
		for k := range v.queues.Slice(from, to) {
			if !yield(k.LockKey) {
				return
			}
		}
	}
}

// A row maps the key to its lease and its two times.
func (k *LockKey) hasRow() bool { return k.QueuedMillis != 0 || k.FirstMillis != 0 }

func (l *locks) save(b store.Batch) {
	for _, k := range l.unsaved {
		key := slices.Concat([]byte{store.LockRows}, k.Key)
		if !k.hasRow() {
			b.Delete(key)
			continue
		}
		value := binary.AppendVarint(nil, k.Lease)
		value = binary.AppendVarint(value, k.QueuedMillis)
		b.Set(key, binary.AppendVarint(value, k.FirstMillis))
	}
	l.unsaved = nil
}

// LoadLockTimes completes Load, once the caller has enqueued the lock keys.
func (t *Table) LoadLockTimes(r store.Reader) error {
	return scanRows(r, store.LockRows, func(key, value []byte) error {
		f := fields{rest: value}
		known, found := t.locks.byLease.Get(attachment{f.int(), key[1:]})
		if !found {
			return damagedRow(key)
		}
		k := *known.LockKey
		k.QueuedMillis = f.int()
		k.FirstMillis = f.int()
		t.indexLockKey(&k)
		return f.check(key)
	})
}
