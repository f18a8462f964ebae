package mvcc

import (
	"math"
	"math/bits"

	"github.com/tenure-db/tenure/internal/state/cowtree"
	"github.com/tenure-db/tenure/internal/storage/store"
)

// Open loads the live keys of a store, without their values. It shows those that
// have a lease to leased, in order, unless that is nil; the key is valid only during
// the call. An eighth of cacheBytes goes to past revisions, and the rest to values.
func Open(r store.Reader, cacheBytes int64, leased func(key []byte, lease, created int64)) (*Writer, error) {
	t, err := loadTotals(r)
	if err != nil {
		return nil, err
	}
	valueBytes := cacheBytes - cacheBytes/8
	w := &Writer{
		now:      View{totals: t, store: r, caches: &caches{trees: pastTrees{budget: cacheBytes / 8}, offers: newOffers(valueBytes)}},
		cache:    valueCache{budget: valueBytes},
		bulkKeys: 1024,
	}
	var live treeBuilder
	var ages ageProfile
	err = scanKeys(r, span{}, math.MaxInt64, func(key []byte, version *metadata) bool {
		live.add(key, version)
		ages.add(t.revision-version.at.Revision, version.size)
		if version.lease != 0 && leased != nil {
			leased(key, version.lease, version.create)
		}
		return true
	})
	if err != nil {
		return nil, err
	}
	w.now.live = live.finish()
	if w.now.Len() > 0 {
		w.cache.warmFrom = startOf(t.revision - ages.oldestWithin(valueBytes))
		w.cache.warmThrough = t.revision
	}
	w.Publish()
	return w, nil
}

// treeBuilder makes a tree of packed leaves from keys in order. It allocates
// nothing for a single key.
type treeBuilder struct {
	leaves cowtree.Builder[[]byte, record]
	packer packer
	// records are those of the next leaf, and lie in buffer.
	records []record
	buffer  []byte
}

func (b *treeBuilder) add(key []byte, version *metadata) {
	kv := version.keyValue(key)
	start := len(b.buffer)
	b.buffer = appendRecord(b.buffer, &kv, version.at.Sub, version.size)
	b.records = append(b.records, b.buffer[start:])
	if len(b.records) == cowtree.LeafWidth {
		b.endLeaf()
	}
}

func (b *treeBuilder) endLeaf() {
	b.leaves.AddLeaf(b.records, b.packer.pack)
	b.records = b.records[:0]
	b.buffer = b.buffer[:0]
}

func (b *treeBuilder) finish() tree {
	if len(b.records) > 0 {
		b.endLeaf()
	}
	return b.leaves.Tree()
}

// An ageProfile sums what the live keys would cost the cache, by how many bits
// their age in revisions has.
type ageProfile [64]int64

func (p *ageProfile) add(age int64, size int) {
	p[bits.Len64(uint64(max(age, 0)))] += int64(size) + unpackedKeyBytes
}

// oldestWithin returns an age such that the keys which are no older fit a budget.
func (p *ageProfile) oldestWithin(budget int64) (age int64) {
	for length, cost := range p {
		budget -= cost
		if budget < 0 {
			break
		}
		age = 1<<length - 1
	}
	return age
}
