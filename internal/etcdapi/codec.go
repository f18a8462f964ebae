package etcdapi

import (
	"fmt"

	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"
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

func (c codec) Unmarshal(data mem.BufferSlice, v any) error {
	m, ok := v.(proto.Message)
	if !ok {
		return fmt.Errorf("cannot decode %T", v)
	}
	c.metrics.receivedBytes.Add(float64(data.Len()))
	buf := data.MaterializeToBuffer(mem.DefaultBufferPool())
	defer buf.Free()
	// Unknown fields must not reach the log, where a later release might give
	// them a meaning that this one did not apply.
	return proto.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(buf.ReadOnlyData(), m)
}
