package peer

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/tenure-db/tenure/internal/wire"
)

func forward(number uint64, commands ...wire.Command) wire.Message {
	return wire.Message{Forward: &wire.Forward{Number: number, Commands: commands}}
}

var (
	renewal  = wire.Renewal([]int64{1})
	largePut = wire.Command{Kind: wire.Put, Body: make([]byte, 1<<20)}
)

func TestMessagesArriveInOrderUnlessTheirSenderIsFalse(t *testing.T) {
	for _, kind := range []raftpb.MessageType{raftpb.MsgApp, raftpb.MsgAppResp} {
		a, b := newEnd(t, 1), newEnd(t, 2)
		join(t, a, b)
		for i := range uint64(50) {
			m := a.message(kind, i, 100<<10)
			m.Raft.From = new(1 + 2*(i%2))
			a.send(t, b, m)
		}
		for want := uint64(0); want < 50; want += 2 {
			if got := await(t, b.received).Raft.GetIndex(); got != want {
				t.Fatalf("got %v %d, want %d", kind, got, want)
			}
		}
	}
}

func TestUrgentMessagesOvertakeAllThatIsLarge(t *testing.T) {
	a, b := newEnd(t, 1), newEnd(t, 2)
	pace, release := holdLarge()
	b.at(newProxy(t, b.url, pace).url)
	join(t, a, b)

	// More than gRPC's window and the kernel's buffers hold.
	const appends = 24
	for i := range uint64(appends) {
		a.send(t, b, a.message(raftpb.MsgApp, i, 1<<20))
	}
	a.send(t, b, forward(1, renewal, largePut))
	a.send(t, b, a.message(raftpb.MsgApp, appends, 0))
	sent := make(chan error)
	go func() { sent <- a.sendSnapshot(b, nil, make([]byte, 1<<20)) }()

	for _, kind := range []raftpb.MessageType{
		raftpb.MsgHeartbeat, raftpb.MsgHeartbeatResp, raftpb.MsgAppResp, raftpb.MsgPreVote, raftpb.MsgPreVoteResp,
		raftpb.MsgVote, raftpb.MsgVoteResp, raftpb.MsgTimeoutNow, raftpb.MsgReadIndex, raftpb.MsgReadIndexResp,
	} {
		a.send(t, b, a.message(kind, 0, 0))
		if got := await(t, b.received).Raft.GetType(); got != kind {
			t.Fatalf("got a %v, want a %v", got, kind)
		}
	}
	a.send(t, b, forward(2, renewal))
	if got := await(t, b.received); got.Forward == nil || got.Forward.Number != 2 {
		t.Fatal("something other than the renewals came first")
	}

	a.send(t, b, wire.Message{Renewed: &wire.Renewed{}})
	if await(t, b.received).Renewed == nil {
		t.Fatal("something other than the answer to renewals came first")
	}

	release()
	for want := range uint64(appends + 1) {
		if want == appends && await(t, b.received).Forward == nil {
			t.Fatal("the forwarded put came out of turn")
		}
		if got := await(t, b.received).Raft.GetIndex(); got != want {
			t.Fatalf("got append %d, want %d", got, want)
		}
	}
	must(t, await(t, sent))
}

func TestFirstReleaseGetsEveryForwardInOrder(t *testing.T) {
	a, b := newEnd(t, 1), newEnd(t, 2)
	b.mu.Lock()
	b.cfg.Self.Links = 0
	b.mu.Unlock()
	pace, release := holdLarge()
	b.at(newProxy(t, b.url, pace).url)
	join(t, a, b)

	a.send(t, b, forward(1, largePut))
	a.send(t, b, forward(2, renewal))
	a.send(t, b, a.message(raftpb.MsgHeartbeat, 0, 0))
	if await(t, b.received).Raft == nil {
		t.Fatal("the renewals overtook the put")
	}
	release()
	for _, want := range []uint64{1, 2} {
		if got := await(t, b.received).Forward.Number; got != want {
			t.Errorf("got batch %d, want %d", got, want)
		}
	}
}

