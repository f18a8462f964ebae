package mvcc

import "github.com/tenure-db/tenure/internal/state/cowtree"

// unpackedKeyBytes is about what a short key costs the cache, besides its value,
// while its leaf is not packed.
const unpackedKeyBytes = 96

// valueCache decides which live keys have their values in memory. A value comes in
// when it is written, or when readers keep missing it. A hand that circles the keys
// pushes values out, a leaf at a time, and packs the leaf. A hit leaves no trace,
// which is what lets reads go without a lock.
type valueCache struct {
	budget int64
	hand   int
	packer packer
	// After Open the cache is filled from the history, from warmFrom through
	// the revision warmThrough, which is zero once that is over.
	warmFrom    Position
	warmThrough int64
}

func (c *valueCache) warming() bool { return c.warmThrough != 0 }

// cacheRoom returns what is left of the cache's budget, which may be negative.
func (w *Writer) cacheRoom() int64 {
	return w.cache.budget - w.now.cachedBytes - unpackedKeyBytes*int64(w.now.live.Unpacked())
}

// evict brings the cache within its budget. The values must all be in the store.
func (w *Writer) evict() {
	for w.cacheRoom() < 0 {
		w.cache.hand = w.now.live.PackNext(w.cache.hand, w.evictLeaf)
	}
}

func (w *Writer) evictLeaf(records []record) func(int) record {
	for _, r := range records {
		w.now.cachedBytes -= r.cachedBytes()
		w.replacedBytes += int64(len(r)) + slotBytes
	}
	w.replacedBytes += changeOverheadBytes
	return w.cache.packer.pack(records)
}

// lacksValue returns the record of a key, if that is the version at a position and
// its value is not cached.
func (w *Writer) lacksValue(key []byte, at Position) (record, bool) {
	r, ok := w.now.live.Get(key)
	return r, ok && !r.isWhole() && r.metadata().at == at
}

// admit caches the values that readers have offered.
func (w *Writer) admit() {
	for _, offered := range w.now.caches.offers.take() {
		if r, ok := w.lacksValue(offered.Key(), offered.metadata().at); ok {
			w.replace(r, offered)
		}
	}
}

// warm reads the history in order, which is far cheaper than a lookup for each
// key, and keeps the values that are still live.
func (w *Writer) warm() error {
	c := &w.cache
	if !c.warming() {
		return nil
	}
	full := false
	next, more, err := w.step(c.warmFrom, c.warmThrough, func(row *eventRow) {
		r, ok := w.lacksValue(row.kv.key, row.at)
		if !ok {
			return
		}
		full = w.cacheRoom() < int64(len(row.kv.value))+unpackedKeyBytes*cowtree.LeafWidth
		if !full {
			w.replace(r, r.withValue(row.encoded))
		}
	})
	c.warmFrom = next
	if full || !more {
		c.warmThrough = 0
	}
	return err
}
