package mvcc

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// ErrTooWide refuses a write that, however short, would rewrite, delete or
// return more than Request.MaxBytes. The size is judged from the live keys
// alone, so that every member refuses alike whether or not it has to answer.
var ErrTooWide = status.Error(codes.ResourceExhausted, "tenure: the request reaches too much data at once; split it into smaller ranges")

// touchBytes is what each key that a request reaches costs beyond its content.
const touchBytes = 128

// spend takes the cost of one key out of the request's allowance.
func (in *Request) spend(bytes int) error {
	in.MaxBytes -= int64(bytes + touchBytes)
	if in.MaxBytes < 0 {
		return ErrTooWide
	}
	return nil
}

func (w *Writer) checkStep(in *Request, s *step) (err error) {
	switch read, put, del := s.op.GetRequestRange(), s.op.GetRequestPut(), s.op.GetRequestDeleteRange(); {
	case read != nil:
		return w.checkRead(in, read)
	case put != nil:
		s.put, err = w.checkPut(in, put)
		return err
	case del != nil:
		return w.checkDelete(in, del)
	}
	return rpctypes.ErrGRPCKeyNotFound // etcd's refusal of an empty operation
}

func (w *Writer) checkRead(in *Request, r *pb.RangeRequest) error {
	if err := w.now.checkRange(r); err != nil || r.CountOnly {
		return err
	}
	low, high := newSpan(r.Key, r.RangeEnd).within(&w.now.live)
	if r.Limit > 0 && r.Limit < int64(high-low) {
		high = low + int(r.Limit)
	}
	return w.spendOn(in, low, high, !r.KeysOnly)
}

func (w *Writer) checkDelete(in *Request, r *pb.DeleteRangeRequest) error {
	if len(r.Key) == 0 {
		return rpctypes.ErrGRPCEmptyKey
	}
	low, high := newSpan(r.Key, r.RangeEnd).within(&w.now.live)
	return w.spendOn(in, low, high, r.PrevKv)
}

func (w *Writer) spendOn(in *Request, low, high int, values bool) error {
	for r := range w.now.live.Slice(low, high) {
		bytes := 2 * len(r.Key())
		if values {
			bytes += r.wholeSize()
		}
		if err := in.spend(bytes); err != nil {
			return err
		}
	}
	return nil
}

// checkPut returns the request with the value or lease that it ignores filled in.
func (w *Writer) checkPut(in *Request, r *pb.PutRequest) (*pb.PutRequest, error) {
	if len(r.Key) == 0 {
		return nil, rpctypes.ErrGRPCEmptyKey
	}
	if r.Lease != 0 {
		if err := in.CheckLease(r.Lease); err != nil {
			return nil, err
		}
	}
	if !r.IgnoreValue && !r.IgnoreLease && !r.PrevKv {
		return r, nil
	}
	current, ok := w.now.live.Get(r.Key)
	if ok {
		if err := in.spend(current.wholeSize()); err != nil {
			return nil, err
		}
	}
	switch {
	case !r.IgnoreValue && !r.IgnoreLease:
		return r, nil
	case !ok:
		return nil, rpctypes.ErrGRPCKeyNotFound
	}
	filled := &pb.PutRequest{Key: r.Key, Value: r.Value, Lease: r.Lease, PrevKv: r.PrevKv}
	if r.IgnoreLease {
		filled.Lease = current.fields().lease
	}
	values := w.now.loader()
	if r.IgnoreValue {
		filled.Value = values.whole(current).fields().value
	}
	return filled, w.fail(values.close())
}
