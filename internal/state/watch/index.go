package watch

import (
	"bytes"
	"cmp"
	"sort"

	"github.com/tenure-db/tenure/internal/state/mvcc"
)

// span is the keys from begin up to but not including end. A nil end is beyond
// every key.
type span struct{ begin, end []byte }

// newSpan reads a range in etcd's notation, and copies it.
func newSpan(key, end []byte) span {
	switch {
	case len(end) == 0:
		next := append(bytes.Clone(key), 0)
		return span{next[:len(key)], next}
	case len(end) == 1 && end[0] == 0:
		return span{begin: bytes.Clone(key)}
	}
	return span{bytes.Clone(key), bytes.Clone(end)}
}

func (s span) contains(key []byte) bool {
	return bytes.Compare(key, s.begin) >= 0 && before(key, s.end)
}

func (s span) compare(t span) int {
	return cmp.Or(bytes.Compare(s.begin, t.begin), bytes.Compare(s.end, t.end))
}

func before(key, end []byte) bool { return end == nil || bytes.Compare(key, end) < 0 }

// group is the watchers of one span, so that an event costs the same however
// many share it. Groups are the nodes of the index.
type group struct {
	span
	watchers []*watcher
	// first and last are the revisions that touch the span in the batches being
	// dispatched. If none does, first is zero.
	first, last int64

	left, right *group
	priority    uint64
	reach       []byte // The greatest end in the subtree.
}

// index finds the groups that watch a key. It is an interval tree, balanced as
// a treap. Priorities come from a counter, so that a simulation replays exactly.
type index struct {
	root    *group
	created uint64
}

func (x *index) add(w *watcher, s span) {
	g := x.root
	for g != nil {
		order := s.compare(g.span)
		if order == 0 {
			break
		}
		g = *g.child(order)
	}
	if g == nil {
		x.created++
		g = &group{span: s, priority: scramble(x.created), reach: s.end}
		left, right := split(x.root, s)
		x.root = join(join(left, g), right)
	}
	w.group = g
	w.slot = len(g.watchers)
	g.watchers = append(g.watchers, w)
}

func (x *index) remove(w *watcher) {
	g := w.group
	last := len(g.watchers) - 1
	g.watchers[w.slot] = g.watchers[last]
	g.watchers[w.slot].slot = w.slot
	g.watchers[last] = nil
	g.watchers = g.watchers[:last]
	if last == 0 {
		x.root = x.root.without(g)
	}
}

// visit calls f for each group in the subtree that watches key.
func (g *group) visit(key []byte, f func(*group)) {
	for ; g != nil && before(key, g.reach); g = g.right {
		g.left.visit(key, f)
		if bytes.Compare(key, g.begin) < 0 {
			return
		}
		if before(key, g.end) {
			f(g)
		}
	}
}

// visitBulk calls f once for each group in the subtree that watches any of the
// keys of a bulk deletion, from the low'th on.
func (g *group) visitBulk(b *mvcc.Bulk, low int, f func(*group)) {
	high := b.Len()
	for ; g != nil && low < high && before(b.Key(low), g.reach); g = g.right {
		g.left.visitBulk(b, low, f)
		low += sort.Search(high-low, func(i int) bool { return bytes.Compare(b.Key(low+i), g.begin) >= 0 })
		if low < high && before(b.Key(low), g.end) {
			f(g)
		}
	}
}

// each calls f for each group in the subtree.
func (g *group) each(f func(*group)) {
	for ; g != nil; g = g.right {
		g.left.each(f)
		f(g)
	}
}

func (g *group) child(order int) **group {
	if order < 0 {
		return &g.left
	}
	return &g.right
}

func (g *group) without(gone *group) *group {
	if g == gone {
		return join(g.left, g.right)
	}
	child := g.child(gone.compare(g.span))
	*child = (*child).without(gone)
	return g.measured()
}

// split parts a tree into the groups before s and the rest.
func split(g *group, s span) (left, right *group) {
	switch {
	case g == nil:
		return nil, nil
	case g.compare(s) < 0:
		g.right, right = split(g.right, s)
		return g.measured(), right
	}
	left, g.left = split(g.left, s)
	return left, g.measured()
}

// join merges two trees, where all of left is before all of right.
func join(left, right *group) *group {
	switch {
	case left == nil:
		return right
	case right == nil:
		return left
	case left.priority > right.priority:
		left.right = join(left.right, right)
		return left.measured()
	}
	right.left = join(left, right.left)
	return right.measured()
}

// measured brings reach up to date with the children, and returns g.
func (g *group) measured() *group {
	g.reach = g.end
	for _, child := range [...]*group{g.left, g.right} {
		if child != nil && g.reach != nil && before(g.reach, child.reach) {
			g.reach = child.reach
		}
	}
	return g
}

// scramble is the SplitMix64 finaliser.
func scramble(n uint64) uint64 {
	n = (n ^ n>>30) * 0xbf58476d1ce4e5b9
	n = (n ^ n>>27) * 0x94d049bb133111eb
	return n ^ n>>31
}
