package mvcc

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/storage/store/storetest"
)

type fixture struct {
	t          rapid.TB
	store      *store.Memory
	cacheBytes int64
	bulkKeys   int // if not zero, overrides the Writer's
	rows       *storetest.Counter
	w          *Writer
	in         Request
}

func newFixture(t rapid.TB, cacheBytes int64) *fixture {
	f := &fixture{t: t, store: store.NewMemory(), cacheBytes: cacheBytes}
	f.reopen()
	return f
}

func (f *fixture) must(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatalf("%v", err)
	}
}

func (f *fixture) reopen() {
	var err error
	f.rows = &storetest.Counter{Store: f.store}
	f.w, err = Open(f.rows, f.cacheBytes, nil)
	f.must(err)
	f.w.bulkKeys = cmp.Or(f.bulkKeys, f.w.bulkKeys)
	f.in = Request{Batch: f.store.NewBatch(), CheckLease: checkLease, Answer: true, MaxBytes: 1 << 30}
}

func (f *fixture) commit() []Event {
	f.w.Save(f.in.Batch)
	f.must(errors.Join(f.w.Err(), f.in.Batch.Commit()))
	f.in.Batch = f.store.NewBatch()
	return f.w.Publish()
}

func (f *fixture) sweepOnce() {
	f.must(f.w.Sweep(f.in.Batch))
	f.commit()
}

func (f *fixture) sweep() {
	for f.w.Busy() {
		f.sweepOnce()
	}
}

func (f *fixture) set(key string, value []byte) {
	_, err := f.w.Put(f.in, &pb.PutRequest{Key: []byte(key), Value: value})
	f.must(err)
}

func (f *fixture) remove(key, end string) {
	_, err := f.w.DeleteRange(f.in, &pb.DeleteRangeRequest{Key: []byte(key), RangeEnd: []byte(end)})
	f.must(err)
}

func (f *fixture) compact() {
	f.must(f.w.Compact(f.w.Revision()))
	f.commit()
}

func (f *fixture) decode(encoded []byte) *mvccpb.KeyValue {
	kv := new(mvccpb.KeyValue)
	f.must(proto.Unmarshal(encoded, kv))
	return kv
}

// storedRows counts the event rows and the key rows.
func (f *fixture) storedRows() (counts [2]int) {
	for i, kind := range []byte{store.EventRows, store.KeyRows} {
		it, err := f.store.Scan([]byte{kind}, []byte{kind + 1})
		f.must(err)
		for ok := it.First(); ok; ok = it.Next() {
			counts[i]++
		}
		f.must(it.Close())
	}
	return counts
}

// events returns all the changes to a range from a revision on, in calls that
// each take at most so many.
func events(v *View, keys span, from int64, perCall int) (all []Event, err error) {
	for next := startOf(from); err == nil && next.Revision <= v.Revision(); {
		left := perCall
		next, err = v.Events(keys.from, keys.to, next, v.Revision(), func(e *Event) bool {
			if left--; left >= 0 {
				all = append(all, *e)
			}
			return left >= 0
		})
	}
	return all, err
}

func numbered(i int) string { return fmt.Sprintf("k%05d", i) }

func TestDeletionAtTheCompactionPointStaysForWatchers(t *testing.T) {
	f := newFixture(t, 0)
	f.set("k", []byte("first"))
	f.remove("k", "")
	deletedAt := f.w.Revision()
	f.set("k", []byte("second"))
	f.must(f.w.Compact(deletedAt))
	f.commit()
	f.sweep()
	v := f.w.View()
	got, err := events(v, span{}, deletedAt, 10)
	if err != nil || len(got) != 2 || !got[0].Deleted || got[1].Deleted {
		t.Fatalf("from the compaction point: %v, %v", got, err)
	}
	if _, err := v.LoadPrevious(got); !errors.Is(err, rpctypes.ErrGRPCCompacted) {
		t.Errorf("the compacted prev_kv came back as %q, %v", got[0].Prev, err)
	}
	if got, err := events(v, span{}, deletedAt-1, 10); !errors.Is(err, rpctypes.ErrGRPCCompacted) {
		t.Errorf("from before the compaction point: %v, %v", got, err)
	}
}

func TestSweepResumesAcrossRestartsAndFurtherCompactions(t *testing.T) {
	f := newFixture(t, 0)
	const keys = 2 * stepBytes / rowOverheadBytes
	for i := range keys {
		f.set(numbered(i), nil)
	}
	f.remove("k", "l")
	f.compact()
	f.reopen()
	if size := f.w.LogicalBytes(); size != 0 {
		t.Errorf("%d logical bytes are left before the sweep", size)
	}
	for f.w.now.totals.cursor.Sub == 0 { // until it is partway through the deletions
		f.sweepOnce()
	}
	f.reopen()
	f.set("last", nil)
	f.compact()
	f.sweep()
	if rows, v := f.storedRows(), f.w.View(); rows != [2]int{1, 1} || v.Swept() != v.Revision() {
		t.Errorf("%v rows are left, swept to %d of %d", rows, v.Swept(), v.Revision())
	}
}

func TestCacheRefillsAfterARestart(t *testing.T) {
	f := newFixture(t, 8<<20)
	for round := range 2 {
		for i := range 500 {
			f.set(numbered(i), bytes.Repeat([]byte{byte(round)}, 1000))
		}
	}
	f.commit()
	f.reopen()
	f.sweep()
	got, err := f.w.View().Range(&pb.RangeRequest{Key: []byte(numbered(0))})
	if cached := f.w.View().CachedBytes(); err != nil || cached != 500*1000 || got.Kvs[0].Value[0] != 1 {
		t.Errorf("%d bytes are cached, and a read gave %v, %v", cached, got, err)
	}
}

func TestSortWithALimitLooksAtEveryKey(t *testing.T) {
	f := newFixture(t, 0)
	const keys = 2*sortBatch + 11
	for i := range keys {
		f.set(numbered(i*7%keys), nil)
	}
	f.commit()
	got, err := f.w.View().Range(&pb.RangeRequest{
		Key: []byte("k"), RangeEnd: []byte("l"), Limit: 2, SortOrder: pb.RangeRequest_DESCEND, SortTarget: pb.RangeRequest_CREATE,
	})
	if err != nil || len(got.Kvs) != 2 || got.Kvs[0].CreateRevision != keys+1 || got.Kvs[1].CreateRevision != keys || !got.More {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestPagesOfAPastRevisionAreExactWhileWritesGoOn(t *testing.T) {
	const keys, limit = 2048, 100
	f := newFixture(t, 64<<10)
	rewrite := func(from, to int, value string) {
		for i := from; i < to; i++ {
			f.set(numbered(i), []byte(value))
		}
		f.commit()
	}
	rewrite(0, keys, "listed")
	revision := f.w.Revision()
	rewrite(0, keys/2, "later")
	var readers sync.WaitGroup
	for from := 0; from < keys; from += limit {
		f.remove(numbered(keys-from-1), "")
		rewrite(from, from+limit/2, "later")
		view := f.w.View()
		readers.Go(func() {
			got, err := view.Range(&pb.RangeRequest{Key: []byte(numbered(from)), RangeEnd: []byte("l"), Limit: limit, Revision: revision})
			changed := slices.ContainsFunc(got.GetKvs(), func(kv *mvccpb.KeyValue) bool { return string(kv.Value) != "listed" })
			if err != nil || got.Count != int64(keys-from) || len(got.Kvs) != min(limit, keys-from) || changed {
				t.Errorf("page from %d: %d keys, count %d, changed %v, %v", from, len(got.GetKvs()), got.GetCount(), changed, err)
			}
		})
	}
	readers.Wait()
	rewrite(0, keys, "much later")
	if left := f.w.View().CachedRevisions(); left != 0 {
		t.Errorf("%d past trees outlived their readers", left)
	}
}

func TestRequestThatReachesTooMuchIsRefusedWhole(t *testing.T) {
	f := newFixture(t, 0)
	for i := range 100 {
		f.set(numbered(i), make([]byte, 1000))
	}
	f.commit()
	f.in.MaxBytes = 50_000
	first, all := putOp(&pb.PutRequest{Key: []byte("first")}), []byte{0}
	read := func(r *pb.RangeRequest) *pb.RequestOp {
		return &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: r}}
	}
	var rewrites []*pb.RequestOp
	for i := range 100 {
		rewrites = append(rewrites, putOp(&pb.PutRequest{Key: []byte(numbered(i)), IgnoreValue: true}))
	}
	for name, ops := range map[string][]*pb.RequestOp{
		"reading":   {first, read(&pb.RangeRequest{Key: all, RangeEnd: all})},
		"deleting":  {first, deleteOp(&pb.DeleteRangeRequest{Key: all, RangeEnd: all, PrevKv: true})},
		"rewriting": rewrites,
	} {
		if _, err := f.w.Txn(f.in, &pb.TxnRequest{Success: ops}); !errors.Is(err, ErrTooWide) || len(f.w.Pending()) > 0 {
			t.Errorf("%s: %v, with %d changes", name, err, len(f.w.Pending()))
		}
	}
	_, err := f.w.Txn(f.in, &pb.TxnRequest{Success: []*pb.RequestOp{
		read(&pb.RangeRequest{Key: all, RangeEnd: all, Limit: 2}),
		read(&pb.RangeRequest{Key: all, RangeEnd: all, KeysOnly: true}),
		deleteOp(&pb.DeleteRangeRequest{Key: all, RangeEnd: all}),
	}})
	if err != nil {
		t.Errorf("leaving the values alone: %v", err)
	}
}

func TestMissingRowIsDamageAndStopsTheWriter(t *testing.T) {
	f := newFixture(t, 0)
	f.set("k", []byte("v"))
	f.commit()
	f.in.Batch.Delete(appendEventKey(nil, Position{Revision: 2}))
	f.commit()
	if got, err := f.w.View().Range(&pb.RangeRequest{Key: []byte("k")}); !errors.Is(err, ErrDamaged) {
		t.Errorf("read %v, %v", got, err)
	}
	_, _ = f.w.Put(f.in, &pb.PutRequest{Key: []byte("k"), IgnoreValue: true})
	if !errors.Is(f.w.Err(), ErrDamaged) {
		t.Errorf("the writer reports %v", f.w.Err())
	}
}

func TestImporterRefusesRowsThatCannotBeAHistory(t *testing.T) {
	at := func(revision int64) []byte {
		return marshal(&mvccpb.KeyValue{Key: []byte("k"), ModRevision: revision, CreateRevision: 5, Version: 1})
	}
	for name, row := range map[string]Row{
		"repeated":          {Revision: 5, KV: at(5)},
		"negative sub":      {Revision: 6, Sub: -1, KV: at(6)},
		"huge revision":     {Revision: maxImportedRevision + 1, KV: at(maxImportedRevision + 1)},
		"another revision":  {Revision: 6, KV: at(7)},
		"truncated content": {Revision: 6, KV: at(6)[:2]},
	} {
		f := newFixture(t, 0)
		importer, err := NewImporter(f.store)
		f.must(err)
		f.must(importer.Add(f.in.Batch, Row{Revision: 5, KV: at(5)}))
		if importer.Add(f.in.Batch, row) == nil {
			t.Errorf("%s: accepted", name)
		}
	}
}
