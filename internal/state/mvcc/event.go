package mvcc

import (
	"cmp"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// Event is one change to one key, unless Bulk is set. It is immutable.
type Event struct {
	Position
	Deleted bool
	// KV is the encoded mvccpb.KeyValue that a watcher receives. Key aliases it.
	Key, KV []byte
	// Prev is the encoded KeyValue that this change replaced, if that happened
	// to be in memory. View.LoadPrevious finds it in any case.
	Prev []byte
	// Lease and PrevLease are the key's lease after and before the change.
	Lease, PrevLease int64
	// Bulk, if set, holds the deletions that this event stands for, and of the
	// other fields only Position and Deleted are set. It is found only among the
	// events of a Writer.
	Bulk *Bulk

	current, previous record
}

func newEvent(at Position, current, previous record, deleted bool) Event {
	kv := current.fields()
	e := Event{
		Position: at, Deleted: deleted, Key: kv.key, KV: current.encoded(),
		Lease: kv.lease, PrevLease: previous.fields().lease, current: current, previous: previous,
	}
	if previous != nil && previous.isWhole() {
		e.Prev = previous.encoded()
	}
	return e
}

// newTombstone returns the KeyValue that tells a watcher of a deletion.
func newTombstone(key []byte, at Position) record {
	kv := keyValue{key: key, mod: at.Revision}
	return newRecord(&kv, at.Sub, kv.size())
}

// HasPrev reports whether the key existed before the change.
func (e *Event) HasPrev() bool { return e.Prev != nil || e.Deleted || e.current.fields().version > 1 }

// PrevBytes returns the length of Prev once View.LoadPrevious has set it.
func (e *Event) PrevBytes() int {
	if e.previous == nil {
		return len(e.Prev)
	}
	return e.previous.wholeSize()
}

// LoadPrevious sets Prev in each of some events, which must be in order, unless
// it created its key. If compaction has taken such a version the error says so,
// along with the index of the event: Prev is never silently left out.
func (v *View) LoadPrevious(events []Event) (failed int, err error) {
	l := loader{store: v.store, gone: rpctypes.ErrGRPCCompacted}
	for i := range events {
		e := &events[i]
		if e.Prev != nil || !e.HasPrev() {
			continue
		}
		if e.previous == nil || e.Revision <= v.Compacted() {
			return i, cmp.Or(l.close(), rpctypes.ErrGRPCCompacted)
		}
		l.revision = e.Revision - 1
		previous := l.whole(e.previous)
		if l.err != nil {
			return i, l.close()
		}
		e.Prev = previous.encoded()
	}
	return 0, l.close()
}

func (e *eventRow) event() Event {
	var current record
	if e.deleted {
		current = newTombstone(e.kv.key, e.at)
	} else {
		current = newRecord(&e.kv, e.at.Sub, len(e.encoded))
	}
	return newEvent(e.at, current, e.previous.record(e.kv.key), e.deleted)
}
