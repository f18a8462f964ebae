package sim

import (
	"errors"
	"fmt"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/wire"
)

// Every simulated member runs this release's code. One that stands for the old
// release greets as that does, never raises the format, and stops on meeting a
// newer one. test/upgrade has the real binary.

// release is what a host runs.
type release int

const (
	newRelease release = iota
	newReleaseHolding
	oldRelease
)

func (r release) String() string { return [...]string{"new", "new, holding", "old"}[r] }

// upgrades is the state of an operator's way from the old release to the new.
type upgrades struct {
	// releases is by member ID. A host that it lacks runs the new release.
	releases map[uint64]release
	// neverWilling holds the members that have been old or holding all their life.
	neverWilling map[uint64]bool
}

// startUpgrades, in some runs, founds the cluster on mixed releases and then
// moves members back and forth between them.
func (w *world) startUpgrades() {
	if w.chance(0.5) {
		return
	}
	w.upgrades = upgrades{releases: map[uint64]release{}, neverWilling: map[uint64]bool{}}
	for _, h := range w.hosts {
		r := pick(w, oldRelease, oldRelease, newReleaseHolding, newRelease)
		w.upgrades.releases[h.id] = r
		w.upgrades.neverWilling[h.id] = r != newRelease
	}
	w.changeRelease()
}

// changeRelease restarts a member on another release.
func (w *world) changeRelease() {
	w.after(w.upTo(w.duration/10), func() {
		if w.stopping || w.oracle.machine.View().Cluster.Format > wire.Format1 {
			return
		}
		defer w.changeRelease()
		p := w.anyProcess()
		if p == nil {
			return
		}
		switch from := w.upgrades.releases[p.host.id]; {
		case from == oldRelease:
			w.restartOn(p.host, pick(w, newRelease, newRelease, newReleaseHolding), "upgrade")
		case from == newReleaseHolding && w.chance(0.7):
			w.restartOn(p.host, newRelease, "hold lifted")
		case w.chance(0.25):
			w.restartOn(p.host, oldRelease, "rollback")
		}
	})
}

func (w *world) restartOn(h *host, r release, why string) {
	w.note(why, h.id, r)
	w.crash(h, false)
	w.upgrades.releases[h.id] = r
	if r == newRelease {
		delete(w.upgrades.neverWilling, h.id)
	}
	w.after(w.upTo(300*ms), func() { w.start(h) })
}

// tendFormat does for each member what package node does about formats.
func (w *world) tendFormat() {
	if w.stopping {
		w.upgrades = upgrades{}
	}
	for _, p := range w.running() {
		switch r := w.upgrades.releases[p.host.id]; {
		case p.paused():
		case r == oldRelease && p.view.Cluster.Format > wire.Format1:
			w.restartOn(p.host, newRelease, "old member stopped by the raise")
		case r != oldRelease && p.replica.Status().Leader == p.host.id:
			p.raiseFormat()
		}
	}
	w.after(auditInterval, w.tendFormat)
}

func (p *process) raiseFormat() {
	w := p.world
	format, ok := p.view.Cluster.NextFormat(p.greeting)
	if !ok {
		return
	}
	for _, m := range p.view.Cluster.Members {
		if w.upgrades.neverWilling[m.ID] {
			w.check(fmt.Errorf("the way back: the format is being raised, and member %d has always been old or holding", m.ID))
		}
	}
	p.tell(func() { p.replica.RaiseFormat(format) })
	// A careless operator rolls a member back while the raise is on its way.
	if w.upgrades.releases != nil && w.chance(0.2) {
		victim := w.anyProcess()
		victim.later(w.upTo(w.commitDelay()), nil, func() {
			if !w.stopping {
				w.restartOn(victim.host, oldRelease, "late rollback")
			}
		})
	}
}

func (p *process) greeting(id uint64) (wire.Hello, bool) {
	w := p.world
	r := w.upgrades.releases[id]
	hello := wire.Hello{Format: wire.NewestFormat, HoldFormat: r == newReleaseHolding}
	if r == oldRelease {
		hello.Format = wire.Format1
	}
	return hello, w.hosts[id-1].process != nil && !w.isCut(id, p.host.id)
}

// auditFormat wants the old release to stop at every entry that it would apply
// differently. It goes by the first byte, and refuses any command that is new to it.
func (w *world) auditFormat(entry *wire.Entry, before, after *state.View) {
	if after.Cluster.Format > before.Cluster.Format {
		w.note("format raised", after.Index)
	}
	for _, c := range entry.Commands {
		if (c.Kind > wire.MemberRemove || c.TTL.Micros != 0) && entry.Marshal()[0] == 1 {
			w.check(fmt.Errorf("equal state: the old release would pass over a command of kind %d in entry %d", c.Kind, after.Index))
		}
	}
}

// unraised says whether the raise is still to come, once no member is in its way.
func (w *world) unraised() error {
	if w.oracle.machine.View().Cluster.Format < wire.NewestFormat {
		return errors.New("convergence: the format has not been raised")
	}
	return nil
}
