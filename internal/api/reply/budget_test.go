package reply

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.uber.org/goleak"
	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	"github.com/tenure-db/tenure/internal/node"
)

func testBudget() *Budget {
	return NewBudget(100, prometheus.NewCounter(prometheus.CounterOpts{Name: "test"}))
}

func TestBorrowerWaitsForRoomAndSmallLoansPassIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := testBudget()
		huge := b.TryBorrow(1 << 30)
		granted := make(chan *Loan, 1)
		go func() {
			l, _ := b.Borrow(t.Context(), 50, time.Minute)
			granted <- l
		}()
		synctest.Wait()
		if large, small := b.TryBorrow(20), b.TryBorrow(5); large != nil || small == nil || len(granted) > 0 {
			t.Fatalf("large loan %v, small loan %v, %d waiters served", large, small, len(granted))
		}
		huge.Repay()
		huge.Repay()
		if <-granted == nil || b.Lent() != 55 {
			t.Fatalf("%d lent", b.Lent())
		}
	})
}

func TestBorrowerThatGivesUpOwesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := testBudget()
		first := b.TryBorrow(75)
		if _, err := b.Borrow(t.Context(), 50, time.Second); !errors.Is(err, rpctypes.ErrGRPCRequestTooManyRequests) {
			t.Errorf("out of patience: %v", err)
		}
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		if _, err := b.Borrow(ctx, 50, time.Second); !errors.Is(err, context.Canceled) {
			t.Errorf("cancelled: %v", err)
		}
		if first.Repay(); b.Lent() != 0 {
			t.Errorf("%d lent", b.Lent())
		}
	})
}

func TestMessageDecodesToWhatWasAddedAndRepaysWhenFreed(t *testing.T) {
	size := rapid.OneOf(rapid.IntRange(0, 100), rapid.IntRange(shareBytes-2, shareBytes+2), rapid.IntRange(0, 1<<19))
	rapid.Check(t, func(t *rapid.T) {
		want := &pb.LeaseTimeToLiveResponse{
			Header: &pb.ResponseHeader{ClusterId: 1<<64 - 1, MemberId: 1 << 63, Revision: rapid.Int64().Draw(t, "revision"), RaftTerm: 1 << 63},
			ID:     rapid.Int64().Draw(t, "id"),
		}
		m := NewMessage(size.Draw(t, "expected"))
		m.Varint(2, want.ID)
		for i, n := range rapid.SliceOfN(size, 0, 20).Draw(t, "sizes") {
			want.Keys = append(want.Keys, bytes.Repeat([]byte{byte(i)}, n))
			m.Bytes(5, want.Keys[i])
		}
		b := testBudget()
		var l *Loan
		if rapid.Bool().Draw(t, "borrowed") {
			l = b.TryBorrow(1)
		}
		m.Finish(AppendHeader(nil, node.Status{ClusterID: 1<<64 - 1, MemberID: 1 << 63, Term: 1 << 63}, want.Header.Revision), l)

		got := new(pb.LeaseTimeToLiveResponse)
		if err := proto.Unmarshal(m.parts.Materialize(), got); err != nil || !proto.Equal(got, want) {
			t.Fatalf("decoded to something else: %v", err)
		}
		if l != nil && b.Lent() != 1 {
			t.Fatal("repaid before the message was freed")
		}
		if m.parts.Free(); b.Lent() != 0 {
			t.Fatal("not repaid when the message was freed")
		}
	})
}

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }
