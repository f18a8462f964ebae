package state

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"pgregory.net/rapid"

	"github.com/tenure-db/tenure/internal/storage/pebblestore"
	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/storage/store/storetest"
	"github.com/tenure-db/tenure/internal/wire"
)

// firstIndex is that of the first entry after Bootstrap.
const firstIndex = 2

// randomLog returns entries with every kind of command, some of them garbled.
// The format is raised a third of the way through.
func randomLog(random *rand.Rand, length int) []wire.Entry {
	log := make([]wire.Entry, length)
	for i := range log {
		e := &log[i]
		*e = wire.Entry{ElapsedMicros: random.Int64N(900_000), ExpiryBudget: random.IntN(4) - 1}
		switch random.IntN(60) {
		case 0:
			e.ElapsedMicros = []int64{math.MinInt64, math.MaxInt64}[random.IntN(2)]
		case 1:
			e.QuotaBytes = random.Int64N(20_000)
		}
		if i == length/3 {
			e.Commands = append(e.Commands, wire.Raise(wire.Format2))
		}
		for range random.IntN(6) {
			c := randomCommand(random, int64(i))
			if random.IntN(5) == 0 {
				garble(random, &c)
			}
			timed := lasting(time.Duration(1+random.IntN(2000))*time.Millisecond, random.Int64N(4), c)
			if i >= length/3 && timed.Format() == wire.Format2 && random.IntN(3) == 0 {
				c = timed
			}
			e.Commands = append(e.Commands, c)
		}
	}
	return log
}

func randomCommand(random *rand.Rand, age int64) wire.Command {
	key := func() string { return string(rune('a' + random.IntN(6))) }
	value, id, revision := strings.Repeat("v", random.IntN(100)), random.Int64N(4), random.Int64N(age+2)
	return []wire.Command{
		put(key(), value, 0), put(key(), value, id), remove(key(), key()), compact(revision),
		txn(putOp(key(), value, id), rangeOp(key(), revision), putOp(key(), "", 0)),
		encode(wire.Put, &pb.PutRequest{Key: []byte(key()), IgnoreValue: true, Lease: id, PrevKv: true}),
		encode(wire.Alarm, &pb.AlarmRequest{Action: pb.AlarmRequest_DEACTIVATE, Alarm: pb.AlarmType_NOSPACE}),
		grant(id, random.Int64N(4)), grant(id, 2), revoke(id), renew(id, 1),
	}[random.IntN(11)]
}

func garble(random *rand.Rand, c *wire.Command) {
	switch at := random.IntN(len(c.Body) + 1); {
	case at == len(c.Body) || random.IntN(3) == 0:
		c.Kind = wire.Put + wire.Kind(random.IntN(int(wire.MemberRemove)))
	case random.IntN(2) == 0:
		c.Body = c.Body[:at]
	default:
		c.Body[at] ^= 1 << random.IntN(8)
	}
}

// describe puts all that a client could learn from a view into words.
func describe(t rapid.TB, v *View) string {
	keys, err := v.KV.Range(&pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}})
	must(t, err)
	hash, err := v.KV.HashKV(0)
	must(t, err)
	next, _ := v.Leases.NextDeadline()
	text := fmt.Sprintln(v.Index, v.ClockMicros, v.LogicalBytes(), hash, next, keys, string(v.Cluster.Marshal()), v.Auth.Revision())
	attached := 0
	for l := range v.Leases.All() {
		text += fmt.Sprintf("%+v %q\n", l, v.Leases.Keys(l.ID))
		attached += len(v.Leases.Keys(l.ID))
	}
	for _, kv := range keys.Kvs {
		if kv.Lease != 0 {
			attached--
		}
	}
	if attached != 0 {
		t.Fatalf("keys and leases disagree:\n%s", text)
	}
	return text
}

// describeEach returns the state after each entry, by index.
func describeEach(r *rig, log []wire.Entry) []string {
	states := []string{firstIndex - 1: describe(r.t, r.View())}
	for i := range log {
		must(r.t, r.Apply(uint64(firstIndex+i), 1, &log[i], 0))
		states = append(states, describe(r.t, r.commit().View))
	}
	return states
}

func TestMembersAgreeWhateverTheirCacheBatchingSweepsAndRestarts(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		random := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		log := randomLog(random, rapid.IntRange(1, 60).Draw(t, "entries"))
		steady := newRig(t, store.NewMemory(), 1<<20)
		want := describeEach(steady, log)

		disk := store.NewMemory()
		r := newRig(t, disk, 0)
		for r.View().Index < steady.View().Index {
			from := r.View().Index + 1
			for index := from; index <= min(from+random.Uint64N(8), steady.View().Index); index++ {
				must(t, r.Apply(index, 1, &log[index-firstIndex], random.Uint64N(2)))
			}
			r.commit()
			switch random.IntN(6) {
			case 0:
				r.sweep()
			case 1:
				must(t, disk.Flush())
			case 2:
				disk.Crash()
				fallthrough
			case 3:
				r = openRig(t, disk, random.Int64N(300))
			}
			if got := describe(t, r.View()); got != want[r.View().Index] {
				t.Fatalf("got\n%s\nwant\n%s", got, want[r.View().Index])
			}
		}
		r.sweep()
		steady.sweep()
		if got, want := storetest.Dump(t, disk), storetest.Dump(t, steady.store); got != want {
			t.Fatalf("the rows differ:\n%q\n%q", got, want)
		}
	})
}

