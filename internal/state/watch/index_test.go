package watch

import (
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestIndexFindsExactlyTheWatchersOfAKey(t *testing.T) {
	key := rapid.SliceOfN(rapid.ByteRange(0, 3), 1, 3)
	rapid.Check(t, func(t *rapid.T) {
		var x index
		var all []*watcher
		t.Repeat(map[string]func(*rapid.T){
			"add": func(t *rapid.T) {
				w := &watcher{}
				x.add(w, newSpan(key.Draw(t, "key"), rapid.OneOf(rapid.Just([]byte(nil)), key).Draw(t, "end")))
				all = append(all, w)
			},
			"remove": func(t *rapid.T) {
				if len(all) > 0 {
					i := rapid.IntRange(0, len(all)-1).Draw(t, "watcher")
					x.remove(all[i])
					all = slices.Delete(all, i, i+1)
				}
			},
			"": func(t *rapid.T) {
				k := key.Draw(t, "probe")
				found := map[*watcher]int{}
				x.root.visit(k, func(g *group) {
					for _, w := range g.watchers {
						found[w]++
					}
				})
				for _, w := range all {
					if w.group.contains(k) {
						found[w]--
					}
				}
				for w, surplus := range found {
					if surplus != 0 {
						t.Fatalf("key %v found the watcher of %v %+d times too often", k, w.group.span, surplus)
					}
				}
			},
		})
	})
}

func TestIndexStaysShallowWhenKeysArriveInOrder(t *testing.T) {
	var x index
	for i := range 1 << 14 {
		x.add(&watcher{}, newSpan([]byte{byte(i >> 8), byte(i)}, nil))
	}
	var depth func(*group) int
	depth = func(g *group) int {
		if g == nil {
			return 0
		}
		return 1 + max(depth(g.left), depth(g.right))
	}
	if d := depth(x.root); d > 50 {
		t.Fatalf("depth is %d", d)
	}
}
