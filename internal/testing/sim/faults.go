package sim

import (
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/testing/history"
	"github.com/tenure-db/tenure/internal/wire"
)

// maxHosts bounds the members that a run ever has.
const maxHosts = 9

// startFaults picks some kinds of fault for this run. A few kinds, often, go
// deeper than all kinds now and then.
func (w *world) startFaults() {
	w.weather.cut = map[[2]uint64]time.Duration{}
	w.startJoins()
	kinds := slices.DeleteFunc([]func(*process){
		w.storm, w.cutOneWay, w.isolate, w.pause, w.stallLog, w.stallState, w.crashOne, w.crashAll,
		w.moveLeader, w.falseAlarm, w.changeMembers, w.compact, w.slowDown, w.fillDisk,
	}, func(func(*process)) bool { return w.chance(0.6) })
	var next func()
	next = func() {
		if w.stopping || len(kinds) == 0 {
			return
		}
		if victim := w.victim(); victim != nil {
			pick(w, kinds...)(victim)
		}
		w.after(w.upTo(w.faultGap), next)
	}
	w.after(w.upTo(w.faultGap), next)
}

// victim favours the leader.
func (w *world) victim() *process {
	if leader := w.leader(); leader != nil && w.chance(0.5) {
		return leader
	}
	return w.anyProcess()
}

func (w *world) anyProcess() *process {
	if running := w.running(); len(running) > 0 {
		return pick(w, running...)
	}
	return nil
}

// follower returns a process that does not lead. There must be one.
func (w *world) follower() *process {
	for {
		if p := w.anyProcess(); p != w.leader() {
			return p
		}
	}
}

func (w *world) faultEnd() time.Duration { return w.now + w.upTo(pick(w, 300*ms, 2000*ms, 5000*ms)) }

func (w *world) stopFaults() {
	w.log("faults stop")
	w.stopping = true
	w.weather = weather{}
	for _, h := range w.hosts {
		h.logStalled = 0
		h.stateStalled = 0
		h.recoverSpeed()
		h.setRoom(replica.Ample)
		w.start(h)
		if h.process != nil {
			h.process.pausedUntil = 0
			clear(h.process.links)
		}
	}
}

func (w *world) storm(*process) {
	w.weather.stormUntil = w.faultEnd()
	w.weather.loss = pick(w, 0, 0.05, 0.3)
	w.weather.delay = pick(w, 30*ms, 1500*ms)
	w.note("storm", w.weather.stormUntil, w.weather.loss, w.weather.delay)
}

func (w *world) cutOneWay(p *process) {
	ends := [2]uint64{p.host.id, w.anyProcess().host.id}
	if w.chance(0.5) {
		slices.Reverse(ends[:])
	}
	w.weather.cut[ends] = w.faultEnd()
	w.note("one-way partition", ends, w.weather.cut[ends])
}

func (w *world) isolate(p *process) {
	end := w.faultEnd()
	w.note("isolation", p.host.id, end)
	for _, other := range w.hosts {
		w.weather.cut[[2]uint64{p.host.id, other.id}] = end
		w.weather.cut[[2]uint64{other.id, p.host.id}] = end
	}
}

func (w *world) pause(p *process) {
	p.pausedUntil = w.faultEnd()
	w.note("pause", p.host.id, p.pausedUntil)
	w.after(p.pausedUntil-w.now-ms, func() { w.probe(p) })
}

func (w *world) stallLog(p *process) {
	p.host.logStalled = w.faultEnd()
	w.note("log stall", p.host.id, p.host.logStalled)
}

func (w *world) stallState(p *process) {
	p.host.stateStalled = w.faultEnd()
	w.note("state stall", p.host.id, p.host.stateStalled)
}

func (w *world) crashOne(p *process) {
	w.note("crash", p.host.id)
	// The store flushes when it likes, so the state may be ahead of the log's
	// commit index.
	if w.chance(0.3) {
		w.check(p.host.state.Flush())
	}
	w.crashAndRestart(p.host)
}

func (w *world) crashAndRestart(h *host) {
	w.crash(h, w.chance(0.3))
	w.after(w.faultEnd()-w.now, func() { w.start(h) })
}

func (w *world) crashAll(*process) {
	w.note("crash of all")
	for _, p := range w.running() {
		w.crashAndRestart(p.host)
	}
}

func (w *world) moveLeader(*process) {
	if leader, to := w.leader(), w.anyProcess().host.id; leader != nil {
		w.note("handover", leader.host.id, to)
		leader.tell(func() { leader.replica.TransferLeadership(to) })
	}
}

// falseAlarm is a link that breaks with a write in flight, and may be refused
// once, though both ends live.
func (w *world) falseAlarm(p *process) {
	other := w.anyProcess()
	if other == p {
		return
	}
	w.note("flap", other.host.id, p.host.id)
	w.operate(other, history.Put, map[string]int64{}, func() {})
	w.after(w.upTo(w.network), func() {
		other.tell(func() { other.replica.Disconnected(p.host.id) })
		if w.chance(0.5) {
			other.tell(func() { other.replica.Gone(p.host.id) })
		}
		w.after(w.upTo(pick(w, w.network, w.heartbeat)), func() { other.tell(func() { other.replica.Connected(p.host.id) }) })
	})
}

// changeMembers makes no check of the quorum, as the API would. Every member
// that is added gets started, so the cluster can always recover.
func (w *world) changeMembers(p *process) {
	cluster := w.oracle.machine.View().Cluster
	var c wire.Command
	switch learners := cluster.Learners(); {
	case len(learners) > 0 && w.chance(0.7):
		c = member.Promote(learners[0])
	case len(w.hosts) < maxHosts && w.chance(0.6):
		h := w.newHost()
		m := describe(h.id)
		m.Learner = w.chance(0.6)
		c = member.Add(m, 2)
		w.after(w.upTo(time.Second), func() { w.start(h) })
	default:
		c = member.Remove(p.host.id)
	}
	c.Caller.User = rootUser
	w.log("propose change %d %s", c.Kind, c.Body)
	w.anyProcess().call(c, func(r state.Result) {
		if r.Err == nil {
			w.note("membership change", c.Kind)
		}
	})
}

// refuseRemoved stops for good the members that this one knows to be removed, as
// its handshake would.
func (p *process) refuseRemoved() {
	w := p.world
	cluster := p.view.Cluster
	if cluster.IsRemoved(p.host.id) {
		return
	}
	for _, id := range cluster.Removed {
		if h := w.hosts[id-1]; !h.retired {
			h.retired = true
			w.after(w.upTo(time.Second), func() { w.crash(h, false) })
		}
	}
}

func (w *world) compact(p *process) {
	revision := p.view.KV.Revision() - w.rand.Int64N(5)
	p.call(w.command(wire.Compact, &pb.CompactionRequest{Revision: revision}), func(r state.Result) {
		if r.Err == nil {
			w.note("compaction", revision)
		}
	})
}
