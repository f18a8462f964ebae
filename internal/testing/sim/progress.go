package sim

import (
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/wire"
)

const (
	// longTTL is long enough to show a lease clock that runs slow.
	longTTL = 10
	// latenessSlack is what a lease may be late by beyond three commit delays.
	latenessSlack = 100 * ms
)

// progress holds a cluster under a lasting condition to its promises: polite
// clients are served, leases are kept and ended, a flood gets most of what the
// cluster can do, and nobody calls an election for nothing.
type progress struct {
	*world
	allowance
	electionsBefore int
	// slowestCommit is the longest that a polite client has waited for a write.
	slowestCommit time.Duration
	abandoned     []*tenancy
	renewed       []*tenancy
	flooder       *flooder
}

func (w *world) watchProgress(a allowance) *progress {
	g := &progress{world: w, allowance: a, electionsBefore: w.leases.elections}
	for _, p := range w.running() {
		g.keepLease(p)
		if p.host != a.afflicted {
			g.writePolitely(p)
			g.readPolitely(p)
		}
	}
	for i := range 6 {
		w.after(time.Duration(i)*time.Second+w.upTo(time.Second), func() {
			g.grant(func(l *tenancy) { g.abandoned = append(g.abandoned, l) })
		})
	}
	if a.flood {
		g.flooder = w.startFlood()
	}
	return g
}

// served fails the run if a polite client's call failed.
func (g *progress) served(what string, p *process, r state.Result) bool {
	if r.Err != nil && !g.stopping {
		g.check(fmt.Errorf("progress: a polite client's %s failed on member %d: %w", what, p.host.id, r.Err))
	}
	return r.Err == nil && !g.stopping
}

func (g *progress) writePolitely(p *process) {
	sent := g.now
	p.call(g.command(wire.Put, &pb.PutRequest{Key: []byte("polite"), Value: []byte("v")}), func(r state.Result) {
		if g.served("write", p, r) {
			g.slowestCommit = max(g.slowestCommit, g.now-sent)
			g.after(g.upTo(time.Second), func() { g.writePolitely(p) })
		}
	})
}

func (g *progress) readPolitely(p *process) {
	p.read(func(r state.Result) {
		if g.served("read", p, r) {
			g.after(g.upTo(2*time.Second), func() { g.readPolitely(p) })
		}
	})
}

func (g *progress) grant(then func(*tenancy)) {
	p := g.anyProcess()
	for p.host == g.afflicted {
		p = g.anyProcess()
	}
	l := g.leases.open(g.unique(), longTTL)
	sent := g.now
	p.call(g.command(wire.LeaseGrant, &pb.LeaseGrantRequest{ID: l.id, TTL: longTTL}), func(r state.Result) {
		if g.served("grant", p, r) {
			g.slowestCommit = max(g.slowestCommit, g.now-sent)
			l.promise(sent)
			then(l)
		}
	})
}

// keepLease renews a lease through one member, which may be the afflicted one.
func (g *progress) keepLease(p *process) {
	var renew func(l *tenancy)
	renew = func(l *tenancy) {
		sent := g.now
		p.call(wire.Renewal([]int64{l.id}), func(r state.Result) {
			if g.served("renewal", p, r) && r.TTLs[0] > 0 {
				l.promise(sent)
				g.after(l.ttl()/3, func() { renew(l) })
			}
		})
	}
	g.grant(func(l *tenancy) {
		g.renewed = append(g.renewed, l)
		renew(l)
	})
}

// verdict says which promise was broken, if any was.
func (g *progress) verdict() error {
	if elections := g.leases.elections - g.electionsBefore; elections > g.elections {
		return fmt.Errorf("progress: %d elections, where the condition explains %d", elections, g.elections)
	}
	for _, l := range g.renewed {
		if l.ended != 0 {
			return fmt.Errorf("progress: lease %d ended at %v, though its holder kept renewing it", l.id, l.ended)
		}
	}
	for _, l := range g.abandoned {
		ended := l.ended
		if ended == 0 {
			ended = g.now
		}
		if late := ended - l.promised; late > 3*g.slowestCommit+latenessSlack {
			return fmt.Errorf("lateness: lease %d was at least %v late, and no commit took over %v", l.id, late, g.slowestCommit)
		}
	}
	if g.flooder != nil {
		return g.flooder.verdict()
	}
	return nil
}
