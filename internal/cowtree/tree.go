// Package cowtree is a counted, copy-on-write B+tree. It promises that a frozen
// tree never changes, so any goroutine may read it without a lock, and that
// finding an item's position costs no more than finding the item.
//
// General-purpose B-trees for Go either cannot give a position or write to a
// tree in order to copy it, and readers here need to do both.
package cowtree

import "iter"

// Item is an element that is ordered by a key of type K.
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

// A node is a leaf, with items, or an inner node, with branches.
type node[K any, T Item[K]] struct {
	owner    *owner
	items    []T
	branches []branch[K, T]
}

// A branch always names the current first item below it, so that an inner node
// never keeps a replaced item alive.
type branch[K any, T Item[K]] struct {
	first T
	size  int
	child *node[K, T]
}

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
		return n.items[i], true
	}
	return item, false
}

// Rank returns how many items sort before key.
func (t *Tree[K, T]) Rank(key K) int {
	n, rank := t.root, 0
	if n == nil {
		return 0
	}
	for n.branches != nil {
		i := n.route(key)
		for j := range i {
			rank += n.branches[j].size
		}
		n = n.branches[i].child
	}
	i, _ := n.find(key)
	return rank + i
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
		for ; position >= n.branches[i].size; i++ {
			position -= n.branches[i].size
		}
		n = n.branches[i].child
	}
	return n.items[position], true
}

func (n *node[K, T]) walk(from, to int, yield func(T) bool) bool {
	for i := max(from, 0); i < min(to, len(n.items)); i++ {
		if !yield(n.items[i]) {
			return false
		}
	}
	for i := 0; i < len(n.branches) && to > 0; i++ {
		b := &n.branches[i]
		if from < b.size && !b.child.walk(from, to, yield) {
			return false
		}
		from, to = from-b.size, to-b.size
	}
	return true
}

// find returns where key is, or belongs, in a leaf.
func (n *node[K, T]) find(key K) (int, bool) {
	low, high := 0, len(n.items)
	for low < high {
		middle := (low + high) / 2
		switch order := n.items[middle].Compare(key); {
		case order == 0:
			return middle, true
		case order < 0:
			low = middle + 1
		default:
			high = middle
		}
	}
	return low, false
}

// route returns the branch of an inner node under which key belongs.
func (n *node[K, T]) route(key K) int {
	low, high := 1, len(n.branches)
	for low < high {
		middle := (low + high) / 2
		if n.branches[middle].first.Compare(key) <= 0 {
			low = middle + 1
		} else {
			high = middle
		}
	}
	return low - 1
}
