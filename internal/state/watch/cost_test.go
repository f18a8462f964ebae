package watch

import (
	"fmt"
	"sync"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/storage/pebblestore"
	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/wire"
)

func numbered(prefix string, i int) string { return fmt.Sprintf("%s/%05d", prefix, i) }

func prefixed(prefix string, start int64) Request {
	return Request{Key: []byte(prefix + "/"), End: []byte(prefix + "0"), Start: start}
}

// fill makes so many changes to so many keys, a hundred to a revision.
func (m *testMember) fill(prefix string, changes, keys int) {
	for i := 0; i < changes; {
		var puts []string
		for ; len(puts) < 100; i++ {
			puts = append(puts, numbered(prefix, i%keys)+"=v")
		}
		m.write(puts...)
	}
}

func (m *testMember) revision() int64 { return m.machine.View().KV.Revision() }

func (m *testMember) count(s *Stream) (events int) {
	m.drain(s, 32<<10, func(r Response) { events += len(r.Events) })
	return events
}

func TestQuietWatchersCatchUpForTheCostOfOnePass(t *testing.T) {
	const watchers, changes = 1000, 50_000
	m := newMember(t, Options{})
	m.fill("quiet", 5000, 5000)
	start := m.revision() + 1
	m.fill("busy", changes/2, 1000)
	m.write(numbered("quiet", 7) + "=late")
	m.fill("busy", changes/2, 1000)

	oneKey := func(i int) Request { return Request{Key: []byte(numbered("quiet", i)), Start: start} }
	wide := func(i int) Request { return prefixed("quiet", start+int64(i*7%200)) }
	if _, gaveUp := m.hub.history.Load().scanRing(newSpan(keyA, nil), mvcc.Position{Revision: start}, start+30, nil); !gaveUp {
		t.Error("a quiet watcher would go through the whole ring")
	}
	if got := m.count(m.watch(oneKey(7))); got != 1 {
		t.Errorf("%d events came from the ring and the store together", got)
	}
	for _, c := range []struct {
		name    string
		request func(int) Request
		events  int
	}{{"a key each", oneKey, 1}, {"one wide prefix", wide, watchers}} {
		for arrival, catchUp := range map[string]func(request func(int) Request) int{
			"one stream": m.onOneStream, "a stream each": m.onManyStreams, "one after another": m.inTurn,
		} {
			m.start(Options{}, 0)
			m.rows.Take()
			events := catchUp(c.request)
			if rows := m.rows.Take(); events != c.events || rows > 2*changes {
				t.Errorf("%s, %s: %d events cost %d rows", c.name, arrival, events, rows)
			}
		}
	}
}

// Each turn starts from a restart, which is not timed.
func BenchmarkResume1000QuietWatchers(b *testing.B) {
	rows, err := pebblestore.Open(b.TempDir(), pebblestore.Options{CacheBytes: 48 << 20})
	if err != nil {
		b.Fatal(err)
	}
	m := newMemberOn(b, rows, Options{}, 0)
	defer func() { m.must(rows.Close()) }()
	m.fill("quiet", 1000, 1000)
	start := m.revision() + 1
	m.fill("busy", 50_000, 1000)
	m.must(rows.Flush())
	for b.Loop() {
		b.StopTimer()
		m.start(Options{}, 0)
		b.StartTimer()
		m.onManyStreams(func(i int) Request { return Request{Key: []byte(numbered("quiet", i)), Start: start} })
	}
}

func (m *testMember) onOneStream(request func(int) Request) int {
	var requests []Request
	for i := range 1000 {
		requests = append(requests, request(i))
	}
	return m.count(m.watch(requests...))
}

func (m *testMember) onManyStreams(request func(int) Request) (events int) {
	var streams sync.WaitGroup
	counts := make([]int, 1000)
	for i := range counts {
		streams.Go(func() { counts[i] = m.count(m.watch(request(i))) })
	}
	streams.Wait()
	for _, n := range counts {
		events += n
	}
	return events
}

func (m *testMember) inTurn(request func(int) Request) (events int) {
	for i := range 1000 {
		s := m.watch(request(i))
		events += m.count(s)
		s.Close()
	}
	return events
}

func TestBulkDeletionReachesExactlyItsWatchersWholeOrInPieces(t *testing.T) {
	const keys, pieceBytes = 3000, 16 << 10
	for _, ringBytes := range []int64{1, 1 << 30} {
		m := newMemberOn(t, store.NewMemory(), Options{RingBytes: ringBytes}, 1000)
		m.fill("k", keys, keys)
		all := prefixed("k", 0)
		all.PrevKV = true
		whole, split := m.watch(all), m.watch(all)
		some := m.watch(Request{Key: []byte(numbered("k", 2000)), PrevKV: true}, Request{Key: []byte(numbered("k", keys-1)), End: []byte{0}})
		bystander := m.watch(Request{Key: []byte(numbered("k", 5) + "x")}, prefixed("j", 0), prefixed("l", 0))
		m.apply(wire.DeleteRange, &pb.DeleteRangeRequest{Key: all.Key, RangeEnd: all.End})
		deletedAt := m.revision()
		m.write("z=1")
		m.rows.Take()

		if len(bystander.woken) > 0 {
			t.Error("watchers of other keys were woken")
		}
		m.expect(some, fmt.Sprintf("0: k/02000@%d<v", deletedAt), fmt.Sprintf("1: k/02999@%d", deletedAt), fmt.Sprintf("1: z=1@%d", deletedAt+1))
		if rows := m.rows.Take(); rows > 200 {
			t.Errorf("two of its events cost %d rows", rows)
		}
		if r, _, err := whole.Next(1); err != nil || len(r.Events) != keys || r.Rest != (Size{}) {
			t.Errorf("whole: %d events, with %+v to come: %v", len(r.Events), r.Rest, err)
		}
		for next := 0; next < keys; {
			r, due, err := split.NextWithin(1, pieceBytes)
			if !due || len(r.Events)*eventOverheadBytes > pieceBytes || r.Rest.Events != keys-next-len(r.Events) {
				t.Fatalf("after %d: %d events, with %+v to come: %v", next, len(r.Events), r.Rest, err)
			}
			for _, got := range m.describe(r.Events) {
				if want := fmt.Sprintf("%s@%d<v", numbered("k", next), deletedAt); got != want {
					t.Fatalf("got %s, want %s", got, want)
				}
				next++
			}
		}
	}
}

// backloggedStore says that its reads would wait for as long as a test likes.
type backloggedStore struct {
	store.Store
	backlogged bool
}

func (s *backloggedStore) Backlogged() bool { return s.backlogged }

func TestWatchersDoNotWaitForAStoreThatIsBacklogged(t *testing.T) {
	rows := &backloggedStore{Store: store.NewMemory(), backlogged: true}
	m := newMemberOn(t, rows, Options{RingBytes: 1}, 1<<20)
	start := m.revision() + 1
	m.fill("busy", 2*freeMisses, 100)
	m.write("quiet/a=1")
	m.write("busy/a=1")

	m.rows.Take()
	if events := m.count(m.watch(prefixed("quiet", start))); events != 1 {
		t.Errorf("the watcher got %d events, want 1", events)
	}
	if read := m.rows.Take(); read != 0 {
		t.Errorf("the watcher read %d rows", read)
	}

	rows.backlogged = false
	m.write("busy/a=2")
	if batches := len(m.hub.history.Load().ring); batches != 1 {
		t.Errorf("the ring kept %d batches after the backlog", batches)
	}
}
