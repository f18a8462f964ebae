// Package lease owns the leases, their deadlines and the keys attached to them.
// It reads no clock: deadlines are points on the replicated clock that the
// caller passes in. It promises that only a grant or a renewal moves a
// deadline, that its indexes hold exactly the live leases on every member, and
// that a lease stays due until it is removed.
//
// For operators it also keeps each lease's life, a bounded history of those that
// ended, and the queues of locks. None of that decides anything.
package lease

import (
	"bytes"
	"cmp"
	"iter"
	"math"

	"github.com/tenure-db/tenure/internal/state/cowtree"
)

const (
	// MaxTTL is the longest TTL, in seconds. It is etcd's.
	MaxTTL = 9_000_000_000

	// MaxTTLMicros is the same in microseconds.
	MaxTTLMicros = MaxTTL * microsPerSecond

	microsPerSecond = 1_000_000
	// The clock stops here, after 290,000 years, so that a deadline always fits.
	maxClockMicros = math.MaxInt64 - (MaxTTL+1)*microsPerSecond
)

// Advance returns the clock after some time has passed. The clock never goes
// back and never overflows.
func Advance(clockMicros, elapsedMicros int64) int64 {
	return clockMicros + min(max(elapsedMicros, 0), maxClockMicros-clockMicros)
}

// Lease is one live lease.
type Lease struct {
	ID int64
	// TTLMicros is the time that a grant or renewal gives.
	TTLMicros int64
	// DeadlineMicros is when the lease falls due, on the replicated clock.
	DeadlineMicros int64
	// Life is nil if nothing is on record, as for a lease of format 1.
	Life *Life
}

// TTL returns the lease's TTL in the whole seconds of etcd's API and files. It
// rounds up, since there zero means that the lease is gone.
func (l Lease) TTL() int64 { return secondsAtLeast(l.TTLMicros) }

// Micros converts a TTL in seconds, raising it to at least one. A TTL above
// MaxTTL stays above it, without overflowing.
func Micros(ttl int64) int64 { return min(max(ttl, 1), MaxTTL+1) * microsPerSecond }

// Remaining returns the whole seconds left. A lease that is due but not yet
// removed has zero. As in etcd it rounds down, unless the TTL is not whole seconds
// either: a lease of 300 ms would look spent all its life.
func (l Lease) Remaining(clockMicros int64) int64 {
	micros := max(l.DeadlineMicros-clockMicros, 0)
	if !l.wholeSeconds() {
		return secondsAtLeast(micros)
	}
	return micros / microsPerSecond
}

func (l Lease) wholeSeconds() bool { return l.TTLMicros%microsPerSecond == 0 }

func secondsAtLeast(micros int64) int64 {
	return (micros + microsPerSecond - 1) / microsPerSecond
}

type byID Lease

func (l byID) Key() int64           { return l.ID }
func (l byID) Compare(id int64) int { return cmp.Compare(l.ID, id) }

type deadline struct{ micros, id int64 }

func (d deadline) Key() deadline { return d }
func (d deadline) Compare(o deadline) int {
	return cmp.Or(cmp.Compare(d.micros, o.micros), cmp.Compare(d.id, o.id))
}

type attachment struct {
	id  int64
	key []byte
}

func (a attachment) Key() attachment { return a }
func (a attachment) Compare(o attachment) int {
	if a.id != o.id {
		return cmp.Compare(a.id, o.id)
	}
	return bytes.Compare(a.key, o.key)
}

// View is the leases at one moment. It is immutable.
type View struct {
	leases       cowtree.Tree[int64, byID]
	keys         cowtree.Tree[attachment, attachment]
	queues       cowtree.Tree[*LockKey, lockInQueue]
	guards       guards
	nextDeadline int64
}

// Len returns the number of live leases.
func (v *View) Len() int { return v.leases.Len() }

// Get returns a live lease.
func (v *View) Get(id int64) (Lease, bool) {
	l, ok := v.leases.Get(id)
	return Lease(l), ok
}

// Keys returns the keys attached to a lease, sorted. They must not be modified.
func (v *View) Keys(id int64) [][]byte {
	from, to := v.attached(id)
	if from == to {
		return nil
	}
	keys := make([][]byte, 0, to-from)
	for a := range v.keys.Slice(from, to) {
		keys = append(keys, a.key)
	}
	return keys
}

// EachKey yields the same keys without listing them.
func (v *View) EachKey(id int64) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for a := range v.keys.Slice(v.attached(id)) {
			if !yield(a.key) {
				return
			}
		}
	}
}

// attached returns the positions [from, to) of a lease's attachments.
func (v *View) attached(id int64) (from, to int) {
	from = v.keys.Rank(attachment{id: id})
	if id == math.MaxInt64 {
		return from, v.keys.Len()
	}
	return from, v.keys.Rank(attachment{id: id + 1})
}

// All yields the live leases in order of ID.
func (v *View) All() iter.Seq[Lease] {
	return func(yield func(Lease) bool) {
		for l := range v.leases.Slice(0, v.Len()) {
			if !yield(Lease(l)) {
				return
			}
		}
	}
}

// NextDeadline returns the earliest deadline, if there is any lease. If all are
// guarded, it is the end of time.
func (v *View) NextDeadline() (micros int64, ok bool) { return v.nextDeadline, v.Len() > 0 }
