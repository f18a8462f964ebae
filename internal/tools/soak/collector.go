package soak

import (
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/tenure-db/tenure/internal/tools/load"
)

const (
	exportMethod = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
	slowExport   = 8 * time.Second
)

// collector is an OTLP receiver on loopback that discards what it gets. It
// needs no OTLP types: any request decodes as Empty, and an empty reply means
// that every span was accepted.
type collector struct {
	addr    string
	slow    atomic.Bool
	exports atomic.Int64

	server  *grpc.Server
	serving sync.WaitGroup
}

func startCollector(addr string) (*collector, error) {
	l, err := net.Listen("tcp", addr)
	if err != nil {
		return nil, fmt.Errorf("starting the trace collector: %w", err)
	}
	c := &collector{addr: addr}
	c.server = grpc.NewServer(grpc.UnknownServiceHandler(c.export), grpc.MaxRecvMsgSize(64<<20), grpc.WaitForHandlers(true))
	c.serving.Go(func() { _ = c.server.Serve(l) }) // a collector that fails shows as no exports
	return c, nil
}

func (c *collector) export(_ any, stream grpc.ServerStream) error {
	if method, _ := grpc.MethodFromServerStream(stream); method != exportMethod {
		return status.Error(codes.Unimplemented, "only traces are collected")
	}
	if err := stream.RecvMsg(&emptypb.Empty{}); err != nil {
		return err
	}
	c.exports.Add(1)
	if c.slow.Load() {
		_ = load.Sleep(stream.Context(), slowExport)
	}
	return stream.SendMsg(&emptypb.Empty{})
}

func (c *collector) stop() {
	c.server.Stop()
	c.serving.Wait()
}
