package api

import (
	"io"
	"runtime"
	"sync"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
)

func TestRangeTxnAndRangeStreamGiveOneAnswer(t *testing.T) {
	s := serve(t, Options{})
	s.fill(30, 100<<10)
	for name, edit := range map[string]func(*pb.RangeRequest){
		"whole":      func(*pb.RangeRequest) {},
		"limit":      func(r *pb.RangeRequest) { r.Limit = 15 },
		"past":       func(r *pb.RangeRequest) { r.Revision = 20 },
		"keys only":  func(r *pb.RangeRequest) { r.KeysOnly = true },
		"count only": func(r *pb.RangeRequest) { r.CountOnly = true },
		"no keys":    func(r *pb.RangeRequest) { r.Key = []byte("z") },
	} {
		r := allKeys()
		edit(r)
		txn := must(s.Txn(s.ctx, &pb.TxnRequest{Success: ops(get(r))}))
		want := txn.Responses[0].GetResponseRange()
		want.Header = txn.Header
		if !proto.Equal(txn.Header, s.api.Header(31)) || !proto.Equal(must(s.Range(s.ctx, r)), want) {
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
	s.await("every loan is repaid", func() bool { return s.api.readBytes.Lent() == 0 })
}

func TestLargeReadsWaitForAStalledReaderAndSmallOnesDoNot(t *testing.T) {
	s := serve(t, Options{ReadBudgetBytes: 2 << 20})
	s.fill(10, 100<<10)
	conn := s.dial()
	stalled := must(conn.NewStream(s.ctx, &grpc.StreamDesc{ServerStreams: true}, pb.KV_Range_FullMethodName))
	s.wantError(stalled.SendMsg(allKeys()), nil)
	b := s.api.readBytes
	s.await("the stalled read has its loan", func() bool { return b.Lent() > 0 })

	var readers sync.WaitGroup
	defer readers.Wait()
	sorted := allKeys()
	sorted.SortTarget, sorted.SortOrder, sorted.Limit = pb.RangeRequest_VALUE, pb.RangeRequest_DESCEND, 1
	for keys, r := range map[int]*pb.RangeRequest{10: allKeys(), 1: sorted} {
		readers.Go(func() {
			if r, err := s.Range(s.ctx, r); len(r.GetKvs()) < keys {
				t.Errorf("got %d keys: %v", len(r.GetKvs()), err)
			}
		})
	}
	for keys, branch := range map[int][]*pb.RequestOp{10: ops(get(allKeys())), 11: ops(put("z"), get(allKeys()))} {
		readers.Go(func() {
			r, err := s.Txn(s.ctx, &pb.TxnRequest{Success: branch})
			if err != nil || len(r.Responses[len(branch)-1].GetResponseRange().Kvs) < keys {
				t.Errorf("a transaction got fewer than %d keys: %v", keys, err)
			}
		})
	}
	s.await("the others wait", func() bool {
		return b.Waiting() == 4
	})
	must(s.Range(s.ctx, &pb.RangeRequest{Key: []byte("k000")}))
	s.wantError(conn.Close(), nil)
	s.await("the broken connection's loan comes back", func() bool {
		runtime.GC()
		return b.Lent() == 0
	})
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
