package cowtree

import (
	"slices"
	"sort"
)

// DeleteSlice removes the items at positions [from, to). Its cost does not
// depend on how many they are.
func (t *Tree[K, T]) DeleteSlice(from, to int) {
	// A cut rebuilds every node on its path, whereas Delete changes those that
	// the tree already owns in place.
	const few = 8
	if to-from <= few {
		for range to - from {
			if item, ok := t.At(from); ok {
				t.Delete(item.Key())
			}
		}
	} else if t.root != nil {
		t.ownRoot()
		t.setRoot(t.cut(t.root, from, to))
	}
}

// DeleteSorted removes the items with the given keys, which must ascend and all be
// in the tree, and calls removed with each in turn. It visits each node once at
// most, and compares nothing below one that goes whole.
func (t *Tree[K, T]) DeleteSorted(keys []K, removed func(T)) {
	if t.root != nil && len(keys) > 0 {
		t.ownRoot()
		t.setRoot(t.prune(t.root, keys, removed))
	}
}

// cut and prune return what is left of n, or nil if nothing is. They leave n as it was.
func (t *Tree[K, T]) cut(n *node[K, T], from, to int) *node[K, T] {
	size := n.asBranch().size()
	switch {
	case to <= 0 || from >= size:
		return n
	case from <= 0 && to >= size:
		return nil
	case n.branches == nil:
		items := n.allItems()
		return newNode[K](t.owner, slices.Concat(items[:max(from, 0)], items[min(to, size):]), nil)
	}
	children := make([]*node[K, T], 0, maxWidth)
	for _, b := range n.branches {
		children = append(children, t.cut(b.child, from, to))
		from -= b.size()
		to -= b.size()
	}
	return t.parentOf(children)
}

func (t *Tree[K, T]) prune(n *node[K, T], keys []K, removed func(T)) *node[K, T] {
	switch {
	case len(keys) == 0:
		return n
	case len(keys) == n.asBranch().size():
		n.walk(0, len(keys), func(item T) bool {
			removed(item)
			return true
		})
		return nil
	case n.branches == nil:
		return t.pruneLeaf(n, keys, removed)
	}
	children := make([]*node[K, T], 0, maxWidth)
	for i, b := range n.branches {
		below := len(keys)
		if i+1 < len(n.items) {
			below = sort.Search(len(keys), func(k int) bool { return n.items[i+1].Compare(keys[k]) <= 0 })
		}
		children = append(children, t.prune(b.child, keys[:below], removed))
		keys = keys[below:]
	}
	return t.parentOf(children)
}

func (t *Tree[K, T]) pruneLeaf(n *node[K, T], keys []K, removed func(T)) *node[K, T] {
	kept := make([]T, 0, maxWidth)
	for _, item := range n.allItems() {
		if len(keys) > 0 && item.Compare(keys[0]) == 0 {
			removed(item)
			keys = keys[1:]
		} else {
			kept = append(kept, item)
		}
	}
	return newNode[K](t.owner, kept, nil)
}

// parentOf returns a node over the children that are not nil, with the narrow
// ones merged, or nil if there are none.
func (t *Tree[K, T]) parentOf(children []*node[K, T]) *node[K, T] {
	children = slices.DeleteFunc(children, func(child *node[K, T]) bool { return child == nil })
	if len(children) == 0 {
		return nil
	}
	n := newParent(t.owner, children)
	for i := len(n.branches) - 1; i >= 0 && len(n.branches) > 1; i-- {
		if n.branches[i].child.width() < minWidth {
			n.mergeChildren(max(i-1, 0))
		}
	}
	return n
}

func (t *Tree[K, T]) setRoot(root *node[K, T]) {
	t.size = 0
	if root != nil {
		t.size = root.asBranch().size()
		for len(root.branches) == 1 {
			root = root.branches[0].child
		}
	}
	t.root = root
}
