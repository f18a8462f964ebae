package api

import (
	"fmt"

	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/wire"
)

// codec is protobuf, except that a *message goes out as it stands. It also
// counts client traffic, which is cheaper here than in a stats handler.
type codec struct{ metrics *metrics }

func (codec) Name() string { return "proto" }

func (c codec) Marshal(v any) (mem.BufferSlice, error) {
	var out mem.BufferSlice
	switch v := v.(type) {
	case *message:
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
	c.metrics.sentBytes.Add(float64(out.Len()))
	return out, nil
}

// received is a request to decode, with room for the bytes that it came in.
type received struct {
	request proto.Message
	// encoded is set if it is fit for the log. Unknown fields must not go there,
	// where a later release might give them a meaning that this one did not apply.
	encoded []byte
}

func (c codec) Unmarshal(data mem.BufferSlice, v any) error {
	c.metrics.receivedBytes.Add(float64(data.Len()))
	switch v := v.(type) {
	case *received:
		encoded := data.Materialize()
		plain, err := wire.UnmarshalRequest(encoded, v.request)
		if plain {
			v.encoded = encoded
		}
		return err
	case proto.Message:
		buf := data.MaterializeToBuffer(mem.DefaultBufferPool())
		defer buf.Free()
		return proto.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(buf.ReadOnlyData(), v)
	}
	return fmt.Errorf("cannot decode %T", v)
}
