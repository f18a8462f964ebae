package bench

import (
	"math"
	"math/bits"
	"sync/atomic"
	"time"
)

// precisionBits splits each power of two into 128 buckets, so a quantile is
// right to within 1%.
const precisionBits = 7

// A histogram counts durations in fixed space, from any goroutine.
type histogram struct {
	buckets [64 << precisionBits]atomic.Int64
}

func (h *histogram) add(d time.Duration) {
	nanos := uint64(max(d, 0))
	shift := max(bits.Len64(nanos)-precisionBits-1, 0)
	h.buckets[shift<<precisionBits+int(nanos>>shift)].Add(1)
}

func (h *histogram) count() (n int64) {
	for i := range h.buckets {
		n += h.buckets[i].Load()
	}
	return n
}

// quantile returns the lower edge of the bucket that holds the quantile.
func (h *histogram) quantile(q float64) time.Duration {
	rank := int64(math.Ceil(q * float64(h.count())))
	for i := range h.buckets {
		rank -= h.buckets[i].Load()
		if rank <= 0 {
			shift := max(i>>precisionBits-1, 0)
			return time.Duration(i-shift<<precisionBits) << shift
		}
	}
	return 0
}
