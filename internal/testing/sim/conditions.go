package sim

import (
	"fmt"
	"time"
)

// A run under conditions has no passing faults. One thing is slow from start to
// end, and the cluster must go on working at the pace that this allows.

const (
	// One seed in conditionsEvery runs under a condition. They take turns.
	conditionsEvery = 12
	// forever outlasts any run.
	forever = time.Hour
)

// slowDisk adds to the time of a host's syncs, or of its applies.
type slowDisk struct {
	delay time.Duration
	// share is the share of the operations that are slow. The rest are as usual.
	share float64
}

// slowdown returns what a disk adds to its next operation.
func (p *process) slowdown(d slowDisk) time.Duration {
	if d.delay == 0 || !p.world.chance(d.share) {
		return 0
	}
	p.slowUntil(p.world.now + d.delay)
	return d.delay
}

func (p *process) slowUntil(end time.Duration) { p.slowedUntil = max(p.slowedUntil, end) }

// A condition makes something slow, and says what that may cost.
type condition func() allowance

// allowance is what a condition may cost.
type allowance struct {
	// afflicted is the member whose own writes and reads may fail, if there is one.
	afflicted *host
	elections int
	// flood asks for more writes than the cluster can take.
	flood bool
}

func (w *world) conditions() []condition {
	return []condition{
		w.slowSyncsOnAll, w.longStepsOnAll, w.longRoundTrips, w.slowDiskOnOne, w.hungDiskOnOne,
		w.thinLinkToOne, w.overloadedDisks, w.overloadedLinks, w.fullDiskOnOne,
	}
}

// runUnderConditions takes the place of the clients and faults of a usual run.
func (w *world) runUnderConditions(turn uint64) {
	w.runUntil(2 * time.Second)
	if w.leader() == nil {
		w.check(fmt.Errorf("progress: a healthy cluster has no leader after %v", w.now))
		return
	}
	conditions := w.conditions()
	progress := w.watchProgress(conditions[turn%uint64(len(conditions))]())
	w.runUntil(w.duration)
	w.check(progress.verdict())
}

func (w *world) chooseConditionSettings() {
	w.underConditions = true
	w.members = pick(w, 3, 3, 5)
	w.heartbeat = 100 * ms
	w.requestTimeout = 7 * time.Second
	w.pipelineBytes = 16 << 10
	w.catchUpEntries = 5000
	w.flushEntries = 200
	w.duration = 32 * time.Second
}

func (w *world) slowSyncsOnAll() allowance {
	disk := slowDisk{delay: pick(w, 10*ms, 100*ms, 300*ms, 700*ms, 1500*ms), share: pick(w, 1, 1, 0.5)}
	w.note("slow syncs on all", disk)
	for _, h := range w.hosts {
		h.slowLog = disk
	}
	// A disk that is slow only at times can be the slowest for a while.
	if disk.share < 1 {
		return allowance{elections: 8}
	}
	return allowance{}
}

// longStepsOnAll is an entry that takes every member seconds to apply, such as the
// end of a lease with a million keys.
func (w *world) longStepsOnAll() allowance {
	w.note("long steps on all")
	for _, at := range []time.Duration{3 * time.Second, 14 * time.Second} {
		w.after(at, func() {
			for _, h := range w.hosts {
				h.longStep = w.oracle.machine.View().Index + 3
			}
		})
	}
	return allowance{}
}

// longStepTime returns what the long step adds to the apply that meets it.
func (p *process) longStepTime() time.Duration {
	if h := p.host; h.longStep != 0 && p.replica.Status().Commit >= h.longStep {
		h.longStep = 0
		return p.world.between(3500*ms, 4500*ms)
	}
	return 0
}

func (w *world) longRoundTrips() allowance {
	w.weather.distance = pick(w, 25*ms, 250*ms)
	w.note("long round trips", 2*w.weather.distance)
	return allowance{}
}

// afflict picks the member that a condition is to slow. If it leads, it may hand over.
func (w *world) afflict() allowance {
	victim := w.victim()
	if victim == w.leader() {
		return allowance{afflicted: victim.host, elections: 1}
	}
	return allowance{afflicted: victim.host}
}

func (w *world) slowDiskOnOne() allowance {
	a := w.afflict()
	if w.chance(0.7) {
		a.afflicted.slowLog = slowDisk{delay: pick(w, 100*ms, 700*ms, 3000*ms), share: 1}
	} else {
		a.afflicted.slowState = slowDisk{delay: pick(w, 100*ms, 1000*ms), share: 1}
	}
	w.note("slow disk on one", a.afflicted.id, a.afflicted.slowLog, a.afflicted.slowState)
	return a
}

func (w *world) hungDiskOnOne() allowance {
	a := w.afflict()
	*pick(w, &a.afflicted.logStalled, &a.afflicted.stateStalled) = forever
	w.note("hung disk on one", a.afflicted.id)
	return a
}

func (w *world) thinLinkToOne() allowance {
	h := w.follower().host
	h.bytesPerSecond = pick(w, 200, 2000)
	w.note("thin link to one", h.id, h.bytesPerSecond)
	return allowance{afflicted: h}
}

func (w *world) overloadedDisks() allowance {
	disk := slowDisk{delay: pick(w, 300*ms, 700*ms), share: 1}
	w.note("overloaded disks", disk)
	for _, h := range w.hosts {
		h.slowLog = disk
	}
	return allowance{flood: true}
}

func (w *world) overloadedLinks() allowance {
	bytesPerSecond := pick(w, 12<<10, 30<<10)
	w.note("overloaded links", bytesPerSecond)
	for _, h := range w.hosts {
		h.bytesPerSecond = bytesPerSecond
	}
	return allowance{flood: true}
}

// slowDown is a spell of slowness, as one of the faults of a usual run.
func (w *world) slowDown(p *process) {
	h := p.host
	switch w.rand.IntN(3) {
	case 0:
		h.slowLog = slowDisk{delay: w.upTo(time.Second), share: pick(w, 1, 0.3)}
	case 1:
		h.slowState = slowDisk{delay: w.upTo(time.Second), share: pick(w, 1, 0.3)}
	default:
		h.bytesPerSecond = pick(w, 500, 5000)
	}
	w.note("slow spell", h.id, h.slowLog, h.slowState, h.bytesPerSecond)
	w.after(w.faultEnd()-w.now, h.recoverSpeed)
}

func (h *host) recoverSpeed() {
	h.slowLog = slowDisk{}
	h.slowState = slowDisk{}
	h.bytesPerSecond = 0
}
