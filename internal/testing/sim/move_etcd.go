package sim

import (
	"context"
	"errors"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/move"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/lease"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/wire"
)

// etcd is a model of a whole etcd cluster, with what a move depends on: CORRUPT stops
// writes and expiry but not reads or renewals, and an election fills every lease.
type etcd struct {
	*migration
	store     *store.Memory
	machine   *state.Machine
	term      uint64
	deadlines map[int64]time.Duration
	alarms    []uint64
	downUntil time.Duration
	// An etcd on the way back is private until the hand-over. One that Tenure has
	// taken over from is superseded.
	private, superseded bool
}

// startEtcd starts an empty etcd, or a private one from a snapshot.
func (g *migration) startEtcd(name string, snapshot store.Reader) {
	e := &etcd{migration: g, store: store.NewMemory(), deadlines: map[int64]time.Duration{}, private: snapshot != nil}
	if snapshot != nil {
		g.check(restore(e.store, snapshot))
	}
	g.check(state.Bootstrap(e.store, &member.Cluster{ID: uint64(100 + len(g.etcds)), Format: wire.NewestFormat}))
	var err error
	e.machine, err = state.Open(e.store, state.Options{CacheBytes: 1 << 20})
	if !g.check(err) {
		return
	}
	g.etcds[name] = e
	g.etcd = e
	e.elect(0)
	e.expire()
}

func restore(to store.Store, snapshot store.Reader) error {
	contents, err := state.Export(snapshot)
	if err != nil {
		return err
	}
	importer, err := state.NewImporter(to)
	if err != nil {
		return err
	}
	addLease := func(l lease.Lease) error { return importer.Lease(l.ID, l.TTL()) }
	return errors.Join(contents.Rows(importer.Row), contents.Leases(addLease), importer.Finish(contents.Revision, contents.Compacted))
}

func (e *etcd) up() bool { return e.now >= e.downUntil }

func (e *etcd) stop() { e.downUntil = forever }

func (e *etcd) takesWrites() bool { return e.downUntil != forever && !e.private && len(e.alarms) == 0 }

func (e *etcd) elect(takes time.Duration) {
	e.term++
	e.downUntil = max(e.downUntil, e.now+takes)
	for l := range e.View().Leases.All() {
		e.deadlines[l.ID] = e.downUntil + time.Duration(l.TTL())*time.Second
	}
}

func (e *etcd) expire() {
	for l := range e.View().Leases.All() {
		if e.up() && len(e.alarms) == 0 && e.deadlines[l.ID] <= e.now {
			e.apply(e.command(wire.LeaseRevoke, &pb.LeaseRevokeRequest{ID: l.ID}))
			if !e.private {
				e.noteExpiry(l.ID)
			}
		}
	}
	e.after(100*ms, e.expire)
}

// apply never advances the machine's own lease clock.
func (e *etcd) apply(c wire.Command) state.Result {
	c.Origin = 1
	e.check(e.machine.Apply(e.View().Index+1, 1, &wire.Entry{Commands: []wire.Command{c}}, c.Origin))
	outcome, err := e.machine.Commit()
	if !e.check(err) {
		return state.Result{Err: err}
	}
	if !e.private {
		e.record(outcome.Events, true)
	}
	return outcome.Results[0]
}

func (e *etcd) serve(call func(context.Context)) bool {
	if e.up() {
		e.spawn(nil, call)
	}
	return e.up()
}

func (e *etcd) View() *state.View { return e.machine.View() }

func (e *etcd) read(context.Context) (*state.View, error) { return e.View(), nil }

func (e *etcd) write(_ context.Context, c wire.Command) (state.Result, error) {
	if len(e.alarms) > 0 {
		e.note("write met the fence")
		return state.Result{}, rpctypes.ErrGRPCCorrupt
	}
	result := e.apply(c)
	if granted, ok := result.Response.(*pb.LeaseGrantResponse); ok {
		e.deadlines[granted.ID] = e.now + time.Duration(granted.TTL)*time.Second
	}
	return result, result.Err
}

func (e *etcd) renew(_ context.Context, ids []int64) (result state.Result, err error) {
	for _, id := range ids {
		l, live := e.View().Leases.Get(id)
		switch {
		case live && e.deadlines[id] > e.now:
			e.deadlines[id] = e.now + time.Duration(l.TTL())*time.Second
			result.TTLs = append(result.TTLs, l.TTL())
		case live:
			return result, rpctypes.ErrGRPCTimeout // etcd waits for the revocation.
		default:
			result.TTLs = append(result.TTLs, 0)
		}
	}
	return result, nil
}

func (e *etcd) secondsLeft(id int64) int64 {
	if _, live := e.View().Leases.Get(id); !live {
		return -1
	}
	return int64((e.deadlines[id] - e.now) / time.Second)
}

func (e *etcd) setAlarm(r *pb.AlarmRequest) {
	e.alarms = slices.DeleteFunc(e.alarms, func(id uint64) bool { return id == r.MemberID })
	if r.Action == pb.AlarmRequest_ACTIVATE {
		e.alarms = append(e.alarms, r.MemberID)
		e.strikeSoon()
	} else {
		e.note("fence lifted", r.MemberID)
	}
	e.check(e.checkOneDecides())
}

func (e *etcd) describe(view *state.View) move.Condition {
	condition := move.Condition{Header: headerOf(view), Server: move.Etcd, Index: view.Index}
	for _, id := range e.alarms {
		condition.Alarms = append(condition.Alarms, &pb.AlarmMember{MemberID: id, Alarm: pb.AlarmType_CORRUPT})
	}
	return condition
}

func (e *etcd) rows() store.Reader { return e.store.Snapshot() }
