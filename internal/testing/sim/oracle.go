package sim

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/storage/raftlog"
	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/testing/history"
	"github.com/tenure-db/tenure/internal/wire"
)

// oracle is a state machine that never crashes, lags or batches. It applies each
// entry when the first member does, and every member must match it.
type oracle struct {
	world   *world
	store   *store.Memory
	machine *state.Machine
	log     history.Log
	digests []digest // By index.
}

// digest is what is compared after each batch. The rows are compared at the end.
type digest struct {
	term                                     uint64
	revision, compacted, clock, logicalBytes int64
	keys, leases, members                    int
	format                                   uint32
	authRevision                             uint64
	authEnabled                              bool
}

func digestOf(v *state.View) digest {
	return digest{
		v.Term, v.KV.Revision(), v.KV.Compacted(), v.ClockMicros, v.LogicalBytes(), v.KV.Len(), v.Leases.Len(), len(v.Cluster.Members),
		v.Cluster.Format, v.Auth.Revision(), v.Auth.Enabled(),
	}
}

func (w *world) newOracle(cluster *member.Cluster) *oracle {
	o := &oracle{world: w, store: store.NewMemory()}
	err := state.Bootstrap(o.store, cluster)
	if err == nil {
		o.machine, err = state.Open(o.store, state.Options{CacheBytes: 1 << 20})
	}
	if w.check(err) {
		o.digests = []digest{{}, digestOf(o.machine.View())}
	}
	return o
}

// follow applies a member's log up to an index that the member holds committed.
func (o *oracle) follow(log *raftlog.Log, committed uint64) {
	w := o.world
	next := o.machine.View().Index + 1
	if committed < next {
		return
	}
	entries, err := log.Entries(next, committed+1, math.MaxUint64)
	w.check(err)
	for _, e := range entries {
		var entry wire.Entry
		before := o.machine.View()
		w.check(errors.Join(replica.Decode(e, &entry), o.machine.Apply(e.GetIndex(), e.GetTerm(), &entry, 0)))
		outcome, err := o.machine.Commit()
		if !w.check(err) {
			return
		}
		w.log("entry %d term %d: %d commands, %d µs", e.GetIndex(), e.GetTerm(), len(entry.Commands), entry.ElapsedMicros)
		o.digests = append(o.digests, digestOf(outcome.View))
		if w.migration != nil {
			w.migration.auditMove(w, before, outcome)
			continue
		}
		o.log = append(o.log, w.decode(outcome.Events)...)
		w.auditEntry(&entry, before, outcome.View)
		w.auditFormat(&entry, before, outcome.View)
		w.check(o.auditLives(&entry, before, outcome.View))
		w.auditJoin(&entry, before.Cluster, outcome.View.Cluster)
		w.auditAccess(&entry, outcome.View)
	}
}

func (o *oracle) compare(id uint64, view *state.View) error {
	if got, want := digestOf(view), o.digests[view.Index]; got != want {
		return fmt.Errorf("equal state: at entry %d member %d has %+v, and another had %+v", view.Index, id, got, want)
	}
	return nil
}

func (w *world) decode(events []mvcc.Event) (decoded []history.Event) {
	for e := range mvcc.Each(events) {
		var kv mvccpb.KeyValue
		w.check(proto.Unmarshal(e.KV, &kv))
		decoded = append(decoded, history.Event{Revision: e.Revision, Key: string(kv.Key), Value: string(kv.Value), Deleted: e.Deleted})
	}
	return decoded
}

// unsettled says what the cluster has yet to do after the faults stopped.
func (w *world) unsettled() error {
	view := w.oracle.machine.View()
	leader := w.leader()
	if leader == nil || leader.replica.Status().Term != view.Term {
		return errors.New("convergence: there is no working leader")
	}
	if view.Leases.Len() > 0 {
		return fmt.Errorf("convergence: %d leases have not expired", view.Leases.Len())
	}
	for _, m := range view.Cluster.Members {
		switch p := w.hosts[m.ID-1].process; {
		case p == nil || p.applier.View().Index != view.Index:
			return fmt.Errorf("convergence: member %d has not reached entry %d", m.ID, view.Index)
		case len(p.calls) > 0:
			return fmt.Errorf("convergence: member %d has not answered %d requests", m.ID, len(p.calls))
		}
	}
	return errors.Join(w.unraised(), w.unpromoted())
}

// checkStores compares every row, once background compaction has finished.
func (w *world) checkStores() error {
	for more, err := true, error(nil); more && w.check(err); {
		more, err = w.oracle.machine.Sweep()
	}
	want := w.dump(w.oracle.store)
	for _, m := range w.oracle.machine.View().Cluster.Members {
		h := w.hosts[m.ID-1]
		for more := true; more; {
			more = h.process.sweep()
		}
		if !bytes.Equal(w.dump(h.state), want) {
			return fmt.Errorf("equal state: the rows of member %d differ", m.ID)
		}
	}
	return nil
}

func (w *world) dump(s *store.Memory) (rows []byte) {
	w.check(replica.ChunkSnapshot(s, func(chunk []byte) error {
		rows = append(rows, chunk...)
		return nil
	}))
	return rows
}

func (w *world) checkHistory() error {
	ops := make([]history.Op, len(w.ops))
	for i, op := range w.ops {
		ops[i] = *op
	}
	return w.oracle.log.Check(ops)
}

// checkLocks wants each fenced write to come from the oldest lock key that is
// live at its revision, and no key to outlive its lease.
func (w *world) checkLocks() error {
	var queue, leased []string
	for _, e := range w.oracle.log {
		switch isLock := strings.HasPrefix(e.Key, lockPrefix); {
		case e.Key == guardedKey:
			w.counts["fenced write"]++
			if len(queue) == 0 || queue[0] != e.Value {
				return fmt.Errorf("one holder: %s wrote at revision %d, when the queue was %v", e.Value, e.Revision, queue)
			}
		case e.Deleted:
			queue = slices.DeleteFunc(queue, func(key string) bool { return key == e.Key })
			leased = slices.DeleteFunc(leased, func(key string) bool { return key == e.Key })
		case isLock:
			queue = append(queue, e.Key)
			leased = append(leased, e.Key)
		case e.Value == "":
			leased = append(leased, e.Key)
		}
	}
	if len(leased) > 0 {
		return fmt.Errorf("keys go with their lease: %v are left", leased)
	}
	return nil
}
