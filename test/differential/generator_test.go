package differential

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// awkwardKeys prefix one another and hold the bytes that key encodings get wrong.
func awkwardKeys() [][]byte {
	return bytes.Split([]byte("\x00|a|a\x00|a\x00\x00|a\x00\x01|a\x01|a/|a/b|a\xff|b|\xff|\xff\xff"), []byte("|"))
}

func numberedKeys(count int) [][]byte {
	keys := awkwardKeys()
	for i := range count {
		keys = append(keys, fmt.Appendf(nil, "a/%d", i))
	}
	return keys
}

// generator makes requests that are mostly valid and often collide.
type generator struct {
	*rand.Rand
	p    *pair
	keys [][]byte
}

func (g *generator) oneIn(n int) bool { return g.IntN(n) == 0 }

func pick[T any](g *generator, choices ...T) T { return choices[g.IntN(len(choices))] }

// sometimes returns value one time in n, and otherwise zero.
func sometimes[T any](g *generator, n int, value T) (zero T) {
	if g.oneIn(n) {
		return value
	}
	return zero
}

func (g *generator) key() []byte {
	if g.oneIn(150) {
		return nil
	}
	return pick(g, g.keys...)
}

// span returns a single key, a range that may be empty or inverted, or all keys from one on.
func (g *generator) span() (key, end []byte) {
	key = g.key()
	return key, pick(g, nil, nil, g.key(), g.key(), append(bytes.Clone(key), 0xff), []byte{0})
}

func (g *generator) value() []byte {
	if g.oneIn(12) {
		return bytes.Repeat([]byte{byte(g.Uint32())}, g.IntN(40_000))
	}
	return []byte(pick(g, "", "x", "y", "xy", "\x00", fmt.Sprint(g.Uint32())))
}

func (g *generator) lease() int64 { return pick[int64](g, 1, 2, 3, 1<<62, -7) }

// revision favours the edges of the retained history.
func (g *generator) revision() int64 {
	first, last := g.p.compacted, g.p.revision
	if g.oneIn(3) {
		return pick(g, -1, 0, 1, first-1, first, first+1, last-1, last, last+1)
	}
	return first + g.Int64N(last-first+1)
}

func (g *generator) rangeRequest() *pb.RangeRequest {
	r := g.streamRequest()
	if g.oneIn(3) {
		r.SortOrder = pb.RangeRequest_SortOrder(g.IntN(3) + sometimes(g, 40, 3))
		r.SortTarget = pb.RangeRequest_SortTarget(g.IntN(5) + sometimes(g, 40, 5))
	}
	for _, filter := range []*int64{&r.MinModRevision, &r.MaxModRevision, &r.MinCreateRevision, &r.MaxCreateRevision} {
		*filter = sometimes(g, 12, g.revision())
	}
	return r
}

// streamRequest uses only the options that RangeStream supports.
func (g *generator) streamRequest() *pb.RangeRequest {
	r := &pb.RangeRequest{
		Revision:     sometimes(g, 2, g.revision()),
		Limit:        sometimes(g, 2, pick[int64](g, 1, 2, 3, 10, 11, 50, 1<<63-1)),
		KeysOnly:     g.oneIn(5),
		CountOnly:    g.oneIn(8),
		Serializable: g.oneIn(5),
	}
	r.Key, r.RangeEnd = g.span()
	return r
}

func (g *generator) putRequest() *pb.PutRequest {
	r := &pb.PutRequest{Key: g.key(), PrevKv: g.oneIn(3), IgnoreValue: g.oneIn(15), IgnoreLease: g.oneIn(15)}
	if !r.IgnoreValue || g.oneIn(10) {
		r.Value = g.value()
	}
	if !r.IgnoreLease || g.oneIn(10) {
		r.Lease = sometimes(g, 4, g.lease())
	}
	return r
}

func (g *generator) deleteRequest() *pb.DeleteRangeRequest {
	r := &pb.DeleteRangeRequest{Key: g.key(), PrevKv: g.oneIn(2)}
	if g.oneIn(len(g.keys) / 4) {
		r.Key, r.RangeEnd = g.span()
	}
	return r
}

func (g *generator) comparison() *pb.Compare {
	c := &pb.Compare{Key: g.key(), Result: pb.Compare_CompareResult(g.IntN(4)), Target: pb.Compare_CompareTarget(g.IntN(5))}
	if g.oneIn(4) {
		c.Key, c.RangeEnd = g.span()
	}
	operand := c.Target
	if g.oneIn(20) {
		operand = pb.Compare_CompareTarget(g.IntN(6)) // of the wrong kind, or missing
	}
	switch operand {
	case pb.Compare_VERSION:
		c.TargetUnion = &pb.Compare_Version{Version: g.Int64N(4)}
	case pb.Compare_CREATE:
		c.TargetUnion = &pb.Compare_CreateRevision{CreateRevision: sometimes(g, 2, g.revision())}
	case pb.Compare_MOD:
		c.TargetUnion = &pb.Compare_ModRevision{ModRevision: g.revision()}
	case pb.Compare_VALUE:
		c.TargetUnion = &pb.Compare_Value{Value: g.value()}
	case pb.Compare_LEASE:
		c.TargetUnion = &pb.Compare_Lease{Lease: sometimes(g, 2, g.lease())}
	}
	return c
}

