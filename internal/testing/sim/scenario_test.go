package sim

import (
	"math/rand/v2"
	"testing"
	"testing/cryptotest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/wire"
)

// scenario plays a script under several seeds, on three members with default
// timeouts. Times are simulated, so the bounds are exact.
func scenario(t *testing.T, script func(w *world)) {
	for seed := range uint64(10) {
		cryptotest.SetGlobalRandom(t, seed)
		w := &world{rand: rand.New(rand.NewPCG(seed, 0)), counts: Counts{}, leases: newLedger()}
		w.settings = settings{members: 3, heartbeat: 100 * ms, requestTimeout: 7 * time.Second, pipelineBytes: 4 << 20, network: ms, disk: 2 * ms, flushEntries: 1000, catchUpEntries: 1000}
		w.weather.cut = map[[2]uint64]time.Duration{}
		w.found()
		w.auditLeadership()
		w.wait(time.Second)
		script(w)
		if w.failure != nil || t.Failed() {
			t.Fatalf("seed %d: %v", seed, w.failure)
		}
	}
}

func (w *world) wait(d time.Duration) { w.runUntil(w.now + d) }

// timeUntil waits for a condition, for at most a minute.
func (w *world) timeUntil(holds func() bool) time.Duration {
	began := w.now
	for !holds() && w.failure == nil && w.now < began+time.Minute {
		w.wait(ms)
	}
	return w.now - began
}

// timeCall returns how long a command takes to succeed on a member.
func (w *world) timeCall(p *process, c wire.Command) time.Duration {
	done := false
	p.call(c, func(r state.Result) { done = w.check(r.Err) })
	return w.timeUntil(func() bool { return done })
}

// timeRead returns how long a linearizable read takes on a member.
func (w *world) timeRead(p *process) time.Duration {
	done := false
	p.read(func(r state.Result) { done = w.check(r.Err) })
	return w.timeUntil(func() bool { return done })
}

func (w *world) write() wire.Command {
	return w.command(wire.Put, &pb.PutRequest{Key: []byte("k"), Value: []byte("v")})
}

// lateness grants a lease, repeats a fault until it ends, and returns by how
// much it outlived its TTL.
func (w *world) lateness(ttlSeconds int64, every time.Duration, fault func()) time.Duration {
	l, sent := w.leases.open(1, ttlSeconds), w.now
	w.timeCall(w.follower(), w.command(wire.LeaseGrant, &pb.LeaseGrantRequest{ID: l.id, TTL: ttlSeconds}))
	for l.ended == 0 && w.failure == nil && w.now < time.Minute {
		if w.wait(every); l.ended == 0 {
			fault()
		}
	}
	return l.ended - sent - l.ttl()
}

func within(t *testing.T, what string, got, most time.Duration) {
	t.Helper()
	if got < 0 || got > most {
		t.Errorf("%s: %v, want at most %v", what, got, most)
	}
}

func TestLeaseEndsOnTime(t *testing.T) {
	for name, c := range map[string]struct {
		fault func(*world)
		most  time.Duration
	}{
		"at rest": {func(*world) {}, 20 * ms},
		"leadership moved every 2 s": {func(w *world) {
			leader, to := w.leader(), w.follower().host.id
			leader.tell(func() { leader.replica.TransferLeadership(to) })
		}, 100 * ms},
		"leader killed every 2 s": {func(w *world) {
			h := w.leader().host
			w.crash(h, false)
			w.after(500*ms, func() { w.start(h) })
		}, time.Second},
		"all killed and restarted at once, every 2 s": {func(w *world) {
			for _, h := range w.hosts {
				w.crash(h, true)
				w.after(ms, func() { w.start(h) })
			}
		}, time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			scenario(t, func(w *world) { within(t, "lateness", w.lateness(5, 2*time.Second, func() { c.fault(w) }), c.most) })
		})
	}
}

