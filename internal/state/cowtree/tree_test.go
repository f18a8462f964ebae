package cowtree

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

type pair struct{ key, value int }

// spell keeps the order of numbers, in keys that share prefixes of many lengths,
// are prefixes of one another, and differ in trailing zeros.
func spell(n int) []byte {
	return append(fmt.Appendf(nil, "%d/shared/%d/%d", n/100, n/20%5, n/4%5), make([]byte, n%4)...)
}

func (p pair) Key() []byte            { return spell(p.key) }
func (p pair) Compare(key []byte) int { return bytes.Compare(p.Key(), key) }

type modelled struct {
	tree  Tree[[]byte, pair]
	model map[int]int
}

func (m *modelled) check(t *rapid.T) {
	var want []pair
	for _, key := range slices.Sorted(maps.Keys(m.model)) {
		want = append(want, pair{key, m.model[key]})
	}
	if got := slices.Collect(m.tree.From(nil)); !slices.Equal(got, want) || m.tree.Len() != len(want) {
		t.Fatalf("tree of length %d holds %v, want %v", m.tree.Len(), got, want)
	}
	for i := 0; i < len(want); i += 7 {
		got, _ := m.tree.Get(want[i].Key())
		at, _ := m.tree.At(i)
		if rank := m.tree.Rank(want[i].Key()); got != want[i] || at != want[i] || rank != i {
			t.Fatalf("item %d, %v: Get = %v, At = %v, Rank = %d", i, want[i], got, at, rank)
		}
	}
	for key := 0; key < 1000; key += 13 {
		wantAt, wantFound := slices.BinarySearchFunc(want, key, func(p pair, key int) int { return p.key - key })
		if at, found := m.tree.Find(spell(key)); at != wantAt || found != wantFound {
			t.Fatalf("Find(%d) = %d, %v; want %d, %v", key, at, found, wantAt, wantFound)
		}
	}
	from, to := len(want)/3, len(want)/2
	if got := slices.Collect(m.tree.Slice(from, to)); !slices.Equal(got, want[from:to]) {
		t.Fatalf("Slice(%d, %d) = %v, want %v", from, to, got, want[from:to])
	}
	if m.tree.root != nil {
		if unpacked := checkNode(t, m.tree.root); unpacked != m.tree.Unpacked() {
			t.Fatalf("%d items are unpacked, counted as %d", unpacked, m.tree.Unpacked())
		}
	}
}

func checkNode(t *rapid.T, n *node[[]byte, pair]) (unpacked int) {
	if n.width() == 0 || n.width() > maxWidth {
		t.Fatalf("a node has width %d", n.width())
	}
	if n.branches == nil {
		return len(n.items)
	}
	for i, b := range n.branches {
		unpacked += checkNode(t, b.child)
		if b != b.child.asBranch() || n.items[i] != b.child.item(0) {
			t.Fatalf("branch is %+v from %v, want %+v from %v", b, n.items[i], b.child.asBranch(), b.child.item(0))
		}
	}
	return unpacked
}

// pack forgets the values, as a cache does.
func (m *modelled) pack(items []pair) func(int) pair {
	var keys []int
	for _, p := range items {
		keys = append(keys, p.key)
		m.model[p.key] = 0
	}
	return func(i int) pair { return pair{keys[i], 0} }
}

func (m *modelled) packSome(t *rapid.T, position, leaves int) {
	for range leaves {
		before := m.tree.Unpacked()
		end := m.tree.PackNext(position, m.pack)
		packed := m.tree.Unpacked() < before
		if packed != (end > position) || !packed && (end != 0 || position == 0 && before > 0) {
			t.Fatalf("PackNext(%d) = %d, and left %d of %d unpacked", position, end, m.tree.Unpacked(), before)
		}
		position = end
	}
}

func load(keys int, packed bool) *modelled {
	m := &modelled{model: map[int]int{}}
	var items []pair
	for key := range keys {
		items = append(items, pair{key, 0})
		m.tree.Append(pair{key, 0})
		m.model[key] = 0
	}
	if packed {
		var b Builder[[]byte, pair]
		for leaf := range slices.Chunk(items, LeafWidth) {
			b.AddLeaf(leaf, m.pack)
		}
		m.tree = b.Tree()
	}
	return m
}

func TestForksBehaveAsIndependentSortedMaps(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		first := load(rapid.SampledFrom([]int{0, 9, 25, 577, 900}).Draw(t, "loaded"), rapid.Bool().Draw(t, "packed"))
		forks := []*modelled{first}
		for value := range 12 {
			m := rapid.SampledFrom(forks).Draw(t, "fork")
			if rapid.Bool().Draw(t, "freeze") {
				forks = append(forks, &modelled{m.tree.Freeze(), maps.Clone(m.model)})
			}
			m.packSome(t, rapid.IntRange(0, 900).Draw(t, "hand"), rapid.SampledFrom([]int{0, 3, 60}).Draw(t, "leaves"))
			from, count := rapid.IntRange(0, 900).Draw(t, "from"), rapid.SampledFrom([]int{1, 30, 600}).Draw(t, "count")
			stride, remove := rapid.SampledFrom([]int{1, 37, 999}).Draw(t, "stride"), rapid.Bool().Draw(t, "remove")
			var keys []int
			for i := range count {
				keys = append(keys, (from+i*stride)%1000)
			}
			switch way := rapid.IntRange(0, 2).Draw(t, "way"); {
			case remove && way == 1:
				m.deleteSorted(t, keys)
			case remove && way == 2:
				m.deleteSlice(from, from+count)
			default:
				for _, key := range keys {
					m.change(t, pair{key, value}, remove)
				}
			}
		}
		for _, m := range forks {
			m.check(t)
		}
	})
}

func (m *modelled) change(t *rapid.T, p pair, remove bool) {
	want, existed := m.model[p.key]
	var old pair
	var found bool
	if remove {
		old, found = m.tree.Delete(p.Key())
		delete(m.model, p.key)
	} else {
		old, found = m.tree.Set(p)
		m.model[p.key] = p.value
	}
	if found != existed || old.value != want {
		t.Fatalf("changing %d returned %v, %v; want %d, %v", p.key, old, found, want, existed)
	}
}

func (m *modelled) deleteSorted(t *rapid.T, keys []int) {
	slices.Sort(keys)
	var spelled [][]byte
	var got, want []pair
	for _, key := range keys {
		if value, ok := m.model[key]; ok {
			spelled = append(spelled, spell(key))
			want = append(want, pair{key, value})
		}
		delete(m.model, key)
	}
	m.tree.DeleteSorted(spelled, func(p pair) { got = append(got, p) })
	if !slices.Equal(got, want) {
		t.Fatalf("deleting %v removed %v, want %v", keys, got, want)
	}
}

func (m *modelled) deleteSlice(from, to int) {
	m.tree.DeleteSlice(m.tree.Rank(spell(from)), m.tree.Rank(spell(min(to, 999))))
	maps.DeleteFunc(m.model, func(key, _ int) bool { return from <= key && key < min(to, 999) })
}
