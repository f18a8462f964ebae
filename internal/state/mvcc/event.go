package mvcc

import (
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// Event is one change to one key. It is immutable.
type Event struct {
	Revision int64
	Deleted  bool
	// KV is the encoded mvccpb.KeyValue that a watcher receives. Key aliases it.
	Key, KV []byte
	// Prev is the encoded KeyValue that this change replaced, if that happened
	// to be in memory. View.Previous finds it in any case.
	Prev []byte
	// Lease and PrevLease are the key's lease after and before the change.
	Lease, PrevLease int64

	current, previous record
}

func newEvent(revision int64, current, previous record, deleted bool) Event {
	kv := current.fields()
	e := Event{
		Revision: revision, Deleted: deleted, Key: kv.key, KV: current.encoded(),
		Lease: kv.lease, PrevLease: previous.fields().lease, current: current, previous: previous,
	}
	if previous != nil && previous.isWhole() {
		e.Prev = previous.encoded()
	}
	return e
}

// newTombstone returns the KeyValue that tells a watcher of a deletion.
func newTombstone(key []byte, at position) record {
	kv := keyValue{key: key, mod: at.revision}
	return newRecord(&kv, at.sub, kv.size())
}

// HasPrev reports whether the key existed before the change.
func (e *Event) HasPrev() bool { return e.Prev != nil || e.Deleted || e.current.fields().version > 1 }

// PrevBytes returns the length of what View.Previous would return.
func (e *Event) PrevBytes() int {
	if e.previous == nil {
		return len(e.Prev)
	}
	return e.previous.wholeSize()
}

// Previous returns the encoded KeyValue that a change replaced, or nil if it
// created the key. If compaction has taken that version the error says so: it
// is never silently left out.
func (v *View) Previous(e *Event) ([]byte, error) {
	if e.Prev != nil || !e.HasPrev() {
		return e.Prev, nil
	}
	if e.previous == nil || e.Revision <= v.Compacted() {
		return nil, rpctypes.ErrGRPCCompacted
	}
	l := loader{store: v.store, revision: e.Revision - 1, gone: rpctypes.ErrGRPCCompacted}
	previous := l.whole(e.previous)
	if err := l.close(); err != nil {
		return nil, err
	}
	return previous.encoded(), nil
}

// Events returns the changes in revisions [from, next) to the keys that match
// accepts, or to all keys if it is nil. It stops at the first boundary between
// revisions after looking at maxBytes, matched or not, so a call takes bounded
// time, and reads at least one revision if the view has one.
func (v *View) Events(from int64, maxBytes int, match func(key []byte) bool) (events []Event, next int64, err error) {
	if from < v.Compacted() {
		return nil, from, rpctypes.ErrGRPCCompacted
	}
	if from > v.Revision() {
		return nil, from, nil
	}
	next = v.Revision() + 1
	var last int64
	err = scanEvents(v.store, startOf(from), v.Revision(), func(row *eventRow) bool {
		if maxBytes <= 0 && last != 0 && row.at.revision != last {
			next = row.at.revision
			return false
		}
		last, maxBytes = row.at.revision, maxBytes-len(row.encoded)-rowOverheadBytes
		if match == nil || match(row.kv.key) {
			events = append(events, row.event())
		}
		return true
	})
	if err == nil {
		err = confirm(v.store, from)
	}
	if err != nil {
		return nil, from, err
	}
	return events, next, nil
}

func (e *eventRow) event() Event {
	var current record
	if e.deleted {
		current = newTombstone(e.kv.key, e.at)
	} else {
		current = newRecord(&e.kv, e.at.sub, len(e.encoded))
	}
	return newEvent(e.at.revision, current, e.previous.record(e.kv.key), e.deleted)
}
