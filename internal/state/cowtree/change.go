package cowtree

import "slices"

// Set adds an item, and returns the one with the same key that it replaced.
func (t *Tree[K, T]) Set(item T) (old T, replaced bool) {
	t.ownRoot()
	old, replaced, _ = t.set(t.root, item.Key(), item)
	if !replaced {
		t.size++
		t.splitRoot(maxWidth / 2)
	}
	return old, replaced
}

// Append adds an item that sorts after all others. It searches nothing and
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
	old, found, _ = t.delete(t.root, key)
	if !found {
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

// set and delete also report whether the first item below n has changed.
func (t *Tree[K, T]) set(n *node[K, T], key K, item T) (old T, replaced, first bool) {
	if n.branches == nil {
		i, found := n.find(key)
		if found {
			n.unborrow(0)
			old = n.items[i]
			n.items[i] = item
		} else {
			n.insertItem(i, item)
		}
		return old, found, i == 0
	}
	i := n.route(key)
	b := &n.branches[i]
	b.child = t.own(b.child)
	old, replaced, first = t.set(b.child, key, item)
	if first {
		n.setItem(i, item)
	}
	if replaced {
		b.recount(0)
	} else {
		b.recount(1)
		n.splitChild(i, b.child.splitPoint(key))
	}
	return old, replaced, first && i == 0
}

// splitPoint returns how many items n should keep, if adding key has made it too wide.
func (n *node[K, T]) splitPoint(key K) int {
	if len(n.items) > maxWidth && n.items[ascendingWidth].Compare(key) <= 0 {
		return ascendingWidth
	}
	return maxWidth / 2
}

func (t *Tree[K, T]) append(n *node[K, T], item T) {
	if n.branches == nil {
		n.insertItem(len(n.items), item)
		return
	}
	i := len(n.branches) - 1
	b := &n.branches[i]
	b.child = t.own(b.child)
	t.append(b.child, item)
	b.recount(1)
	n.splitChild(i, maxWidth)
}

func (t *Tree[K, T]) delete(n *node[K, T], key K) (old T, found, first bool) {
	if n.branches == nil {
		i, found := n.find(key)
		if found {
			old = n.items[i]
			n.deleteItem(i)
		}
		return old, found, i == 0
	}
	i := n.route(key)
	b := &n.branches[i]
	b.child = t.own(b.child)
	old, found, first = t.delete(b.child, key)
	if !found {
		b.recount(0)
		return old, false, false
	}
	b.recount(-1)
	if b.size() == 0 {
		n.deleteChild(i)
		return old, true, i == 0
	}
	if first {
		n.setItem(i, b.child.item(0))
	}
	if len(b.child.items) < minWidth && len(n.branches) > 1 {
		n.mergeChildren(max(i-1, 0))
	}
	return old, true, first && i == 0
}

// mergeChildren joins children i and i+1, and halves the result if it is too wide.
func (n *node[K, T]) mergeChildren(i int) {
	left, right := n.branches[i].child, n.branches[i+1].child
	items := slices.Concat(left.allItems(), right.allItems())
	n.deleteChild(i + 1)
	n.rebuildChild(i, items, slices.Concat(left.branches, right.branches), len(items)/2)
}

// splitChild cuts child i after its first keep items, if it is too wide.
func (n *node[K, T]) splitChild(i, keep int) {
	if child := n.branches[i].child; len(child.items) > maxWidth {
		n.rebuildChild(i, child.items, child.branches, keep)
	}
}

// rebuildChild replaces child i with one that starts with the same item. If that
// would be too wide, all but the first keep go to a second.
func (n *node[K, T]) rebuildChild(i int, items []T, branches []branch[K, T], keep int) {
	if len(items) > maxWidth {
		cut := min(keep, len(branches))
		n.insertChild(i+1, newNode(n.owner, items[keep:], branches[cut:]))
		items = items[:keep]
		branches = branches[:cut]
	}
	n.branches[i] = newNode(n.owner, items, branches).asBranch()
}

func (t *Tree[K, T]) splitRoot(keep int) {
	if len(t.root.items) > maxWidth {
		t.root = newNode(t.owner, t.root.items[:1], []branch[K, T]{t.root.asBranch()})
		t.root.splitChild(0, keep)
	}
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
// A packed leaf has no owner, and its copy is unpacked.
func (t *Tree[K, T]) own(n *node[K, T]) *node[K, T] {
	if n.owner == t.owner {
		return n
	}
	c := *n
	c.owner = t.owner
	c.items = n.allItems()
	c.borrowed = n.unpack == nil
	c.unpack = nil
	c.packedWidth = 0
	c.branches = slices.Clone(n.branches)
	return &c
}
