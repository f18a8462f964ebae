package sim

import (
	"errors"
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/testing/history"
	"github.com/tenure-db/tenure/internal/wire"
)

const (
	lockPrefix = "lock/"
	// guardedKey is written only by the lock's holder, with its lock key as value.
	guardedKey = "guarded"
)

var errGaveUp = errors.New("the client stopped waiting")

func (w *world) startClients() {
	for range w.writers {
		seen := map[string]int64{}
		w.soon(func() { w.useRegisters(seen) })
	}
	for range w.holders {
		w.soon(w.holdLease)
	}
	w.soon(w.holdWithTTL)
	w.startUpgrades()
	w.startAccess()
	for range w.lockers {
		w.soon(w.contend)
	}
	for _, prefix := range []string{"", pick(w, "reg/", "reg/0", "held/")} {
		(&watcher{world: w, prefix: prefix, cursor: 1}).poll()
	}
}

// soon takes a client's next step, unless the run is ending.
func (w *world) soon(step func()) {
	w.after(w.upTo(w.think), func() {
		if !w.stopping {
			step()
		}
	})
}

func (w *world) command(kind wire.Kind, request proto.Message) wire.Command {
	body, err := proto.Marshal(request)
	w.check(err)
	return wire.Command{Kind: kind, Caller: wire.Caller{User: rootUser}, Body: body}
}

// answered takes a client's result, with the member's view if there was an answer.
type answered func(state.Result, *state.View)

// do sends a command to any member, as clients behind a balancer do.
func (w *world) do(c wire.Command, done answered) { w.doOn(w.anyProcess(), c, done) }

func (w *world) doOn(p *process, c wire.Command, done answered) {
	switch finish := w.impatiently(done); {
	case w.migration != nil:
		w.migration.doEitherSide(p, c, finish)
	case p != nil:
		p.call(c, func(r state.Result) { finish(r, p.view) })
	}
}

func (w *world) readOn(p *process, done answered) {
	switch finish := w.impatiently(done); {
	case w.migration != nil:
		w.migration.readEitherSide(p, finish)
	case p != nil:
		p.read(func(r state.Result) { finish(r, p.view) })
	}
}

// impatiently returns what takes a member's answer. It sees to it that done is
// called once, with that answer or when the client gives up.
func (w *world) impatiently(done answered) answered {
	finished := false
	finish := func(r state.Result, view *state.View) {
		if !finished {
			finished = true
			done(r, view)
		}
	}
	w.after(w.between(w.heartbeat, 3*time.Second), func() { finish(state.Result{Err: errGaveUp}, nil) })
	return finish
}

func (w *world) useRegisters(seen map[string]int64) {
	w.operate(w.anyProcess(), pick(w, history.Get, history.Get, history.Put, history.Swap), seen, func() {
		w.soon(func() { w.useRegisters(seen) })
	})
}

// probe reads from a member at the moment when it is most likely to be stale.
func (w *world) probe(p *process) {
	if p.alive() {
		w.operate(p, history.Get, map[string]int64{}, func() {})
	}
}

func (w *world) operate(p *process, kind history.Kind, seen map[string]int64, then func()) {
	op := &history.Op{Kind: kind, Key: fmt.Sprint("reg/", w.rand.IntN(3)), Call: w.now}
	w.ops = append(w.ops, op)
	if op.Kind != history.Get {
		op.Value = fmt.Sprint(w.unique())
		op.Expect = seen[op.Key]
	}
	record := func(r state.Result, view *state.View) {
		defer then()
		if r.Err != nil {
			return
		}
		if op.Kind == history.Get {
			found, err := view.KV.Range(&pb.RangeRequest{Key: []byte(op.Key)})
			w.check(err)
			op.Read(view.KV.Revision(), found)
		} else {
			txn, isTxn := r.Response.(*pb.TxnResponse)
			op.Wrote(r.Revision, !isTxn || txn.Succeeded)
		}
		op.Return = w.now
		seen[op.Key] = op.ModRevision
		w.note("operation", *op)
	}
	switch op.Kind {
	case history.Get:
		w.readOn(p, record)
	case history.Swap:
		w.doOn(p, w.command(wire.Txn, op.Txn()), record)
	default:
		w.doOn(p, w.command(wire.Put, op.Put()), record)
	}
}

