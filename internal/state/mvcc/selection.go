package mvcc

import (
	"bytes"
	"cmp"
	"iter"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
)

// Selection is the result of a Range before its values are fetched. It belongs
// to one goroutine.
type Selection struct {
	// Count is the number of keys in the range, whatever the limit and filters.
	Count int64
	// More reports whether the limit left keys out.
	More bool

	// keys is the request's range. With fromStore, it starts at the next key.
	keys   span
	source source
	tree   tree
	list   []record
	// picked says that list was filtered or sorted, so the key rows cannot stand in for it.
	picked bool
	// The keys left are at positions [low, high) of the source.
	low, high int
	// With fromStore, storedBytes is what Bytes returns, or zero if not yet known.
	storedBytes int64

	keysOnly, dropLease bool
	values              loader
	// caches is set while tree is all of a revision, and may not be among them.
	caches *caches
}

// A source is where a Selection has its keys.
type source uint8

const (
	fromTree source = iota
	fromList
	// fromStore reads them from the key rows as it goes, and so holds none. The
	// tree is then of a later revision, and only lends the values that it has.
	fromStore
)

func newSelection(r *pb.RangeRequest, values loader) *Selection {
	return &Selection{
		keys:     newSpan(r.Key, r.RangeEnd),
		keysOnly: r.KeysOnly,
		// etcd answers keys_only from its index, which does not know leases.
		dropLease: r.KeysOnly && r.SortTarget != pb.RangeRequest_VALUE,
		values:    values,
	}
}

func (s *Selection) useTree(t tree) {
	s.source = fromTree
	s.tree = t
	s.low, s.high = s.keys.within(&s.tree)
}

func (s *Selection) useList(list []record) {
	s.source = fromList
	s.tree = tree{}
	s.list = list
	s.low = 0
	s.high = len(list)
}

func (s *Selection) useStore(count int, later tree) {
	s.source = fromStore
	s.tree = later
	s.list = nil
	s.low = 0
	s.high = count
}

// Suspend lets go of the selection's keys, unless it filtered or sorted them, so
// that one which waits for a slow client keeps no old keys and values in memory.
func (s *Selection) Suspend() {
	if s.picked {
		return
	}
	if s.source != fromStore && s.Len() > 0 {
		next := s.first()
		s.keys = s.keys.asRange()
		s.keys.from = bytes.Clone(next.Key())
		s.storedBytes = 0
		if s.caches != nil {
			// A reader that is not slow will find the tree again.
			s.caches.trees.add(s.values.revision, span{}, s.tree, 0)
		}
	}
	s.useStore(s.Len(), tree{})
	s.caches = nil
}

func (s *Selection) first() record {
	if s.source == fromList {
		return s.list[s.low]
	}
	r, _ := s.tree.At(s.low)
	return r
}

// Resume follows Suspend, with the view that the selection came from or a later
// one. What is left to read is still of the selection's own revision.
func (s *Selection) Resume(v *View) {
	if s.picked {
		return
	}
	left := s.Len()
	if s.values.revision == v.Revision() {
		s.useTree(v.live)
		s.caches = v.caches
	} else if t, ok := v.caches.trees.find(s.values.revision, s.keys.asRange()); ok {
		s.useTree(t)
	} else {
		s.useStore(left, v.live)
		return
	}
	s.high = s.low + left
	s.storedBytes = 0
}

// Len returns the number of KeyValues that Next has yet to return.
func (s *Selection) Len() int { return s.high - s.low }

// Bytes returns the total length of the KeyValues that Next has yet to return.
// It reads no values. If the store fails meanwhile, Next reports that.
func (s *Selection) Bytes() int64 {
	if s.source == fromStore && s.storedBytes > 0 && s.Len() > 0 {
		return s.storedBytes
	}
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
	records := make([]record, 0, capacity)
	var total, missing int
	var following record
	for r := range s.records() {
		if s.keysOnly {
			r = s.keyOnlyRecord(r)
		}
		if maxBytes > 0 && total+r.wholeSize() > maxBytes && len(records) > 0 {
			following = r
			break
		}
		total += r.wholeSize()
		missing += r.missingBytes()
		records = append(records, r)
	}
	page := s.values.fetch(records, make([]byte, missing))
	if err := s.values.close(); err != nil {
		return nil, err
	}
	s.low += len(page)
	if s.source == fromStore && following != nil {
		s.keys.from = bytes.Clone(following.Key())
		s.storedBytes = max(s.storedBytes-int64(total), 0)
	}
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

// records yields the keys left. A failure shows when values is closed.
func (s *Selection) records() iter.Seq[record] {
	return func(yield func(record) bool) {
		switch s.source {
		case fromTree:
			s.tree.Slice(s.low, s.high)(yield)
		case fromList:
			slices.Values(s.list[s.low:s.high])(yield)
		case fromStore:
			s.readStored(yield)
		}
	}
}

func (s *Selection) readStored(yield func(record) bool) {
	left := s.Len()
	if left == 0 {
		return
	}
	stopped := false
	err := scanKeys(s.values.store, s.keys.asRange(), s.values.revision, func(key []byte, version *metadata) bool {
		left--
		stopped = !yield(versionIn(&s.tree, key, version))
		return left > 0 && !stopped
	})
	if err == nil {
		err = s.values.confirm()
	}
	if err == nil && left > 0 && !stopped {
		err = damaged(appendKeyPrefix(nil, s.keys.from))
	}
	s.values.err = cmp.Or(s.values.err, err)
}

// versionIn returns a version of a key: the tree's own record, with whatever value
// that holds, if the tree has the same version.
func versionIn(t *tree, key []byte, version *metadata) record {
	if r, _ := t.Get(key); r.metadata().at == version.at {
		return r
	}
	return version.record(key)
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

func (s *Selection) keyOnlyRecord(r record) record {
	kv := s.keyOnly(r)
	return newRecord(&kv, r.sub(), kv.size())
}
