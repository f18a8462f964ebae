// Package reply encodes responses without parsing what is stored encoded, and
// learns when gRPC has written them, so that they count until they are taken.
package reply

import (
	"bytes"

	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/node"
	"github.com/tenure-db/tenure/internal/share"
)

const (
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
	// buf is the part being written, or nil.
	buf *[]byte
	// size is the length of the parts, and expected about that of the whole.
	size, expected int
	// inline saves an allocation when there is one part.
	inline [1]mem.Buffer

	// loans are repaid when gRPC frees the last part.
	loans share.Loans
}

// NewMessage returns an empty message, with buffers fit for about so many bytes.
func NewMessage(expectedBytes int) *Message {
	m := &Message{expected: expectedBytes + EnvelopeBytes}
	m.parts = m.inline[:0]
	return m
}

// Encode returns the message for any response.
func Encode(response proto.Message) (*Message, error) {
	size := proto.Size(response)
	m := NewMessage(size)
	options := proto.MarshalOptions{UseCachedSize: true}
	if size > maxBufferBytes {
		encoded, err := options.Marshal(response)
		m.Raw(encoded)
		return m, err
	}
	m.reserve(size)
	var err error
	*m.buf, err = options.MarshalAppend(*m.buf, response)
	return m, err
}

// Len returns the number of bytes added.
func (m *Message) Len() int {
	if m.buf == nil {
		return m.size
	}
	return m.size + len(*m.buf)
}

// Header adds the header field.
func (m *Message) Header(s node.Status, revision int64) {
	m.reserve(EnvelopeBytes)
	*m.buf = AppendHeader(*m.buf, s, revision)
}

// Varint adds a scalar field, unless it has the default value.
func (m *Message) Varint(field protowire.Number, v int64) {
	if v != 0 {
		m.reserve(prefixBytes)
		*m.buf = AppendVarint(*m.buf, field, uint64(v))
	}
}

// Flag adds a boolean field, if it is set.
func (m *Message) Flag(field protowire.Number, set bool) {
	if set {
		m.Varint(field, 1)
	}
}

// Open begins a field of the given length, which the caller then adds.
func (m *Message) Open(field protowire.Number, length int) {
	m.reserve(prefixBytes)
	*m.buf = protowire.AppendVarint(protowire.AppendTag(*m.buf, field, protowire.BytesType), uint64(length))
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
		*m.buf = append(*m.buf, b...)
		return
	}
	m.cut()
	m.add(mem.SliceBuffer(b))
}

// Copy is Raw for bytes that the message may not keep.
func (m *Message) Copy(b []byte) {
	if len(b) >= shareBytes {
		b = bytes.Clone(b)
	}
	m.Raw(b)
}

// Seal ends the message. The loans are repaid when gRPC has written all of it,
// or has dropped it because the client cancelled the call.
func (m *Message) Seal(loans share.Loans) {
	if loans == (share.Loans{}) {
		m.cut()
		putBuffer(m.buf)
		m.buf = nil
		return
	}
	if m.buf != nil && cap(*m.buf) > max(minBufferBytes, 2*len(*m.buf)) {
		m.cut()
		putBuffer(m.buf)
		m.buf = nil
	}
	if m.buf == nil {
		m.buf = getBuffer(0)
	}
	m.loans = loans
	m.add(mem.NewBuffer(m.buf, (*receipt)(m)))
	m.buf = nil
}

// reserve makes room for n bytes, which are at most maxBufferBytes.
func (m *Message) reserve(n int) {
	if m.buf == nil || cap(*m.buf)-len(*m.buf) < n {
		m.cut()
		putBuffer(m.buf)
		// A message that outgrows what was expected doubles.
		coming := max(m.expected-m.size, m.size-m.expected, n)
		m.buf = getBuffer(min(coming, maxBufferBytes))
	}
}

// cut makes a part of what has been added since the last.
func (m *Message) cut() {
	switch {
	case m.buf == nil || len(*m.buf) == 0:
	case len(*m.buf) < cap(*m.buf)/2: // Not worth tying up the buffer.
		m.add(mem.SliceBuffer(bytes.Clone(*m.buf)))
		*m.buf = (*m.buf)[:0]
	default:
		m.add(mem.NewBuffer(m.buf, recycler{}))
		m.buf = nil
	}
}

func (m *Message) add(part mem.Buffer) {
	m.parts = append(m.parts, part)
	m.size += part.Len()
}

// receipt is a message posing as the pool of its last part, which is how it
// learns that gRPC is done with it.
type receipt Message

func (*receipt) Get(length int) *[]byte { return recycler{}.Get(length) }

func (r *receipt) Put(b *[]byte) {
	r.loans.Repay()
	putBuffer(b)
}

// AppendVarint encodes a scalar field.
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
