package replica

import (
	"fmt"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"pgregory.net/rapid"

	"github.com/tenure-db/tenure/internal/wire"
)

// In a script, four large puts fill the window, and 64 the backlog.
const large = 16<<10 - 6

func (m *actor) flood(client string, count int) (writes []*Request) {
	for range count {
		writes = append(writes, m.submitAs(client, put(large)))
	}
	return writes
}

func TestFloodIsRefusedAtOnceAndOthersAreNot(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	s.slowAllSyncs(10 * ms)
	flood := s.b.flood("greedy", 100)
	s.wait(0)
	s.b.want(flood[63], "waiting")
	s.b.want(flood[64], rpctypes.ErrGRPCRequestTooManyRequests)

	write := s.b.submitAs("polite", put(large))
	s.wait(0)
	s.b.want(flood[63], rpctypes.ErrGRPCRequestTooManyRequests)
	s.wait(40 * ms)
	s.b.want(write, "ok")
	s.b.want(flood[20], "waiting")
}

func TestSmallWriteDoesNotWaitForFloodsOnEveryMember(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	s.slowAllSyncs(100 * ms)
	for _, m := range s.actors() {
		m.flood("greedy", 30)
	}
	s.wait(250 * ms)
	write := s.b.submitAs("polite", put(10))
	s.wantBetween("the write", s.until(func() bool { return s.b.outcome(write) == "ok" }), 100*ms, 200*ms)
}

func TestFloodYieldsOnlyWhileItsBytesHoldUpLightWrites(t *testing.T) {
	q := newFairQueue(Load{Calls: 4096, Bytes: 4000}, Load{Calls: 5000, Bytes: 1 << 20}, time.Second)
	var now time.Duration
	// round lets a flood fill the window, and answers it after a light write that takes so long.
	round := func(took time.Duration) (floodSent int) {
		var sent []*Request
		for range 5 {
			if req := (&Request{Client: "greedy", Command: wire.Command{Body: make([]byte, 1000)}}); q.add(req) {
				sent = append(sent, req)
			}
		}
		light := &Request{Client: "polite", sentAt: now}
		if !q.add(light) {
			t.Fatal("the light write had to wait")
		}
		now += took
		q.remove(func(*Request) bool { return true })
		for _, req := range append(sent, light) {
			q.courtesy.observe(req, now)
			q.finish(req)
		}
		return len(sent)
	}
	for i, step := range []struct {
		took     time.Duration
		times    int
		wantSent int
	}{
		{2 * ms, 3, 4},
		{20 * ms, 3, 4}, // Slower, but not slow.
		{60 * ms, 2, 1},
		{10 * ms, 150, 1},
		{10 * ms, 60, 4},
		{100 * ms, 60, 4}, // The disk has become slow.
		{200 * ms, 2, 4},
	} {
		sent := 0
		for range step.times {
			sent = round(step.took)
		}
		if sent != step.wantSent {
			t.Errorf("step %d: the flood had %d commands on their way, want %d", i, sent, step.wantSent)
		}
	}
}

func TestDeletesAndRenewalsHaveRoomBesideAFloodFromTheSameClient(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	s.slowAllSyncs(10 * ms)
	s.b.flood("", 100)
	deletion := s.b.submit(command(wire.DeleteRange, &pb.DeleteRangeRequest{Key: []byte("x")}))
	renewal := s.b.submit(renewal(1))
	s.wait(30 * ms)
	s.b.want(deletion, "ok")
	s.b.want(renewal, "ok")
}

func TestAbandonedWriteIsNeverProposed(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	s.slowAllSyncs(10 * ms)
	s.b.flood("", 4)
	abandoned := make(chan struct{})
	s.b.Submit(&Request{Command: put(large), Abandoned: abandoned})
	s.wait(ms)
	close(abandoned)
	s.wait(time.Second)
	s.b.wantPuts(4)
}

func TestWriteThatCouldNotBeAnsweredInTimeIsRefusedUnsent(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	s.slowAllSyncs(300 * ms)
	s.b.flood("", 8)
	hasty := &Request{Command: put(large), Patience: time.Second}
	s.b.Submit(hasty)
	s.wait(5 * time.Second)
	s.b.want(hasty, rpctypes.ErrGRPCRequestTooManyRequests)
	s.b.wantPuts(8)
}

func TestNothingTimesOutUnderLastingOverload(t *testing.T) {
	s := newScript(t, wire.NewestFormat)
	s.slowAllSyncs(700 * ms)
	var writes []*Request
	for range 300 {
		writes = append(writes, s.b.flood("", 5)...)
		s.wait(100 * ms)
	}
	s.wait(8 * time.Second)
	outcomes := map[string]int{}
	for _, write := range writes {
		outcomes[s.b.outcome(write)]++
	}
	// A window of four gets through in at most two syncs.
	if outcomes["ok"] < 4*30_000/1400 || outcomes["ok"]+outcomes[rpctypes.ErrGRPCRequestTooManyRequests.Error()] != len(writes) {
		t.Errorf("the writes ended as %v", outcomes)
	}
}

func TestFairQueueKeepsItsBoundsAndEmptiesWhole(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		allowance := Load{Calls: 200, Bytes: 8000}
		q := newFairQueue(Load{Calls: 128, Bytes: 1000}, allowance, time.Second)
		var sent []*Request
		open := 0
		finishOne := func(i int, took time.Duration) {
			q.measure(sent[i], took)
			q.finish(sent[i])
			sent = append(sent[:i], sent[i+1:]...)
			open--
			for req := q.next(); req != nil; req = q.next() {
				sent = append(sent, req)
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"add": func(t *rapid.T) {
				req := &Request{Client: fmt.Sprint(rapid.IntRange(0, 5).Draw(t, "client"))}
				req.Command.Body = make([]byte, rapid.SampledFrom([]int{0, 5, 400, 1500}).Draw(t, "bytes"))
				open++
				if q.add(req) {
					sent = append(sent, req)
				}
			},
			"finish": func(t *rapid.T) {
				if len(sent) > 0 {
					finishOne(rapid.IntRange(0, len(sent)-1).Draw(t, "which"), time.Duration(rapid.IntRange(0, 3000).Draw(t, "ms"))*ms)
				}
			},
			"abandon": func(t *rapid.T) {
				client := fmt.Sprint(rapid.IntRange(0, 5).Draw(t, "client"))
				open -= len(q.remove(func(req *Request) bool { return req.Client == client }))
			},
			"": func(t *rapid.T) {
				for ; q.overloaded(); open-- {
					q.evict()
				}
				if q.held.Calls != open || q.held.Calls > allowance.Calls || q.held.Bytes > allowance.Bytes {
					t.Fatalf("it holds %+v of %d open requests", q.held, open)
				}
			},
		})
		for len(sent) > 0 {
			finishOne(0, 0)
		}
		if q.held != (Load{}) || q.sentLight != (Load{}) || len(q.clients)+q.leastSent.Len()+q.mostHeld.Len() > 0 {
			t.Fatalf("%+v is left, of %d clients", q.held, len(q.clients))
		}
	})
}
