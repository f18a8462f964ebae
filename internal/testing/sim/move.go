package sim

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"time"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/testing/history"
)

// migration is a run in which a cluster follows another, and an operator keeps moving
// the data between the two. Package move runs as it is, on tasks.
type migration struct {
	// world is the cluster that starts out by following. The clients' events are its own.
	*world
	// The other side is either peer, a second Tenure cluster, or the latest of etcds.
	peer  *world
	etcd  *etcd
	etcds map[string]*etcd

	standby bool
	movers  map[*process]*mover
	tasks   []*task
	// The link between the sides loses all until cutUntil, and holds some up until lateUntil.
	cutUntil, lateUntil time.Duration
	faults              []func(*world, *process)

	// history is the one that both sides must have.
	history history.Log
	// lapsed holds the leases whose holders have gone a whole TTL with no answer.
	lapsed   map[int64]bool
	switches int
}

// RunMove is Run for a cluster that moves.
func RunMove(seed uint64, trace io.Writer) (counts Counts, err error) {
	g := &migration{etcds: map[string]*etcd{}, movers: map[*process]*mover{}, lapsed: map[int64]bool{}}
	g.world = &world{rand: rand.New(rand.NewPCG(seed, 1)), trace: trace, counts: Counts{}, leases: newLedger()}
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("at %v: panic: %v\n%s", g.now, cause, debug.Stack())
		}
		for i := 0; i < len(g.tasks); i++ {
			g.tasks[i].stop()
		}
	}()
	g.begin()
	g.run(g.duration)

	for _, c := range g.clusters() {
		c.stopFaults()
	}
	g.cutUntil = 0
	g.lateUntil = 0
	g.settle()
	g.check(g.checkOutcome())
	if g.peer != nil && g.failure == nil {
		g.loseTheSource()
	}
	return g.counts, g.failure
}

func (g *migration) begin() {
	if g.chance(0.35) {
		g.peer = &world{rand: g.rand, trace: g.trace, counts: g.counts, leases: newLedger()}
	} else {
		g.startEtcd("first", nil)
	}
	g.standby = g.chance(0.3)
	for _, c := range g.clusters() {
		c.migration = g
		c.chooseSettings()
		c.members = pick(c, 1, 3, 3, 3)
		c.writers = 3
		c.duration = c.between(10*time.Second, 20*time.Second)
		c.weather.cut = map[[2]uint64]time.Duration{}
		c.log("%+v", c.settings)
	}
	for _, c := range g.clusters() {
		c.found()
	}
	g.startMoveClients()
	g.startMoveFaults()
	g.supervise()
	g.after(g.upTo(2*time.Second), g.operateMove)
}

func (g *migration) clusters() []*world {
	if g.peer == nil {
		return []*world{g.world}
	}
	return []*world{g.world, g.peer}
}

func (g *migration) otherThan(c *world) *world {
	if c == g.peer {
		return g.world
	}
	return g.peer
}

func (w *world) move() *state.Move { return w.oracle.machine.View().Move }

// run takes the events of both clusters in order of time.
func (g *migration) run(end time.Duration) {
	clusters := g.clusters()
	for g.failure == nil && g.now < end {
		next := end
		for _, c := range clusters {
			if len(c.agenda) > 0 {
				next = min(next, c.agenda[0].at)
			}
		}
		for _, c := range clusters {
			c.now = next
		}
		for _, c := range clusters {
			c.runUntil(next)
			g.check(c.failure)
		}
	}
}

func (g *migration) spawn(p *process, run func(context.Context)) *task {
	t := g.newTask(p, run)
	g.tasks = append(g.tasks, t)
	return t
}

func (g *migration) supervise() {
	g.tasks = slices.DeleteFunc(g.tasks, func(t *task) bool { return t.ended })
	for _, c := range g.clusters() {
		for _, p := range c.running() {
			if !p.paused() {
				g.moverOf(p).supervise()
			}
		}
	}
	g.after(auditInterval, g.supervise)
}

