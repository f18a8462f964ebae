package mvcc

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"pgregory.net/rapid"
)

func (f *fixture) fill(from, to int, value string) {
	for i := from; i < to; i++ {
		f.set(numbered(i), []byte(value))
	}
	f.commit()
}

// A lister pages through the numbered keys at one revision, as Kubernetes does.
type lister struct {
	request *pb.RangeRequest
	got     []string
	count   int64
}

func newLister(revision, limit int64) *lister {
	return &lister{request: &pb.RangeRequest{Key: []byte("k"), RangeEnd: []byte("l"), Revision: revision, Limit: limit}}
}

// page reports whether there are more.
func (l *lister) page(f *fixture) bool {
	r, err := f.w.View().Range(l.request)
	f.must(err)
	if l.got == nil {
		l.count = r.Count
	}
	if want := l.count - int64(len(l.got)); r.Count != want || !r.More && len(r.Kvs) != int(want) {
		f.t.Fatalf("%v gave %d keys of %d, want a count of %d", l.request, len(r.Kvs), r.Count, want)
	}
	for _, kv := range r.Kvs {
		l.got = append(l.got, fmt.Sprintf("%s@%d", kv.Key, kv.ModRevision))
		l.request.Key = append(slices.Clone(kv.Key), 0)
	}
	return r.More
}

// The model of the other tests has too few keys to reach every way of reading.
func TestEveryWayOfReadingALargeHistoryAgrees(t *testing.T) {
	for seed := range uint64(12) {
		random := rand.New(rand.NewPCG(seed, 0))
		f := newFixture(t, []int64{0, 1 << 20, 64 << 20}[seed%3])
		keys := []int{300, 6000}[seed%2]
		f.fill(0, keys, "")
		log := churn(f, random, keys, 0)
		lists := map[int64][]string{}
		for _, changes := range []int{keys / 4, 0, 2 * keys, keys / 3, 20} {
			l := newLister(0, 0)
			l.page(f)
			lists[f.w.Revision()] = l.got
			log = append(log, churn(f, random, keys, changes)...)
		}
		for revision, want := range lists {
			l := newLister(revision, []int64{0, 50, 4000}[(uint64(revision)+seed)%3])
			for l.page(f) {
			}
			if !slices.Equal(l.got, want) {
				t.Errorf("seed %d: the list at %d has %d keys, want %d, or others", seed, revision, len(l.got), len(want))
			}
		}
		for _, width := range []int{1, 5, 100, 100, 100, keys / 20, keys} {
			first := keys / 2
			checkChanges(f, span{from: []byte(numbered(first)), to: []byte(numbered(first + width))}, log[random.IntN(len(log))].Revision, log)
		}
	}
}

func churn(f *fixture, random *rand.Rand, keys, changes int) []Event {
	for range changes {
		switch i := random.IntN(keys + keys/10); random.IntN(200) {
		case 0:
			f.remove(numbered(i), numbered(i+random.IntN(50)))
		default:
			f.set(numbered(i), []byte("later"))
		}
	}
	return slices.Collect(Each(f.commit()))
}

func checkChanges(f *fixture, keys span, from int64, log []Event) {
	got, err := events(f.w.View(), keys, from, 100)
	f.must(err)
	want := slices.DeleteFunc(slices.Clone(log), func(e Event) bool { return e.Revision < from || !keys.has(e.Key) })
	if !slices.EqualFunc(got, want, func(a, b Event) bool { return a.Position == b.Position && slices.Equal(a.KV, b.KV) }) {
		f.t.Fatalf("%q from %d: got %d events, want %d, or others", keys.from, from, len(got), len(want))
	}
}

func TestListsAtManyRevisionsEachCostOnePassAndShareOneBudget(t *testing.T) {
	const keys, listers, cacheBytes = 4000, 32, 4 << 20
	f := newFixture(t, cacheBytes)
	f.fill(0, keys, "")
	var open []*lister
	for i := range listers {
		open = append(open, newLister(f.w.Revision(), 50))
		f.fill(i*100, i*100+100, "")
	}
	f.rows.Take()
	for len(open) > 0 {
		open = slices.DeleteFunc(open, func(l *lister) bool { return !l.page(f) })
		var held int64
		for _, past := range f.w.View().caches.trees.trees {
			held += past.cost
		}
		if held > busyPastTrees*cacheBytes/8 {
			t.Fatalf("past trees hold %d bytes", held)
		}
	}
	// A key has two key rows and a value, and a list may count or rewind once.
	if rows := f.rows.Take(); rows > listers*keys*5 {
		t.Errorf("each list of %d keys read %d rows", keys, rows/listers)
	}
}

func TestSmallReadOfThePastIsCheapHoweverMuchHasChanged(t *testing.T) {
	f := newFixture(t, 1<<20)
	f.fill(0, 5000, "")
	before := f.w.Revision()
	f.remove("k", "l")
	f.commit()
	f.rows.Take()
	got, err := f.w.View().Range(&pb.RangeRequest{Key: []byte(numbered(100)), RangeEnd: []byte(numbered(110)), Revision: before})
	if rows := f.rows.Take(); err != nil || len(got.Kvs) != 10 || rows > 400 {
		t.Errorf("%d keys cost %d rows: %v", len(got.GetKvs()), rows, err)
	}
}

func TestWriterReadsNothingOfThePastAndTakesNoReadersLock(t *testing.T) {
	f := newFixture(t, 1<<20)
	f.fill(0, 100, "listed")
	read := &pb.RangeRequest{Key: []byte("k"), RangeEnd: []byte("l"), Revision: f.w.Revision()}
	f.fill(0, 100, "later")
	pinned := f.w.View().On(f.store.Snapshot())
	request := &pb.TxnRequest{Success: []*pb.RequestOp{
		putOp(&pb.PutRequest{Key: []byte("k")}), {Request: &pb.RequestOp_RequestRange{RequestRange: read}},
	}}

	caches := f.w.View().caches
	locks := []interface {
		Lock()
		Unlock()
	}{&caches.trees.mu, &caches.bookmarks.mu, &caches.trails.mu}
	for _, l := range locks {
		l.Lock()
	}
	f.rows.Take()
	response, err := f.w.Txn(f.in, request)
	f.commit()
	if rows := f.rows.Take(); err != nil || rows > 0 {
		t.Fatalf("the transaction read %d rows: %v", rows, err)
	}
	f.compact()
	f.sweep()
	for _, l := range locks {
		l.Unlock()
	}

	for _, unread := range UnreadIn(request, response) {
		f.must(unread.Fill(pinned))
	}
	if got := response.Responses[1].GetResponseRange(); got.Count != 100 || string(got.Kvs[99].Value) != "listed" {
		t.Errorf("after a compaction the read gave %v", got)
	}
}

func TestSuspendedSelectionHoldsNoTreeAndGoesOnWhereItWas(t *testing.T) {
	for _, changedBefore := range []int{0, 1001} {
		f := newFixture(t, 0)
		f.fill(0, 1000, "listed")
		revision := f.w.Revision()
		for range changedBefore {
			f.set("z", nil)
		}
		f.commit()
		readWithPauses(f, revision)
	}
}

func readWithPauses(f *fixture, revision int64) {
	s, err := f.w.View().Select(&pb.RangeRequest{Key: []byte("k"), RangeEnd: []byte("l"), Revision: revision})
	f.must(err)
	for next := 0; next < 1000; {
		page, err := s.Next(3000)
		f.must(err)
		for _, encoded := range page {
			if kv := f.decode(encoded); string(kv.Key) != numbered(next) || string(kv.Value) != "listed" {
				f.t.Fatalf("key %d is %v", next, kv)
			}
			next++
		}
		s.Suspend()
		f.fill(next, 1000, "later")
		if s.tree.Len()+len(s.list) > 0 || s.Len() != 1000-next || next < 1000 && f.w.View().CachedRevisions() > 0 {
			f.t.Fatalf("at key %d it has %d left, and holds %d", next, s.Len(), s.tree.Len()+len(s.list))
		}
		s.Resume(f.w.View())
	}
}

func TestBulkDeletionWritesTheRowsOfSingleOnes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var keys [][]byte
		for i := range 200 {
			if rapid.Bool().Draw(t, "deleted") {
				keys = append(keys, []byte(numbered(i)))
			}
		}
		var contents [2][]string
		for i, bulkKeys := range []int{1, 1000} {
			f := newFixture(t, 1<<20)
			f.w.bulkKeys = bulkKeys
			f.fill(0, 200, "value")
			f.w.DeleteKeys(f.in.Batch, keys)
			f.remove(numbered(50), numbered(150))
			f.commit()
			it, err := f.store.Scan(nil, nil)
			f.must(err)
			for ok := it.First(); ok; ok = it.Next() {
				contents[i] = append(contents[i], string(it.Key()), string(it.Value()))
			}
			f.must(it.Close())
		}
		if !slices.Equal(contents[0], contents[1]) {
			t.Fatalf("the stores differ")
		}
	})
}

func TestSweepOfABulkDeletionComesInSmallSteps(t *testing.T) {
	const keys, stepRows = 20_000, stepChanges + 3
	f := newFixture(t, 0)
	f.fill(0, keys, "")
	f.remove("k", "l")
	f.compact()
	for f.w.Busy() {
		f.rows.Take()
		f.sweepOnce()
		if rows := f.rows.Take(); rows > stepRows {
			t.Fatalf("one step read %d rows", rows)
		}
	}
}
