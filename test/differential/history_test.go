package differential

import (
	"fmt"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// readAroundTheCompaction asks for the past in every way that a request can.
func (p *pair) readAroundTheCompaction() {
	all := []byte{0}
	for revision := p.compacted - 1; revision <= p.compacted+1; revision++ {
		read := &pb.RangeRequest{Key: all, RangeEnd: all, Revision: revision}
		op := &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: read}}
		p.same(read)
		p.sameStream(read)
		p.same(&pb.TxnRequest{Success: []*pb.RequestOp{op}})
		p.same(&pb.TxnRequest{Success: append(puts("z", 1), op)})
		watches := p.watch()
		watches.create(&pb.WatchCreateRequest{Key: all, RangeEnd: all, StartRevision: revision, PrevKv: revision != p.compacted})
		if len(watches.open) > 0 {
			watches.settle()
		}
		watches.close()
	}
}

func TestCompactionHidesTheSameWhateverIsCached(t *testing.T) {
	t.Parallel()
	p := startPair(t, testbed.Options{})
	key := []byte("k")
	p.same(&pb.TxnRequest{Success: puts("a", 100)})
	p.same(&pb.PutRequest{Key: key, Value: []byte("old")})
	// A first page leaves its revision in memory.
	p.same(&pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}, Limit: 1})
	p.same(&pb.PutRequest{Key: key, Value: []byte("new")})
	p.same(&pb.PutRequest{Key: key, Value: []byte("newer")})
	p.same(&pb.CompactionRequest{Revision: p.revision - 1, Physical: true})

	check := func() {
		p.readAroundTheCompaction()
		// Neither gives the compacted value. etcd sends the event without it: see docs/differences.md.
		watches := p.watch()
		defer watches.close()
		watches.create(&pb.WatchCreateRequest{Key: key, StartRevision: p.compacted, PrevKv: true})
		first := func(*pb.WatchResponse) bool { return true }
		if r := watches.etcd.until(false, first); r.Events[0].PrevKv != nil {
			p.fail("etcd sent %s", text(r))
		}
		if r := watches.tenure.until(false, first); len(r.Events) > 0 || r.CompactRevision != p.compacted+1 {
			p.fail("tenure sent %s", text(r))
		}
	}
	check()
	p.crashTenure()
	check()
}

func TestThousandsOfKeysGoTogetherAsInEtcd(t *testing.T) {
	t.Parallel()
	p := startPair(t, testbed.Options{})
	p.same(&pb.LeaseGrantRequest{ID: 1, TTL: longTTL})
	p.same(&pb.LeaseGrantRequest{ID: 2, TTL: longTTL})
	for from := 0; from < 4000; from += 100 {
		txn := &pb.TxnRequest{}
		for i := from; i < from+100; i++ {
			txn.Success = append(txn.Success, putOp(&pb.PutRequest{Key: fmt.Append(nil, "k", i), Value: []byte("v"), Lease: int64(i % 3)}))
		}
		p.same(txn)
	}
	full := p.revision
	watches := p.watch()
	watches.create(&pb.WatchCreateRequest{Key: []byte("k"), RangeEnd: []byte("l")})
	watches.create(&pb.WatchCreateRequest{Key: []byte("k25"), RangeEnd: []byte("k26"), PrevKv: true})
	p.same(&pb.LeaseRevokeRequest{ID: 1})
	p.same(&pb.TxnRequest{Success: []*pb.RequestOp{
		putOp(&pb.PutRequest{Key: []byte("k0"), Lease: 2}),
		{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: &pb.DeleteRangeRequest{Key: []byte("k1"), RangeEnd: []byte("k4")}}},
		putOp(&pb.PutRequest{Key: []byte("k5"), Lease: 2}),
	}})
	watches.settle()
	p.same(&pb.LeaseTimeToLiveRequest{ID: 2, Keys: true})
	p.same(&pb.HashKVRequest{})
	p.same(&pb.CompactionRequest{Revision: full, Physical: true})
	p.same(&pb.HashKVRequest{Revision: full + 1})
	p.readAroundTheCompaction()
}
