package gateway

import (
	"errors"
	"io"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/goleak"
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

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }
