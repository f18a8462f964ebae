package sim

import (
	"bytes"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/lease"
	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/wire"
)

// The oracle's histories of leases and locks are checked against each entry.
// checkStores then holds every member to the same rows.

// timeOfDay differs by hours between members, which must change no deadline.
func (p *process) timeOfDay() int64 {
	skew := time.Duration(p.host.id*7%5+1) * time.Hour
	return (skew + p.world.now).Milliseconds()
}

// describeClient does what package backend does.
func (p *process) describeClient(c *wire.Command) {
	if c.NamesClient() && p.view.Cluster.Format >= wire.Format2 {
		c.Client = wire.Client{Address: fmt.Sprint("client of ", p.host.id, " at ", p.world.now)}.Encode()
	}
}

func (o *oracle) auditLives(entry *wire.Entry, before, after *state.View) error {
	if after.Cluster.Format < wire.Format2 {
		return checkFormat1Rows(entry, o.store)
	}
	if entry.UnixMillis == 0 {
		if slices.ContainsFunc(entry.Commands, func(c wire.Command) bool { return c.Client != "" }) {
			return fmt.Errorf("histories: entry %d names a client but no time", after.Index)
		}
		return nil
	}
	for l := range after.Leases.All() {
		if err := o.auditLife(entry, before, l, after.ClockMicros); err != nil {
			return err
		}
	}
	for l := range before.Leases.All() {
		if _, live := after.Leases.Get(l.ID); live {
			continue
		}
		if err := o.auditEnd(entry, before, l.ID); err != nil {
			return err
		}
	}
	return o.auditQueue(entry, before, after)
}

func checkFormat1Rows(entry *wire.Entry, s store.Reader) error {
	if entry.UnixMillis != 0 {
		return fmt.Errorf("the way back: an entry has the time %d at format 1", entry.UnixMillis)
	}
	return lease.Scan(s, func(l lease.Lease) error {
		if l.Life != nil {
			return fmt.Errorf("the way back: lease %d has a history at format 1", l.ID)
		}
		return nil
	})
}

// sentBy reports whether the entry has a command that could be the act.
func sentBy(entry *wire.Entry, act lease.Act, kinds ...wire.Kind) bool {
	return act.UnixMillis == entry.UnixMillis && slices.ContainsFunc(entry.Commands, func(c wire.Command) bool {
		return slices.Contains(kinds, c.Kind) && c.Member == act.Member && c.Client == act.Client
	})
}

func (o *oracle) auditLife(entry *wire.Entry, before *state.View, l lease.Lease, clockMicros int64) error {
	old, existed := before.Leases.Get(l.ID)
	if !existed {
		if l.Life == nil || !sentBy(entry, l.Life.Granted(), wire.LeaseGrant, wire.Put, wire.Txn) {
			return fmt.Errorf("histories: lease %d is new, with the life %+v", l.ID, l.Life)
		}
		o.world.note("grant recorded", l.ID)
		return nil
	}
	var through uint64
	for _, c := range entry.Commands {
		if c.Kind == wire.LeaseRenew && slices.Contains(slices.Collect(c.RenewedIDs()), l.ID) {
			through = c.Member
		}
	}
	if through == 0 {
		if l.Life != old.Life {
			return fmt.Errorf("histories: lease %d was not renewed, and its life became %+v", l.ID, l.Life)
		}
		return nil
	}
	least := old.DeadlineMicros - clockMicros
	if old.Life != nil && old.Life.RenewedMillis != 0 {
		least = min(least, old.Life.LeastMicros)
	}
	if l.Life == nil || l.Life.RenewedMillis != entry.UnixMillis || l.Life.RenewedMember != through || l.Life.LeastMicros != least {
		return fmt.Errorf("histories: lease %d was renewed through %d, with at least %d µs left, and has the life %+v", l.ID, through, least, l.Life)
	}
	o.world.note("renewal recorded", l.ID)
	return nil
}

func (o *oracle) auditEnd(entry *wire.Entry, before *state.View, id int64) error {
	found, err := lease.FindEnded(o.store, func(other int64) bool { return other == id })
	if err != nil || len(found) != 1 {
		return fmt.Errorf("histories: lease %d ended, and has %d records: %w", id, len(found), err)
	}
	e := found[0]
	// The same entry may have put another key on the lease first.
	right := e.KeyCount == int64(len(e.Keys)) && len(e.Keys) >= len(before.Leases.Keys(id))
	if e.Expired() {
		right = right && e.End == lease.Act{UnixMillis: entry.UnixMillis} && e.DeadlineMicros <= e.ClockMicros
		o.world.note("expiry recorded", id)
	} else {
		right = right && o.world.leases.byID[id].revoked && sentBy(entry, e.End, wire.LeaseRevoke)
		o.world.note("revocation recorded", id)
	}
	var deleted [][]byte
	for _, event := range o.log {
		if e.KeyCount > 0 && event.Deleted && event.Revision == e.Revision {
			deleted = append(deleted, []byte(event.Key))
		}
	}
	if !right || !slices.EqualFunc(deleted, e.Keys, bytes.Equal) {
		return fmt.Errorf("histories: lease %d ended with the keys %q, and is recorded as %+v", id, deleted, e)
	}
	return nil
}

func queueOf(view *state.View) []*lease.LockKey {
	for q := range view.Leases.Queues([]byte(lockPrefix)) {
		return slices.Collect(q.Keys)
	}
	return nil
}

func (o *oracle) auditQueue(entry *wire.Entry, before, after *state.View) error {
	keys, err := after.KV.Range(&pb.RangeRequest{
		Key: []byte(lockPrefix), RangeEnd: prefixEnd(lockPrefix), SortTarget: pb.RangeRequest_CREATE, SortOrder: pb.RangeRequest_ASCEND,
	})
	if err != nil {
		return err
	}
	queue := queueOf(after)
	if len(queue) != len(keys.Kvs) {
		return fmt.Errorf("histories: the lock has %d keys, and its queue %d", len(keys.Kvs), len(queue))
	}
	old := queueOf(before)
	for i, k := range queue {
		isNew := k.Created > before.KV.Revision()
		newlyFirst := i == 0 && (len(old) == 0 || old[0].Created != k.Created)
		if !bytes.Equal(k.Key, keys.Kvs[i].Key) || (isNew && k.QueuedMillis != entry.UnixMillis) ||
			(newlyFirst && k.FirstMillis != entry.UnixMillis) || (i > 0 && k.FirstMillis != 0) {
			return fmt.Errorf("histories: at time %d, place %d of the queue is %+v, and the key is %s", entry.UnixMillis, i, k, keys.Kvs[i].Key)
		}
		if newlyFirst && !isNew {
			o.world.note("lock handed on", k.Lease)
		}
	}
	return nil
}
