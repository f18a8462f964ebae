package peer

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"strings"
	"testing"
	"time"

	"go.etcd.io/raft/v3/raftpb"
	"go.uber.org/goleak"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/wire"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func dial(ctx context.Context, address string) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, "tcp", address)
}

type end struct {
	*Transport
	member   member.Member
	received chan wire.Message
	links    chan LinkEvent
	refusals chan error
}

func offer[T any](c chan T, v T) {
	select {
	case c <- v:
	default:
	}
}

func await[T any](t *testing.T, c chan T) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(time.Minute):
		t.Fatal("nothing came")
		panic("unreachable")
	}
}

func newEnd(t *testing.T, id uint64) *end {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	e := &end{
		member:   member.Member{ID: id, DiskID: id, PeerURLs: []string{listener.Addr().String()}},
		received: make(chan wire.Message, 100), links: make(chan LinkEvent, 100), refusals: make(chan error, 1),
	}
	e.Transport = New(Config{
		Self: wire.Hello{ClusterID: 7, From: id, DiskID: id, BootID: id, Format: 1, PeerURLs: e.member.PeerURLs},
		Dial: dial, Silence: time.Minute, Logger: slog.New(slog.DiscardHandler),
		Receive: func(_ uint64, messages []wire.Message) {
			for _, m := range messages {
				offer(e.received, m)
			}
		},
		Link:    func(_ uint64, event LinkEvent) { offer(e.links, event) },
		Refused: func(err error) { offer(e.refusals, err) },
	})
	e.Serve([]net.Listener{listener})
	t.Cleanup(e.Stop)
	return e
}

func clusterOf(members ...member.Member) *member.Cluster {
	return &member.Cluster{ID: 7, Members: members}
}

func TestMessagesArriveInOrderUnlessTheirSenderIsFalse(t *testing.T) {
	a, b := newEnd(t, 1), newEnd(t, 2)
	a.SetCluster(clusterOf(a.member, b.member))
	await(t, a.links)
	for i := range uint64(50) {
		a.Send(2, wire.Message{Raft: &raftpb.Message{From: new(1 + 2*(i%2)), Index: &i}})
	}
	for want := uint64(0); want < 50; want += 2 {
		if got := await(t, b.received).Raft.GetIndex(); got != want {
			t.Fatalf("got message %d, want %d", got, want)
		}
	}
	// b has never heard of a, and must be able to answer all the same.
	if event := await(t, b.links); event != Up || !b.Send(1, wire.Message{Forward: &wire.Forward{Term: 9}}) {
		t.Fatalf("b's link: event %d", event)
	}
	if got := await(t, a.received).Forward; got.Term != 9 {
		t.Errorf("got %+v", got)
	}
}

func TestClosedPortIsReportedAsAProcessGone(t *testing.T) {
	a, b := newEnd(t, 1), newEnd(t, 2)
	a.SetCluster(clusterOf(a.member, b.member))
	await(t, a.links)
	b.Stop()
	if first, second := await(t, a.links), await(t, a.links); first != Down || second != Gone {
		t.Errorf("got events %d and %d", first, second)
	}
	if a.Connected(2) || a.Send(2, wire.Message{}) {
		t.Error("the link takes messages")
	}
}

func TestRemovedOrWipedMemberIsToldToStop(t *testing.T) {
	for _, want := range []error{ErrRemoved, ErrWiped} {
		a, b := newEnd(t, 1), newEnd(t, 2)
		known := clusterOf(member.Member{ID: 1, DiskID: 99, PeerURLs: a.member.PeerURLs}, b.member)
		if errors.Is(want, ErrRemoved) {
			known.Members, known.Removed = known.Members[1:], []uint64{1}
		}
		b.SetCluster(known)
		a.SetCluster(clusterOf(a.member, b.member))
		if got := await(t, a.refusals); !errors.Is(got, want) || a.Connected(2) {
			t.Errorf("got %v, want %v", got, want)
		}
	}
}

func TestStrangersAndBadFramesAreRefusedWithTheCause(t *testing.T) {
	e := newEnd(t, 2)
	good := wire.Hello{Protocol: wire.Protocol, ClusterID: 7, From: 1, To: 2}
	edited := func(edit func(*wire.Hello)) []byte {
		h := good
		edit(&h)
		return h.Marshal()
	}
	for want, frames := range map[string][][]byte{
		"speaks protocol":       {edited(func(h *wire.Hello) { h.Protocol++ })},
		"cluster ID mismatch":   {edited(func(h *wire.Hello) { h.ClusterID++ })},
		"member ID mismatch":    {edited(func(h *wire.Hello) { h.To++ })},
		"greeting is malformed": {{0xff}},
		"malformed data":        {good.Marshal(), {0xff}},
		"larger than max":       {good.Marshal(), make([]byte, maxFrameBytes(0)+1)},
	} {
		c, err := open(t.Context(), dial, e.member.PeerURLs, messagesStream)
		if err != nil {
			t.Fatal(err)
		}
		for _, frame := range frames {
			_, err = c.exchange(frame)
		}
		if c.close(); status.Code(err) == codes.OK || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestGreetingIsKnownOnlyWhileItsMemberIsConnected(t *testing.T) {
	a, b := newEnd(t, 1), newEnd(t, 2)
	a.SetCluster(clusterOf(a.member, b.member))
	await(t, a.links)
	if hello, ok := a.Greeting(2); !ok || hello.From != 2 || hello.Format != 1 {
		t.Errorf("got %+v, %v", hello, ok)
	}
	b.Stop()
	await(t, a.links)
	if hello, ok := a.Greeting(2); ok {
		t.Errorf("got %+v from a member that has stopped", hello)
	}
}

func TestMemberBelowTheClustersFormatIsRefusedAtBothEnds(t *testing.T) {
	raised, outdated := newEnd(t, 1), newEnd(t, 2)
	raised.SetCluster(&member.Cluster{ID: 7, Format: 2})
	for _, pair := range [][2]*end{{raised, outdated}, {outdated, raised}} {
		caller, called := pair[0], pair[1]
		c, err := open(t.Context(), dial, called.member.PeerURLs, messagesStream)
		if err != nil {
			t.Fatal(err)
		}
		_, err = caller.greet(c, called.member.ID)
		c.close()
		if err == nil || !strings.Contains(err.Error(), "member 2 runs a release that knows only format 1") {
			t.Errorf("member %d called: %v", caller.member.ID, err)
		}
	}
}