func (g *generator) txnRequest() *pb.TxnRequest {
	for {
		if txn := g.txn(2, g.oneIn(5)); !escapesDuplicateCheck(txn.Success) && !escapesDuplicateCheck(txn.Failure) {
			return txn
		}
	}
}

func (g *generator) txn(depth int, readOnly bool) *pb.TxnRequest {
	txn := &pb.TxnRequest{}
	for range g.IntN(3) {
		txn.Compare = append(txn.Compare, g.comparison())
	}
	for _, branch := range []*[]*pb.RequestOp{&txn.Success, &txn.Failure} {
		for range g.IntN(4) {
			*branch = append(*branch, g.op(depth, readOnly))
		}
	}
	return txn
}

func (g *generator) op(depth int, readOnly bool) *pb.RequestOp {
	switch n := g.IntN(200); {
	case n == 0:
		return &pb.RequestOp{}
	case n < 30 && depth > 0:
		return txnOp(g.txn(depth-1, readOnly))
	case n < 90 || readOnly:
		return &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: g.rangeRequest()}}
	case n < 165:
		return putOp(g.putRequest())
	}
	return deleteOp(g.deleteRequest())
}

func txnOp(r *pb.TxnRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: r}}
}

func putOp(r *pb.PutRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: r}}
}

func deleteOp(r *pb.DeleteRangeRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: r}}
}

// escapesDuplicateCheck reports whether a branch holds a put and a delete of one
// key that etcd overlooks, to its cost.
func escapesDuplicateCheck(ops []*pb.RequestOp) bool {
	for i, first := range ops {
		if txn := first.GetRequestTxn(); escapesDuplicateCheck(txn.GetSuccess()) || escapesDuplicateCheck(txn.GetFailure()) {
			return true
		}
		for _, second := range ops[i+1:] {
			bothNested := first.GetRequestTxn() != nil && second.GetRequestTxn() != nil
			for _, a := range leaves(first) {
				if slices.ContainsFunc(leaves(second), func(b *pb.RequestOp) bool {
					return bothNested && putThenBoundedDelete(a, b) || deleteThenKeep(a, b)
				}) {
					return true
				}
			}
		}
	}
	return false
}

// putThenBoundedDelete is what Tenure refuses and, between nested transactions, etcd runs.
func putThenBoundedDelete(a, b *pb.RequestOp) bool {
	put, del := a.GetRequestPut(), b.GetRequestDeleteRange()
	return put != nil && deletes(del, put.Key) && string(del.RangeEnd) != "\x00"
}

// deleteThenKeep asks for the value or lease of a key just deleted, which crashes etcd.
func deleteThenKeep(a, b *pb.RequestOp) bool {
	del, put := a.GetRequestDeleteRange(), b.GetRequestPut()
	return (put.GetIgnoreValue() || put.GetIgnoreLease()) && deletes(del, put.Key)
}

func leaves(op *pb.RequestOp) (all []*pb.RequestOp) {
	txn := op.GetRequestTxn()
	if txn == nil {
		return []*pb.RequestOp{op}
	}
	for _, child := range slices.Concat(txn.Success, txn.Failure) {
		all = append(all, leaves(child)...)
	}
	return all
}

func deletes(del *pb.DeleteRangeRequest, key []byte) bool {
	if len(del.GetRangeEnd()) == 0 {
		return del != nil && bytes.Equal(del.Key, key)
	}
	return bytes.Compare(del.Key, key) <= 0 && (string(del.RangeEnd) == "\x00" || bytes.Compare(key, del.RangeEnd) < 0)
}

func (g *generator) watchRequest() *pb.WatchCreateRequest {
	r := &pb.WatchCreateRequest{
		StartRevision: sometimes(g, 2, g.revision()+sometimes[int64](g, 6, 3)),
		WatchId:       sometimes(g, 3, 1+g.Int64N(12)),
		Fragment:      g.oneIn(4),
		Filters:       sometimes(g, 4, []pb.WatchCreateRequest_FilterType{pick(g, pb.WatchCreateRequest_NOPUT, pb.WatchCreateRequest_NODELETE)}),
	}
	r.Key, r.RangeEnd = g.span()
	// At the compacted revision itself etcd silently leaves prev_kv out.
	r.PrevKv = g.oneIn(2) && (r.StartRevision == 0 || r.StartRevision != g.p.compacted)
	return r
}
