package gateway

import (
	"bufio"
	"context"
	"errors"
	"net/http"
	"strconv"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"
)

// largeRangeBytes is the size from which a range is written a key at a time.
const largeRangeBytes = 256 << 10

func (g *Gateway) serveRange(ctx context.Context, w http.ResponseWriter, request proto.Message, framed bool) error {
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
	return writeLargeRange(w, response, framed)
}

// writeLargeRange encodes one key at a time, so that the JSON, which is larger
// than the response, never exists whole. A client must be able to tell an answer
// that was cut. Unless the protocol is framed, as HTTP/1.0 is not, that takes a
// length, and so a second pass.
func writeLargeRange(w http.ResponseWriter, response *pb.RangeResponse, framed bool) error {
	kvs := response.Kvs
	response.Kvs = nil
	rest, err := encode("", response, "")
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	if !framed {
		length := len(rest) + len(`,"kvs":[]`) - len(",")
		for _, kv := range kvs {
			document, _ := encode(",", kv, "") // bytes and numbers cannot fail
			length += len(document)
		}
		w.Header().Set("Content-Length", strconv.Itoa(length))
	}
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
