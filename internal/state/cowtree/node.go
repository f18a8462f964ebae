package cowtree

import (
	"bytes"
	"encoding/binary"
	"slices"
)

// A change copies one node on each level, so narrow nodes make writes cheap and
// wide ones make the tree small.
const (
	maxWidth = 24
	minWidth = maxWidth / 4
	// A node that overflows at its end stays nearly full, since keys often ascend.
	ascendingWidth = maxWidth + 1 - minWidth
)

// A node is a leaf, or an inner node, which has a branch for each item. That item
// is the current first one below the branch, so an inner node never keeps a
// replaced item alive.
type node[K any, T Item[K]] struct {
	owner    *owner
	items    []T
	branches []branch[K, T]
	// A packed leaf has no items, and makes each of its packedWidth on demand.
	unpack      func(i int) T
	packedWidth uint8
	// borrowed is set while items is also another node's.
	borrowed bool

	// Keys that are bytes lie elsewhere in memory, and a search would spend its
	// time fetching them. So the node knows how many leading bytes they all
	// share, and the next four of each.
	heads  [maxWidth + 1]uint32
	shared int
}

type branch[K any, T Item[K]] struct {
	// items counts all those below the branch, and packed those in packed leaves.
	items, packed uint32
	child         *node[K, T]
}

func (b branch[K, T]) size() int { return int(b.items) }

func newNode[K any, T Item[K]](o *owner, items []T, branches []branch[K, T]) *node[K, T] {
	n := &node[K, T]{owner: o, items: slices.Clone(items), branches: slices.Clone(branches)}
	n.findHeads(n.sharedBytes())
	return n
}

func newParent[K any, T Item[K]](o *owner, children []*node[K, T]) *node[K, T] {
	n := &node[K, T]{owner: o, items: make([]T, len(children)), branches: make([]branch[K, T], len(children))}
	for i, child := range children {
		n.items[i] = child.item(0)
		n.branches[i] = child.asBranch()
	}
	n.findHeads(n.sharedBytes())
	return n
}

func (n *node[K, T]) asBranch() branch[K, T] {
	if n.branches == nil {
		return branch[K, T]{uint32(n.width()), uint32(n.packedWidth), n}
	}
	sum := branch[K, T]{child: n}
	for _, b := range n.branches {
		sum.items += b.items
		sum.packed += b.packed
	}
	return sum
}

// recount follows a change below the branch that added some items, and may have
// unpacked others.
func (b *branch[K, T]) recount(added int) {
	if b.packed > 0 {
		*b = b.child.asBranch()
	} else {
		b.items += uint32(added)
	}
}

func (n *node[K, T]) width() int { return len(n.items) + int(n.packedWidth) }

func (n *node[K, T]) item(i int) T {
	if n.unpack != nil {
		return n.unpack(i)
	}
	return n.items[i]
}

// allItems returns a slice that the caller must not change.
func (n *node[K, T]) allItems() []T {
	if n.unpack == nil {
		return n.items
	}
	items := make([]T, n.width())
	for i := range items {
		items[i] = n.unpack(i)
	}
	return items
}

// find returns where key is, or belongs, among the items.
func (n *node[K, T]) find(key K) (int, bool) {
	low, high := 0, n.width()
	if b, ok := any(key).([]byte); ok && high > 0 {
		low, high = n.narrow(b)
	}
	for low < high {
		middle := (low + high) / 2
		switch order := n.item(middle).Compare(key); {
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
	i, found := n.find(key)
	if found {
		return i
	}
	return max(i-1, 0)
}

// narrow returns the items that their heads cannot tell from key.
func (n *node[K, T]) narrow(key []byte) (low, high int) {
	heads := n.heads[:n.width()]
	wanted := head(key, n.shared)
	for low < len(heads) && heads[low] < wanted {
		low++
	}
	for high = low; high < len(heads) && heads[high] == wanted; {
		high++
	}
	// Any item has the shared bytes. In a leaf, this one is about to be read.
	sample := 0
	if n.branches == nil {
		sample = min(low, len(heads)-1)
	}
	switch bytes.Compare(key[:min(len(key), n.shared)], n.keyBytes(sample)[:n.shared]) {
	case -1:
		return 0, 0
	case 1:
		return len(heads), len(heads)
	}
	return low, high
}

func head(key []byte, skip int) uint32 {
	if len(key) >= skip+4 {
		return binary.BigEndian.Uint32(key[skip:])
	}
	var padded [4]byte
	copy(padded[:], key[min(skip, len(key)):])
	return binary.BigEndian.Uint32(padded[:])
}

// keyBytes is nil for keys of any other type.
func (n *node[K, T]) keyBytes(i int) []byte {
	b, _ := any(n.item(i).Key()).([]byte)
	return b
}

func (n *node[K, T]) sharedBytes() (count int) {
	first, last := n.keyBytes(0), n.keyBytes(len(n.items)-1)
	for count < min(len(first), len(last)) && first[count] == last[count] {
		count++
	}
	return count
}

func (n *node[K, T]) findHeads(shared int) {
	n.shared = shared
	for i := range n.items {
		n.heads[i] = head(n.keyBytes(i), shared)
	}
}

// unborrow makes items the node's own, with room for more.
func (n *node[K, T]) unborrow(room int) {
	if n.borrowed {
		n.items = append(make([]T, 0, len(n.items)+room), n.items...)
		n.borrowed = false
	}
}

// setItem replaces an item with one that keeps the order.
func (n *node[K, T]) setItem(i int, item T) {
	n.unborrow(0)
	n.items[i] = item
	if i == 0 || i == len(n.items)-1 {
		if shared := n.sharedBytes(); shared != n.shared {
			n.findHeads(shared)
		}
	}
	n.heads[i] = head(n.keyBytes(i), n.shared)
}

func (n *node[K, T]) insertItem(i int, item T) {
	n.unborrow(1)
	n.items = insert(n.items, i, item)
	copy(n.heads[i+1:], n.heads[i:])
	n.setItem(i, item)
}

func (n *node[K, T]) deleteItem(i int) {
	n.unborrow(0)
	n.items = slices.Delete(n.items, i, i+1)
	copy(n.heads[i:], n.heads[i+1:])
}

func (n *node[K, T]) insertChild(i int, child *node[K, T]) {
	n.branches = insert(n.branches, i, child.asBranch())
	n.insertItem(i, child.item(0))
}

func (n *node[K, T]) deleteChild(i int) {
	n.branches = slices.Delete(n.branches, i, i+1)
	n.deleteItem(i)
}

// insert is slices.Insert, but never grows a node past the width at which it splits.
func insert[E any](s []E, i int, e E) []E {
	if len(s) == cap(s) {
		s = append(make([]E, 0, min(2*len(s)+4, maxWidth+1)), s...)
	}
	return slices.Insert(s, i, e)
}
