package api

import (
	"context"
	"errors"
	"math"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/tenure-db/tenure/internal/api/backend"
	"github.com/tenure-db/tenure/internal/api/reply"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/mvcc"
)

const (
	// freeBytes is the largest response that needs no loan. gRPC lets each
	// stream queue about this much in any case.
	freeBytes = 64 << 10
	// chunkBytes is how much of a range is loaded, or streamed, at a time.
	chunkBytes = 1 << 20
	// maxResponseBytes leaves a response's framing room within gRPC's 2 GiB.
	maxResponseBytes = math.MaxInt32 - 128<<20
)

// Fields of RangeResponse and RangeStreamResponse.
const (
	rangeKVs    = 2
	rangeMore   = 3
	rangeCount  = 4
	streamChunk = 1
)

var (
	errResponseTooLarge = status.Error(codes.ResourceExhausted, "etcdserver: response is too large for one message; set a limit or use RangeStream")
	errStateReplaced    = status.Error(codes.Unavailable, "etcdserver: the member's state was replaced during the read")
	errNoCredit         = errors.New("the read needs a loan")
)

// credit is what one read has borrowed, and what it has found that it needs.
type credit struct {
	budget          *reply.Budget
	loan            *reply.Loan
	covered, needed int64
}

// cover returns an error unless a response of the given size may be built.
func (c *credit) cover(size int64) error {
	switch {
	case size > maxResponseBytes:
		return errResponseTooLarge
	case size > freeBytes && size > c.covered:
		c.loan.Repay()
		if c.loan = c.budget.TryBorrow(size); c.loan == nil {
			c.needed = size
			return errNoCredit
		}
		c.covered = size
	}
	return nil
}

// budgetedRead answers a read within the read budget. build makes the response
// but for its header, and asks the credit to cover its size first. A read that
// must wait for a loan holds nothing meanwhile, and is built from a newer view.
func (a *API) budgetedRead(ctx context.Context, serializable bool, build func(*state.View, *credit) (*reply.Message, error)) (*reply.Message, error) {
	view, err := a.View(ctx, serializable)
	c := credit{budget: a.readBytes}
	for err == nil {
		var m *reply.Message
		m, err = build(view, &c)
		switch {
		case err == nil:
			var header [reply.EnvelopeBytes]byte
			return m.Finish(reply.AppendHeader(header[:0], a.node.Status(), view.KV.Revision()), c.loan), nil
		case errors.Is(err, errNoCredit):
			c.covered = c.needed + c.needed/8 // The range may grow during the wait.
			c.loan, err = a.readBytes.Borrow(ctx, c.covered, a.node.RequestTimeout())
			view = a.node.View()
		case errors.Is(err, mvcc.ErrStale):
			view, err = a.ViewAfter(ctx, view)
		}
	}
	c.loan.Repay()
	return nil, err
}

func (s kvService) read(ctx context.Context, r *pb.RangeRequest, _ []byte) (any, error) {
	if err := validateRange(r); err != nil {
		return nil, err
	}
	return s.budgetedRead(ctx, r.Serializable, func(view *state.View, credit *credit) (*reply.Message, error) {
		if err := view.Auth.CheckRange(backend.Caller(ctx), r.Key, r.RangeEnd); err != nil {
			return nil, err
		}
		if err := credit.cover(sortingBytes(view.KV, r)); err != nil {
			return nil, err
		}
		selection, err := view.KV.Select(r)
		if err != nil {
			return nil, err
		}
		size := selection.Bytes() + 4*int64(selection.Len())
		if err := credit.cover(size); err != nil {
			return nil, err
		}
		m := reply.NewMessage(int(size))
		for selection.Len() > 0 && ctx.Err() == nil {
			kvs, err := selection.Next(chunkBytes)
			if err != nil {
				return nil, err
			}
			for _, kv := range kvs {
				m.Bytes(rangeKVs, kv)
			}
		}
		m.Flag(rangeMore, selection.More)
		m.Varint(rangeCount, selection.Count)
		return m, ctx.Err()
	})
}

// readStream sends a range in chunks, all from one view. The last carries the
// header, the count and more.
func (s kvService) readStream(r *pb.RangeRequest, stream grpc.ServerStream) error {
	if err := validateRangeStream(r); err != nil {
		return err
	}
	ctx := stream.Context()
	view, err := s.View(ctx, r.Serializable)
	if err != nil {
		return err
	}
	r.SortTarget = pb.RangeRequest_KEY // etcd streams in key order when no order is given.
	if err := view.Auth.CheckRange(backend.Caller(ctx), r.Key, r.RangeEnd); err != nil {
		return err
	}
	selection, err := view.KV.Select(r)
	if err == nil {
		size := min(selection.Bytes(), chunkBytes)
		for last := false; err == nil && !last; {
			last, err = s.sendChunk(stream, selection, size, view.KV.Revision())
		}
	}
	if !errors.Is(err, mvcc.ErrStale) {
		return err
	}
	revision := view.KV.Revision()
	if r.Revision > 0 {
		revision = r.Revision
	}
	if s.node.View().KV.Compacted() > revision {
		return rpctypes.ErrGRPCCompacted
	}
	return errStateReplaced
}

// sendChunk sends the next part of a selection. It waits until gRPC has written
// any but the last, so that a stalled client holds one chunk.
func (s kvService) sendChunk(stream grpc.ServerStream, selection *mvcc.Selection, loanBytes, revision int64) (last bool, err error) {
	ctx := stream.Context()
	var l *reply.Loan
	if loanBytes > freeBytes {
		if l, err = s.readBytes.Borrow(ctx, loanBytes, s.node.RequestTimeout()); err != nil {
			return false, err
		}
	}
	kvs, err := selection.Next(chunkBytes)
	if err != nil {
		l.Repay()
		return false, err
	}
	var tail []byte
	if last = selection.Len() == 0; last {
		tail = reply.AppendHeader(nil, s.node.Status(), revision)
		tail = reply.AppendVarint(tail, rangeCount, uint64(selection.Count))
	}
	tail = reply.AppendVarint(tail, rangeMore, protowire.EncodeBool(last && selection.More))
	size := len(tail)
	for _, kv := range kvs {
		size += reply.FieldBytes(len(kv))
	}
	m := reply.NewMessage(size)
	m.Open(streamChunk, size)
	for _, kv := range kvs {
		m.Bytes(rangeKVs, kv)
	}
	if err := stream.SendMsg(m.Finish(tail, l)); err != nil || last {
		return last, err
	}
	defer l.Repay()
	return false, l.AwaitRepaid(ctx)
}
