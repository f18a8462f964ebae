package reply

import (
	"math/bits"
	"sync"
)

const (
	// gRPC does not hand back a buffer of 1 KiB or less.
	minBufferBytes = 2 << 10
	// A large message is built in buffers of maxBufferBytes.
	maxBufferBits  = 18
	maxBufferBytes = 1 << maxBufferBits
)

// buffers recycles response buffers, by powers of two. gRPC's own pool clears
// each one, and rounds anything over 32 KiB up to a megabyte.
var buffers [maxBufferBits + 1]sync.Pool

// getBuffer returns an empty buffer with room for size bytes, which are at most
// maxBufferBytes.
func getBuffer(size int) *[]byte {
	class := bits.Len(uint(max(size, minBufferBytes) - 1))
	if b, ok := buffers[class].Get().(*[]byte); ok {
		*b = (*b)[:0]
		return b
	}
	return new(make([]byte, 0, 1<<class))
}

func putBuffer(b *[]byte) {
	if b != nil {
		buffers[bits.Len(uint(cap(*b)))-1].Put(b)
	}
}

// recycler is the buffers as gRPC sees them. It only ever puts them back.
type recycler struct{}

func (recycler) Get(length int) *[]byte { return new(make([]byte, length)) }
func (recycler) Put(b *[]byte)          { putBuffer(b) }
