package reply

import (
	"fmt"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/wire"
)

// Codec is protobuf, except that a *Message goes out as it stands. It also
// counts client traffic, which is cheaper here than in a stats handler.
type Codec struct{ SentBytes, ReceivedBytes prometheus.Counter }

// Name is that of the standard codec.
func (Codec) Name() string { return "proto" }

// Marshal returns the parts of a sealed *Message.
func (c Codec) Marshal(v any) (mem.BufferSlice, error) {
	m, ok := v.(*Message)
	if !ok {
		return nil, fmt.Errorf("cannot encode %T", v)
	}
	c.SentBytes.Add(float64(m.Len()))
	return m.parts, nil
}

// Received is a request to decode, with room for the bytes that it came in.
type Received struct {
	Request proto.Message
	// Encoded is set if it is fit for the log. Unknown fields must not go there,
	// where a later release might give them a meaning that this one did not apply.
	Encoded []byte
}

// Unmarshal is Decode for a request that is still in gRPC's buffers.
func (c Codec) Unmarshal(data mem.BufferSlice, v any) error { return c.Decode(data.Materialize(), v) }

// Decode fills a *Received or a protobuf message, which may keep encoded.
func (c Codec) Decode(encoded []byte, v any) error {
	c.ReceivedBytes.Add(float64(len(encoded)))
	switch v := v.(type) {
	case *Received:
		plain, err := wire.UnmarshalRequest(encoded, v.Request)
		if plain {
			v.Encoded = encoded
		}
		return err
	case proto.Message:
		return proto.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(encoded, v)
	}
	return fmt.Errorf("cannot decode %T", v)
}
