package mvcc

import (
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// Request is the setting in which a write runs.
type Request struct {
	Batch store.Batch
	// CheckLease says why no key can be attached to a lease, if none can.
	CheckLease func(id int64) error
	// Answer says that somebody waits for the response. Without it the effects
	// and refusals are the same, but reads are skipped and the response is nil.
	Answer bool
	// MaxBytes is the most that the request may write and return. See ErrTooWide.
	MaxBytes int64
}

// Put sets a key, in a new revision.
func (w *Writer) Put(in Request, r *pb.PutRequest) (*pb.PutResponse, error) {
	r, err := w.checkPut(&in, r)
	if err != nil {
		return nil, err
	}
	defer w.endRevision()
	return w.runPut(in, r)
}

// DeleteRange deletes keys. It takes a revision only if there are any.
func (w *Writer) DeleteRange(in Request, r *pb.DeleteRangeRequest) (*pb.DeleteRangeResponse, error) {
	if err := w.checkDelete(&in, r); err != nil {
		return nil, err
	}
	defer w.endRevision()
	return w.runDelete(in, r)
}

// DeleteKeys deletes the given keys, which must be live and ascend, in one revision.
func (w *Writer) DeleteKeys(b store.Batch, keys [][]byte) {
	defer w.endRevision()
	w.counts.Deletes += int64(len(keys))
	if len(keys) <= w.bulkKeys {
		for _, key := range keys {
			w.delete(b, key)
		}
		return
	}
	doomed := make([]record, 0, len(keys))
	w.now.live.DeleteSorted(keys, func(r record) { doomed = append(doomed, r) })
	w.writeBulk(b, doomed)
}

// Txn runs a transaction in at most one revision. Every reason to refuse it is
// found before its first change. Its reads of past revisions are left Unread.
func (w *Writer) Txn(in Request, r *pb.TxnRequest) (*pb.TxnResponse, error) {
	p, err := w.now.plan(r)
	if err != nil {
		return nil, w.fail(err)
	}
	if err := p.each(func(s *step) error { return w.checkStep(&in, s) }); err != nil {
		return nil, err
	}
	defer w.endRevision()
	w.counts.Txns++
	if !in.Answer {
		return nil, p.each(func(s *step) error {
			_, err := w.runStep(in, s)
			return err
		})
	}
	response, err := p.run(func(s *step) (*pb.ResponseOp, error) { return w.runStep(in, s) })
	if err != nil {
		return nil, err
	}
	response.Header.Revision = w.Revision()
	return response, nil
}

func (w *Writer) runStep(in Request, s *step) (*pb.ResponseOp, error) {
	if s.put != nil {
		result, err := w.runPut(in, s.put)
		if result == nil {
			return nil, err
		}
		return &pb.ResponseOp{Response: &pb.ResponseOp_ResponsePut{ResponsePut: result}}, nil
	}
	if r := s.op.GetRequestDeleteRange(); r != nil {
		result, err := w.runDelete(in, r)
		if result == nil {
			return nil, err
		}
		return &pb.ResponseOp{Response: &pb.ResponseOp_ResponseDeleteRange{ResponseDeleteRange: result}}, nil
	}
	if !in.Answer {
		return nil, nil
	}
	result, err := w.runRange(s.op.GetRequestRange())
	return &pb.ResponseOp{Response: &pb.ResponseOp_ResponseRange{ResponseRange: result}}, w.fail(err)
}

func (w *Writer) runPut(in Request, r *pb.PutRequest) (*pb.PutResponse, error) {
	w.counts.Puts++
	w.counts.PutBytes += int64(len(r.Key) + len(r.Value))
	previous := w.put(in.Batch, r.Key, r.Value, r.Lease)
	if !in.Answer {
		return nil, nil
	}
	response := &pb.PutResponse{Header: header(w.Revision())}
	if r.PrevKv && previous != nil {
		kvs, err := w.keyValues([]record{previous})
		if err != nil {
			return nil, err
		}
		response.PrevKv = kvs[0]
	}
	return response, nil
}

func (w *Writer) runDelete(in Request, r *pb.DeleteRangeRequest) (*pb.DeleteRangeResponse, error) {
	w.counts.Deletes++
	low, high := newSpan(r.Key, r.RangeEnd).within(&w.now.live)
	doomed := slices.AppendSeq(make([]record, 0, high-low), w.now.live.Slice(low, high))
	if len(doomed) > w.bulkKeys {
		w.now.live.DeleteSlice(low, high)
		w.writeBulk(in.Batch, doomed)
	} else {
		w.pending = slices.Grow(w.pending, len(doomed))
		for _, d := range doomed {
			w.delete(in.Batch, d.Key())
		}
	}
	if !in.Answer {
		return nil, nil
	}
	response := &pb.DeleteRangeResponse{Header: header(w.Revision()), Deleted: int64(len(doomed))}
	if r.PrevKv {
		var err error
		response.PrevKvs, err = w.keyValues(doomed)
		if err != nil {
			return nil, err
		}
	}
	return response, nil
}

func (w *Writer) keyValues(records []record) ([]*mvccpb.KeyValue, error) {
	kvs := make([]*mvccpb.KeyValue, len(records))
	values := w.now.loader()
	for i, r := range records {
		kv := values.whole(r).fields()
		kvs[i] = kv.proto()
	}
	return kvs, w.fail(values.close())
}

// runRange reads in the middle of a batch, whose changes are in no View yet.
func (w *Writer) runRange(r *pb.RangeRequest) (*pb.RangeResponse, error) {
	if r.Revision > 0 && r.Revision < w.Revision() {
		return &pb.RangeResponse{Header: header(w.Revision()), Count: unreadCount}, nil
	}
	s := newSelection(r, w.now.loader())
	s.useTree(w.now.live)
	if err := s.narrow(r); err != nil {
		return nil, err
	}
	return s.response(w.Revision())
}
