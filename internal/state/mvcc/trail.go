package mvcc

import (
	"bytes"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
)

const (
	// A search first allows itself firstSearchRows, and gives up for the time being
	// after maxSearchRows.
	firstSearchRows = 64
	maxSearchRows   = 64 << 10

	maxTrails       = 256
	maxTrailChanges = 1024
)

// A trail is where a range of keys changed within a stretch [from, to) of the
// history. It is immutable, and stays true however the history grows.
type trail struct {
	from, to Position
	changes  []Position
}

// within returns the part of a trail in [from, to), which must start inside it.
func (t trail) within(from, to Position) trail {
	if t.to.Compare(to) < 0 {
		to = t.to
	}
	low, _ := slices.BinarySearchFunc(t.changes, from, Position.Compare)
	high, _ := slices.BinarySearchFunc(t.changes, to, Position.Compare)
	return trail{from, to, t.changes[low:high]}
}

// joined returns t extended by old if they meet and fit together, and otherwise t.
func (t trail) joined(old trail) trail {
	switch {
	case len(t.changes)+len(old.changes) > maxTrailChanges:
		return t
	case t.to == old.from:
		return trail{t.from, old.to, slices.Concat(t.changes, old.changes)}
	case old.to == t.from:
		return trail{old.from, t.to, slices.Concat(old.changes, t.changes)}
	}
	return t
}

// findTrail returns a trail that starts at a position, and goes some way towards
// the end of a revision.
func (v *View) findTrail(keys span, from Position, through int64) (trail, error) {
	to := startOf(through + 1)
	if t, ok, err := v.trailFromKeyRows(keys, from, to, firstSearchRows); ok || err != nil {
		return t, err
	}
	// This takes a real search. Other watchers of the range wait, and share the result.
	shared := v.caches.trails.get(keys)
	shared.mu.Lock()
	defer shared.mu.Unlock()
	known := shared.trail
	if known.from.Compare(from) <= 0 && from.Compare(known.to) < 0 {
		return known.within(from, to), nil
	}
	if from.Compare(known.from) < 0 && known.from.Compare(to) < 0 {
		to = known.from
	}
	t, err := v.searchTrail(keys, from, to)
	if err == nil {
		err = confirm(v.store, from.Revision)
	}
	if err != nil {
		return trail{}, err
	}
	shared.trail = t.joined(known)
	shared.changes.Store(int32(len(shared.trail.changes)))
	return t, nil
}

// searchTrail tries the event rows and the key rows in turn, with a growing
// allowance, since nothing tells in advance which are fewer.
func (v *View) searchTrail(keys span, from, to Position) (trail, error) {
	t := trail{from: from, to: from}
	for rows := 2 * firstSearchRows; rows <= maxSearchRows; rows *= 2 {
		full, err := v.extendFromEventRows(&t, keys, to, rows)
		if err != nil || full || t.to == to {
			return t, err
		}
		rest, ok, err := v.trailFromKeyRows(keys, t.to, to, rows)
		if err != nil {
			return t, err
		}
		if ok {
			t.changes = append(t.changes, rest.changes...)
			t.to = rest.to
			return t.shortened(), nil
		}
	}
	return t, nil
}

// shortened returns the start of a trail that has too many changes to keep.
func (t trail) shortened() trail {
	if len(t.changes) <= maxTrailChanges {
		return t
	}
	return trail{t.from, t.changes[maxTrailChanges], slices.Clone(t.changes[:maxTrailChanges])}
}

// extendFromEventRows moves a trail's end towards to, by about so many rows. A
// large value counts as several.
func (v *View) extendFromEventRows(t *trail, keys span, to Position, rows int) (full bool, err error) {
	from := t.to
	t.to = to
	err = scanEvents(v.store, from, min(to.Revision, v.Revision()), func(row *eventRow) bool {
		if row.at.Compare(to) >= 0 {
			return false
		}
		full = len(t.changes) == maxTrailChanges
		if full || rows <= 0 {
			t.to = row.at
			return false
		}
		rows -= 1 + len(row.encoded)/512
		if keys.has(row.kv.key) {
			t.changes = append(t.changes, row.at)
		}
		return true
	})
	return full, err
}

// trailFromKeyRows finds all the changes in [from, to), or gives up after so many rows.
func (v *View) trailFromKeyRows(keys span, from, to Position, rows int) (_ trail, ok bool, err error) {
	if keys.size(&v.live) > rows {
		return trail{}, false, nil
	}
	it, err := openKeyRows(v.store, keys)
	if err != nil {
		return trail{}, false, err
	}
	t := trail{from: from, to: to}
	var key, prefix []byte
	more := it.First()
	for ; more && rows > 0; rows-- {
		var at Position
		key, at, ok = parseKeyRowKey(key[:0], it.Key())
		if !ok {
			return trail{}, false, errors.Join(damaged(it.Key()), it.Close())
		}
		prefix = append(prefix[:0], it.Key()[:len(it.Key())-positionBytes]...)
		switch {
		case at.Revision > to.Revision:
			more = it.SeekGE(endOf(to.Revision).inverted().appendTo(prefix))
		case at.Compare(from) < 0:
			more = skipPrefix(it, prefix)
		default:
			if at.Compare(to) < 0 {
				t.changes = append(t.changes, at)
			}
			more = it.Next()
		}
	}
	slices.SortFunc(t.changes, Position.Compare)
	return t, !more, it.Close()
}

// trails keeps the last trail of the ranges that were costly to search. The
// least recently used makes way.
type trails struct {
	mu     sync.Mutex
	ranges []*sharedTrail // most recently used last
}

type sharedTrail struct {
	keys span
	// changes is the trail's length, for a reader that cannot wait for a search.
	changes atomic.Int32

	mu    sync.Mutex
	trail trail
}

func (c *trails) get(keys span) *sharedTrail {
	if len(keys.from)+len(keys.to) > maxCachedKeyBytes {
		return &sharedTrail{}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	var shared *sharedTrail
	i := slices.IndexFunc(c.ranges, func(s *sharedTrail) bool { return s.keys.covers(keys) && keys.covers(s.keys) })
	if i >= 0 {
		shared = c.ranges[i]
		c.ranges = slices.Delete(c.ranges, i, i+1)
	} else {
		shared = &sharedTrail{keys: span{from: bytes.Clone(keys.from), to: bytes.Clone(keys.to)}}
	}
	if len(c.ranges) == maxTrails {
		c.ranges = slices.Delete(c.ranges, 0, 1)
	}
	c.ranges = append(c.ranges, shared)
	return shared
}

func (c *trails) len() (changes int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, shared := range c.ranges {
		changes += int(shared.changes.Load())
	}
	return changes
}
