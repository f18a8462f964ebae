package mvcc

import (
	"bytes"
	"slices"
	"sync"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// checkRevision refuses a revision that the view cannot read.
func (v *View) checkRevision(revision int64) error {
	switch {
	case revision > v.Revision():
		return rpctypes.ErrGRPCFutureRev
	case revision < v.Compacted():
		return rpctypes.ErrGRPCCompacted
	}
	return nil
}

// smallWork is how many keys or revisions a read may go through without taking
// its turn, and smallResult how many keys are too few to be worth caching.
const (
	smallWork   = 1024
	smallResult = 16
)

// treeAt returns a frozen tree that is right for the keys of s at a readable
// revision. It says nothing about other keys.
func (v *View) treeAt(revision int64, s span) (tree, error) {
	if revision == v.Revision() {
		return v.live, nil
	}
	if s.single {
		if r, ok := v.live.Get(s.from); ok && r.fields().mod <= revision {
			return v.live, nil
		}
		s = s.asRange()
	}
	if t, ok := v.past.find(revision, s); ok {
		return t, nil
	}
	low, high := s.within(&v.live)
	keys, changes := int64(high-low), v.Revision()-revision
	if min(keys, changes) > smallWork {
		v.past.building.Lock()
		defer v.past.building.Unlock()
		if t, ok := v.past.find(revision, s); ok {
			return t, nil
		}
	}
	build := v.rewind
	if keys < changes {
		build = v.rebuild
	}
	t, cost, err := build(revision, s)
	if err == nil {
		err = confirm(v.store, revision)
	}
	if err == nil && t.Len() > smallResult {
		v.past.add(revision, s, t, cost)
	}
	return t, err
}

// rewind undoes the later changes on a fork of the live tree. Its cost follows
// the number of changes. It also returns the memory that it added.
func (v *View) rewind(revision int64, s span) (tree, int64, error) {
	t, cost := v.live, int64(0)
	err := scanEvents(v.store, startOf(revision+1), v.Revision(), func(row *eventRow) bool {
		key := row.kv.key
		switch {
		case !s.has(key), row.previous.at.revision > revision:
			return true
		case row.previous.exists():
			t.Set(row.previous.record(key))
		default:
			// The key was created. If it had been deleted first, its version
			// from before that is already back in place.
			if r, ok := t.Get(key); ok && r.fields().mod > revision {
				t.Delete(key)
			}
		}
		cost += int64(len(key)) + changeOverheadBytes
		return true
	})
	return t.Freeze(), cost, err
}

// rebuild makes a tree from the key rows. Its cost follows the number of keys.
// It also returns the memory that it added.
func (v *View) rebuild(revision int64, s span) (tree, int64, error) {
	var t tree
	var cost int64
	err := scanKeys(v.store, s, revision, func(key []byte, version *summary) {
		r, _ := v.live.Get(key)
		if r.summary().at != version.at {
			r = version.record(key)
			cost += int64(len(r))
		}
		t.Append(r)
		cost += slotBytes
	})
	return t.Freeze(), cost, err
}

const (
	// slotBytes is what a tree spends on each key, and changeOverheadBytes what
	// a change costs a fork in copied nodes, on average.
	slotBytes           = 32
	changeOverheadBytes = 256

	maxPastTrees = 256
	// busyPastTrees is how many trees may outstay the budget while in use.
	// Dropping them would make a long list rewind again and again.
	busyPastTrees = 2
)

// pastTrees caches the trees of revisions that are being paged through.
//
// A fork costs little at first, but keeps alive all that the writer has replaced
// since. The cache therefore tells age in replaced bytes, and drops a tree once
// it is a budget old. A miss only costs time.
type pastTrees struct {
	// building makes large builds take turns, which bounds their memory and
	// lets readers of one revision share the result.
	building sync.Mutex

	mu       sync.Mutex
	budget   int64
	replaced int64
	trees    []pastTree // most recently used first
}

type pastTree struct {
	revision int64
	span     span
	tree     tree
	cost     int64
	// The values of replaced when the tree was added and last used.
	added, used int64
}

func (p *pastTrees) find(revision int64, s span) (tree, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for i := range p.trees {
		if p.trees[i].revision == revision && p.trees[i].span.covers(s) {
			found := p.trees[i]
			found.used = p.replaced
			copy(p.trees[1:], p.trees[:i])
			p.trees[0] = found
			return found.tree, true
		}
	}
	return tree{}, false
}

func (p *pastTrees) add(revision int64, s span, t tree, cost int64) {
	if _, ok := p.find(revision, s); ok {
		return
	}
	s.from, s.to = bytes.Clone(s.from), bytes.Clone(s.to)
	cost += int64(len(s.from) + len(s.to))
	p.mu.Lock()
	defer p.mu.Unlock()
	p.trees = slices.Insert(p.trees, 0, pastTree{revision, s, t, cost, p.replaced, p.replaced})
	p.trim(0)
}

// age tells the cache what the writer has done.
func (p *pastTrees) age(replacedBytes, compacted int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.replaced += replacedBytes
	p.trim(compacted)
}

func (p *pastTrees) trim(compacted int64) {
	var kept int
	var cost int64
	p.trees = slices.DeleteFunc(p.trees, func(t pastTree) bool {
		busy := kept < busyPastTrees && p.replaced-t.used <= p.budget
		fits := kept < maxPastTrees && cost+t.cost+p.replaced-t.added <= p.budget
		if t.revision < compacted || !busy && !fits {
			return true
		}
		kept, cost = kept+1, cost+t.cost
		return false
	})
}

// CachedRevisions returns how many past revisions are held in memory for the
// lists that are paging through them. All views of one Writer share them.
func (v *View) CachedRevisions() int {
	v.past.mu.Lock()
	defer v.past.mu.Unlock()
	return len(v.past.trees)
}
