package gateway

import (
	"errors"
	"io"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

func TestSizeLimitAppliesToEachRequestOfAStream(t *testing.T) {
	const requests = 1000
	d := newDecoder(strings.NewReader(strings.Repeat(`{"ID":7}`+"\n", requests)+`{"ID":`+strings.Repeat(" ", 200)+`7}`), 64)
	for i := range requests {
		var r pb.LeaseKeepAliveRequest
		if err := d.next(&r); err != nil || r.ID != 7 {
			t.Fatalf("request %d: ID %d, %v", i, r.ID, err)
		}
	}
	if err := d.next(&pb.LeaseKeepAliveRequest{}); status.Code(err) != codes.ResourceExhausted {
		t.Errorf("oversized request: %v", err)
	}
}

func FuzzDecoderEndsCleanlyOrWithAStatus(f *testing.F) {
	for _, seed := range []string{"", " \n", "{", "[]", "null", `{"success":[{"request_put":{"key":"YQ"}}]}{}`, `{"compare":7}`, strings.Repeat("[", 300)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, body string) {
		d := newDecoder(strings.NewReader(body), 256)
		var err error
		for err == nil {
			err = d.next(&pb.TxnRequest{})
		}
		if code := status.Code(err); !errors.Is(err, io.EOF) && code != codes.InvalidArgument && code != codes.ResourceExhausted {
			t.Errorf("%q: %v", body, err)
		}
	})
}

func TestLargeRangesShareABudget(t *testing.T) {
	g, err := New(nil, Options{})
	if err != nil {
		t.Fatal(err)
	}
	kv := &mvccpb.KeyValue{Value: make([]byte, 1<<20)}
	ranged := func(mebibytes int) *pb.RangeResponse {
		r := &pb.RangeResponse{}
		for range mebibytes {
			r.Kvs = append(r.Kvs, kv)
		}
		return r
	}
	release, err := g.budget(ranged(2 * rangeBudgetBytes >> 20))
	if err != nil {
		t.Fatalf("a range beyond the budget, alone: %v", err)
	}
	if _, err := g.budget(ranged(1)); !errors.Is(err, rpctypes.ErrGRPCRequestTooManyRequests) {
		t.Errorf("a second large range: %v", err)
	}
	if _, err := g.budget(ranged(0)); err != nil {
		t.Errorf("a small range: %v", err)
	}
	release()
	if _, err := g.budget(ranged(1)); err != nil {
		t.Errorf("a large range after the first was taken: %v", err)
	}
}
