package watch

import (
	"errors"
	"strings"
	"testing"

	"github.com/tenure-db/tenure/internal/storage/store"
)

var keyA = []byte("a")

func everything(start int64) Request { return Request{Key: []byte{0}, End: []byte{0}, Start: start} }

func TestWatcherGetsItsOwnKeysFromItsOwnStart(t *testing.T) {
	m := newMember(t, Options{})
	m.write("a=1")
	s := m.watch(Request{Key: keyA}, Request{Key: keyA, End: []byte("c"), Start: 2}, Request{Key: keyA, Start: 5})
	m.expect(s, "1: a=1@2")
	m.write("aa=2", "b=2", "c=2")
	m.expect(s, "1: aa=2@3 b=2@3")
	s.Cancel(1)
	m.write("a=3")
	m.expect(s, "0: a=3@4")
	s.Cancel(0)
	m.write("a")
	m.expect(s, "2: a@5")
}

func TestFiltersAndPrevKVApplyToHistoryAsToLiveEvents(t *testing.T) {
	for _, ringBytes := range []int64{1, 1 << 20} {
		m := newMember(t, Options{RingBytes: ringBytes})
		m.write("a=1")
		m.write("a=2")
		m.write("a")
		m.write("b=1")
		m.expect(m.watch(Request{Key: keyA, Start: 1, NoDelete: true}), "0: a=1@2", "0: a=2@3")
		m.expect(m.watch(Request{Key: keyA, Start: 1, NoPut: true, PrevKV: true}), "0: a@4<2")
	}
}

func TestStreamChoosesFreeIDsAndRefusesBadWatchers(t *testing.T) {
	s := newMember(t, Options{}).watch(Request{ID: 1, Key: keyA}, Request{Key: keyA})
	if id, revision, err := s.Add(Request{Key: keyA}); id != 2 || revision != 1 || err != nil {
		t.Errorf("got ID %d at revision %d, %v", id, revision, err)
	}
	if _, _, err := s.Add(Request{ID: 2, Key: keyA}); !errors.Is(err, ErrDuplicateID) {
		t.Errorf("duplicate ID: %v", err)
	}
	if _, _, err := s.Add(Request{Key: keyA, End: keyA}); !errors.Is(err, ErrEmptyRange) {
		t.Errorf("empty range: %v", err)
	}
	if s.Cancel(7) {
		t.Error("cancelled a watcher that never was")
	}
}

func TestWatchCanStartAtTheCompactionButNotBefore(t *testing.T) {
	for _, ringBytes := range []int64{1, 1 << 20} {
		m := newMember(t, Options{RingBytes: ringBytes})
		m.write("a=1")
		m.write("a")
		m.write("a=2")
		m.compact(3)
		m.expect(m.watch(Request{Key: keyA, Start: 3}), "0: a@3", "0: a=2@4")
		m.expect(m.watch(Request{Key: keyA, Start: 2}), "0: compacted 3")
	}
}

func TestLostPrevKVEndsTheWatchWhateverIsCachedAndNamesAStartThatWorks(t *testing.T) {
	for _, ringBytes := range []int64{1, 1 << 20} {
		for _, cacheBytes := range []int64{0, 1 << 20} {
			m := newMemberOn(t, store.NewMemory(), Options{RingBytes: ringBytes}, cacheBytes)
			m.write("a=1")
			m.write("a=2", "b=2")
			m.write("a=3")
			m.compact(3)
			m.expect(m.watch(Request{Key: keyA, Start: 3, PrevKV: true}), "0: compacted 4")
			m.expect(m.watch(Request{Key: keyA, Start: 4, PrevKV: true}), "0: a=3@4<2")
			m.expect(m.watch(Request{Key: []byte("b"), Start: 3, PrevKV: true}), "0: b=2@3")
		}
	}
}

