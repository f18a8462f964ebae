package mvcc

import (
	"bytes"
	"math"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// There are two ways to read a past revision. If little has changed since, a fork
// of the live tree is rewound, and kept for the pages that follow. Otherwise the
// keys come from the key rows, which takes no memory. No reader waits for another.
const (
	// fewChanges can be undone for about the cost of a look at the key rows.
	fewChanges = 64
	// smallReadBytes is the memory that any read of the past may take for itself.
	smallReadBytes = 256 << 10
	// fewKeys are too few for their tree to be worth keeping.
	fewKeys = 16
)

// selectPast is Select for a revision before the view's.
func (v *View) selectPast(s *Selection, r *pb.RangeRequest) error {
	revision := s.values.revision
	if s.keys.single {
		if now, ok := v.live.Get(s.keys.from); ok && now.fields().mod <= revision {
			s.useTree(v.live)
			return s.narrow(r)
		}
		return v.selectStored(s, r, 0)
	}
	t, ok := v.caches.trees.find(revision, s.keys)
	if !ok {
		// A list that has a bookmark but no tree has lost out to others. If it
		// rewound again, they would take turns to do so for every page.
		if count, found := v.caches.bookmarks.find(revision, s.keys); found {
			return v.selectStored(s, r, count)
		}
		var err error
		t, ok, err = v.rewind(revision, s.keys)
		if err != nil {
			return err
		}
	}
	if !ok {
		return v.selectStored(s, r, 0)
	}
	s.useTree(t)
	err := s.narrow(r)
	if err == nil && s.More && s.source == fromTree {
		last, _ := t.At(s.high - 1)
		next, _ := t.At(s.high)
		v.caches.bookmarks.add(s, last.Key(), next.Key())
	}
	return err
}

// changesWorthReading returns how many of the changes since a revision a read of
// a range may go through, before the key rows are the cheaper way.
func (v *View) changesWorthReading(revision int64, s span) int {
	keys := max(s.size(&v.live), fewChanges)
	if v.Revision()-revision > int64(keys) {
		return 0
	}
	// A revision may hold any number of changes.
	return 4 * keys
}

// rewind returns a tree that is right for the keys of a range at a revision, by
// undoing the later changes. It gives up if that takes too long or too much memory.
func (v *View) rewind(revision int64, s span) (_ tree, ok bool, err error) {
	left := v.changesWorthReading(revision, s)
	if left == 0 {
		return tree{}, false, nil
	}
	trees := &v.caches.trees
	t := v.live
	var cost int64
	large := false
	ok = true
	err = scanEvents(v.store, startOf(revision+1), v.Revision(), func(row *eventRow) bool {
		left--
		if s.has(row.kv.key) && row.previous.at.Revision <= revision {
			undo(&t, row, revision)
			cost += int64(len(row.kv.key)) + changeOverheadBytes
		}
		if cost > smallReadBytes && !large {
			large = trees.rewinding.CompareAndSwap(false, true)
		}
		ok = left >= 0 && (cost <= smallReadBytes || large && cost <= trees.budget)
		return ok
	})
	if large {
		defer trees.rewinding.Store(false)
	}
	if err == nil && ok {
		err = confirm(v.store, revision)
	}
	if err != nil || !ok {
		return tree{}, false, err
	}
	t.Freeze()
	if s.size(&t) > fewKeys {
		trees.add(revision, s, t, cost)
	}
	return t, true, nil
}

// undo takes back a change that replaced what a key had at a revision, or created the key.
func undo(t *tree, row *eventRow, revision int64) {
	key := row.kv.key
	if row.previous.exists() {
		t.Set(row.previous.record(key))
		return
	}
	// If the key had been deleted first, its version from before that is already
	// back in place.
	if r, ok := t.Get(key); ok && r.fields().mod > revision {
		t.Delete(key)
	}
}

// selectStored selects from the key rows. count is the number of keys in the
// range, or zero if that is not known.
func (v *View) selectStored(s *Selection, r *pb.RangeRequest, count int) error {
	inOrder := !r.CountOnly && !picks(r)
	limit := fewChanges
	if inOrder {
		limit = math.MaxInt
		if r.Limit > 0 {
			limit = int(min(r.Limit, math.MaxInt))
		}
	}
	p, err := v.survey(s, limit)
	switch {
	case err != nil:
	case p.next == nil:
		count = p.keys
	case count == 0:
		count, err = v.countAt(s.values.revision, s.keys)
	}
	if err == nil {
		err = s.values.confirm()
	}
	if err != nil {
		return err
	}

	if len(p.records) == p.keys && (inOrder || p.next == nil) {
		s.useList(p.records)
		s.high = count // narrow brings this within the list.
	} else {
		s.useStore(count, v.live)
	}
	if err := s.narrow(r); err != nil || !inOrder {
		return err
	}
	s.storedBytes = p.bytes
	if s.More {
		v.caches.bookmarks.add(s, p.last, p.next)
	}
	return nil
}

// A page is the first keys of a range at a past revision.
type page struct {
	keys int
	// bytes is their size in a response.
	bytes int64
	// records has them all, unless they pass smallReadBytes.
	records []record
	// next is the key after the last, or nil if the range has no more.
	last, next []byte
}

func (v *View) survey(s *Selection, limit int) (page, error) {
	var p page
	held := 0
	err := scanKeys(v.store, s.keys.asRange(), s.values.revision, func(key []byte, version *metadata) bool {
		if p.keys == limit {
			p.next = bytes.Clone(key)
			return false
		}
		p.keys++
		p.last = append(p.last[:0], key...)
		if s.keysOnly {
			p.bytes += int64(s.size(version.record(key)))
		} else {
			p.bytes += int64(version.size)
		}
		held += len(key) + 2*slotBytes
		if held <= smallReadBytes {
			p.records = append(p.records, versionIn(&v.live, key, version))
		}
		return true
	})
	return p, err
}

// countAt returns how many keys a range had at a revision, from the changes since
// or from the key rows, whichever are fewer.
func (v *View) countAt(revision int64, s span) (int, error) {
	if left := v.changesWorthReading(revision, s); left > 0 {
		count := s.size(&v.live)
		err := scanEvents(v.store, startOf(revision+1), v.Revision(), func(row *eventRow) bool {
			switch {
			case !s.has(row.kv.key):
			case row.deleted && row.previous.exists():
				count++
			case !row.deleted && !row.previous.exists():
				count--
			}
			left--
			return left >= 0
		})
		if err != nil || left >= 0 {
			return count, err
		}
	}
	count := 0
	err := scanKeys(v.store, s, revision, func([]byte, *metadata) bool {
		count++
		return true
	})
	return count, err
}
