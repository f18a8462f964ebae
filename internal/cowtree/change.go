package cowtree

import "slices"

// A change copies one node on each level, so narrow nodes make writes cheap and
// wide ones make the tree small.
const (
	maxWidth = 24
	minWidth = maxWidth / 4
)

// Set adds an item, and returns the one with the same key that it replaced.
func (t *Tree[K, T]) Set(item T) (old T, replaced bool) {
	t.ownRoot()
	old, replaced = t.set(t.root, item.Key(), item)
	if !replaced {
		t.size++
		t.splitRoot(maxWidth / 2)
	}
	return old, replaced
}

// Append adds an item that sorts after all others. It compares nothing and
// leaves nodes full, which suits loading.
func (t *Tree[K, T]) Append(item T) {
	t.ownRoot()
	t.append(t.root, item)
	t.size++
	t.splitRoot(maxWidth)
}

// Delete removes the item with the given key and returns it.
func (t *Tree[K, T]) Delete(key K) (old T, found bool) {
	if t.root == nil {
		return old, false
	}
	t.ownRoot()
	if old, found = t.delete(t.root, key); !found {
		return old, false
	}
	t.size--
	for len(t.root.branches) == 1 {
		t.root = t.root.branches[0].child
	}
	if t.size == 0 {
		t.root = nil
	}
	return old, true
}

func (t *Tree[K, T]) set(n *node[K, T], key K, item T) (old T, replaced bool) {
	if n.branches == nil {
		i, found := n.find(key)
		if found {
			old, n.items[i] = n.items[i], item
		} else {
			n.items = insert(n.items, i, item)
		}
		return old, found
	}
	i := n.route(key)
	b := &n.branches[i]
	b.child = t.own(b.child)
	old, replaced = t.set(b.child, key, item)
	b.first = b.child.first()
	if !replaced {
		b.size++
		n.splitChild(i, maxWidth/2)
	}
	return old, replaced
}

func (t *Tree[K, T]) append(n *node[K, T], item T) {
	if n.branches == nil {
		n.items = insert(n.items, len(n.items), item)
		return
	}
	i := len(n.branches) - 1
	b := &n.branches[i]
	b.child = t.own(b.child)
	t.append(b.child, item)
	b.size++
	n.splitChild(i, maxWidth)
}

func (t *Tree[K, T]) delete(n *node[K, T], key K) (old T, found bool) {
	if n.branches == nil {
		i, found := n.find(key)
		if found {
			old = n.items[i]
			n.items = slices.Delete(n.items, i, i+1)
		}
		return old, found
	}
	i := n.route(key)
	b := &n.branches[i]
	b.child = t.own(b.child)
	if old, found = t.delete(b.child, key); !found {
		return old, false
	}
	if b.size--; b.size == 0 {
		n.branches = slices.Delete(n.branches, i, i+1)
		return old, true
	}
	b.first = b.child.first()
	if b.child.width() < minWidth && len(n.branches) > 1 {
		t.merge(n, max(i-1, 0))
	}
	return old, true
}

// merge joins children i and i+1, and halves the result if it is too wide.
func (t *Tree[K, T]) merge(n *node[K, T], i int) {
	left, right := &n.branches[i], n.branches[i+1]
	left.child = &node[K, T]{
		owner:    t.owner,
		items:    slices.Concat(left.child.items, right.child.items),
		branches: slices.Concat(left.child.branches, right.child.branches),
	}
	left.size += right.size
	n.branches = slices.Delete(n.branches, i+1, i+2)
	n.splitChild(i, n.branches[i].child.width()/2)
}

func (t *Tree[K, T]) splitRoot(keep int) {
	if t.root.width() > maxWidth {
		t.root = &node[K, T]{owner: t.owner, branches: []branch[K, T]{t.root.asBranch()}}
		t.root.splitChild(0, keep)
	}
}

// splitChild cuts child i after its first keep elements, if it is too wide.
func (n *node[K, T]) splitChild(i, keep int) {
	left := n.branches[i].child
	if left.width() <= maxWidth {
		return
	}
	right := &node[K, T]{owner: left.owner}
	if left.branches == nil {
		left.items, right.items = slices.Clone(left.items[:keep]), slices.Clone(left.items[keep:])
	} else {
		left.branches, right.branches = slices.Clone(left.branches[:keep]), slices.Clone(left.branches[keep:])
	}
	n.branches[i] = left.asBranch()
	n.branches = insert(n.branches, i+1, right.asBranch())
}

// insert is slices.Insert, but never grows a node past the width at which it splits.
func insert[E any](s []E, i int, e E) []E {
	if len(s) == cap(s) {
		s = append(make([]E, 0, min(2*len(s)+4, maxWidth+1)), s...)
	}
	return slices.Insert(s, i, e)
}

func (t *Tree[K, T]) ownRoot() {
	if t.owner == nil {
		t.owner = new(owner)
	}
	if t.root == nil {
		t.root = &node[K, T]{owner: t.owner}
	}
	t.root = t.own(t.root)
}

// own returns n if t may change it, and otherwise a copy that t may change.
func (t *Tree[K, T]) own(n *node[K, T]) *node[K, T] {
	if n.owner == t.owner {
		return n
	}
	c := &node[K, T]{owner: t.owner}
	if n.branches == nil {
		c.items = append(make([]T, 0, len(n.items)+1), n.items...)
	} else {
		c.branches = slices.Clone(n.branches)
	}
	return c
}

func (n *node[K, T]) width() int { return len(n.items) + len(n.branches) }

func (n *node[K, T]) first() T {
	if n.branches == nil {
		return n.items[0]
	}
	return n.branches[0].first
}

func (n *node[K, T]) asBranch() branch[K, T] {
	size := len(n.items)
	for i := range n.branches {
		size += n.branches[i].size
	}
	return branch[K, T]{first: n.first(), size: size, child: n}
}
