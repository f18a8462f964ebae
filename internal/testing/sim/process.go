package sim

import (
	"errors"
	"slices"
	"time"

	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/state/watch"
	"github.com/tenure-db/tenure/internal/storage/raftlog"
	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/wire"
)

var errCrashed = errors.New("the member crashed")

// process does for a replica what package node does, with events in place of
// goroutines.
type process struct {
	world   *world
	host    *host
	epoch   time.Duration // No two processes share a clock.
	log     *raftlog.Log
	applier *replica.Applier
	view    *state.View
	hub     *watch.Hub
	replica *replica.Replica

	pausedUntil time.Duration
	// slowedUntil is when the last step that a slow disk or link held up ends.
	slowedUntil time.Duration
	inputs      []func()
	turnPlanned bool
	wake        time.Duration
	calls       []*pending
	links       map[uint64]*link // To each member.

	appends             []replica.Append
	applies             []replica.Committed
	staged              store.Replacement
	appending, applying bool
	receiving           bool
}

func (p *process) alive() bool          { return p.host.process == p }
func (p *process) paused() bool         { return p.pausedUntil > p.world.now }
func (p *process) slowed() bool         { return p.slowedUntil > p.world.now }
func (p *process) clock() time.Duration { return p.world.now - p.epoch }

// later runs a step of the process after a delay, or after that if the process
// is paused or the disk, if there is one, is stalled. A crash cancels it.
func (p *process) later(delay time.Duration, stalledUntil *time.Duration, step func()) {
	p.world.after(delay, func() {
		resume := p.pausedUntil
		if stalledUntil != nil {
			resume = max(resume, *stalledUntil)
		}
		switch {
		case !p.alive():
		case resume > p.world.now:
			p.later(min(resume-p.world.now, 100*ms)+p.world.upTo(ms), stalledUntil, step)
		default:
			step()
		}
	})
}

// tell queues an input for the next turn.
func (p *process) tell(input func()) {
	p.inputs = append(p.inputs, input)
	if !p.turnPlanned {
		p.turnPlanned = true
		p.later(p.world.upTo(ms/10), nil, p.turn)
	}
}

func (p *process) turn() {
	inputs := p.inputs
	p.inputs = nil
	p.turnPlanned = false
	for _, input := range inputs {
		input()
	}
	w := p.world
	before := p.replica.Status()
	p.replica.SetTimeOfDay(p.timeOfDay())
	work := p.replica.Turn(p.clock())
	if s := p.replica.Status(); s.Leader == p.host.id && (before.Leader != s.Leader || before.Term != s.Term) {
		w.note("elected", s.Leader, s.Term)
		w.leases.elections++
	}
	for _, e := range work.Send {
		w.send(p, e)
	}
	for _, req := range work.Answered {
		p.answer(req.Owner.(*pending), req.Result)
	}
	for _, read := range work.Reads {
		p.answer(read.Owner.(*pending), state.Result{Err: read.Err})
	}
	p.appends = append(p.appends, work.Appends...)
	p.applies = append(p.applies, work.Committed...)
	p.driveDisks()
	if work.Flush {
		p.later(w.upTo(10*w.disk), &p.host.stateStalled, p.flush)
	}
	if work.Truncate != 0 {
		w.check(p.log.Truncate(work.Truncate))
	}
	if wake := work.Wake; wake != p.wake {
		p.wake = wake
		p.later(wake-p.clock(), nil, func() {
			if p.wake == wake {
				p.wake = 0
				p.tell(func() {})
			}
		})
	}
}

func (p *process) driveDisks() {
	if len(p.appends) > 0 && !p.appending {
		p.appending = true
		batch := p.appends
		p.appends = nil
		p.later(p.world.upTo(p.world.disk)+p.syncDelay(batch), &p.host.logStalled, func() { p.persist(batch) })
	}
	if len(p.applies) > 0 && !p.applying {
		p.applying = true
		p.later(p.world.upTo(p.world.disk/2)+p.slowdown(p.host.slowState)+p.longStepTime(), &p.host.stateStalled, func() {
			p.applying = false
			p.apply()
		})
	}
}

