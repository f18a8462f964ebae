package mvcc

import (
	"bytes"
	"math/rand/v2"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// requests makes random requests over a few keys that prefix one another and
// hold the bytes that key rows escape.
type requests struct {
	*rand.Rand
	model *model
}

func (g requests) oneIn(n int) bool { return g.IntN(n) == 0 }

func (g requests) key() []byte {
	key := make([]byte, 1+g.IntN(3))
	for i := range key {
		key[i] = "\x00\x01\xff"[g.IntN(3)]
	}
	if g.oneIn(20) {
		key = bytes.Repeat(key[:1], 200)
	}
	return key
}

func (g requests) span() (key, end []byte) {
	switch g.IntN(4) {
	case 0:
		return []byte{0}, []byte{0}
	case 1:
		return g.key(), g.key()
	}
	return g.key(), nil
}

func (g requests) value() []byte { return bytes.Repeat([]byte{byte(g.IntN(2))}, g.IntN(3)*70) }

// revision is sometimes just too old or too new.
func (g requests) revision() int64 {
	oldest := max(g.model.compacted-1, 0)
	return oldest + g.Int64N(g.model.revision+2-oldest)
}

func (g requests) read() *pb.RangeRequest {
	r := &pb.RangeRequest{Limit: g.Int64N(4), KeysOnly: g.oneIn(5), CountOnly: g.oneIn(10)}
	r.Key, r.RangeEnd = g.span()
	if !g.oneIn(3) {
		r.Revision = g.revision()
	}
	if g.oneIn(3) {
		r.SortOrder, r.SortTarget = pb.RangeRequest_SortOrder(g.IntN(3)), pb.RangeRequest_SortTarget(g.IntN(5))
	}
	if g.oneIn(5) {
		r.MinModRevision, r.MaxCreateRevision = g.revision()/2, g.revision()
	}
	return r
}

func (g requests) put() *pb.PutRequest {
	r := &pb.PutRequest{Key: g.key(), Value: g.value(), Lease: g.Int64N(3) - 1, PrevKv: g.oneIn(2), IgnoreValue: g.oneIn(20), IgnoreLease: g.oneIn(20)}
	if g.oneIn(40) {
		r.Lease = missingLease
	}
	return r
}

func (g requests) delete() *pb.DeleteRangeRequest {
	r := &pb.DeleteRangeRequest{Key: g.key(), PrevKv: g.oneIn(2)}
	if g.oneIn(4) {
		r.Key, r.RangeEnd = g.span()
	}
	return r
}

func (g requests) compare() *pb.Compare {
	c := []*pb.Compare{
		{Target: pb.Compare_VALUE, TargetUnion: &pb.Compare_Value{Value: g.value()}},
		{Target: pb.Compare_VERSION, TargetUnion: &pb.Compare_Version{Version: g.Int64N(3)}},
		{Target: pb.Compare_CREATE, TargetUnion: &pb.Compare_CreateRevision{CreateRevision: g.revision()}},
		{Target: pb.Compare_MOD, TargetUnion: &pb.Compare_ModRevision{ModRevision: g.revision()}},
		{Target: pb.Compare_LEASE, TargetUnion: &pb.Compare_Lease{Lease: g.Int64N(2)}},
	}[g.IntN(5)]
	c.Result = pb.Compare_CompareResult(g.IntN(4))
	c.Key, c.RangeEnd = g.span()
	return c
}

// txn does not avoid changing a key twice.
func (g requests) txn(depth int, writes bool) *pb.TxnRequest {
	r := &pb.TxnRequest{Success: g.ops(depth, writes), Failure: g.ops(depth, writes)}
	for range g.IntN(3) {
		r.Compare = append(r.Compare, g.compare())
	}
	return r
}

func (g requests) ops(depth int, writes bool) (ops []*pb.RequestOp) {
	for range g.IntN(6) {
		op := &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: g.read()}}
		switch kind := g.IntN(8); {
		case kind == 0 && depth > 0:
			op.Request = &pb.RequestOp_RequestTxn{RequestTxn: g.txn(depth-1, writes)}
		case kind == 1 && writes:
			op = deleteOp(g.delete())
		case kind > 3 && writes:
			op = putOp(g.put())
		}
		ops = append(ops, op)
	}
	return ops
}

func putOp(r *pb.PutRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: r}}
}

func deleteOp(r *pb.DeleteRangeRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: r}}
}