func TestPausedLeaderUsesUpAtMostTheWindow(t *testing.T) {
	scenario(t, func(w *world) {
		l := w.leases.open(1, 60)
		granting := w.timeCall(w.leader(), w.command(wire.LeaseGrant, &pb.LeaseGrantRequest{ID: l.id, TTL: l.ttlSeconds}))
		before := w.oracle.machine.View().ClockMicros + granting.Microseconds()
		for _, p := range w.running() {
			p.pausedUntil = w.now + 30*time.Second
		}
		w.wait(30*time.Second + 100*ms)
		if used := time.Duration(w.oracle.machine.View().ClockMicros-before) * time.Microsecond; used > 500*ms {
			t.Errorf("the pause used %v of the lease", used)
		}
	})
}

func TestWriteInFlightSucceedsOnceSoonAfterTheLeaderDies(t *testing.T) {
	scenario(t, func(w *world) {
		leader := w.leader()
		w.after(w.upTo(5*ms), func() { w.crash(leader.host, false) })
		within(t, "the write", w.timeCall(w.follower(), w.write()), 100*ms)
		if w.wait(time.Second); len(w.oracle.log) != 1 {
			t.Errorf("the write applied %d times", len(w.oracle.log))
		}
	})
}

func TestStalledLeaderHandsOver(t *testing.T) {
	for _, stall := range []func(*host){func(h *host) { h.logStalled = time.Hour }, func(h *host) { h.stateStalled = time.Hour }} {
		scenario(t, func(w *world) {
			stalled := w.leader()
			stall(stalled.host)
			w.timeCall(w.follower(), w.write())
			within(t, "the handover", w.timeUntil(func() bool { return w.leader() != nil && w.leader() != stalled }), 3500*ms)
		})
	}
}

func TestFlappingLinkCausesNoElection(t *testing.T) {
	scenario(t, func(w *world) {
		leader, flapping := w.leader(), w.follower()
		term := leader.replica.Status().Term
		for range 10 {
			w.isolate(flapping)
			flapping.tell(func() { flapping.replica.Gone(leader.host.id) })
			w.wait(w.upTo(3 * time.Second))
		}
		if s := leader.replica.Status(); w.leader() != leader || s.Term != term {
			t.Errorf("the term went from %d to %d", term, s.Term)
		}
	})
}

func TestDistantMembersDoNotMakeWritesWaitForEachOther(t *testing.T) {
	scenario(t, func(w *world) {
		w.network, w.disk = 80*ms, ms
		leader := w.leader()
		_, before := leader.log.Span()
		for range 3 {
			leader.call(w.write(), func(r state.Result) { w.check(r.Err) })
			w.wait(ms)
			leader.call(w.write(), func(r state.Result) { w.check(r.Err) })
			w.wait(14 * ms)
		}
		if _, last := leader.log.Span(); last < before+3 || last >= before+6 {
			t.Errorf("six writes in 45 ms made %d entries", last-before)
		}
	})
}

func TestIdleClusterWritesNothing(t *testing.T) {
	scenario(t, func(w *world) {
		w.lateness(1, time.Second, func() {})
		before := w.oracle.machine.View().Index
		if w.wait(20 * time.Second); w.oracle.machine.View().Index != before {
			t.Errorf("the log grew from %d to %d", before, w.oracle.machine.View().Index)
		}
	})
}

func TestDeposedLeaderAnswersNoReadFromItsOldView(t *testing.T) {
	scenario(t, func(w *world) {
		deposed, follower := w.leader(), w.follower()
		deposed.pausedUntil = w.now + 5*time.Second
		for _, h := range w.hosts {
			w.weather.cut[[2]uint64{h.id, deposed.host.id}] = deposed.pausedUntil + time.Second
		}
		w.timeCall(follower, w.write())
		w.timeRead(deposed)
		if deposed.view.KV.Len() != 1 {
			t.Error("the read missed an acknowledged write")
		}
	})
}