func TestCompactionEndsOnlyWatchersThatLoseEvents(t *testing.T) {
	m := newMember(t, Options{RingBytes: 1})
	idle, stalled := m.watch(Request{Key: []byte("z")}), m.watch(Request{Key: keyA})
	m.write("a=1")
	m.write("a=2")
	m.write("a=3")
	m.compact(4)
	m.write("z=1")
	m.expect(idle, "0: z=1@5")
	m.expect(stalled, "0: compacted 4")
}

func TestProgressFollowsTheEventsOfEveryWatcher(t *testing.T) {
	m := newMember(t, Options{})
	m.write("a=1")
	m.write("a=2")
	m.write("b=1")
	s := m.watch(Request{Key: []byte("z")}, Request{Key: keyA, Start: 1})
	s.RequestProgress()
	m.expect(s, "1: a=1@2", "1: a=2@3", "-1: progress 4")
}

func TestProgressNeverMovesAFutureStartBack(t *testing.T) {
	m := newMember(t, Options{})
	s := m.watch(Request{Key: keyA, Start: 3, ProgressNotify: true})
	s.RequestProgress()
	s.Tick()
	m.expect(s)
	m.write("a=1")
	s.RequestProgress()
	s.Tick()
	m.expect(s, "0: progress 2", "-1: progress 2")
}

func TestTickTellsOnlyIdleWatchersThatAsked(t *testing.T) {
	m := newMember(t, Options{})
	s := m.watch(Request{Key: keyA, ProgressNotify: true}, Request{Key: []byte("b"), ProgressNotify: true}, Request{Key: []byte("c")})
	m.write("a=1")
	s.Tick()
	m.expect(s, "0: a=1@2", "1: progress 2")
	s.Tick()
	m.expect(s, "0: progress 2", "1: progress 2")
}

func TestWatcherFarBehindDoesNotHoldUpItsNeighbour(t *testing.T) {
	m := newMember(t, Options{})
	m.write("a=1")
	m.write("a=2")
	m.write("a=3")
	s := m.watch(Request{Key: keyA, Start: 1}, Request{Key: []byte("b")})
	m.write("b=1")
	m.expect(s, "0: a=1@2", "1: b=1@5", "0: a=2@3", "0: a=3@4")
}

func TestWatchersGetTheEventsThatASnapshotSkipped(t *testing.T) {
	m := newMember(t, Options{})
	s := m.watch(Request{Key: keyA})
	m.muted = true
	m.write("a=1")
	m.write("b=1")
	m.muted = false
	m.publish(m.machine.View(), nil)
	m.write("a=2")
	m.expect(s, "0: a=1@2", "0: a=2@4")
}

func TestStalledStreamHoldsNoEventsAndCountsAsSlow(t *testing.T) {
	const ringBytes = 64 << 10
	m := newMember(t, Options{RingBytes: ringBytes})
	s := m.watch(everything(0))
	for range 500 {
		m.write("a=" + strings.Repeat("v", 1000))
	}
	h := m.hub.history.Load()
	if h.ringBytes > ringBytes || cap(h.ring) > 100 || len(s.woken) != 1 {
		t.Errorf("ring has %d bytes and room for %d events; stream has %d notes", h.ringBytes, cap(h.ring), len(s.woken))
	}
	if got := m.hub.census(); got != (census{streams: 1, slow: 1, lag: 500}) {
		t.Errorf("stalled: %+v", got)
	}
	events := 0
	m.drain(s, 4096, func(r Response) { events += len(r.Events) })
	if got := m.hub.census(); events != 500 || got != (census{streams: 1}) {
		t.Errorf("after %d events: %+v", events, got)
	}
	s.Close()
	if m.hub.index.root != nil || len(m.hub.streams) != 0 {
		t.Error("the hub remembers a closed stream")
	}
}

func TestFutureStartCanFallInsideABatch(t *testing.T) {
	m := newMember(t, Options{})
	s := m.watch(Request{Key: keyA, Start: 3})
	m.write("a=1")
	m.write("a=2")
	m.expect(s, "0: a=2@3")
}
