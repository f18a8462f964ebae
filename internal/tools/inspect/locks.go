package inspect

import (
	"context"
	"time"

	"github.com/tenure-db/tenure/internal/api/adminpb"
)

// LockQuery selects locks and elections, which are the same thing in the store.
type LockQuery struct {
	// Prefix is how their names begin.
	Prefix []byte
	// From is an earlier list's Next, or empty.
	From []byte
	// Limit bounds the locks, and Waiters those listed for each.
	Limit, Waiters int64
	// Values asks for the first KiB of each candidate's value.
	Values bool
}

// LockList is locks in order of name.
type LockList struct {
	Header
	// Prefix is how their names begin, if only some were asked for.
	Prefix *Bytes `json:"prefix,omitempty"`
	Locks  []Lock `json:"locks"`
	// Next is set if the limit cut the list short.
	Next []byte `json:"next,omitempty"`
}

// Lock is one lock or election.
type Lock struct {
	Name Bytes `json:"name"`
	// Holder is nil if there is a Blocker: an older key under the name, which
	// is no part of this lock, but which its clients wait for all the same.
	Holder  *Place `json:"holder"`
	Blocker *Bytes `json:"blocker,omitempty"`
	// Unchecked is set if there were too many keys under the name to look for one.
	Unchecked bool `json:"blocker_unchecked,omitempty"`
	// Waiters are the first of WaiterCount, in the order in which they will hold it.
	Waiters     []Place `json:"waiters"`
	WaiterCount int64   `json:"waiter_count"`
}

// Place is a holder or a waiter. It is known by whoever granted its lease.
type Place struct {
	Key Bytes `json:"key"`
	// Revision created the key. It is the holder's fencing token.
	Revision int64 `json:"create_revision"`
	// Since is when it began to hold, or to wait.
	Since time.Time `json:"since,omitzero"`
	Lease Lease     `json:"lease"`
	Value *Bytes    `json:"value,omitempty"`
}

// Locks lists locks with their holders and waiters.
func (src Source) Locks(ctx context.Context, q LockQuery) (*LockList, error) {
	s := &session{Source: src}
	list := &LockList{Locks: []Lock{}, Next: q.From}
	if len(q.Prefix) > 0 {
		list.Prefix = new(BytesOf(q.Prefix))
	}
	for {
		page, err := ask(ctx, s, leasesService.ListLocks, &adminpb.ListLocksRequest{
			Serializable: s.Leaderless, Prefix: q.Prefix, From: list.Next, Values: q.Values,
			Limit: q.Limit - int64(len(list.Locks)), PlaceLimit: 1 + min(q.Waiters, All-1),
		})
		if err != nil {
			return nil, err
		}
		for _, queue := range page.Locks {
			list.Locks = append(list.Locks, lockOf(queue, q.Values))
		}
		list.Header = s.header
		list.Next = page.Next
		if len(list.Next) == 0 || int64(len(list.Locks)) >= q.Limit {
			return list, nil
		}
	}
}

func lockOf(q *adminpb.LockQueue, values bool) Lock {
	lock := Lock{Name: BytesOf(q.Name), Unchecked: q.Unchecked, Waiters: []Place{}, WaiterCount: q.PlaceCount}
	if len(q.Blocker) > 0 {
		lock.Blocker = new(BytesOf(q.Blocker))
	}
	for i, p := range q.Places {
		place := Place{Key: BytesOf(p.Key), Revision: p.CreateRevision, Since: timeOf(p.QueuedUnixMillis), Lease: leaseOf(p.Lease)}
		if values {
			place.Value = new(BytesOf(p.Value))
		}
		if i > 0 || lock.Blocker != nil {
			lock.Waiters = append(lock.Waiters, place)
			continue
		}
		place.Since = timeOf(p.FirstUnixMillis)
		lock.Holder = &place
		lock.WaiterCount--
	}
	return lock
}
