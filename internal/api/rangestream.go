package api

import (
	"cmp"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/tenure-db/tenure/internal/api/reply"
	"github.com/tenure-db/tenure/internal/share"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/mvcc"
)

// streamChunk is the field of RangeStreamResponse.
const streamChunk = 1

var errStateReplaced = status.Error(codes.Unavailable, "etcdserver: the member's state was replaced during the read")

// rangeStream is one RangeStream call. It sends a range in chunks, all of one
// revision. The last carries the header, the count and more.
type rangeStream struct {
	*call
	query *pb.RangeRequest
	// selection is suspended whenever the stream waits. An old view keeps alive
	// all that has been overwritten since, which no budget counts. A sorted
	// selection cannot let go of its keys, and so is reserved whole.
	selection            *mvcc.Selection
	revision, chunkBytes int64
}

func (s kvService) readStream(r *pb.RangeRequest, c *call) error {
	if err := validateRangeStream(r); err != nil {
		return err
	}
	stream := &rangeStream{call: c, query: r}
	if err := s.readWithin(c, r.Serializable, stream.begin); err != nil {
		return err
	}
	var err error
	for last := false; err == nil && !last; {
		last, err = stream.sendChunk()
	}
	if !errors.Is(err, mvcc.ErrStale) {
		return err
	}
	if s.node.View().KV.Compacted() > cmp.Or(max(r.Revision, 0), stream.revision) {
		return rpctypes.ErrGRPCCompacted
	}
	return errStateReplaced
}

func (s *rangeStream) begin(view *state.View) error {
	r := s.query
	if err := view.Auth.CheckRange(s.caller, r.Key, r.RangeEnd); err != nil {
		return err
	}
	if err := s.tryReserve(sortingBytes(view.KV, r)); err != nil {
		return err
	}
	selection, err := view.KV.Select(r)
	if err != nil {
		return err
	}
	size := selection.Bytes()
	if !inKeyOrder(r) {
		if err := s.tryReserve(size + int64(selection.Len())*sortBytesPerKey); err != nil {
			return err
		}
	}
	selection.Suspend()
	s.selection = selection
	s.revision = view.KV.Revision()
	s.chunkBytes = min(size, chunkBytes)
	return nil
}

// sendChunk waits until the client has taken any chunk but the last, so that a
// stalled client holds one.
func (s *rangeStream) sendChunk() (last bool, err error) {
	budget := s.api.budgets.reads
	if s.chunkBytes <= smallReadBytes {
		budget = s.api.budgets.calls
	}
	loan := budget.NewLoan(s.client)
	if inKeyOrder(s.query) {
		err = loan.Cover(&s.ctx, s.chunkBytes+includedBytes)
	}
	var m *reply.Message
	if err == nil {
		m, last, err = s.nextChunk()
	}
	if err != nil {
		loan.Repay()
		return false, err
	}
	loan.Set(int64(m.Len()) + includedBytes)
	if err := s.send(m, share.Loans{loan}); err != nil || last {
		return last, err
	}
	return false, loan.AwaitRepaid(&s.ctx)
}

func (s *rangeStream) nextChunk() (m *reply.Message, last bool, err error) {
	s.selection.Resume(s.api.node.View().KV)
	kvs, err := s.selection.Next(chunkBytes)
	if err != nil {
		return nil, false, err
	}
	last = s.selection.Len() == 0
	var tail []byte
	if last {
		tail = reply.AppendHeader(nil, s.api.node.Status(), s.revision)
		tail = reply.AppendVarint(tail, rangeCount, uint64(s.selection.Count))
		tail = reply.AppendVarint(tail, rangeMore, protowire.EncodeBool(s.selection.More))
	} else {
		s.selection.Suspend()
	}
	size := len(tail)
	for _, kv := range kvs {
		size += reply.FieldBytes(len(kv))
	}
	m = reply.NewMessage(size)
	m.Open(streamChunk, size)
	for _, kv := range kvs {
		m.Bytes(rangeKVs, kv)
	}
	m.Raw(tail)
	return m, last, nil
}
