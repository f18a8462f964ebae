// Package cowtree is a counted, copy-on-write B+tree. It promises that a frozen
// tree never changes, so any goroutine may read it without a lock, and that
// finding an item's position costs no more than finding the item.
//
// Leaves that are seldom used can be packed, in a form that the caller chooses.
//
// General-purpose B-trees for Go either cannot give a position or write to a
// tree in order to copy it, and readers here need to do both.
package cowtree

import "iter"

// Item is an element that is ordered by a key of type K. If that is []byte, the
// order must be that of bytes.Compare.
type Item[K any] interface {
	Key() K
	// Compare is negative, zero or positive as the item sorts before, at or
	// after key.
	Compare(key K) int
}

// Tree is an ordered set of items. The zero value is empty. Assigning a frozen
// tree forks it; a tree that has changed since it was frozen must not be
// assigned.
type Tree[K any, T Item[K]] struct {
	root  *node[K, T]
	size  int
	owner *owner
}

// An owner marks the nodes that one tree may change in place. It has a size so
// that each has its own address.
type owner struct{ _ byte }

// Freeze returns the tree as it is now. Later changes to t do not show in it.
func (t *Tree[K, T]) Freeze() Tree[K, T] {
	t.owner = nil
	return *t
}

// Len returns the number of items.
func (t *Tree[K, T]) Len() int { return t.size }

// Get returns the item with the given key.
func (t *Tree[K, T]) Get(key K) (item T, ok bool) {
	n := t.root
	if n == nil {
		return item, false
	}
	for n.branches != nil {
		n = n.branches[n.route(key)].child
	}
	if i, found := n.find(key); found {
		return n.item(i), true
	}
	return item, false
}

// Rank returns how many items sort before key.
func (t *Tree[K, T]) Rank(key K) int {
	rank, _ := t.Find(key)
	return rank
}

// Find returns the position at which key is, or belongs.
func (t *Tree[K, T]) Find(key K) (position int, found bool) {
	n := t.root
	if n == nil {
		return 0, false
	}
	for n.branches != nil {
		i := n.route(key)
		for _, b := range n.branches[:i] {
			position += b.size()
		}
		n = n.branches[i].child
	}
	i, found := n.find(key)
	return position + i, found
}

// Slice yields the items at positions [from, to) in order. The tree must not
// change meanwhile.
func (t *Tree[K, T]) Slice(from, to int) iter.Seq[T] {
	return func(yield func(T) bool) {
		if t.root != nil && from < to {
			t.root.walk(from, to, yield)
		}
	}
}

// From yields the items that do not sort before key, in order.
func (t *Tree[K, T]) From(key K) iter.Seq[T] { return t.Slice(t.Rank(key), t.size) }

// At returns the item at a position.
func (t *Tree[K, T]) At(position int) (item T, ok bool) {
	if position < 0 || position >= t.size {
		return item, false
	}
	n := t.root
	for n.branches != nil {
		i := 0
		for ; position >= n.branches[i].size(); i++ {
			position -= n.branches[i].size()
		}
		n = n.branches[i].child
	}
	return n.item(position), true
}

func (n *node[K, T]) walk(from, to int, yield func(T) bool) bool {
	for i := max(from, 0); n.branches == nil && i < min(to, n.width()); i++ {
		if !yield(n.item(i)) {
			return false
		}
	}
	for i := 0; i < len(n.branches) && to > 0; i++ {
		b := &n.branches[i]
		if from < b.size() && !b.child.walk(from, to, yield) {
			return false
		}
		from = from - b.size()
		to = to - b.size()
	}
	return true
}
