package gateway

import (
	"net/http/httptest"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

func TestLargeRangesShareABudget(t *testing.T) {
	g := &Gateway{}
	receive := func(valueBytes int) *meteredCodec {
		wire, _ := proto.Marshal(&pb.RangeResponse{Kvs: []*mvccpb.KeyValue{{Value: make([]byte, valueBytes)}}})
		c := &meteredCodec{CodecV2: encoding.GetCodecV2("proto"), gateway: g}
		if err := c.Unmarshal(mem.BufferSlice{mem.SliceBuffer(wire)}, &pb.RangeResponse{}); err != nil {
			t.Fatal(err)
		}
		return c
	}
	g.rangeBytes.Store(rangeBudgetBytes - 3*largeRangeBytes/2)
	first, second, small := receive(largeRangeBytes), receive(largeRangeBytes), receive(largeRangeBytes-100)
	if first.refused || !second.refused || small.refused {
		t.Errorf("with room for one, refused: first %v, second %v, a small one %v", first.refused, second.refused, small.refused)
	}
	first.release()
	if receive(largeRangeBytes).refused {
		t.Error("refused after the first was taken")
	}
}

func TestRangeWrittenInPiecesIsTheSameDocument(t *testing.T) {
	want := &pb.RangeResponse{
		Header: &pb.ResponseHeader{Revision: 9}, More: true, Count: 3,
		Kvs: []*mvccpb.KeyValue{{Key: []byte("a"), Version: 1}, {Key: []byte("b"), Value: make([]byte, 100<<10)}},
	}
	w, got := httptest.NewRecorder(), &pb.RangeResponse{}
	if err := writeLargeRange(w, proto.CloneOf(want)); err != nil {
		t.Fatal(err)
	}
	if err := protojson.Unmarshal(w.Body.Bytes(), got); err != nil || !proto.Equal(got, want) {
		t.Errorf("wrote %.200s: %v", w.Body, err)
	}
}
