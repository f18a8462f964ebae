package mvcc

import (
	"sync/atomic"

	"github.com/tenure-db/tenure/internal/wake"
)

const (
	// The queue holds at most so many values, and so many bytes plus one value
	// from each reader.
	maxOffers     = 1024
	maxOfferBytes = 4 << 20
	// enoughOffers, or enoughOfferBytes, are worth publishing a view for. A value
	// that is read often gets there by itself, since each miss offers it again.
	enoughOffers     = 32
	enoughOfferBytes = 256 << 10

	// One miss is remembered for each bytesPerMiss of the cache, up to maxMisses.
	bytesPerMiss = 1 << 10
	maxMisses    = 1 << 20
)

// offers carries values from the readers that missed them to the Writer, which
// alone can put them in the tree. Neither ever waits for the other.
//
// Only a value that is missed twice in one period is offered. A period lasts while
// the bytes missed would fill the cache. So a scan, or reads that are spread over
// far more than the cache holds, leave it alone.
type offers struct {
	periodBytes int64
	missedBytes atomic.Int64
	// misses is a hash table with one place for each miss, which a later one may take.
	misses []atomic.Uint32

	queue       chan record
	queuedBytes atomic.Int64
	ready       wake.Signal
}

func newOffers(cacheBytes int64) *offers {
	return &offers{
		periodBytes: max(cacheBytes, 1),
		misses:      make([]atomic.Uint32, min(1+cacheBytes/bytesPerMiss, maxMisses)),
		queue:       make(chan record, maxOffers),
		ready:       wake.NewSignal(),
	}
}

// missed notes that a reader had to load a version, and reports whether to offer it.
func (o *offers) missed(at Position, size int) bool {
	const golden = 0x9e3779b97f4a7c15
	hash := (uint64(at.Revision)*golden + uint64(at.Sub)) * golden
	period := o.missedBytes.Add(int64(size)) / o.periodBytes
	mark := uint32(hash) + uint32(period)
	again := o.misses[hash>>32%uint64(len(o.misses))].Swap(mark) == mark
	return again && len(o.queue) < maxOffers && o.queuedBytes.Load() < min(maxOfferBytes, o.periodBytes)
}

func (o *offers) add(r record) {
	select {
	case o.queue <- r:
		o.queuedBytes.Add(int64(len(r)))
	default:
	}
	if o.enough() {
		o.ready.Raise()
	}
}

func (o *offers) enough() bool {
	return len(o.queue) >= enoughOffers || o.queuedBytes.Load() >= min(enoughOfferBytes, o.periodBytes)
}

// take empties the queue. It is for the Writer.
func (o *offers) take() []record {
	taken := make([]record, len(o.queue))
	for i := range taken {
		taken[i] = <-o.queue
		o.queuedBytes.Add(-int64(len(taken[i])))
	}
	return taken
}