func FuzzAnyCommandLeavesAStateThatReloads(f *testing.F) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 20 {
		c := randomCommand(random, 3)
		f.Add(uint8(c.Kind), c.Body)
	}
	f.Add(uint8(wire.Txn), txn(&pb.RequestOp{}).Body)
	f.Fuzz(func(t *testing.T, kind uint8, body []byte) {
		if kind < uint8(wire.Put) || kind > uint8(wire.MemberRemove) {
			t.Skip("such a command stops the member")
		}
		r := newRig(t, store.NewMemory(), 100)
		r.expect(nil, grant(1, 5), put("a", "1", 1), put("b", "2", 0))
		before := r.View()
		body = bytes.Clone(body)
		o := r.after(0, wire.Command{Kind: wire.Kind(kind), Body: body})
		clear(body) // The state must have copied what it keeps.
		if o.Results[0].Err != nil && (o.View.KV != before.KV || o.View.Leases != before.Leases) {
			t.Errorf("a refusal, %v, changed the state", o.Results[0].Err)
		}
		if live, loaded := describe(t, o.View), describe(t, openRig(t, r.store, 0).View()); live != loaded {
			t.Errorf("live:\n%s\nloaded:\n%s", live, loaded)
		}
	})
}

func openPebble(t testing.TB, fs vfs.FS) *pebblestore.Store {
	s, err := pebblestore.Open("state", pebblestore.Options{FS: fs})
	must(t, err)
	t.Cleanup(func() { _ = s.Close() })
	return s
}

func TestPowerLossLeavesTheStateOfSomeEntryFromWhichReplayCatchesUp(t *testing.T) {
	random := rand.New(rand.NewPCG(7, 0))
	log := randomLog(random, 100)
	want := describeEach(newRig(t, store.NewMemory(), 0), log)

	// A crash is the disk as it is just before a write, and the index that the
	// log had been cut to by then.
	var mu sync.Mutex
	var durable uint64
	crashes := map[vfs.FS]uint64{}
	disk, luck := vfs.NewCrashableMem(), rand.New(rand.NewPCG(8, 0))
	s := openPebble(t, errorfs.Wrap(disk, errorfs.InjectorFunc(func(op errorfs.Op) error {
		mu.Lock()
		defer mu.Unlock()
		if durable > 0 && op.Kind.ReadOrWrite() == errorfs.OpIsWrite && luck.IntN(6) == 0 {
			crashes[disk.CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: luck.IntN(2) * 50, RNG: luck})] = durable
		}
		return nil
	})))
	r := newRig(t, s, 0)
	for i := range log {
		must(t, r.Apply(uint64(firstIndex+i), 1, &log[i], 0))
		r.commit()
		r.sweep()
		if i%20 == 10 {
			must(t, s.Reclaim(t.Context()))
		}
		index, err := DurableIndex(s)
		must(t, err)
		mu.Lock()
		durable = index
		mu.Unlock()
	}
	must(t, s.Close())

	if len(crashes) == 0 {
		t.Fatal("no crash was staged")
	}
	for fs, durable := range crashes {
		r := openRig(t, openPebble(t, fs), 0)
		if got := describe(t, r.View()); r.View().Index < durable || got != want[r.View().Index] {
			t.Fatalf("entry %d was durable; restarted with\n%s\nwant\n%s", durable, got, want[r.View().Index])
		}
		for index := r.View().Index + 1; index < uint64(len(want)); index++ {
			must(t, r.Apply(index, 1, &log[index-firstIndex], 0))
		}
		if got := describe(t, r.commit().View); got != want[len(want)-1] {
			t.Fatalf("after replay:\n%s\nwant\n%s", got, want[len(want)-1])
		}
		must(t, r.store.Close())
	}
}

func TestReadErrorStopsTheMachineInsteadOfRefusingTheCommand(t *testing.T) {
	disk := vfs.NewMem()
	r := newRig(t, openPebble(t, disk), 0)
	// The value gets a block of its own, which loading does not read.
	r.expect(nil, put("k", strings.Repeat("v", 64<<10), 0))
	must(t, errors.Join(r.store.Flush(), r.store.Close()))

	broken := &errorfs.Toggle{Injector: errorfs.InjectorFunc(func(op errorfs.Op) error {
		if op.Kind == errorfs.OpFileReadAt {
			return syscall.EIO
		}
		return nil
	})}
	r = openRig(t, openPebble(t, errorfs.Wrap(disk, broken)), 0)
	broken.On()
	c := encode(wire.Txn, &pb.TxnRequest{Compare: []*pb.Compare{{Key: []byte("k"), Target: pb.Compare_VALUE}}})
	applyErr := r.Apply(3, 1, &wire.Entry{Commands: []wire.Command{c}}, 0)
	if _, commitErr := r.Commit(); !errors.Is(applyErr, syscall.EIO) || commitErr == nil {
		t.Errorf("Apply gave %v and Commit %v", applyErr, commitErr)
	}
}
