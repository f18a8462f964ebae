package sim

import (
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/wire"
)

// startMoveFaults picks some kinds of fault for this run, as startFaults does.
func (g *migration) startMoveFaults() {
	g.faults = slices.DeleteFunc([]func(*world, *process){
		(*world).storm, (*world).cutOneWay, (*world).isolate, (*world).pause, (*world).stallLog, (*world).stallState,
		(*world).crashOne, (*world).crashAll, (*world).moveLeader, (*world).slowDown,
		g.cutLink, g.delayLink, g.electOnEtcd, g.compactEitherSide,
	}, func(func(*world, *process)) bool { return g.chance(0.6) })
	var next func()
	next = func() {
		g.strike()
		g.after(g.upTo(3*g.faultGap), next)
	}
	g.after(g.upTo(g.faultGap), next)
}

func (g *migration) strike() {
	c := pick(g.world, g.clusters()...)
	if victim := c.victim(); victim != nil && len(g.faults) > 0 && !g.stopping {
		pick(c, g.faults...)(c, victim)
	}
}

// strikeSoon aims at the steps of a hand-over, which are too short to be hit by chance.
func (g *migration) strikeSoon() {
	if g.chance(0.5) {
		g.after(g.upTo(pick(g.world, g.network, g.commitDelay(), 100*ms)), g.strike)
	}
}

func (g *migration) cutLink(*world, *process) {
	g.cutUntil = g.faultEnd()
	g.note("link cut", g.cutUntil)
}

func (g *migration) delayLink(*world, *process) {
	g.lateUntil = g.faultEnd()
	g.note("link slow", g.lateUntil)
}

func (g *migration) electOnEtcd(*world, *process) {
	if g.etcd != nil {
		g.etcd.elect(g.faultEnd() - g.now)
		g.note("election on etcd", g.etcd.downUntil)
	}
}

func (g *migration) compactEitherSide(*world, *process) {
	if len(g.history) > 0 {
		revision := g.history[len(g.history)-1].Revision - g.rand.Int64N(3)
		g.do(g.command(wire.Compact, &pb.CompactionRequest{Revision: revision}), func(state.Result, *state.View) {})
	}
}
