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

func (Codec) Name() string { return "proto" }

func (c Codec) Marshal(v any) (mem.BufferSlice, error) {
	var out mem.BufferSlice
	switch v := v.(type) {
	case *Message:
		out = v.parts
	case proto.Message:
		buf := getBuffer(proto.Size(v))
		data, err := proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(buf, v)
		if err != nil {
			return nil, err
		}
		out = mem.BufferSlice{handOver(data)}
	default:
		return nil, fmt.Errorf("cannot encode %T", v)
	}
	c.SentBytes.Add(float64(out.Len()))
	return out, nil
}

// Received is a request to decode, with room for the bytes that it came in.
type Received struct {
	Request proto.Message
	// Encoded is set if it is fit for the log. Unknown fields must not go there,
	// where a later release might give them a meaning that this one did not apply.
	Encoded []byte
}

func (c Codec) Unmarshal(data mem.BufferSlice, v any) error {
	c.ReceivedBytes.Add(float64(data.Len()))
	switch v := v.(type) {
	case *Received:
		encoded := data.Materialize()
		plain, err := wire.UnmarshalRequest(encoded, v.Request)
		if plain {
			v.Encoded = encoded
		}
		return err
	case proto.Message:
		buf := data.MaterializeToBuffer(mem.DefaultBufferPool())
		defer buf.Free()
		return proto.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(buf.ReadOnlyData(), v)
	}
	return fmt.Errorf("cannot decode %T", v)
}
