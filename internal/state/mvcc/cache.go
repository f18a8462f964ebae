package mvcc

// evictionStride is how many keys eviction may look at for each change. It
// keeps a batch short when few keys hold all the cached bytes.
const evictionStride = 128

// valueCache decides which live keys have their values in memory. New values
// come in, and a hand that circles the keys pushes old ones out. Reads play no
// part, which is what lets them go without a lock.
type valueCache struct {
	budget int64
	hand   int
	// After Open the cache is filled from the history, from warmFrom through
	// the revision warmThrough, which is zero once that is over.
	warmFrom    Position
	warmThrough int64
}

func (c *valueCache) warming() bool { return c.warmThrough != 0 }

// evict brings the cache within its budget. The values must all be in the store.
func (w *Writer) evict() {
	live := &w.now.live
	excess := w.now.cachedBytes - w.cache.budget
	if excess <= 0 {
		return
	}
	if w.cache.hand >= live.Len() {
		w.cache.hand = 0
	}
	var victims []record
	for r := range live.Slice(w.cache.hand, w.cache.hand+evictionStride*len(w.pending)) {
		w.cache.hand++
		if n := r.cachedBytes(); n > 0 {
			victims = append(victims, r)
			excess -= n
			if excess <= 0 {
				break
			}
		}
	}
	for _, r := range victims {
		w.replace(r, r.withoutValue())
	}
	// If the hand fell short, the new values go. The cache fitted without them.
	for i := 0; i < len(w.pending) && w.now.cachedBytes > w.cache.budget; i++ {
		if r, _ := live.Get(w.pending[i].Key); r.cachedBytes() > 0 {
			w.replace(r, r.withoutValue())
		}
	}
}

// warm reads the history in order, which is far cheaper than a lookup for each
// key, and keeps the values that are still live.
func (w *Writer) warm() error {
	c := &w.cache
	full := false
	next, more, err := w.step(c.warmFrom, c.warmThrough, func(row *eventRow) {
		r, ok := w.now.live.Get(row.kv.key)
		if !ok || r.isWhole() || r.metadata().at != row.at {
			return
		}
		full = w.now.cachedBytes+int64(len(row.kv.value)) > c.budget
		if !full {
			w.replace(r, newRecord(&row.kv, row.at.Sub, len(row.encoded)))
		}
	})
	c.warmFrom = next
	if full || !more {
		c.warmThrough = 0
	}
	return err
}