func TestRepeatedAppendIsDroppedWhileTheFirstIsUnderWay(t *testing.T) {
	a, b := newEnd(t, 1), newEnd(t, 2)
	pace, release := holdLarge()
	b.at(newProxy(t, b.url, pace).url)
	join(t, a, b)

	probe := a.message(raftpb.MsgApp, 5, 1<<20)
	for range 10 {
		a.send(t, b, probe)
	}
	a.send(t, b, a.message(raftpb.MsgApp, 6, 0))
	release()
	if got := []uint64{await(t, b.received).Raft.GetIndex(), await(t, b.received).Raft.GetIndex()}; !slices.Equal(got, []uint64{5, 6}) {
		t.Errorf("got the appends %v", got)
	}
	// The follower may have discarded it, so a later copy must get through.
	eventually(t, "a later copy", func() bool {
		a.send(t, b, probe)
		return len(b.received) > 0
	})
}

func TestThinLinkIsNotTakenForASilentOne(t *testing.T) {
	t.Parallel()
	const silence = 1500 * time.Millisecond
	impatient := func(c *Config) {
		c.Silence = silence
		c.SnapshotStall = silence
	}
	a, b := newEnd(t, 1, impatient), newEnd(t, 2, impatient)
	// One message takes twice the silence, in pieces of 8 KiB.
	const size = 512 << 10
	b.at(newProxy(t, b.url, func(_ context.Context, count int) {
		if count > 16<<10 {
			time.Sleep(2 * silence / (size >> 13))
		}
	}).url)
	join(t, a, b)

	a.send(t, b, a.message(raftpb.MsgApp, 0, size))
	must(t, a.sendSnapshot(b, nil, make([]byte, size)))
	await(t, b.received)
	if len(a.events) > 0 {
		t.Errorf("got event %d", <-a.events)
	}
}

func TestSilentLinkIsDialledAnew(t *testing.T) {
	t.Parallel()
	a, b := newEnd(t, 1, func(c *Config) { c.Silence = time.Second }), newEnd(t, 2)
	var silent atomic.Bool
	b.at(newProxy(t, b.url, func(ctx context.Context, _ int) {
		if silent.Load() {
			<-ctx.Done()
		}
	}).url)
	join(t, a, b)
	silent.Store(true)
	a.expect(t, Down)
	silent.Store(false)
	a.expect(t, Up)
}

func TestFullLaneDropsMessagesAndSparesTheOther(t *testing.T) {
	a, b := newEnd(t, 1), newEnd(t, 2)
	pace, _ := holdLarge()
	b.at(newProxy(t, b.url, pace).url)
	join(t, a, b)

	taken := 0
	for a.Send(2, forward(0, largePut)) {
		taken += len(largePut.Body)
		if taken > maxBulkBytes+2*windowBytes {
			t.Fatalf("the lane took %d bytes", taken)
		}
	}
	metrics := a.link(2).metrics
	if queued := valueOf(metrics.queueBytes); queued > maxBulkBytes+2<<20 || taken < maxBulkBytes || valueOf(metrics.dropped) != 1 {
		t.Errorf("%d bytes were taken, %v are queued and %v messages dropped", taken, queued, valueOf(metrics.dropped))
	}
	a.send(t, b, a.message(raftpb.MsgHeartbeat, 0, 0))
	await(t, b.received)
}

// BenchmarkRoundTrip times an append and its acknowledgement over loopback.
func BenchmarkRoundTrip(b *testing.B) {
	leader, follower := newEnd(b, 1), newEnd(b, 2)
	join(b, leader, follower)
	entry, ack := leader.message(raftpb.MsgApp, 0, 256), follower.message(raftpb.MsgAppResp, 0, 0)
	b.ReportAllocs()
	for b.Loop() {
		leader.Send(2, entry)
		<-follower.received
		follower.Send(1, ack)
		<-leader.received
	}
}
