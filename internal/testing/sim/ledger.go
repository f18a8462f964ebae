package sim

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"
	"time"

	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/wire"
)

// auditInterval is how often the simulator looks for a working leader.
const auditInterval = 20 * ms

// ledger holds each lease to its word in real time, which only the simulator
// knows. It takes nothing from the lease clock.
type ledger struct {
	tenancies []*tenancy
	byID      map[int64]*tenancy

	// What may make a lease late, added up since the start of the run.
	leaderless time.Duration
	elections  int
	// troubleUntil extends a bad spell by the time that raft takes to notice
	// that it is over.
	troubleUntil time.Duration
	// grace extends it further: holders get half the length of a stall to renew.
	grace time.Duration
}

// tenancy is the life of one lease.
type tenancy struct {
	id, ttlSeconds int64
	// exactTTL, unless zero, stands in for the seconds.
	exactTTL time.Duration
	revoked  bool
	// unwanted marks the lease of a Txn that fails, which must never exist.
	unwanted bool
	// promised is the TTL from when the last acknowledged grant or renewal was
	// sent. The lease must not end before it.
	promised time.Duration
	// filled and ended are when its last renewal and its deletion first applied.
	filled, ended time.Duration
	// excusedBefore is the ledger's excuse when it was last filled.
	excusedBefore time.Duration
}

func newLedger() *ledger { return &ledger{byID: map[int64]*tenancy{}} }

func (g *ledger) open(id, ttlSeconds int64) *tenancy {
	l := &tenancy{id: id, ttlSeconds: ttlSeconds}
	g.tenancies = append(g.tenancies, l)
	g.byID[id] = l
	return l
}

func (g *ledger) excused() time.Duration {
	return g.leaderless + time.Duration(g.elections)*replica.ClockWindow
}

func (l *tenancy) ttl() time.Duration {
	return cmp.Or(l.exactTTL, time.Duration(l.ttlSeconds)*time.Second)
}

func (l *tenancy) promise(sent time.Duration) { l.promised = max(l.promised, sent+l.ttl()) }

// commitDelay is the longest that a good day takes from due to applied: an entry
// in flight, and then the one that expires the lease.
func (w *world) commitDelay() time.Duration { return 6*(w.network+w.disk) + 10*ms }

// auditEntry notes the leases that an entry filled or ended.
func (w *world) auditEntry(entry *wire.Entry, before, after *state.View) {
	g := w.leases
	fill := func(id int64) {
		g.byID[id].filled = w.now
		g.byID[id].excusedBefore = g.excused()
	}
	for _, c := range entry.Commands {
		if c.Kind == wire.LeaseRenew {
			id := int64(binary.BigEndian.Uint64(c.Body))
			if _, live := before.Leases.Get(id); live {
				fill(id)
			}
		}
	}
	for l := range after.Leases.All() {
		if _, old := before.Leases.Get(l.ID); !old {
			fill(l.ID)
		}
	}
	for lease := range before.Leases.All() {
		l := g.byID[lease.ID]
		if _, live := after.Leases.Get(l.id); live || l.revoked {
			continue
		}
		l.ended = w.now
		late := l.ended - l.filled - l.ttl()
		allowed := w.commitDelay() + g.excused() - l.excusedBefore
		if w.now < g.troubleUntil || !w.leaderWorks() {
			allowed += auditInterval // The spell began between two audits.
		}
		w.note("expiry", l.id, late)
		// Under conditions, the bound follows the commit delays that clients saw.
		if late > allowed && !w.underConditions {
			w.check(fmt.Errorf("lateness: lease %d ended %v late, and the faults explain only %v", l.id, late, allowed))
		}
	}
}

// checkLeases runs last, since an acknowledgement can arrive after the deletion.
func (w *world) checkLeases() error {
	for _, l := range w.leases.tenancies {
		if l.ended != 0 && l.ended < l.promised {
			return fmt.Errorf("never early: lease %d ended at %v, and was promised until %v", l.id, l.ended, l.promised)
		}
	}
	return nil
}

// auditLeadership adds up the time with no working leader.
func (w *world) auditLeadership() {
	g := w.leases
	if !w.leaderWorks() {
		if w.anythingStalls() {
			g.grace += auditInterval / 2
		}
		g.troubleUntil = w.now + 2*w.heartbeat + w.commitDelay() + g.grace
	}
	if w.now < g.troubleUntil {
		g.leaderless += auditInterval
	} else {
		g.grace = 0
	}
	w.after(auditInterval, w.auditLeadership)
}

// anythingStalls reports whether entries could be held up while heartbeats are not.
func (w *world) anythingStalls() bool {
	return w.storming() || slices.ContainsFunc(w.running(), func(p *process) bool {
		_, last := p.log.Span()
		catchingUp := !p.paused() && last < w.oracle.machine.View().Index
		return catchingUp || p.slowed() || p.host.logStalled > w.now || p.host.stateStalled > w.now
	})
}

// leaderWorks reports whether a leader could commit and apply an entry now.
func (w *world) leaderWorks() bool {
	leader := w.leader()
	fit := func(p *process) bool {
		if p == nil || p.paused() || p.host.logStalled > w.now || p.slowed() {
			return false
		}
		// A member hears that it is left out a heartbeat after the leader has acted.
		return !p.replica.Status().LeftOut && !leader.replica.LeavesOut(p.host.id)
	}
	if !fit(leader) || leader.host.stateStalled > w.now || w.storming() || leader.replica.Status().HandingOver {
		return false
	}
	view := leader.applier.View()
	id := leader.host.id
	voters := view.Cluster.Voters()
	helping := 0
	for _, voter := range voters {
		if p := w.hosts[voter-1].process; fit(p) && !w.isCut(id, voter) && !w.isCut(voter, id) {
			if _, last := p.log.Span(); last >= view.Index {
				helping++
			}
		}
	}
	return view.Term == leader.replica.Status().Term && helping > len(voters)/2
}
