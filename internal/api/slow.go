package api

import (
	"log/slog"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// loggedKeyBytes is the most of a key that a warning shows.
const loggedKeyBytes = 256

// warnSlow logs a slow call, without its values. Overload makes every call
// slow, so it logs at most ten a second; the metric counts them all.
func (a *API) warnSlow(c *call, took time.Duration, err error) {
	a.metrics.slow.Inc()
	if !a.slowWarnings.Allow() {
		return
	}
	request := c.request
	attrs := []slog.Attr{
		slog.String("method", c.method.name),
		slog.Duration("took", took),
		slog.Duration("expected", a.opts.SlowRequest),
		slog.String("code", status.Code(err).String()),
		slog.String("remote", c.client.Conn.RemoteAddr().String()),
		slog.String("client", c.client.Name),
	}
	if m, ok := request.(proto.Message); ok {
		attrs = append(attrs, slog.Int("request_bytes", proto.Size(m)))
	}
	if txn, ok := request.(*pb.TxnRequest); ok && len(txn.Compare) > 0 {
		request = txn.Compare[0]
	}
	if keyed, ok := request.(interface{ GetKey() []byte }); ok {
		key := keyed.GetKey()
		attrs = append(attrs, slog.String("key", string(key[:min(len(key), loggedKeyBytes)])))
	}
	a.log.LogAttrs(&c.ctx, slog.LevelWarn, "request took too long", attrs...)
}
