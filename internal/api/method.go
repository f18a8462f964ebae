package api

import (
	"context"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/api/lockpb"
	"github.com/tenure-db/tenure/internal/api/reply"
)

// method is one RPC. Exactly one of unary and stream is set.
type method struct {
	name string
	// shortName is how the accounts name it.
	shortName string
	unary     grpc.MethodHandler
	stream    grpc.StreamHandler
	metrics   *methodMetrics
	// manyRequests is set if the client sends a stream.
	manyRequests bool
}

// longLived reports whether a call lasts as long as its client likes.
func (m *method) longLived() bool {
	return m.stream != nil || m.name == lockpb.Lock_Lock_FullMethodName || m.name == lockpb.Election_Campaign_FullMethodName
}

// timed reports whether the time that a call takes says what it cost.
func (m *method) timed() bool {
	return !m.longLived() || m.name == pb.KV_RangeStream_FullMethodName || m.name == pb.Maintenance_Snapshot_FullMethodName
}

// shortName leaves the package out of a method's full name, as in "KV/Put".
func shortName(fullName string) string { return fullName[strings.LastIndexByte(fullName, '.')+1:] }

// registrar puts API.serve in front of every method of a service.
//
// It registers unary methods as streams of one message, which is the same on
// the wire. gRPC reads a unary request whole before any handler runs, and that
// would be too late to charge for it.
type registrar struct {
	api    *API
	server *grpc.Server
}

func (r registrar) RegisterService(desc *grpc.ServiceDesc, service any) {
	streams := *desc
	streams.Methods = nil
	streams.Streams = nil
	add := func(d grpc.StreamDesc, m *method) {
		m.name = "/" + desc.ServiceName + "/" + d.StreamName
		m.shortName = shortName(m.name)
		m.metrics = r.api.metrics.method(desc.ServiceName, d)
		d.Handler = func(service any, stream grpc.ServerStream) error { return r.api.serve(m, service, stream) }
		streams.Streams = append(streams.Streams, d)
	}
	for _, d := range desc.Methods {
		add(grpc.StreamDesc{StreamName: d.MethodName}, &method{unary: d.Handler})
	}
	for _, d := range desc.Streams {
		add(d, &method{stream: d.Handler, manyRequests: d.ClientStreams})
	}
	r.server.RegisterService(&streams, service)
}

// encodingMethod describes a unary method that encodes its own response. serve
// also gets the request's encoding, if that can go into the log as it is.
func encodingMethod[S, R any, P interface {
	*R
	proto.Message
}](name string, serve func(service S, ctx context.Context, request P, encoded []byte) (*reply.Message, error)) grpc.MethodDesc {
	return grpc.MethodDesc{
		MethodName: name,
		Handler: func(service any, ctx context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
			in := &reply.Received{Request: P(new(R))}
			if err := decode(in); err != nil {
				return nil, err
			}
			return serve(service.(S), ctx, in.Request.(P), in.Encoded)
		},
	}
}
