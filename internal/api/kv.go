package api

import (
	"context"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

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
		encodingMethod("Range", kvService.read),
		encodingMethod("Put", kvService.put),
		encodingMethod("DeleteRange", kvService.deleteRange),
		encodingMethod("Txn", kvService.txn),
		encodingMethod("Compact", kvService.compact),
	}
	desc.Streams = []grpc.StreamDesc{{
		StreamName:    "RangeStream",
		ServerStreams: true,
		Handler: func(service any, stream grpc.ServerStream) error {
			r := new(pb.RangeRequest)
			if err := stream.RecvMsg(r); err != nil {
				return err
			}
			return service.(kvService).readStream(r, stream.(*call))
		},
	}}
	return &desc
}

func (s kvService) put(ctx context.Context, r *pb.PutRequest, encoded []byte) (*reply.Message, error) {
	if err := validatePut(r); err != nil {
		return nil, err
	}
	ctx, err := s.WithRequestedTTL(ctx)
	if err != nil {
		return nil, err
	}
	if err := callOf(ctx).reserve(putBytes(s.node.View().KV, r)); err != nil {
		return nil, err
	}
	result, err := s.ProposeEncoded(ctx, wire.Put, r, encoded)
	if err != nil {
		return nil, err
	}
	response := result.Response.(*pb.PutResponse)
	if response.PrevKv == nil {
		m := reply.NewMessage(0)
		m.Header(s.node.Status(), result.Revision)
		return m, nil
	}
	response.Header = s.Header(result.Revision)
	return reply.Encode(response)
}

func (s kvService) deleteRange(ctx context.Context, r *pb.DeleteRangeRequest, _ []byte) (*reply.Message, error) {
	if err := validateDelete(r); err != nil {
		return nil, err
	}
	if err := callOf(ctx).reserve(deleteBytes(s.node.View().KV, r)); err != nil {
		return nil, err
	}
	response, err := s.Delete(ctx, r)
	if err != nil {
		return nil, err
	}
	return reply.Encode(response)
}

func (s kvService) txn(ctx context.Context, r *pb.TxnRequest, encoded []byte) (*reply.Message, error) {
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
	return s.answerOrPass(ctx, r, serializable, func(view *state.View, c *call) (*reply.Message, error) {
		if err := view.Auth.CheckTxn(c.caller, r, nil); err != nil {
			return nil, err
		}
		if err := reserveTxn(c, view.KV, r); err != nil {
			return nil, err
		}
		response, err := view.KV.Txn(r)
		if err != nil {
			return nil, err
		}
		response.Header = nil // answerRead adds it.
		return reply.Encode(response)
	})
}

// reserveTxn makes room for a transaction that only reads. The estimate covers
// its sorting and both its branches, so the exact size has the last word on
// whether the response is too large.
func reserveTxn(c *call, view *mvcc.View, r *pb.TxnRequest) error {
	if err := c.tryReserve(min(txnBytes(view, r), c.largestResponse())); err != nil {
		return err
	}
	size, err := view.TxnBytes(r)
	if err != nil {
		return err
	}
	return c.tryReserve(size)
}

// writeTxn replicates a transaction. Once applied it cannot be refused, so it
// first makes room for what this member's view suggests that it will return.
func (s kvService) writeTxn(ctx context.Context, r *pb.TxnRequest, encoded []byte) (*reply.Message, error) {
	if err := callOf(ctx).reserve(txnBytes(s.node.View().KV, r)); err != nil {
		return nil, err
	}
	response, err := s.Commit(ctx, r, encoded)
	if err != nil {
		return nil, err
	}
	return reply.Encode(response)
}

func (s kvService) compact(ctx context.Context, r *pb.CompactionRequest, _ []byte) (*reply.Message, error) {
	if _, err := s.Propose(ctx, wire.Compact, r); err != nil {
		return nil, err
	}
	view, err := s.AwaitView(ctx, func(v *state.View) bool { return !r.Physical || v.KV.Swept() >= r.Revision })
	if err != nil {
		return nil, err
	}
	return reply.Encode(&pb.CompactionResponse{Header: s.Header(view.KV.Revision())})
}
