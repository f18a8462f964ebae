package reply

import (
	"bytes"
	"net"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/goleak"
	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	"github.com/tenure-db/tenure/internal/node"
	"github.com/tenure-db/tenure/internal/share"
)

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
		near, _ := net.Pipe()
		b := share.NewPool(share.Options{Limit: 100})
		var l *share.Loan
		if rapid.Bool().Draw(t, "borrowed") {
			l = b.NewLoan(share.NewConn(near).Client())
			l.Set(1)
		}
		m.Header(node.Status{ClusterID: 1<<64 - 1, MemberID: 1 << 63, Term: 1 << 63}, want.Header.Revision)
		m.Seal(share.Loans{l})

		got := new(pb.LeaseTimeToLiveResponse)
		if err := proto.Unmarshal(m.parts.Materialize(), got); err != nil || !proto.Equal(got, want) {
			t.Fatalf("decoded to something else: %v", err)
		}
		last := len(m.parts) - 1
		m.parts[:last].Free()
		if l != nil && b.Used() != 1 {
			t.Fatal("repaid before the message was freed")
		}
		m.parts[last].Free()
		if b.Used() != 0 {
			t.Fatal("not repaid when the message was freed")
		}
	})
}

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }
