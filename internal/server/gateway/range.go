package gateway

import (
	"bufio"
	"context"
	"net/http"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"
)

// The API budgets a large read only until the gateway has taken it, so the
// gateway budgets those above largeRangeBytes until the client has. Only ranges
// are refused this late: any other call may have changed the store already.
const (
	largeRangeBytes  = 256 << 10
	rangeBudgetBytes = 128 << 20
)

func (g *Gateway) serveRange(ctx context.Context, w http.ResponseWriter, request proto.Message) error {
	meter := &meteredCodec{CodecV2: encoding.GetCodecV2(protocodec.Name), gateway: g}
	defer meter.release()
	response := &pb.RangeResponse{}
	err := g.conn.Invoke(ctx, pb.KV_Range_FullMethodName, request, response, anySize, grpc.ForceCodecV2(meter))
	switch {
	case meter.refused:
		g.rangesRefused.Inc()
		return rpctypes.ErrGRPCRequestTooManyRequests
	case err != nil:
		return err
	case meter.held == 0:
		return writeMessage(w, response)
	}
	return writeLargeRange(w, response)
}

// meteredCodec charges one call's response to the budget before decoding it. A
// response gets in if there is room, or if it would be alone.
type meteredCodec struct {
	encoding.CodecV2
	gateway *Gateway
	held    int64
	refused bool
}

func (c *meteredCodec) Unmarshal(data mem.BufferSlice, v any) error {
	if size := int64(data.Len()); size >= largeRangeBytes {
		c.held = size
		if all := c.gateway.rangeBytes.Add(size); all > rangeBudgetBytes && all > size {
			c.release()
			c.refused = true
			return nil
		}
	}
	return c.CodecV2.Unmarshal(data, v)
}

func (c *meteredCodec) release() {
	c.gateway.rangeBytes.Add(-c.held)
	c.held = 0
}

// writeLargeRange encodes one key at a time, so that the JSON, which is larger
// than the response, never exists whole.
func writeLargeRange(w http.ResponseWriter, response *pb.RangeResponse) error {
	kvs := response.Kvs
	response.Kvs = nil
	rest, err := encode("", response, "")
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	boundAnswer(w)
	out := bufio.NewWriterSize(w, 64<<10)
	_, _ = out.Write(rest[:len(rest)-1]) // leaves the object open, after at least its header
	separator := `,"kvs":[`
	for _, kv := range kvs {
		document, _ := encode(separator, kv, "") // bytes and numbers cannot fail
		if _, err := out.Write(document); err != nil {
			break // the client has gone
		}
		separator = ","
	}
	_, _ = out.WriteString("]}")
	_ = out.Flush()
	return nil
}
