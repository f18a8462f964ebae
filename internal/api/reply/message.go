// Package reply encodes responses without parsing what is stored encoded, and
// learns when gRPC has written them, so that they count until they are taken.
package reply

import (
	"bytes"
	"math/bits"
	"runtime"
	"sync"

	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/tenure-db/tenure/internal/node"
)

const (
	// A buffer of at most 1<<unpooledBits bytes is left to the garbage
	// collector, as gRPC would not hand it back.
	unpooledBits = 10
	// A large message is built in buffers of 1<<maxBufferBits bytes.
	maxBufferBits = 18
	// shareBytes is the size from which a value is sent in place, not copied.
	shareBytes = 16 << 10
	// EnvelopeBytes is room for a header and a response's few scalar fields.
	EnvelopeBytes = 96
	// prefixBytes is room for a field's tag and a varint.
	prefixBytes = 11

	headerField = 1 // In every response.
)

// Message is a response encoded field by field, so that key-values and events,
// which are stored encoded, are never parsed. It can be sent once.
type Message struct {
	parts mem.BufferSlice
	buf   []byte
	// expected is about how many bytes are still to come.
	expected int
	// inline saves an allocation when there is one part.
	inline [1]mem.Buffer
}

func NewMessage(expectedBytes int) *Message {
	m := &Message{expected: expectedBytes + EnvelopeBytes}
	m.parts = m.inline[:0]
	return m
}

// Varint adds a scalar field, unless it has the default value.
func (m *Message) Varint(field protowire.Number, v int64) {
	if v != 0 {
		m.reserve(prefixBytes)
		m.buf = AppendVarint(m.buf, field, uint64(v))
	}
}

func (m *Message) Flag(field protowire.Number, set bool) {
	if set {
		m.Varint(field, 1)
	}
}

// Open begins a field of the given length, which the caller then adds.
func (m *Message) Open(field protowire.Number, length int) {
	m.reserve(prefixBytes)
	m.buf = protowire.AppendVarint(protowire.AppendTag(m.buf, field, protowire.BytesType), uint64(length))
}

// Bytes adds a field. The message may keep b, which must never change.
func (m *Message) Bytes(field protowire.Number, b []byte) {
	m.Open(field, len(b))
	m.Raw(b)
}

// Raw adds encoded bytes. The message may keep b, which must never change.
func (m *Message) Raw(b []byte) {
	if len(b) < shareBytes {
		m.reserve(len(b))
		m.buf = append(m.buf, b...)
		return
	}
	m.cut()
	m.parts = append(m.parts, mem.SliceBuffer(b))
	m.expected -= len(b)
}

// Finish ends the message with tail, a few encoded bytes. The loan, if any, is
// repaid when gRPC has written them, which is after all the rest.
func (m *Message) Finish(tail []byte, l *Loan) *Message {
	if l == nil {
		m.reserve(len(tail))
		m.buf = append(m.buf, tail...)
	}
	m.cut()
	putBuffer(m.buf)
	m.buf = nil
	if l != nil {
		r := &receipt{loan: l, data: append(make([]byte, 0, 1<<unpooledBits+1), tail...)}
		// gRPC frees nothing that was queued on a connection when it broke.
		runtime.AddCleanup(r, (*Loan).Repay, l)
		m.parts = append(m.parts, mem.NewBuffer(&r.data, r))
	}
	return m
}

func (m *Message) reserve(n int) {
	if cap(m.buf)-len(m.buf) < n {
		m.cut()
		putBuffer(m.buf)
		m.buf = getBuffer(min(max(m.expected, n, EnvelopeBytes), 1<<maxBufferBits))
	}
}

// cut makes a part of what has been added since the last.
func (m *Message) cut() {
	m.expected -= len(m.buf)
	switch {
	case len(m.buf) == 0:
	case len(m.buf) < cap(m.buf)/4: // Not worth tying up the buffer.
		m.parts = append(m.parts, mem.SliceBuffer(bytes.Clone(m.buf)))
		m.buf = m.buf[:0]
	default:
		m.parts = append(m.parts, handOver(m.buf))
		m.buf = nil
	}
}

func AppendVarint(b []byte, field protowire.Number, v uint64) []byte {
	return protowire.AppendVarint(protowire.AppendTag(b, field, protowire.VarintType), v)
}

// FieldBytes is the encoded size of a low-numbered field of the given length.
func FieldBytes(length int) int { return 1 + protowire.SizeBytes(length) }

// AppendHeader encodes a response's header field.
func AppendHeader(b []byte, s node.Status, revision int64) []byte {
	b = append(protowire.AppendTag(b, headerField, protowire.BytesType), 0)
	start := len(b)
	for i, v := range [...]uint64{s.ClusterID, s.MemberID, uint64(revision), s.Term} {
		b = AppendVarint(b, protowire.Number(i+1), v)
	}
	b[start-1] = byte(len(b) - start)
	return b
}

// receipt is a message's last buffer, posing as its own pool to learn when gRPC
// is done with it.
type receipt struct {
	loan *Loan
	data []byte
}

func (r *receipt) Get(length int) *[]byte { return new(make([]byte, length)) }
func (r *receipt) Put(*[]byte)            { r.loan.Repay() }

// buffers recycles response buffers, by powers of two. gRPC's own pool clears
// each one, and rounds anything over 32 KiB up to a megabyte.
var buffers bufferPool

type bufferPool [maxBufferBits + 1]sync.Pool

func pooled(size int) bool { return size > 1<<unpooledBits && size <= 1<<maxBufferBits }

func (p *bufferPool) Get(length int) *[]byte { return new(getBuffer(length)[:length]) }
func (p *bufferPool) Put(b *[]byte)          { p[bits.Len(uint(cap(*b)))-1].Put(b) }

// getBuffer returns an empty buffer with room for size bytes.
func getBuffer(size int) []byte {
	if !pooled(size) {
		return make([]byte, 0, size)
	}
	class := bits.Len(uint(size - 1))
	if b, ok := buffers[class].Get().(*[]byte); ok {
		return (*b)[:0]
	}
	return make([]byte, 0, 1<<class)
}

func putBuffer(b []byte) {
	if pooled(cap(b)) {
		buffers.Put(new(b))
	}
}

// handOver gives gRPC a buffer to send and then recycle.
func handOver(b []byte) mem.Buffer {
	if !pooled(cap(b)) {
		return mem.SliceBuffer(b)
	}
	return mem.NewBuffer(new(b), &buffers)
}
