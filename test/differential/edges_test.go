package differential

import (
	"fmt"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/api/lockpb"
	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func puts(prefix string, count int) (ops []*pb.RequestOp) {
	for i := range count {
		ops = append(ops, putOp(&pb.PutRequest{Key: fmt.Append(nil, prefix, i)}))
	}
	return ops
}

// These are the limits and oddities that random requests would seldom or never reach.
func TestEdgeCasesGetTheSameAnswers(t *testing.T) {
	t.Parallel()
	p := startPair(t, testbed.Options{})
	k, all := []byte("k"), []byte{0}
	for _, request := range []proto.Message{
		// An empty store.
		&pb.RangeRequest{Key: all, RangeEnd: all},
		&pb.RangeRequest{Key: k, Revision: 1},
		&pb.RangeRequest{Key: k, Revision: 2},
		&pb.HashKVRequest{},
		&pb.TxnRequest{},
		&pb.DeleteRangeRequest{Key: all, RangeEnd: all},
		&pb.LeaseLeasesRequest{},
		&pb.CompactionRequest{Revision: -1},
		&pb.CompactionRequest{Revision: 2},
		&pb.CompactionRequest{Revision: 1, Physical: true},
		&pb.CompactionRequest{Revision: 1},
		&pb.HashKVRequest{},

		// Sizes.
		&pb.PutRequest{Key: k, Value: make([]byte, 1536<<10-100)},
		&pb.PutRequest{Key: k, Value: make([]byte, 1536<<10+1)},
		&pb.PutRequest{Key: k, Value: make([]byte, 3<<20)},
		&pb.PutRequest{Key: make([]byte, 100<<10)},
		&pb.TxnRequest{Success: puts("a", 128), Failure: puts("a", 128)},
		&pb.TxnRequest{Failure: puts("a", 129)},
		&pb.TxnRequest{Success: append(puts("a", 63), txnOp(&pb.TxnRequest{Success: puts("b", 64)}))},
		&pb.TxnRequest{Success: append(puts("a", 63), txnOp(&pb.TxnRequest{Success: puts("b", 65)}))},
		&pb.RangeRequest{Key: all, RangeEnd: all, Limit: -1},

		// Enum values that no client sends.
		&pb.TxnRequest{Compare: []*pb.Compare{{Key: k, Result: 9}}},
		&pb.TxnRequest{Compare: []*pb.Compare{{Key: k, Target: 9}}},

		// Bounds on a lease's TTL and ID.
		&pb.LeaseGrantRequest{ID: 1, TTL: 9_000_000_000},
		&pb.LeaseTimeToLiveRequest{ID: 1},
		&pb.LeaseKeepAliveRequest{ID: 1},
		&pb.LeaseGrantRequest{ID: 2, TTL: 9_000_000_001},
		&pb.LeaseGrantRequest{ID: -1 << 63, TTL: longTTL},
		&pb.LeaseLeasesRequest{},
		&pb.LeaseRevokeRequest{},
		&pb.LeaseTimeToLiveRequest{},
		&pb.LeaseKeepAliveRequest{},
		&pb.HashKVRequest{},
		&pb.LeaseGrantRequest{ID: 3, TTL: 1},
		&pb.LeaseGrantRequest{ID: 4},
		&pb.LeaseGrantRequest{ID: 5, TTL: -1},
	} {
		p.same(request)
	}
	for _, request := range []*pb.RangeRequest{
		{Key: all, RangeEnd: all},
		{Key: all, RangeEnd: all, SortOrder: pb.RangeRequest_ASCEND},
		{Key: all, RangeEnd: all, SortOrder: pb.RangeRequest_DESCEND},
		{Key: all, RangeEnd: all, SortOrder: 9},
		{Key: all, RangeEnd: all, MinModRevision: 1},
	} {
		p.sameStream(request)
	}
}

func TestLocksAndElectionsGetTheSameAnswersAndLeaveTheSameKeys(t *testing.T) {
	t.Parallel()
	p := startPair(t, testbed.Options{})
	name, all := []byte("name"), []byte{0}
	office := &lockpb.LeaderKey{Name: name, Key: []byte("name/ab"), Rev: 4, Lease: 0xab}
	stale := &lockpb.LeaderKey{Name: name, Key: office.Key, Rev: 3, Lease: 0xab}
	p.same(&pb.LeaseGrantRequest{ID: 0xab, TTL: longTTL})
	p.same(&pb.LeaseGrantRequest{ID: -0xab, TTL: longTTL})
	for _, request := range []proto.Message{
		&lockpb.LockRequest{Name: name, Lease: 0xab},
		&lockpb.LockRequest{Name: name, Lease: 0xab},
		&lockpb.LockRequest{Name: name, Lease: 404},
		&lockpb.UnlockRequest{Key: office.Key},
		&lockpb.UnlockRequest{Key: office.Key},
		&lockpb.UnlockRequest{},

		&lockpb.LeaderRequest{Name: name},
		&lockpb.CampaignRequest{Name: name, Lease: 0xab, Value: []byte("first")},
		&lockpb.CampaignRequest{Name: name, Lease: 0xab, Value: []byte("first")},
		&lockpb.CampaignRequest{Name: name, Lease: 404},
		&lockpb.ProclaimRequest{Leader: office, Value: []byte("second")},
		&lockpb.ProclaimRequest{Leader: stale},
		&lockpb.ProclaimRequest{},
		&lockpb.LeaderRequest{Name: name},
		&lockpb.ResignRequest{Leader: stale},
		&lockpb.ResignRequest{Leader: office},
		&lockpb.ResignRequest{Leader: office},
		&lockpb.ResignRequest{},

		&lockpb.LockRequest{Lease: -0xab},
	} {
		p.same(request)
		p.same(&pb.RangeRequest{Key: all, RangeEnd: all})
	}
}
