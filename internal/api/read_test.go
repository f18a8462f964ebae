package api

import (
	"io"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"
)

func TestRangeTxnAndRangeStreamGiveOneAnswer(t *testing.T) {
	s := serve(t, Options{})
	s.fill(30, 100<<10)
	must(s.Put(s.ctx, &pb.PutRequest{Key: []byte("a"), Value: []byte("sorts last")}))
	for name, edit := range map[string]func(*pb.RangeRequest){
		"whole":      func(*pb.RangeRequest) {},
		"limit":      func(r *pb.RangeRequest) { r.Limit = 15 },
		"past":       func(r *pb.RangeRequest) { r.Revision = 20 },
		"keys only":  func(r *pb.RangeRequest) { r.KeysOnly = true },
		"count only": func(r *pb.RangeRequest) { r.CountOnly = true },
		"by value":   func(r *pb.RangeRequest) { r.SortTarget = pb.RangeRequest_VALUE },
		"by value with a limit": func(r *pb.RangeRequest) {
			r.SortTarget = pb.RangeRequest_VALUE
			r.Limit = 15
		},
		"no keys": func(r *pb.RangeRequest) { r.Key = []byte("z") },
	} {
		r := allKeys()
		edit(r)
		txn := must(s.Txn(s.ctx, &pb.TxnRequest{Success: ops(get(r))}))
		want := txn.Responses[0].GetResponseRange()
		want.Header = txn.Header
		if !proto.Equal(txn.Header, s.api.Header(32)) || !proto.Equal(must(s.Range(s.ctx, r)), want) {
			t.Errorf("%s: Range and Txn differ", name)
		}
		stream, streamed := must(s.RangeStream(s.ctx, r)), new(pb.RangeResponse)
		for streamed.Header == nil {
			proto.Merge(streamed, must(stream.Recv()).RangeResponse)
		}
		_, err := stream.Recv()
		s.wantError(err, io.EOF)
		if !proto.Equal(streamed, want) {
			t.Errorf("%s: RangeStream and Txn differ", name)
		}
	}
	s.await("every loan is repaid", func() bool { return s.held() == 0 })
}

func TestStalledRangeStreamStillEndsAtItsRevision(t *testing.T) {
	s := serve(t, Options{})
	s.fill(40, 100<<10)
	r := allKeys()
	r.Limit = 35
	want := must(s.Range(s.ctx, r))
	stream := must(s.RangeStream(s.ctx, r))
	streamed := must(stream.Recv()).RangeResponse
	s.fill(45, 1)
	for streamed.Header == nil {
		proto.Merge(streamed, must(stream.Recv()).RangeResponse)
	}
	if !proto.Equal(streamed, want) {
		t.Errorf("got %d keys at %d", len(streamed.Kvs), streamed.Header.Revision)
	}
}

func TestOversizedWriteGetsEtcdsRefusal(t *testing.T) {
	s := serve(t, Options{MaxRequestBytes: 1000})
	_, err := s.Put(s.ctx, &pb.PutRequest{Key: []byte("k"), Value: make([]byte, 1000)})
	s.wantError(err, rpctypes.ErrGRPCRequestTooLarge)
}

func TestPhysicalCompactionReturnsOnceSwept(t *testing.T) {
	s := serve(t, Options{})
	s.fill(5, 1)
	s.fill(5, 1)
	must(s.Compact(s.ctx, &pb.CompactionRequest{Revision: 11, Physical: true}))
	if swept := s.api.node.View().KV.Swept(); swept != 11 {
		t.Errorf("swept to %d", swept)
	}
}
