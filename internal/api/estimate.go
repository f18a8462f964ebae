package api

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/tenure-db/tenure/internal/state/mvcc"
)

const (
	// sortBytesPerKey is about what sorting or filtering holds for each key.
	sortBytesPerKey = 48
	// decodedBytesPerKey is what each key adds to a response that is built as
	// protobuf structures before it is encoded.
	decodedBytesPerKey = 160
)

// Fields of TxnRequest and RequestOp.
const (
	txnCompare = 1
	opTxn      = 4
)

// inKeyOrder reports whether a range is a run of the index as it stands.
func inKeyOrder(r *pb.RangeRequest) bool {
	sorted := r.SortTarget != pb.RangeRequest_KEY || r.SortOrder == pb.RangeRequest_DESCEND
	return len(r.RangeEnd) == 0 || r.CountOnly || !sorted && !mvcc.HasFilter(r)
}

// sortingBytes estimates the memory that a range needs before the size of its
// response is known. Errors are left for the read itself to report.
func sortingBytes(view *mvcc.View, r *pb.RangeRequest) int64 {
	if inKeyOrder(r) {
		return 0
	}
	all, err := view.Select(&pb.RangeRequest{Key: r.Key, RangeEnd: r.RangeEnd, Revision: r.Revision})
	if err != nil {
		return 0
	}
	kept := all.Count
	if r.Limit > 0 {
		kept = min(kept, r.Limit)
	}
	if r.SortTarget != pb.RangeRequest_VALUE {
		return kept * sortBytesPerKey
	}
	// A sort with a limit holds a few thousand keys more than it keeps.
	held := min(all.Count, 2*kept+4096)
	return all.Bytes()/max(all.Count, 1)*held + kept*sortBytesPerKey
}

// decodedBytes estimates what the keys of a range take in a response that is
// built as protobuf structures. It leaves out sorting and filters, which is
// cheap and near enough.
func decodedBytes(view *mvcc.View, r *pb.RangeRequest) int64 {
	switch {
	case r.CountOnly:
		return 0
	case len(r.RangeEnd) == 0 && r.Revision == 0:
		return view.KeyBytes(r.Key)
	}
	revision := min(r.Revision, view.Revision()) // This member may lag.
	s, err := view.Select(&pb.RangeRequest{Key: r.Key, RangeEnd: r.RangeEnd, Revision: revision, Limit: r.Limit, KeysOnly: r.KeysOnly})
	if err != nil {
		return 0
	}
	return s.Bytes() + int64(s.Len())*decodedBytesPerKey
}

func putBytes(view *mvcc.View, r *pb.PutRequest) int64 {
	if !r.PrevKv {
		return 0
	}
	return view.KeyBytes(r.Key)
}

func deleteBytes(view *mvcc.View, r *pb.DeleteRangeRequest) int64 {
	if !r.PrevKv {
		return 0
	}
	return decodedBytes(view, &pb.RangeRequest{Key: r.Key, RangeEnd: r.RangeEnd})
}

// txnBytes estimates what a transaction returns, on the branches that return
// the most.
func txnBytes(view *mvcc.View, r *pb.TxnRequest) int64 {
	var most int64
	for _, branch := range branches(r) {
		var total int64
		for _, op := range branch {
			switch op := op.Request.(type) {
			case *pb.RequestOp_RequestRange:
				total += max(decodedBytes(view, op.RequestRange), sortingBytes(view, op.RequestRange))
			case *pb.RequestOp_RequestPut:
				total += putBytes(view, op.RequestPut)
			case *pb.RequestOp_RequestDeleteRange:
				total += deleteBytes(view, op.RequestDeleteRange)
			case *pb.RequestOp_RequestTxn:
				total += txnBytes(view, op.RequestTxn)
			}
		}
		most = max(most, total)
	}
	return most
}

// countOperations counts the comparisons and operations of an encoded
// transaction. Below some depth it assumes the shortest possible ones.
func countOperations(txn []byte, depthLeft int) int64 {
	if depthLeft == 0 {
		return int64(len(txn) / 2)
	}
	var count int64
	eachMessage(txn, func(field protowire.Number, part []byte) {
		count++
		if field == txnCompare {
			return
		}
		eachMessage(part, func(field protowire.Number, request []byte) {
			if field == opTxn {
				count += countOperations(request, depthLeft-1)
			}
		})
	})
	return count
}

// eachMessage visits the length-delimited fields of b, up to any malformed one.
func eachMessage(b []byte, visit func(protowire.Number, []byte)) {
	for len(b) > 0 {
		field, kind, tagBytes := protowire.ConsumeTag(b)
		if tagBytes < 0 {
			return
		}
		b = b[tagBytes:]
		valueBytes := protowire.ConsumeFieldValue(field, kind, b)
		if valueBytes < 0 {
			return
		}
		if kind == protowire.BytesType {
			value, _ := protowire.ConsumeBytes(b)
			visit(field, value)
		}
		b = b[valueBytes:]
	}
}
