package mvcc

import (
	"bytes"
	"slices"
	"sync"
	"sync/atomic"
)

const (
	// slotBytes is what a tree spends on each key, and changeOverheadBytes what
	// a change costs a fork in copied nodes, on average.
	slotBytes           = 32
	changeOverheadBytes = 256

	maxPastTrees = 256
	// busyPastTrees is how many trees may outstay the budget while in use, so
	// that a long list stays in memory beside heavy writes.
	busyPastTrees = 2
)

// pastTrees caches the trees of revisions that are being paged through.
//
// A fork costs little at first, but keeps alive all that the writer has replaced
// since. The cache therefore tells age in replaced bytes, and drops a tree once
// it is a budget old. A miss only costs time.
type pastTrees struct {
	budget int64
	// rewinding is set while a large tree is being made. Only one is at a time.
	rewinding atomic.Bool
	// The writer sets these without the lock.
	replaced, compacted atomic.Int64

	mu    sync.Mutex
	trees []pastTree // most recently used first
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
			found.used = p.replaced.Load()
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
	s.from = bytes.Clone(s.from)
	s.to = bytes.Clone(s.to)
	cost += int64(len(s.from) + len(s.to))
	p.mu.Lock()
	defer p.mu.Unlock()
	now := p.replaced.Load()
	p.trees = slices.Insert(p.trees, 0, pastTree{revision, s, t, cost, now, now})
	p.trim()
}

// age tells the cache what the writer has done. If a reader holds the lock, the
// trimming is left to the next batch.
func (p *pastTrees) age(replacedBytes, compacted int64) {
	p.replaced.Add(replacedBytes)
	p.compacted.Store(compacted)
	if p.mu.TryLock() {
		defer p.mu.Unlock()
		p.trim()
	}
}

func (p *pastTrees) trim() {
	now := p.replaced.Load()
	var kept int
	var cost int64
	p.trees = slices.DeleteFunc(p.trees, func(t pastTree) bool {
		busy := kept < busyPastTrees && now-t.used <= p.budget
		fits := kept < maxPastTrees && cost+t.cost+now-t.added <= p.budget
		if t.revision < p.compacted.Load() || !busy && !fits {
			return true
		}
		kept++
		cost += t.cost
		return false
	})
}

func (p *pastTrees) len() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.trees)
}
