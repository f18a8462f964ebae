package mvcc

import (
	"bytes"
	"cmp"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// A plan is the branch that a transaction takes, at every depth. All
// comparisons see the keys as they were before the transaction.
type plan struct {
	succeeded bool
	steps     []step
}

// A step is one operation of a plan.
type step struct {
	op     *pb.RequestOp
	nested *plan
	// put is the operation's put, with what it ignores filled in.
	put *pb.PutRequest
}

func (v *View) plan(r *pb.TxnRequest) (*plan, error) {
	p := &plan{succeeded: true}
	ops := r.GetSuccess()
	for _, c := range r.GetCompare() {
		holds, err := v.holds(c)
		if err != nil {
			return nil, err
		}
		if !holds {
			p.succeeded = false
			ops = r.GetFailure()
			break
		}
	}
	p.steps = make([]step, len(ops))
	for i, op := range ops {
		p.steps[i].op = op
		if nested := op.GetRequestTxn(); nested != nil {
			var err error
			p.steps[i].nested, err = v.plan(nested)
			if err != nil {
				return nil, err
			}
		}
	}
	return p, nil
}

// each visits the operations in the order in which they run, until one fails.
func (p *plan) each(visit func(*step) error) error {
	for i := range p.steps {
		var err error
		if s := &p.steps[i]; s.nested != nil {
			err = s.nested.each(visit)
		} else {
			err = visit(s)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// run gathers the response of each operation. It leaves the revision unset, as
// etcd does in a nested transaction.
func (p *plan) run(do func(*step) (*pb.ResponseOp, error)) (*pb.TxnResponse, error) {
	response := &pb.TxnResponse{Header: header(0), Succeeded: p.succeeded, Responses: make([]*pb.ResponseOp, len(p.steps))}
	for i := range p.steps {
		var err error
		if s := &p.steps[i]; s.nested != nil {
			var nested pb.ResponseOp_ResponseTxn
			nested.ResponseTxn, err = s.nested.run(do)
			response.Responses[i] = &pb.ResponseOp{Response: &nested}
		} else {
			response.Responses[i], err = do(s)
		}
		if err != nil {
			return nil, err
		}
	}
	return response, nil
}

// holds reports whether a comparison is true of every key in its range.
func (v *View) holds(c *pb.Compare) (bool, error) {
	byValue := c.GetTarget() == pb.Compare_VALUE
	low, high := newSpan(c.GetKey(), c.GetRangeEnd()).within(&v.live)
	if low == high {
		// A missing key has zeros, but no value, not even an empty one.
		return !byValue && satisfies(c, keyValue{}), nil
	}
	values := v.loader()
	for r := range v.live.Slice(low, high) {
		if byValue {
			r = values.whole(r)
		}
		if !satisfies(c, r.fields()) {
			return false, values.close()
		}
	}
	return true, values.close()
}

func satisfies(c *pb.Compare, kv keyValue) bool {
	var order int
	switch c.GetTarget() {
	case pb.Compare_VALUE:
		order = bytes.Compare(kv.value, c.GetValue())
	case pb.Compare_CREATE:
		order = cmp.Compare(kv.create, c.GetCreateRevision())
	case pb.Compare_MOD:
		order = cmp.Compare(kv.mod, c.GetModRevision())
	case pb.Compare_VERSION:
		order = cmp.Compare(kv.version, c.GetVersion())
	case pb.Compare_LEASE:
		order = cmp.Compare(kv.lease, c.GetLease())
	}
	switch c.GetResult() {
	case pb.Compare_EQUAL:
		return order == 0
	case pb.Compare_NOT_EQUAL:
		return order != 0
	case pb.Compare_GREATER:
		return order > 0
	case pb.Compare_LESS:
		return order < 0
	}
	return true
}

// checkRange is stricter than a Range on its own, as in etcd: a negative
// revision can count as compacted.
func (v *View) checkRange(r *pb.RangeRequest) error {
	if err := checkSort(r); err != nil || r.Revision == 0 {
		return err
	}
	return v.checkRevision(r.Revision)
}

// ReadOnly reports whether a transaction only reads, in every branch and at
// every depth.
func ReadOnly(r *pb.TxnRequest) bool {
	for _, ops := range [][]*pb.RequestOp{r.GetSuccess(), r.GetFailure()} {
		for _, op := range ops {
			if nested := op.GetRequestTxn(); op.GetRequestRange() == nil && (nested == nil || !ReadOnly(nested)) {
				return false
			}
		}
	}
	return true
}

var errNotReadOnly = errors.New("mvcc: a view cannot run a transaction that writes")

func (v *View) planReads(r *pb.TxnRequest) (*plan, error) {
	if !ReadOnly(r) {
		return nil, errNotReadOnly
	}
	p, err := v.plan(r)
	if err != nil {
		return nil, err
	}
	return p, p.each(func(s *step) error { return v.checkRange(s.op.GetRequestRange()) })
}

// Txn answers a transaction that is ReadOnly.
func (v *View) Txn(r *pb.TxnRequest) (*pb.TxnResponse, error) {
	p, err := v.planReads(r)
	if err != nil {
		return nil, err
	}
	response, err := p.run(func(s *step) (*pb.ResponseOp, error) {
		result, err := v.Range(s.op.GetRequestRange())
		return &pb.ResponseOp{Response: &pb.ResponseOp_ResponseRange{ResponseRange: result}}, err
	})
	if err != nil {
		return nil, err
	}
	response.Header.Revision = v.Revision()
	return response, nil
}

// TxnBytes returns the encoded size of the KeyValues in Txn's response, without
// building it.
func (v *View) TxnBytes(r *pb.TxnRequest) (int64, error) {
	p, err := v.planReads(r)
	if err != nil {
		return 0, err
	}
	var total int64
	err = p.each(func(s *step) error {
		selection, err := v.Select(s.op.GetRequestRange())
		if err == nil {
			total += selection.Bytes()
		}
		return err
	})
	return total, err
}
