package state

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/tenure-db/tenure/internal/state/lease"
	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/wire"
)

func newTimedRig(t *testing.T) *rig {
	r := newRig(t, store.NewMemory(), 1<<20)
	r.after(0, wire.Raise(wire.Format2))
	r.unixMillis = 1000
	return r
}

func (r *rig) restarted() *rig {
	again := openRig(r.t, r.store, 1<<20)
	again.unixMillis = r.unixMillis
	return again
}

func from(client string, c wire.Command) wire.Command {
	c.Client = client
	return c
}

func (r *rig) ended(id int64) []lease.Ended {
	found, err := lease.FindEnded(r.store, func(other int64) bool { return other == id })
	must(r.t, err)
	return found
}

func TestEndedLeaseKeepsItsLifeItsEndAndItsKeys(t *testing.T) {
	r := newTimedRig(t)
	member := r.View().Cluster.Members[0].ID
	r.after(0, from("ann", grant(1, 10)), put("a", "", 1), put("b", "", 1), from("bob", lasting(time.Minute, 2, put("c", "", 0))))
	r.after(9*time.Second, renew(1))
	r = r.restarted()
	r.after(2*time.Second, renew(1))
	byRevocation := r.after(time.Second, from("cat", revoke(2))).Results[0].Revoked
	byExpiry := r.after(9 * time.Second).Removals
	if got := fmt.Sprint(*byRevocation, byExpiry); got != "{2 1 5 [99] [99] 13000} [{1 2 6 [97] [98] 22000}]" {
		t.Errorf("the removals are %s", got)
	}

	expired := r.ended(1)[0]
	life := expired.Life
	if !expired.Expired() || expired.End.UnixMillis != 22_000 || fmt.Sprintf("%s", expired.Keys) != "[a b]" || expired.Revision != 6 ||
		life.Granted() != (lease.Act{UnixMillis: 1000, Member: member, Client: "ann"}) ||
		life.RenewedMillis != 12_000 || life.RenewedMember != member || life.LeastMicros != 1e6 || life.LeastMillis != 10_000 {
		t.Errorf("the lease that expired is %+v, with %+v", expired, life)
	}
	revoked := r.ended(2)[0]
	if revoked.Expired() || revoked.End != (lease.Act{UnixMillis: 13_000, Member: member, Client: "cat"}) || revoked.Life.Granted().Client != "bob" {
		t.Errorf("the lease that was revoked is %+v", revoked)
	}
}

func TestHistoryIsBoundedAndAFloodSparesSessions(t *testing.T) {
	r := newTimedRig(t)
	r.after(0, grant(-1, 10))
	r.after(0, renew(-1), revoke(-1))
	client := strings.Repeat("c", wire.MaxClientBytes)
	const last = lease.EndedPerRing + 100
	var commands []wire.Command
	for id := int64(1); id <= last; id++ {
		long := fmt.Sprintf("%0500d", id)
		commands = append(commands, from(client, grant(id, 10)), put(long+"a", "", id), put(long+"b", "", id), from(client, revoke(id)))
	}
	r.after(0, commands[:400]...)
	r = r.restarted()
	r.after(0, commands[400:]...)

	it, err := r.store.Scan([]byte{store.EndedLeaseRows}, []byte{store.EndedLeaseRows + 1})
	must(t, err)
	size := 0
	for ok := it.First(); ok; ok = it.Next() {
		size += len(it.Key()) + len(it.Value())
	}
	must(t, it.Close())
	if size > lease.MaxEndedBytes/2 {
		t.Errorf("one ring takes %d bytes", size)
	}
	for id, want := range map[int64]int{-1: 1, 100: 0, 101: 1, last: 1} {
		if got := len(r.ended(id)); got != want {
			t.Errorf("lease %d has %d records", id, got)
		}
	}
	if e := r.ended(last)[0]; e.KeyCount != 2 || len(e.Keys) != 1 {
		t.Errorf("%d keys of %d are listed", len(e.Keys), e.KeyCount)
	}
}

// queues lists each lock key with the times at which it was put and became first.
func queues(v *View) (text string) {
	for q := range v.Leases.Queues(nil) {
		for k := range q.Keys {
			text += fmt.Sprintf("%s %d %d; ", k.Key, k.QueuedMillis, k.FirstMillis)
		}
	}
	return text
}

func TestLockKeysKnowWhenTheyCameAndWhenTheyBecameFirst(t *testing.T) {
	r := newTimedRig(t)
	expect := func(want string) {
		t.Helper()
		if got, loaded := queues(r.View()), queues(r.restarted().View()); got != want || loaded != want {
			t.Fatalf("got %q, and %q after a restart; want %q", got, loaded, want)
		}
	}
	r.after(0, grant(10, 60), grant(11, 60), grant(12, 60), put("l/c", "", 12), put("l/other", "", 12), put("m/c", "", 12))
	r.after(time.Second, put("l/a", "", 10))
	r.after(time.Second, put("l/b", "", 11), put("l/c", "proclaimed", 12))
	expect("l/c 1000 1000; l/a 2000 0; l/b 3000 0; m/c 1000 1000; ")
	r.after(time.Second, remove("l/a", ""))
	expect("l/c 1000 1000; l/b 3000 0; m/c 1000 1000; ")
	r.after(time.Second, revoke(12))
	expect("l/b 3000 5000; ")

	many := []wire.Command{}
	for i := range 5000 {
		many = append(many, put(fmt.Sprint("l/", i, "/b"), "", 11))
	}
	r.after(0, many...)
	r.after(0, remove("l/", "l0"))
	expect("")
}

func TestWithoutTheTimeOfDayNothingIsRecorded(t *testing.T) {
	r := newRig(t, store.NewMemory(), 1<<20)
	r.after(0, grant(1, 10), grant(2, 10), put("l/1", "", 1), put("l/2", "", 2))
	r.after(time.Second, renew(2), revoke(1))
	if l, _ := r.restarted().View().Leases.Get(2); l.Life != nil || r.ended(1) != nil || queues(r.View()) != "l/2 0 0; " {
		t.Errorf("got %+v, %+v and %q", l.Life, r.ended(1), queues(r.View()))
	}
}
