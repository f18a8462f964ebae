package mvcc

import (
	"bytes"
	"cmp"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// Range answers a request whole. Only the revision is set in the header.
func (v *View) Range(r *pb.RangeRequest) (*pb.RangeResponse, error) {
	s, err := v.Select(r)
	if err != nil {
		return nil, err
	}
	return s.response(v.Revision())
}

// Select finds the keys that answer a request. At the view's own revision that
// takes the same time and memory for any number of keys, unless the request
// filters or sorts.
func (v *View) Select(r *pb.RangeRequest) (*Selection, error) {
	values := v.loader()
	if r.Revision > 0 {
		values.revision = r.Revision
		values.gone = rpctypes.ErrGRPCCompacted
	}
	if err := cmp.Or(checkSort(r), v.checkRevision(values.revision)); err != nil {
		return nil, err
	}
	s := newSelection(r, values)
	if values.revision < v.Revision() {
		return s, v.selectPast(s, r)
	}
	s.caches = v.caches
	s.useTree(v.live)
	err := s.narrow(r)
	if err == nil && s.More && s.source == fromTree {
		// The next page will ask for this revision, after it has become the past.
		v.caches.trees.add(v.Revision(), span{}, v.live, 0)
	}
	return s, err
}

// checkRevision refuses a revision that the view cannot read.
func (v *View) checkRevision(revision int64) error {
	switch {
	case revision > v.Revision():
		return rpctypes.ErrGRPCFutureRev
	case revision < v.Compacted():
		return rpctypes.ErrGRPCCompacted
	}
	return nil
}

// narrow goes from all the keys of a request's range to those that it wants.
func (s *Selection) narrow(r *pb.RangeRequest) error {
	s.Count = int64(s.Len())
	if r.CountOnly {
		s.high = s.low
		return nil
	}
	if picks(r) {
		if err := s.pick(r, ordering(r)); err != nil {
			return err
		}
	}
	if r.Limit > 0 && int64(s.Len()) > r.Limit {
		s.high = s.low + int(r.Limit)
		s.More = true
	}
	return nil
}

// picks reports whether a request filters or sorts.
func picks(r *pb.RangeRequest) bool { return !inKeyOrder(r) || HasFilter(r) }

func inKeyOrder(r *pb.RangeRequest) bool {
	return r.SortTarget == pb.RangeRequest_KEY && r.SortOrder != pb.RangeRequest_DESCEND
}

// sortBatch is how many records a sort with a limit gathers before it drops
// those that can no longer make the cut.
const sortBatch = 4096

// pick filters and sorts, and keeps at least one record past the limit.
func (s *Selection) pick(r *pb.RangeRequest, order func(a, b record) int) error {
	keep := s.Len()
	if r.Limit > 0 && r.Limit < int64(keep) {
		keep = int(r.Limit) + 1
	}
	// Given a sort target but no order and no filter, etcd applies the limit
	// first and sorts what is left.
	stopEarly := order == nil || r.SortOrder == pb.RangeRequest_NONE && !HasFilter(r)
	picked := []record{}
	for candidate := range s.records() {
		if !passesFilter(r, candidate) {
			continue
		}
		if r.SortTarget == pb.RangeRequest_VALUE {
			candidate = s.values.whole(candidate)
		}
		picked = append(picked, candidate)
		if stopEarly && len(picked) == keep {
			break
		}
		if len(picked) > keep+max(keep, sortBatch) {
			slices.SortStableFunc(picked, order)
			picked = slices.Delete(picked, keep, len(picked))
		}
	}
	if order != nil {
		slices.SortFunc(picked, order)
	}
	s.useList(picked)
	s.picked = true
	return s.values.close()
}

func checkSort(r *pb.RangeRequest) error {
	if r.SortOrder < 0 || r.SortOrder > pb.RangeRequest_DESCEND || r.SortTarget < 0 || r.SortTarget > pb.RangeRequest_VALUE {
		return rpctypes.ErrGRPCInvalidSortOption
	}
	return nil
}

// ordering returns nil for the tree's own order.
func ordering(r *pb.RangeRequest) func(a, b record) int {
	if inKeyOrder(r) {
		return nil
	}
	target := r.SortTarget
	sign := 1
	if r.SortOrder == pb.RangeRequest_DESCEND {
		sign = -1
	}
	return func(a, b record) int {
		x := a.fields()
		y := b.fields()
		switch target {
		case pb.RangeRequest_VERSION:
			return sign * cmp.Compare(x.version, y.version)
		case pb.RangeRequest_CREATE:
			return sign * cmp.Compare(x.create, y.create)
		case pb.RangeRequest_MOD:
			return sign * cmp.Compare(x.mod, y.mod)
		case pb.RangeRequest_VALUE:
			return sign * bytes.Compare(x.value, y.value)
		default:
			return sign * bytes.Compare(x.key, y.key)
		}
	}
}

// HasFilter reports whether a request leaves out keys by their revisions.
func HasFilter(r *pb.RangeRequest) bool {
	return r.MinModRevision != 0 || r.MaxModRevision != 0 || r.MinCreateRevision != 0 || r.MaxCreateRevision != 0
}

func passesFilter(r *pb.RangeRequest, candidate record) bool {
	kv := candidate.fields()
	return kv.mod >= r.MinModRevision && (r.MaxModRevision == 0 || kv.mod <= r.MaxModRevision) &&
		kv.create >= r.MinCreateRevision && (r.MaxCreateRevision == 0 || kv.create <= r.MaxCreateRevision)
}

func header(revision int64) *pb.ResponseHeader { return &pb.ResponseHeader{Revision: revision} }
