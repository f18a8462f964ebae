package cowtree

import "slices"

// LeafWidth is the most items that a leaf holds.
const LeafWidth = maxWidth

// A Packer stores the items of a leaf in less memory, and returns a function that
// makes any of them again. What that returns may differ from the original, but not
// in its key. The tree keeps nothing of the originals.
//
// Reading a packed leaf leaves it so. Changing it unpacks it.
type Packer[T any] func(items []T) (unpack func(i int) T)

// Unpacked returns how many items are in leaves that are not packed.
func (t *Tree[K, T]) Unpacked() int {
	if t.root == nil {
		return 0
	}
	return t.size - int(t.root.asBranch().packed)
}

// PackNext packs the first unpacked leaf that ends after a position, and returns
// the position at which it ends. If there is no such leaf, it returns zero.
func (t *Tree[K, T]) PackNext(position int, pack Packer[T]) (end int) {
	if t.root == nil {
		return 0
	}
	start, found := t.root.nextUnpacked(position)
	if !found {
		return 0
	}
	t.ownRoot()
	var width int
	t.root, width = t.packAt(t.root, start, pack)
	return start + width
}

// nextUnpacked returns where the first unpacked leaf that ends after a position starts.
func (n *node[K, T]) nextUnpacked(position int) (start int, found bool) {
	if n.branches == nil {
		return 0, position < len(n.items)
	}
	for _, b := range n.branches {
		if b.packed < b.items && position < start+b.size() {
			if below, found := b.child.nextUnpacked(position - start); found {
				return start + below, true
			}
		}
		start += b.size()
	}
	return 0, false
}

// packAt returns n with the leaf that starts at a position packed, and that leaf's width.
func (t *Tree[K, T]) packAt(n *node[K, T], position int, pack Packer[T]) (_ *node[K, T], width int) {
	if n.branches == nil {
		return packLeaf[K](n.items, pack), len(n.items)
	}
	n = t.own(n)
	i := 0
	for ; position >= n.branches[i].size(); i++ {
		position -= n.branches[i].size()
	}
	b := &n.branches[i]
	b.child, width = t.packAt(b.child, position, pack)
	b.packed += uint32(width)
	if position == 0 {
		n.setItem(i, b.child.item(0))
	}
	return n, width
}

func packLeaf[K any, T Item[K]](items []T, pack Packer[T]) *node[K, T] {
	n := &node[K, T]{items: items}
	n.findHeads(n.sharedBytes())
	n.items = nil
	n.unpack = pack(items)
	n.packedWidth = uint8(len(items))
	return n
}

// A Builder makes a tree of packed leaves from items in ascending order. The zero
// value is ready for use.
type Builder[K any, T Item[K]] struct{ leaves []*node[K, T] }

// AddLeaf adds at least one item and at most LeafWidth. It keeps none of them.
func (b *Builder[K, T]) AddLeaf(items []T, pack Packer[T]) {
	b.leaves = append(b.leaves, packLeaf[K](items, pack))
}

// Tree returns the tree of all the items.
func (b *Builder[K, T]) Tree() (t Tree[K, T]) {
	level := b.leaves
	for len(level) > 1 {
		var parents []*node[K, T]
		for children := range slices.Chunk(level, maxWidth) {
			parents = append(parents, newParent(nil, children))
		}
		level = parents
	}
	if len(level) == 1 {
		t.setRoot(level[0])
	}
	return t
}
