package mvcc

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"hash/crc32"
	"maps"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"
)

// model is the slowest, plainest reading of etcd's rules: a list of every change
// ever made, replayed for each question.
type model struct {
	changes             []change
	revision, compacted int64
}

type change struct {
	revision, sub int64
	deleted       bool
	kv, previous  *mvccpb.KeyValue
}

func marshal(kv *mvccpb.KeyValue) []byte {
	b, _ := proto.Marshal(kv)
	return b
}

func inRange(key, from, end []byte) bool {
	if len(end) == 0 {
		return bytes.Equal(key, from)
	}
	return bytes.Compare(key, from) >= 0 && (string(end) == "\x00" || bytes.Compare(key, end) < 0)
}

func (m *model) at(revision int64, from, end []byte) (kvs []*mvccpb.KeyValue) {
	live := map[string]*mvccpb.KeyValue{}
	for _, c := range m.changes {
		if c.revision <= revision && inRange(c.kv.Key, from, end) {
			if live[string(c.kv.Key)] = c.kv; c.deleted {
				delete(live, string(c.kv.Key))
			}
		}
	}
	for _, key := range slices.Sorted(maps.Keys(live)) {
		kvs = append(kvs, live[key])
	}
	return kvs
}

func (m *model) all(revision int64) []*mvccpb.KeyValue { return m.at(revision, nil, []byte{0}) }

func (m *model) readable(revision int64) error {
	switch {
	case revision > m.revision:
		return rpctypes.ErrGRPCFutureRev
	case revision != 0 && revision < m.compacted:
		return rpctypes.ErrGRPCCompacted
	}
	return nil
}

func (m *model) read(r *pb.RangeRequest) *pb.RangeResponse {
	kvs := m.at(cmp.Or(r.Revision, m.revision), r.Key, r.RangeEnd)
	response := &pb.RangeResponse{Header: header(m.revision), Count: int64(len(kvs))}
	if r.CountOnly {
		return response
	}
	if r.SortOrder == pb.RangeRequest_NONE && r.Limit > 0 && r.MinModRevision == 0 && r.MaxCreateRevision == 0 {
		kvs = kvs[:min(len(kvs), int(r.Limit)+1)]
	}
	kvs = slices.DeleteFunc(kvs, func(kv *mvccpb.KeyValue) bool {
		return kv.ModRevision < r.MinModRevision || r.MaxCreateRevision != 0 && kv.CreateRevision > r.MaxCreateRevision
	})
	slices.SortFunc(kvs, func(a, b *mvccpb.KeyValue) int {
		if r.SortOrder == pb.RangeRequest_DESCEND {
			a, b = b, a
		}
		return []int{
			bytes.Compare(a.Key, b.Key), cmp.Compare(a.Version, b.Version), cmp.Compare(a.CreateRevision, b.CreateRevision),
			cmp.Compare(a.ModRevision, b.ModRevision), bytes.Compare(a.Value, b.Value),
		}[r.SortTarget]
	})
	if r.Limit > 0 && len(kvs) > int(r.Limit) {
		kvs, response.More = kvs[:r.Limit], true
	}
	for _, kv := range kvs {
		if kv = proto.CloneOf(kv); r.KeysOnly {
			if kv.Value = nil; r.SortTarget != pb.RangeRequest_VALUE {
				kv.Lease = 0
			}
		}
		response.Kvs = append(response.Kvs, kv)
	}
	return response
}

// txn runs on a copy, which it keeps only if every operation succeeds.
func (m *model) txn(r *pb.TxnRequest) (*pb.TxnResponse, error) {
	next := m.clone()
	response, err := next.run(m, r)
	if err != nil {
		return nil, err
	}
	*m, response.Header.Revision = *next, next.revision
	return response, nil
}

func (m *model) clone() *model { return &model{slices.Clip(m.changes), m.revision, m.compacted} }

func (m *model) run(before *model, r *pb.TxnRequest) (*pb.TxnResponse, error) {
	response, ops := &pb.TxnResponse{Header: header(0), Succeeded: true}, r.Success
	if slices.ContainsFunc(r.Compare, before.fails) {
		response.Succeeded, ops = false, r.Failure
	}
	for _, op := range ops {
		var result pb.ResponseOp
		var err error
		switch op := op.Request.(type) {
		case *pb.RequestOp_RequestRange:
			err = before.readable(op.RequestRange.Revision)
			result.Response = &pb.ResponseOp_ResponseRange{ResponseRange: m.read(op.RequestRange)}
		case *pb.RequestOp_RequestPut:
			var put pb.ResponseOp_ResponsePut
			put.ResponsePut, err = m.put(before, op.RequestPut)
			result.Response = &put
		case *pb.RequestOp_RequestDeleteRange:
			result.Response = &pb.ResponseOp_ResponseDeleteRange{ResponseDeleteRange: m.delete(before, op.RequestDeleteRange)}
		case *pb.RequestOp_RequestTxn:
			var nested pb.ResponseOp_ResponseTxn
			nested.ResponseTxn, err = m.run(before, op.RequestTxn)
			result.Response = &nested
		}
		if err != nil {
			return nil, err
		}
		response.Responses = append(response.Responses, &result)
	}
	return response, nil
}

