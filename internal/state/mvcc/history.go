package mvcc

import (
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

const (
	// maxScanBytes bounds the history that one call goes through in order.
	maxScanBytes = 4 << 20
	// Reading in order goes on while it has passed over no more than freeMisses
	// changes to other keys, and missesPerHit more for each change that it wanted.
	freeMisses   = 8
	missesPerHit = 32
)

// Events visits, in order, the changes to the keys [begin, end) from a position
// through a revision that the view has. A nil end is beyond every key. It returns
// the position to go on from: that of the event for which visit returned false,
// or any other if it has done enough work for one call. What it visited counts
// only if the error is nil, and the pointer is valid only during the visit.
//
// Its cost follows the changes that it visits, plus the keys in the range or the
// changes to other keys, whichever are fewer.
func (v *View) Events(begin, end []byte, from Position, through int64, visit func(*Event) bool) (Position, error) {
	if from.Revision < v.Compacted() {
		return from, rpctypes.ErrGRPCCompacted
	}
	keys := span{from: begin, to: end}
	next, sparse, err := v.eventsInOrder(keys, from, through, visit)
	if err == nil && sparse {
		next, err = v.eventsByTrail(keys, next, through, visit)
	}
	if err == nil {
		err = confirm(v.store, from.Revision)
	}
	if err != nil {
		return from, err
	}
	return next, nil
}

// StoredCompaction returns the compaction point that the store has reached. It
// explains a read that failed as compacted although the view is not.
func (v *View) StoredCompaction() (int64, error) {
	t, err := loadTotals(v.store)
	return t.compacted, err
}

// eventsInOrder also stops once the changes to keys prove to be sparse.
func (v *View) eventsInOrder(keys span, from Position, through int64, visit func(*Event) bool) (next Position, sparse bool, err error) {
	next = startOf(through + 1)
	misses := freeMisses
	left := int64(maxScanBytes)
	var e Event
	err = scanEvents(v.store, from, through, func(row *eventRow) bool {
		more := left > 0
		left -= logicalSize(len(row.encoded))
		switch {
		case !more:
		case keys.has(row.kv.key):
			misses += missesPerHit
			e = row.event()
			more = visit(&e)
		case misses > 0:
			misses--
		default:
			sparse = true
			more = false
		}
		if !more {
			next = row.at
		}
		return more
	})
	return next, sparse, err
}

func (v *View) eventsByTrail(keys span, from Position, through int64, visit func(*Event) bool) (Position, error) {
	found, err := v.findTrail(keys, from, through)
	if err != nil {
		return from, err
	}
	rows := loader{store: v.store, revision: from.Revision, gone: rpctypes.ErrGRPCCompacted}
	var row eventRow
	var e Event
	for _, at := range found.changes {
		if !rows.load(at, &row) {
			break
		}
		e = row.event()
		if !visit(&e) {
			return at, rows.close()
		}
	}
	return found.to, rows.close()
}
