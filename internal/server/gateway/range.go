package gateway

import (
	"bufio"
	"context"
	"errors"
	"net/http"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"
)

// largeRangeBytes is the size from which a range is written a key at a time.
const largeRangeBytes = 256 << 10

func (g *Gateway) serveRange(ctx context.Context, w http.ResponseWriter, request proto.Message) error {
	response := &pb.RangeResponse{}
	if err := g.conn.Invoke(ctx, pb.KV_Range_FullMethodName, request, response, anySize); err != nil {
		if errors.Is(err, rpctypes.ErrGRPCRequestTooManyRequests) {
			g.rangesRefused.Inc()
		}
		return err
	}
	size := int64(proto.Size(response))
	if size < largeRangeBytes {
		return writeMessage(w, response)
	}
	g.rangeBytes.Add(size)
	defer g.rangeBytes.Add(-size)
	return writeLargeRange(w, response)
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