// leaseKey grants a lease and puts a key on it. It calls then with the key's
// revision, or with zero if either step failed.
func (w *world) leaseKey(prefix string, then func(l *tenancy, key string, revision int64)) {
	l := w.leases.open(w.unique(), pick[int64](w, 1, 1, 2, 3))
	sent := w.now
	key := fmt.Sprintf("%s%x", prefix, l.id)
	w.do(w.command(wire.LeaseGrant, &pb.LeaseGrantRequest{ID: l.id, TTL: l.ttlSeconds}), func(r state.Result, _ *state.View) {
		if r.Err != nil {
			then(l, key, 0)
			return
		}
		l.promise(sent)
		w.do(w.command(wire.Put, &pb.PutRequest{Key: []byte(key), Lease: l.id}), func(r state.Result, _ *state.View) {
			if r.Err != nil {
				r.Revision = 0
			}
			then(l, key, r.Revision)
		})
	})
}

// holdLease renews a lease a few times, often at the last moment, and then
// abandons or revokes it.
func (w *world) holdLease() {
	w.leaseKey("held/", func(l *tenancy, _ string, _ int64) { w.renew(l, w.rand.IntN(4), w.holdLease) })
}

func (w *world) renew(l *tenancy, times int, next func()) {
	if times == 0 || w.stopping {
		if w.chance(0.15) {
			w.revoke(l)
		}
		w.soon(next)
		return
	}
	w.after(w.upTo(l.ttl()), func() {
		sent := w.now
		w.do(wire.Renewal([]int64{l.id}), func(r state.Result, _ *state.View) {
			if r.Err == nil && r.TTLs[0] > 0 {
				w.note("renewal", l.id, sent)
				l.promise(sent)
			}
			w.renew(l, times-1, next)
		})
	})
}

func (w *world) revoke(l *tenancy) {
	l.revoked = true
	w.do(w.command(wire.LeaseRevoke, &pb.LeaseRevokeRequest{ID: l.id}), func(state.Result, *state.View) {})
}

// contend takes the lock as the Go client does, and uses it with a fence.
func (w *world) contend() {
	w.leaseKey(lockPrefix, func(l *tenancy, key string, revision int64) { w.awaitLock(l, key, revision, 5) })
}

func (w *world) awaitLock(l *tenancy, key string, revision int64, tries int) {
	leave := func() {
		if w.chance(0.7) {
			w.revoke(l)
		}
		w.soon(w.contend)
	}
	if revision == 0 || tries == 0 {
		leave()
		return
	}
	w.readOn(w.anyProcess(), func(r state.Result, view *state.View) {
		if r.Err != nil || !w.ownsLock(view, revision) {
			w.soon(func() { w.awaitLock(l, key, revision, tries-1) })
			return
		}
		fenced := (&history.Op{Key: guardedKey, Value: key, Expect: revision}).Txn()
		fenced.Compare[0].Key = []byte(key)
		// A holder can be slow, and act after its lease has gone.
		w.after(w.upTo(pick(w, 50*ms, l.ttl()+time.Second)), func() {
			w.do(w.command(wire.Txn, fenced), func(state.Result, *state.View) { leave() })
		})
	})
}

// ownsLock reports whether no lock key is older than the given revision.
func (w *world) ownsLock(view *state.View, revision int64) bool {
	older, err := view.KV.Range(&pb.RangeRequest{Key: []byte(lockPrefix), RangeEnd: prefixEnd(lockPrefix), MaxCreateRevision: revision - 1})
	return w.check(err) && len(older.Kvs) == 0
}

func prefixEnd(prefix string) []byte {
	if prefix == "" {
		return []byte{0}
	}
	end := []byte(prefix)
	end[len(end)-1]++
	return end
}
