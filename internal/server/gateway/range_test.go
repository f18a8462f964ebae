package gateway

import (
	"net/http/httptest"
	"strconv"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

func TestRangeWrittenInPiecesIsTheSameDocument(t *testing.T) {
	want := &pb.RangeResponse{
		Header: &pb.ResponseHeader{Revision: 9}, More: true, Count: 3,
		Kvs: []*mvccpb.KeyValue{{Key: []byte("a"), Version: 1}, {Key: []byte("b"), Value: make([]byte, 100<<10)}},
	}
	w, got := httptest.NewRecorder(), &pb.RangeResponse{}
	if err := writeLargeRange(w, proto.CloneOf(want), false); err != nil {
		t.Fatal(err)
	}
	if err := protojson.Unmarshal(w.Body.Bytes(), got); err != nil || !proto.Equal(got, want) {
		t.Errorf("wrote %.200s: %v", w.Body, err)
	}
	if length := w.Header().Get("Content-Length"); length != strconv.Itoa(w.Body.Len()) {
		t.Errorf("announced %q bytes to an HTTP/1.0 client, and wrote %d", length, w.Body.Len())
	}
}
