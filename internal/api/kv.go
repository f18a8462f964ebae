package api

import (
	"context"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/api/backend"
	"github.com/tenure-db/tenure/internal/api/reply"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/wire"
)

type kvService struct{ *API }

// kvServiceDesc describes the KV service. It stands in for the generated
// description, whose methods could not return a *reply.Message.
func kvServiceDesc() *grpc.ServiceDesc {
	desc := pb.KV_ServiceDesc
	desc.HandlerType = (*any)(nil)
	desc.Methods = []grpc.MethodDesc{
		kvMethod("Range", kvService.read),
		kvMethod("Put", kvService.put),
		kvMethod("DeleteRange", kvService.deleteRange),
		kvMethod("Txn", kvService.txn),
		kvMethod("Compact", kvService.compact),
	}
	desc.Streams = []grpc.StreamDesc{{
		StreamName:    "RangeStream",
		ServerStreams: true,
		Handler: func(service any, stream grpc.ServerStream) error {
			r := new(pb.RangeRequest)
			if err := stream.RecvMsg(r); err != nil {
				return err
			}
			return service.(kvService).readStream(r, stream)
		},
	}}
	return &desc
}

// kvMethod describes a unary method. serve also gets the request's encoding, if
// that can go into the log as it is.
func kvMethod[R any, P interface {
	*R
	proto.Message
}](name string, serve func(s kvService, ctx context.Context, request P, encoded []byte) (any, error)) grpc.MethodDesc {
	info := &grpc.UnaryServerInfo{FullMethod: "/" + pb.KV_ServiceDesc.ServiceName + "/" + name}
	return grpc.MethodDesc{
		MethodName: name,
		Handler: func(service any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) {
			in := &reply.Received{Request: P(new(R))}
			if err := decode(in); err != nil {
				return nil, err
			}
			return intercept(ctx, in.Request, info, func(ctx context.Context, r any) (any, error) {
				return serve(service.(kvService), ctx, r.(P), in.Encoded)
			})
		},
	}
}

func (s kvService) put(ctx context.Context, r *pb.PutRequest, encoded []byte) (any, error) {
	if err := validatePut(r); err != nil {
		return nil, err
	}
	ctx, err := s.WithRequestedTTL(ctx)
	if err != nil {
		return nil, err
	}
	result, err := s.ProposeEncoded(ctx, wire.Put, r, encoded)
	if err != nil {
		return nil, err
	}
	response := result.Response.(*pb.PutResponse)
	if response.PrevKv == nil {
		var header [reply.EnvelopeBytes]byte
		return reply.NewMessage(0).Finish(reply.AppendHeader(header[:0], s.node.Status(), result.Revision), nil), nil
	}
	response.Header = s.Header(result.Revision)
	return response, nil
}

func (s kvService) deleteRange(ctx context.Context, r *pb.DeleteRangeRequest, _ []byte) (any, error) {
	if err := validateDelete(r); err != nil {
		return nil, err
	}
	return s.Delete(ctx, r)
}

func (s kvService) txn(ctx context.Context, r *pb.TxnRequest, encoded []byte) (any, error) {
	if err := validateTxn(r, s.opts.MaxTxnOps); err != nil {
		return nil, err
	}
	ctx, err := s.WithRequestedTTL(ctx)
	if err != nil {
		return nil, err
	}
	if !mvcc.ReadOnly(r) {
		return s.writeTxn(ctx, r, encoded)
	}
	// As in etcd, a transaction is serializable if all its operations are, even
	// when it has none.
	linearizable := func(op *pb.RequestOp) bool { return !op.GetRequestRange().GetSerializable() }
	serializable := !slices.ContainsFunc(r.Success, linearizable) && !slices.ContainsFunc(r.Failure, linearizable)
	return s.budgetedRead(ctx, serializable, func(view *state.View, credit *credit) (*reply.Message, error) {
		if err := view.Auth.CheckTxn(backend.Caller(ctx), r, nil); err != nil {
			return nil, err
		}
		size, err := view.KV.TxnBytes(r)
		if err != nil {
			return nil, err
		}
		if err := credit.cover(size); err != nil {
			return nil, err
		}
		response, err := view.KV.Txn(r)
		if err != nil {
			return nil, err
		}
		return encodeTxn(response)
	})
}

// writeTxn replicates a transaction. Once applied it cannot be refused, so one
// that also reads a lot first borrows what this member's view suggests.
func (s kvService) writeTxn(ctx context.Context, r *pb.TxnRequest, encoded []byte) (any, error) {
	size := txnRangeBytes(s.node.View().KV, r)
	if size <= freeBytes {
		return s.Commit(ctx, r, encoded)
	}
	l, err := s.readBytes.Borrow(ctx, size, s.node.RequestTimeout())
	if err != nil {
		return nil, err
	}
	response, err := s.Commit(ctx, r, encoded)
	if err != nil {
		l.Repay()
		return nil, err
	}
	header := reply.AppendHeader(nil, s.node.Status(), response.Header.Revision)
	m, err := encodeTxn(response)
	return m.Finish(header, l), err
}

// encodeTxn encodes all of a response but its header, which it drops.
func encodeTxn(response *pb.TxnResponse) (*reply.Message, error) {
	response.Header = nil
	encoded, err := proto.Marshal(response)
	m := reply.NewMessage(len(encoded))
	m.Raw(encoded)
	return m, err
}

func (s kvService) compact(ctx context.Context, r *pb.CompactionRequest, _ []byte) (any, error) {
	if _, err := s.Propose(ctx, wire.Compact, r); err != nil {
		return nil, err
	}
	view, err := s.AwaitView(ctx, func(v *state.View) bool { return !r.Physical || v.KV.Swept() >= r.Revision })
	if err != nil {
		return nil, err
	}
	return &pb.CompactionResponse{Header: s.Header(view.KV.Revision())}, nil
}
