// Package mvcc owns the keys and their history, with etcd's revisions and
// results. One Writer changes them and publishes immutable Views.
//
// Every change is a row in the store. The live keys are also in a tree in
// memory, with their values while the cache has room and otherwise packed, so that
// most reads touch no disk and take no lock.
//
// A View promises the data of its revision or an error, however old it is. A
// refused write changes nothing.
package mvcc

import (
	"bytes"
	"errors"

	"github.com/tenure-db/tenure/internal/state/cowtree"
	"github.com/tenure-db/tenure/internal/storage/store"
)

// ErrStale means that a View has outlived rows that it needs, because a later
// compaction removed them. The same read succeeds on a newer View.
var ErrStale = errors.New("mvcc: the view is out of date")

type tree = cowtree.Tree[[]byte, record]

// View is the keys at one revision. It is immutable, needs no release, and may
// be used from any goroutine. What it returns aliases shared memory, so keys and
// values must not be modified.
type View struct {
	totals      totals
	live        tree
	cachedBytes int64
	store       store.Reader
	caches      *caches
}

// caches spare readers from repeating each other's work. All views
// of one Writer share them. The Writer never waits for their locks.
type caches struct {
	trees     pastTrees
	bookmarks bookmarks
	trails    trails
	offers    *offers
}

// Revision returns the revision of the latest change, or 1 if there is none.
func (v *View) Revision() int64 { return v.totals.revision }

// Backlogged reports whether a read of the past would first wait for the rows of a large deletion.
func (v *View) Backlogged() bool { return v.store.Backlogged() }

// Compacted returns the oldest revision that can be read, or -1 before the
// first compaction.
func (v *View) Compacted() int64 { return v.totals.compacted }

// Swept returns the revision up to which compaction has removed its rows from
// this member's store. It follows Compacted.
func (v *View) Swept() int64 { return v.totals.swept }

// LogicalBytes returns the size of the live keys and the uncompacted history.
// It is the same on every member.
func (v *View) LogicalBytes() int64 { return v.totals.written - v.totals.freed }

// CachedBytes returns the size of the values held in memory.
func (v *View) CachedBytes() int64 { return v.cachedBytes }

// OfferedBytes returns the size of the values that wait to enter the cache.
func (v *View) OfferedBytes() int64 { return max(v.caches.offers.queuedBytes.Load(), 0) }

// CachedRevisions returns how many past revisions are held in memory for the
// lists that are paging through them.
func (v *View) CachedRevisions() int { return v.caches.trees.len() }

// CachedPositions returns how many places in the history are remembered for
// lists and for watchers that are catching up.
func (v *View) CachedPositions() int { return v.caches.bookmarks.len() + v.caches.trails.len() }

// Len returns the number of live keys.
func (v *View) Len() int { return v.live.Len() }

// KeyBytes returns the length of a key's encoded KeyValue, or zero if the key is
// not live. It reads nothing from the store.
func (v *View) KeyBytes(key []byte) int64 {
	r, live := v.live.Get(key)
	if !live {
		return 0
	}
	return int64(r.wholeSize())
}

// loader returns a loader for records of the view's own revision.
func (v *View) loader() loader {
	return loader{store: v.store, revision: v.Revision(), gone: ErrStale, offers: v.caches.offers}
}

// A span is a set of keys: from alone if single, and otherwise [from, to), where
// a nil to has no end.
type span struct {
	from, to []byte
	single   bool
}

// newSpan reads a request's key and range_end.
func newSpan(key, end []byte) span {
	switch {
	case len(end) == 0:
		return span{from: key, single: true}
	case len(end) == 1 && end[0] == 0:
		return span{from: key}
	case bytes.Compare(end, key) < 0:
		return span{from: key, to: key}
	}
	return span{from: key, to: end}
}

// asRange returns the same keys, spelled as a range.
func (s span) asRange() span {
	if s.single {
		return span{from: s.from, to: append(bytes.Clone(s.from), 0)}
	}
	return s
}

// has and covers need ranges.
func (s span) has(key []byte) bool {
	return bytes.Compare(s.from, key) <= 0 && (s.to == nil || bytes.Compare(key, s.to) < 0)
}

func (s span) covers(o span) bool {
	return bytes.Compare(s.from, o.from) <= 0 && (s.to == nil || o.to != nil && bytes.Compare(o.to, s.to) <= 0)
}

// size returns how many of a tree's keys the span has.
func (s span) size(t *tree) int {
	low, high := s.within(t)
	return high - low
}

// within returns the positions [low, high) of the span's keys in a tree.
func (s span) within(t *tree) (low, high int) {
	low, found := t.Find(s.from)
	switch {
	case s.single && found:
		return low, low + 1
	case s.single:
		return low, low
	case s.to == nil:
		return low, t.Len()
	}
	return low, t.Rank(s.to)
}