// syncDelay is what a slow disk adds to the appends, if they need a sync at all.
func (p *process) syncDelay(batch []replica.Append) time.Duration {
	if !slices.ContainsFunc(batch, replica.Append.Syncs) {
		return 0
	}
	return p.slowdown(p.host.slowLog)
}

func (p *process) persist(batch []replica.Append) {
	err := replica.Persist(p.log, batch, p.install)
	if errors.Is(err, errCrashed) {
		p.world.note("crash during an install", p.host.id)
		p.world.crashAndRestart(p.host)
	} else if p.world.check(err) {
		p.appending = false
		p.tell(func() { p.replica.Persisted(batch) })
	}
}

func (p *process) install(index uint64) error {
	crashes := func() bool { return !p.world.stopping && p.world.chance(0.1) }
	p.apply()
	if crashes() {
		return errCrashed
	}
	applied, err := p.applier.Install(p.staged, index)
	if err != nil {
		return err
	}
	p.staged = nil
	p.receiving = false
	if crashes() {
		return errCrashed
	}
	p.world.note("snapshot installed", p.host.id, index)
	p.publish(applied.View, nil)
	p.announce(applied)
	return nil
}

func (p *process) apply() {
	if len(p.applies) == 0 {
		return
	}
	applied, err := p.applier.Apply(p.applies)
	p.applies = nil
	if !p.world.check(err) {
		return
	}
	p.world.oracle.follow(p.log, applied.View.Index)
	if p.world.failure != nil {
		return
	}
	p.publish(applied.View, applied.Events)
	p.announce(applied)
	if p.world.chance(0.5) {
		p.sweep()
	}
}

func (p *process) announce(applied replica.ApplyResult) {
	p.world.check(p.world.oracle.compare(p.host.id, applied.View))
	p.tell(func() { p.replica.Applied(applied) })
	p.refuseRemoved()
}

func (p *process) sweep() (more bool) {
	more, err := p.applier.Sweep()
	if view := p.applier.View(); view != p.view {
		p.publish(view, nil)
	}
	return p.world.check(err) && more
}

func (p *process) flush() {
	p.world.check(p.host.state.Flush())
	p.reportDurable()
}

func (p *process) reportDurable() {
	durable, err := state.DurableIndex(p.host.state)
	p.world.check(err)
	p.tell(func() { p.replica.Durable(durable) })
}

// pending is a command or a read that a process has yet to answer.
type pending struct{ done func(state.Result) }

func (p *process) await(done func(state.Result)) *pending {
	waiting := &pending{done}
	p.calls = append(p.calls, waiting)
	return waiting
}

// call gives the replica a command.
func (p *process) call(c wire.Command, done func(state.Result)) {
	p.describeClient(&c)
	p.submit(&replica.Request{Command: c}, done)
}

func (p *process) submit(req *replica.Request, done func(state.Result)) {
	req.Owner = p.await(done)
	p.tell(func() { p.replica.Submit(req) })
}

// read waits until the member's view is linearizable, as package node does.
func (p *process) read(done func(state.Result)) {
	if !p.paused() && p.replica.Status().Alone && len(p.view.Cluster.Members) == 1 {
		done(state.Result{})
		return
	}
	read := &replica.Read{Owner: p.await(done)}
	p.tell(func() { p.replica.Read(read) })
}

func (p *process) answer(waiting *pending, result state.Result) {
	i := slices.Index(p.calls, waiting)
	if i < 0 {
		p.world.check(errors.New("a request was answered twice"))
		return
	}
	p.calls = slices.Delete(p.calls, i, i+1)
	waiting.done(result)
}

func (p *process) publish(view *state.View, events []mvcc.Event) {
	p.hub.Prepare(view, events)
	p.view = view
	p.hub.Wake()
}
