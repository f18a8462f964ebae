package api

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/state/mvcc"
)

// sortBytesPerKey is about what sorting or filtering holds for each key.
const sortBytesPerKey = 48

// sortingBytes estimates the memory that a range needs before the size of its
// response is known. Errors are left for the read itself to report.
func sortingBytes(view *mvcc.View, r *pb.RangeRequest) int64 {
	inOrder := r.SortTarget == pb.RangeRequest_KEY && r.SortOrder != pb.RangeRequest_DESCEND
	if len(r.RangeEnd) == 0 || r.CountOnly || inOrder && !mvcc.HasFilter(r) {
		return 0
	}
	all, err := view.Select(&pb.RangeRequest{Key: r.Key, RangeEnd: r.RangeEnd, Revision: r.Revision})
	switch {
	case err != nil:
		return 0
	case r.SortTarget == pb.RangeRequest_VALUE:
		return min(all.Bytes(), maxResponseBytes)
	case r.Limit > 0:
		return min(all.Count, r.Limit) * sortBytesPerKey
	}
	return min(all.Count*sortBytesPerKey, maxResponseBytes)
}

// txnRangeBytes estimates what a transaction reads from ranges of more than one
// key, on the branches that read the most.
func txnRangeBytes(view *mvcc.View, r *pb.TxnRequest) (most int64) {
	for _, branch := range branches(r) {
		var total int64
		for _, op := range branch {
			if inner := op.GetRequestTxn(); inner != nil {
				total += txnRangeBytes(view, inner)
			}
			read := op.GetRequestRange()
			if len(read.GetRangeEnd()) == 0 || read.CountOnly {
				continue
			}
			// Unsorted, which is cheap and near enough.
			revision := min(read.Revision, view.Revision())
			if s, err := view.Select(&pb.RangeRequest{Key: read.Key, RangeEnd: read.RangeEnd, Revision: revision, Limit: read.Limit, KeysOnly: read.KeysOnly}); err == nil {
				total += s.Bytes()
			}
		}
		most = max(most, total)
	}
	return most
}