// operateMove takes whatever step comes next. Once the faults have stopped it only
// completes a move, so each run must get through a cutover.
func (g *migration) operateMove() {
	defer g.after(g.upTo(700*ms), g.operateMove)
	c := pick(g.world, g.clusters()...)
	current := c.move()
	switch {
	case c == g.world && current.FenceBase == 0:
		follow := state.Ask{Action: state.AskFollow, Standby: g.standby}
		if g.peer == nil {
			follow.Source.URLs = []string{"first"}
		}
		g.ask(c, follow)
	case current.Pending():
		g.tendWayBack(current)
	case current.Mode == state.Following && g.chance(0.5) && (!g.stopping || g.peer == nil || g.switches == 0):
		g.ask(c, state.Ask{Action: state.AskCutover, IgnoreStragglers: true})
	case current.Mode == state.Guarding && g.peer == nil && g.chance(0.15):
		g.etcd.stop()
		g.ask(c, state.Ask{Action: state.AskFinish})
	case current.Mode == state.Own && g.peer == nil && !g.stopping:
		g.etcd.stop()
		fresh := state.Source{URLs: []string{fmt.Sprint("etcd ", g.unique())}}
		g.ask(c, state.Ask{Action: state.AskBack, Source: fresh, Pause: g.chance(0.3)})
	}
}

func (g *migration) tendWayBack(current *state.Move) {
	switch p := g.anyProcess(); {
	case current.Asked.Action != state.AskBack || p == nil:
	case g.etcds[current.Source.URLs[0]] == nil && !p.view.Move.Partial():
		g.startEtcd(current.Source.URLs[0], p.host.state.Snapshot())
	case g.chance(0.1):
		g.ask(g.world, state.Ask{Action: state.AskStay})
	}
}

func (g *migration) ask(c *world, ask state.Ask) {
	if p := c.anyProcess(); p != nil {
		ask.Random = g.rand.Uint64()
		ask.By = g.Now().Add(15 * time.Second)
		p.call(ask.Command(), func(r state.Result) { g.log("asked to %s: %v", ask.Action, r.Err) })
	}
}

func (g *migration) settle() {
	for end := g.now + settleTime; g.failure == nil && g.unmoved() != nil && g.now < end; {
		g.run(g.now + 210*ms)
	}
	g.check(g.unmoved())
}

// unmoved says what the move has yet to do after the faults stopped.
func (g *migration) unmoved() error {
	owners := 0
	for _, c := range g.clusters() {
		switch current := c.move(); {
		case current.Pending() || current.Mode != state.Own && (current.Mode != state.Following || g.peer == nil):
			return fmt.Errorf("convergence: the move stands at %+v", *current)
		case current.Mode == state.Own:
			owners++
		}
		if err := c.unsettled(); err != nil {
			return err
		}
	}
	if g.switches == 0 || owners != 1 {
		return fmt.Errorf("convergence: after %d cutovers, %d clusters take writes", g.switches, owners)
	}
	if g.peer != nil {
		return checkCopy(g.peer.oracle.machine.View(), g.oracle.machine.View())
	}
	return nil
}

// loseTheSource promotes by force whichever cluster follows.
func (g *migration) loseTheSource() {
	follower := g.world
	if g.move().Mode == state.Own {
		follower = g.peer
	}
	lost := g.otherThan(follower)
	for _, h := range lost.hosts {
		h.retired = true
		lost.crash(h, true)
	}
	const bump = 1000
	want := lost.oracle.machine.View().KV.Revision() + bump
	g.ask(follower, state.Ask{Action: state.AskCutover, Force: true, BumpRevision: bump})
	for end := g.now + settleTime; g.failure == nil && g.now < end && (follower.move().Mode != state.Own || follower.unsettled() != nil); {
		g.run(g.now + 210*ms)
	}
	if kv := follower.oracle.machine.View().KV; kv.Revision() != want || kv.Compacted() != want {
		g.check(fmt.Errorf("a forced promotion left revision %d, compacted at %d, and both should be %d", kv.Revision(), kv.Compacted(), want))
	}
	g.check(errors.Join(follower.unsettled(), follower.checkStores(), follower.failure))
}
