package sim

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/wire"
)

// joins is what the checks of --join remember. Both maps are by member ID.
type joins struct {
	askedAt map[uint64]time.Duration
	// troubledAt is when a member was last down, paused, cut off or in a storm.
	troubledAt map[uint64]time.Duration
}

// join has one or two members ask to join: under a new name, under that of a
// running member, or under that of one which goes down for about as long as it
// takes to be given up. That one comes back, so the cluster can always recover.
func (w *world) join(p *process) {
	namesake, listed := w.oracle.machine.View().Cluster.Get(p.host.id)
	if !listed || p.view.Cluster.Format < wire.Format2 {
		return
	}
	name := namesake.Name
	switch w.rand.IntN(4) {
	case 0:
		name = fmt.Sprint("new", w.unique())
	case 1:
	default:
		w.crash(p.host, w.chance(0.3))
		w.after(w.between(3*w.electionTimeout(), 9*w.electionTimeout()), func() { w.start(p.host) })
	}
	for range pick(w, 1, 1, 2) {
		if len(w.hosts) < maxHosts {
			h := w.newHost()
			joiner := describe(h.id)
			joiner.Name = name
			joiner.DiskID = h.id
			w.joins.askedAt[h.id] = w.now
			w.askToJoin(h, joiner)
		}
	}
}

func (w *world) askToJoin(h *host, joiner member.Member) {
	again := func() { w.after(w.upTo(w.electionTimeout()), func() { w.askToJoin(h, joiner) }) }
	p := w.anyProcess()
	switch {
	case w.stopping:
		return
	case p == nil:
		again()
		return
	}
	c := member.Join(joiner, 1)
	c.Caller.User = rootUser
	p.call(c, func(r state.Result) {
		switch {
		case errors.Is(r.Err, member.ErrNameInUse):
			w.note("join under a name in use", joiner.Name)
			again()
		case r.Err != nil:
			again()
		case w.chance(0.2):
			w.note("answer to a join lost", h.id)
			again()
		default:
			w.after(w.upTo(w.electionTimeout()), func() { w.startJoiner(h) })
		}
	})
}

func (w *world) startJoiner(h *host) {
	w.start(h)
	if w.chance(0.3) {
		w.after(w.upTo(3*w.heartbeat), func() {
			if !w.stopping && h.process != nil {
				w.note("crash while joining", h.id)
				w.crashAndRestart(h)
			}
		})
	}
}

// startJoins, in some runs, has members join throughout, beside the other faults.
func (w *world) startJoins() {
	if w.chance(0.65) {
		return
	}
	w.joins = joins{askedAt: map[uint64]time.Duration{}, troubledAt: map[uint64]time.Duration{}}
	w.watchForTrouble()
	w.keepJoining()
}

func (w *world) keepJoining() {
	w.after(w.upTo(2*time.Second), func() {
		if w.stopping {
			return
		}
		// Few joins get through while one member after another is going down.
		if p := w.victim(); p != nil && w.allMembersRun() {
			w.join(p)
		}
		w.keepJoining()
	})
}

func (w *world) allMembersRun() bool {
	return !slices.ContainsFunc(w.oracle.machine.View().Cluster.Members, func(m member.Member) bool { return w.hosts[m.ID-1].process == nil })
}

func (w *world) watchForTrouble() {
	for _, h := range w.hosts {
		cut := slices.ContainsFunc(w.hosts, func(other *host) bool { return w.isCut(h.id, other.id) || w.isCut(other.id, h.id) })
		if cut || h.process == nil || h.process.paused() || w.storming() {
			w.joins.troubledAt[h.id] = w.now
		}
	}
	if !w.stopping {
		w.after(auditInterval, w.watchForTrouble)
	}
}

// auditJoin checks what an entry has done to the membership.
func (w *world) auditJoin(entry *wire.Entry, before, after *member.Cluster) {
	for i := range entry.Commands {
		c := &entry.Commands[i]
		switch {
		case before == after:
		case c.Kind == wire.MemberJoin:
			joiner, err := member.Subject(c)
			w.check(errors.Join(err, w.checkJoin(joiner, before, after)))
		case c.Kind == wire.MemberPromote && c.Caller.System:
			promoted, err := member.Subject(c)
			w.check(errors.Join(err, w.checkPromotion(promoted.ID, before)))
		}
	}
}

func (w *world) checkJoin(joiner member.Member, before, after *member.Cluster) error {
	if len(after.Predecessors(joiner)) != 1 {
		return fmt.Errorf("joining: %s is not the name of exactly one member", joiner.Name)
	}
	if len(after.Voters()) > len(before.Voters()) {
		return fmt.Errorf("joining: member %d votes before it has the data", joiner.ID)
	}
	for _, old := range before.Members {
		switch {
		case !after.IsRemoved(old.ID):
		case old.Name != joiner.Name || old.ID == joiner.ID:
			return fmt.Errorf("joining: member %d has removed member %d, which it was not to replace", joiner.ID, old.ID)
		case w.joins.troubledAt[old.ID] < max(w.joins.askedAt[joiner.ID]-3*w.electionTimeout(), time.Nanosecond):
			return fmt.Errorf("joining: member %d has replaced member %d, which was live all along", joiner.ID, old.ID)
		case !old.Learner:
			w.note("voter replaced", old.ID, joiner.ID)
		}
	}
	return nil
}

func (w *world) checkPromotion(id uint64, before *member.Cluster) error {
	if m, _ := before.Get(id); !m.Joining {
		return fmt.Errorf("joining: the leader has promoted member %d, which was added to be a learner", id)
	}
	if index, _, err := state.Position(w.hosts[id-1].state); err != nil || index == 0 {
		return errors.Join(err, fmt.Errorf("joining: the leader has promoted member %d, which has no data", id))
	}
	w.note("promotion after a join", id)
	return nil
}

// unpromoted says whether a member that has joined is still a learner.
func (w *world) unpromoted() error {
	for _, m := range w.oracle.machine.View().Cluster.Members {
		if m.Joining {
			return fmt.Errorf("convergence: member %d has joined and has not been promoted", m.ID)
		}
	}
	return nil
}
