package sim

import (
	"context"
	"fmt"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/testing/history"
	"github.com/tenure-db/tenure/internal/wire"
)

// The clients of a move are the usual ones, but send each call to either side. So some
// are stragglers on a fenced etcd.

func (g *migration) startMoveClients() {
	for range g.writers {
		seen := map[string]int64{}
		g.soon(func() { g.useRegisters(seen) })
	}
	for range g.holders {
		g.soon(g.holdLease)
	}
	for range g.lockers {
		g.soon(g.contend)
	}
	g.soon(g.readRegister)
	for _, c := range g.clusters() {
		(&watcher{world: c, cursor: 1}).poll()
	}
}

// serveClient runs a call on a process or on the other side, if that is up.
func (g *migration) serveClient(p *process, call func(context.Context, server)) {
	var s server
	switch elsewhere := g.chance(0.4); {
	case elsewhere && g.peer != nil:
		p = g.peer.anyProcess()
	case elsewhere && !g.etcd.private:
		s = g.etcd
	}
	if s == nil && p != nil {
		s = g.moverOf(p)
	}
	if s != nil {
		s.serve(func(ctx context.Context) { call(ctx, s) })
	}
}

func isSuperseded(s server) bool {
	e, ok := s.(*etcd)
	return ok && e.superseded
}

// doEitherSide takes the place of doOn.
func (g *migration) doEitherSide(p *process, c wire.Command, finish answered) {
	g.serveClient(p, func(ctx context.Context, s server) {
		var result state.Result
		var err error
		if c.Kind == wire.LeaseRenew {
			result, err = g.renewOn(ctx, s, slices.Collect(c.RenewedIDs()))
		} else {
			result, err = s.write(ctx, c)
		}
		result.Err = err
		finish(result, nil)
	})
}

// renewOn has a holder give up on the old etcd once it has gone a TTL with no answer,
// as real clients do. An election there would revive a lease that Tenure has ended.
func (g *migration) renewOn(ctx context.Context, s server, ids []int64) (state.Result, error) {
	result, err := s.renew(ctx, ids)
	if g.now >= g.leases.byID[ids[0]].promised {
		g.lapsed[ids[0]] = true
	}
	switch {
	case err != nil || !isSuperseded(s):
	case g.lapsed[ids[0]]:
		return result, errGaveUp
	case result.TTLs[0] > 0:
		g.note("renewal on the fenced etcd", ids[0])
	}
	return result, err
}

// readEitherSide takes the place of readOn. Reads of the old etcd are known to be stale.
func (g *migration) readEitherSide(p *process, finish answered) {
	g.serveClient(p, func(ctx context.Context, s server) {
		if !isSuperseded(s) {
			view, err := s.read(ctx)
			finish(state.Result{Err: err}, view)
		}
	})
}

// readRegister asks for a key and not for a view, so it is served during a load too.
func (g *migration) readRegister() {
	op := &history.Op{Kind: history.Get, Key: fmt.Sprint("reg/", g.rand.IntN(3)), Call: g.now}
	g.ops = append(g.ops, op)
	g.serveClient(g.anyProcess(), func(ctx context.Context, s server) {
		if isSuperseded(s) {
			return
		}
		if response, err := rangeOn(ctx, s, &pb.RangeRequest{Key: []byte(op.Key)}); err == nil {
			found := response.(*pb.RangeResponse)
			op.Read(found.Header.Revision, found)
			op.Return = g.now
		}
	})
	g.soon(g.readRegister)
}
