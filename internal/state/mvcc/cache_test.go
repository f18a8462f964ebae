package mvcc

import (
	"bytes"
	"math"
	"slices"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"pgregory.net/rapid"
)

const crowdedKeys = 5000

// crowded returns a store with five times the values that its cache holds.
func crowded(t *testing.T) *fixture {
	f := newFixture(t, 1<<20)
	for i := range crowdedKeys {
		f.set(numbered(i), bytes.Repeat([]byte{byte(i)}, 1000))
	}
	f.commit()
	return f
}

// misses reads the keys [from, to), and returns how many came from the store.
func (f *fixture) misses(from, to int) int {
	f.rows.Take()
	got, err := f.w.View().Range(&pb.RangeRequest{Key: []byte(numbered(from)), RangeEnd: []byte(numbered(to))})
	f.must(err)
	if len(got.Kvs) != to-from {
		f.t.Fatalf("got %d keys, want %d", len(got.Kvs), to-from)
	}
	return f.rows.Take()
}

func TestValuesThatAreMissedTwiceComeIntoTheCache(t *testing.T) {
	f := crowded(t)
	for range 2 {
		if f.w.Busy() || f.misses(100, 300) != 200 {
			t.Fatal("the values were cached or offered too soon")
		}
	}
	if len(f.w.Woken()) != 1 {
		t.Error("the writer was not woken")
	}
	f.sweep()
	if missed, room := f.misses(100, 300), f.w.cacheRoom(); missed != 0 || room < 0 {
		t.Errorf("%d values are still missed, and the cache has %d bytes left", missed, room)
	}
}

func TestScansLeaveTheCacheAlone(t *testing.T) {
	f := crowded(t)
	for range 3 {
		f.misses(0, crowdedKeys)
		if offered := len(f.w.now.caches.offers.queue); offered > 0 {
			t.Fatalf("%d values were offered", offered)
		}
	}
}

func TestAnOfferDoesNotUndoALaterChange(t *testing.T) {
	f := crowded(t)
	f.misses(100, 300)
	f.misses(100, 300)
	f.set(numbered(100), []byte("new"))
	f.remove(numbered(101), "")
	f.commit()
	for f.w.now.live.PackNext(0, f.w.evictLeaf) != 0 {
	}
	f.sweep()
	got, err := f.w.View().Range(&pb.RangeRequest{Key: []byte(numbered(100)), RangeEnd: []byte(numbered(102))})
	if err != nil || len(got.Kvs) != 1 || string(got.Kvs[0].Value) != "new" {
		t.Errorf("got %.200v, %v", got, err)
	}
}

func TestARestartCachesTheNewestValues(t *testing.T) {
	f := crowded(t)
	f.reopen()
	f.sweep()
	if newest, oldest := f.misses(crowdedKeys-400, crowdedKeys), f.misses(0, 400); newest != 0 || oldest != 400 {
		t.Errorf("%d of the newest 400 values were missed, and %d of the oldest", newest, oldest)
	}
}

func TestPackingKeepsAllButTheValues(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		prefix := rapid.SampledFrom([]string{"", "/", string(make([]byte, 300))}).Draw(t, "prefix")
		suffixes := rapid.SliceOfNDistinct(rapid.StringN(1, -1, 200), 1, 24, rapid.ID).Draw(t, "suffixes")
		slices.Sort(suffixes)
		var records []record
		for _, suffix := range suffixes {
			number := rapid.Int64Range(0, math.MaxInt64)
			kv := keyValue{
				key: []byte(prefix + suffix), value: rapid.SliceOf(rapid.Byte()).Draw(t, "value"), lease: rapid.Int64().Draw(t, "lease"),
				create: number.Draw(t, "create"), mod: number.Draw(t, "mod"), version: number.Draw(t, "version"),
			}
			records = append(records, newRecord(&kv, rapid.Uint32().Draw(t, "sub"), kv.size()))
		}
		unpack := new(packer).pack(records)
		for i, r := range records {
			if got := unpack(i); !bytes.Equal(got, r.withoutValue()) {
				t.Fatalf("record %d is %x, want %x", i, got, r.withoutValue())
			}
		}
	})
}
