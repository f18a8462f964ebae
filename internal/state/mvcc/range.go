package mvcc

import (
	"bytes"
	"cmp"
	"iter"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// Selection is the result of a Range before its values are fetched. It belongs
// to one goroutine.
type Selection struct {
	// Count is the number of keys in the range, whatever the limit and filters.
	Count int64
	// More reports whether the limit left keys out.
	More bool

	// The keys left are at positions [low, high): of picked, if the request
	// filters or sorts, and otherwise of tree.
	tree      tree
	picked    []record
	low, high int

	keysOnly, dropLease bool
	values              loader
}

// Range answers a request whole. Only the revision is set in the header.
func (v *View) Range(r *pb.RangeRequest) (*pb.RangeResponse, error) {
	s, err := v.Select(r)
	if err != nil {
		return nil, err
	}
	return s.response(v.Revision())
}

// Select finds the keys that answer a request. Unless the request filters or
// sorts, that takes the same time and memory for any number of keys.
func (v *View) Select(r *pb.RangeRequest) (*Selection, error) {
	revision, values := v.Revision(), v.loader()
	if r.Revision > 0 {
		revision, values.revision, values.gone = r.Revision, r.Revision, rpctypes.ErrGRPCCompacted
	}
	if err := cmp.Or(checkSort(r), v.checkRevision(revision)); err != nil {
		return nil, err
	}
	t, err := v.treeAt(revision, newSpan(r.Key, r.RangeEnd))
	if err != nil {
		return nil, err
	}
	s, err := selectFrom(t, r, values)
	if err == nil && s.More && s.picked == nil && revision == v.Revision() {
		// The next page will ask for this revision, after it has become the past.
		v.past.add(revision, span{}, t, 0)
	}
	return s, err
}

func selectFrom(t tree, r *pb.RangeRequest, values loader) (*Selection, error) {
	s := &Selection{tree: t, values: values, keysOnly: r.KeysOnly}
	// etcd answers keys_only from its index, which does not know leases.
	s.dropLease = r.KeysOnly && r.SortTarget != pb.RangeRequest_VALUE
	s.low, s.high = newSpan(r.Key, r.RangeEnd).within(&t)
	s.Count = int64(s.Len())
	if r.CountOnly {
		s.high = s.low
		return s, nil
	}
	if order := ordering(r); order != nil || HasFilter(r) {
		if err := s.pick(r, order); err != nil {
			return nil, err
		}
	}
	if r.Limit > 0 && int64(s.Len()) > r.Limit {
		s.high, s.More = s.low+int(r.Limit), true
	}
	return s, nil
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
	for candidate := range s.tree.Slice(s.low, s.high) {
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
	s.tree, s.picked, s.low, s.high = tree{}, picked, 0, len(picked)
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
	target, sign := r.SortTarget, 1
	if r.SortOrder == pb.RangeRequest_DESCEND {
		sign = -1
	} else if target == pb.RangeRequest_KEY {
		return nil
	}
	return func(a, b record) int {
		x, y := a.fields(), b.fields()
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

// Len returns the number of KeyValues that Next has yet to return.
func (s *Selection) Len() int { return s.high - s.low }

// Bytes returns the total length of the KeyValues that Next has yet to return.
// It reads nothing from the store.
func (s *Selection) Bytes() int64 {
	var total int64
	for r := range s.records() {
		total += int64(s.size(r))
	}
	return total
}

// Next returns the next encoded mvccpb.KeyValues: as many as fit in maxBytes,
// but at least one, or all of them if maxBytes is not positive.
func (s *Selection) Next(maxBytes int) ([][]byte, error) {
	capacity := s.Len()
	if maxBytes > 0 {
		capacity = min(capacity, 1024)
	}
	page, total := make([][]byte, 0, capacity), 0
	for r := range s.records() {
		if total += s.size(r); maxBytes > 0 && total > maxBytes && len(page) > 0 {
			break
		}
		if s.keysOnly {
			kv := s.keyOnly(r)
			page = append(page, kv.appendTo(make([]byte, 0, kv.size())))
		} else {
			page = append(page, s.values.whole(r).encoded())
		}
	}
	if err := s.values.close(); err != nil {
		return nil, err
	}
	s.low += len(page)
	return page, nil
}

func (s *Selection) response(revision int64) (*pb.RangeResponse, error) {
	kvs := make([]*mvccpb.KeyValue, 0, s.Len())
	for r := range s.records() {
		var kv keyValue
		if s.keysOnly {
			kv = s.keyOnly(r)
		} else {
			kv = s.values.whole(r).fields()
		}
		kvs = append(kvs, kv.proto())
	}
	if err := s.values.close(); err != nil {
		return nil, err
	}
	return &pb.RangeResponse{Header: header(revision), Kvs: kvs, Count: s.Count, More: s.More}, nil
}

func (s *Selection) records() iter.Seq[record] {
	return func(yield func(record) bool) {
		if s.picked != nil {
			slices.Values(s.picked[s.low:s.high])(yield)
		} else {
			s.tree.Slice(s.low, s.high)(yield)
		}
	}
}

func (s *Selection) size(r record) int {
	if s.keysOnly {
		kv := s.keyOnly(r)
		return kv.size()
	}
	return r.wholeSize()
}

func (s *Selection) keyOnly(r record) keyValue {
	kv := r.fields()
	kv.value = nil
	if s.dropLease {
		kv.lease = 0
	}
	return kv
}

func header(revision int64) *pb.ResponseHeader { return &pb.ResponseHeader{Revision: revision} }