func (m *model) fails(c *pb.Compare) bool {
	kvs := m.at(m.revision, c.Key, c.RangeEnd)
	if len(kvs) == 0 {
		if c.Target == pb.Compare_VALUE {
			return true
		}
		kvs = []*mvccpb.KeyValue{{}}
	}
	return slices.ContainsFunc(kvs, func(kv *mvccpb.KeyValue) bool {
		order := []int{
			cmp.Compare(kv.Version, c.GetVersion()), cmp.Compare(kv.CreateRevision, c.GetCreateRevision()),
			cmp.Compare(kv.ModRevision, c.GetModRevision()), bytes.Compare(kv.Value, c.GetValue()), cmp.Compare(kv.Lease, c.GetLease()),
		}[c.Target]
		return ![]bool{order == 0, order > 0, order < 0, order != 0}[c.Result]
	})
}

func checkLease(id int64) error {
	if id == missingLease {
		return rpctypes.ErrGRPCLeaseNotFound
	}
	return nil
}

const missingLease = 9

func (m *model) put(before *model, r *pb.PutRequest) (*pb.PutResponse, error) {
	if r.Lease == missingLease {
		return nil, rpctypes.ErrGRPCLeaseNotFound
	}
	revision := before.revision + 1
	kv := &mvccpb.KeyValue{Key: r.Key, Value: r.Value, Lease: r.Lease, CreateRevision: revision, ModRevision: revision, Version: 1}
	if r.IgnoreValue || r.IgnoreLease {
		old := before.at(revision, r.Key, nil)
		if len(old) == 0 {
			return nil, rpctypes.ErrGRPCKeyNotFound
		}
		if r.IgnoreValue {
			kv.Value = old[0].Value
		}
		if r.IgnoreLease {
			kv.Lease = old[0].Lease
		}
	}
	var previous *mvccpb.KeyValue
	for _, previous = range m.at(revision, r.Key, nil) {
		kv.CreateRevision, kv.Version = previous.CreateRevision, previous.Version+1
	}
	m.record(before, change{kv: kv, previous: previous})
	if !r.PrevKv {
		previous = nil
	}
	return &pb.PutResponse{Header: header(revision), PrevKv: previous}, nil
}

func (m *model) delete(before *model, r *pb.DeleteRangeRequest) *pb.DeleteRangeResponse {
	kvs := m.at(m.revision, r.Key, r.RangeEnd)
	for _, kv := range kvs {
		m.record(before, change{deleted: true, kv: &mvccpb.KeyValue{Key: kv.Key}, previous: kv})
	}
	response := &pb.DeleteRangeResponse{Header: header(m.revision), Deleted: int64(len(kvs))}
	if r.PrevKv {
		response.PrevKvs = kvs
	}
	return response
}

func (m *model) record(before *model, c change) {
	m.revision = before.revision + 1
	c.revision, c.sub = m.revision, int64(len(m.changes)-len(before.changes))
	m.changes = append(m.changes, c)
}

// rows returns the changes that compaction leaves in the store.
func (m *model) rows() (rows []Row) {
	live := m.all(m.compacted)
	for _, c := range m.changes {
		if c.revision >= m.compacted || slices.Contains(live, c.kv) {
			rows = append(rows, Row{c.revision, c.sub, c.deleted, marshal(c.kv)})
		}
	}
	return rows
}

func (m *model) logicalBytes() (total int64) {
	live := m.all(m.compacted)
	for _, c := range m.changes {
		if c.revision > m.compacted || slices.Contains(live, c.kv) {
			total += logicalSize(proto.Size(c.kv))
		}
	}
	return total
}

func (m *model) hash(revision int64) uint32 {
	kept := m.all(revision)
	if len(kept) == 0 {
		kept = m.all(m.compacted)
	}
	b := []byte("key")
	for _, c := range m.changes {
		if c.revision <= revision && (c.revision > m.compacted || slices.Contains(kept, c.kv)) {
			b = binary.BigEndian.AppendUint64(append(binary.BigEndian.AppendUint64(b, uint64(c.revision)), '_'), uint64(c.sub))
			if c.deleted {
				b = append(b, 't')
			}
			b = append(b, marshal(c.kv)...)
		}
	}
	return crc32.Checksum(b, crc32.MakeTable(crc32.Castagnoli))
}
