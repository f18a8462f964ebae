package watch

import (
	"maps"
	"slices"
	"strconv"
	"sync"
	"testing"

	"pgregory.net/rapid"

	"github.com/tenure-db/tenure/internal/state/mvcc"
)

// model knows every event, and so what each watcher of one stream is owed.
type model struct {
	*testMember
	stream *Stream
	log    []mvcc.Event
	// watchers have their Start moved past what they have been told.
	watchers map[int64]*Request
	// asked is the revision at the last unanswered request for progress.
	asked int64
	// pieces is the start of a revision that is coming in pieces, and rest its end.
	pieces   []mvcc.Event
	rest     Size
	piecesOf int64
}

func (m *model) owed(w *Request, through int64) []string {
	var events []mvcc.Event
	for _, e := range m.log {
		if e.Revision >= w.Start && e.Revision <= through && newSpan(w.Key, w.End).contains(e.Key) && (e.Deleted || !w.NoPut) {
			if !w.PrevKV {
				e.Prev = nil
			}
			events = append(events, e)
		}
	}
	return m.describe(events)
}

// join puts the pieces of a revision together, and reports whether r is now whole.
func (m *model) join(r *Response, due bool) bool {
	if m.rest.Events > 0 && m.watchers[m.piecesOf] != nil {
		left := m.rest
		for _, e := range r.Events {
			left = Size{left.Events - 1, left.Bytes - int64(len(e.KV)+len(e.Prev))}
		}
		if !due || r.ID != m.piecesOf || r.Compacted == 0 && r.Rest != left {
			m.t.Fatalf("watcher %d was promised %+v more, and then came %+v", m.piecesOf, m.rest, r)
		}
		r.Events = append(m.pieces, r.Events...)
	}
	m.pieces = slices.Clone(r.Events)
	m.rest = r.Rest
	m.piecesOf = r.ID
	return due && r.Rest.Events == 0
}

func (m *model) check(r Response) {
	ids := []int64{r.ID}
	if r.ID == AllWatchers {
		ids = slices.Collect(maps.Keys(m.watchers))
		if r.Revision < m.asked {
			return // It answers an earlier request.
		}
		m.asked = 0
	}
	for _, id := range ids {
		w := m.watchers[id]
		switch {
		case w == nil:
			m.t.Fatalf("response for watcher %d, which has ended", id)
		case r.Compacted != 0:
			if w.Start >= r.Compacted {
				m.t.Fatalf("watcher at %d ended by a compaction at %d", w.Start, r.Compacted)
			}
			delete(m.watchers, id)
		case r.Revision+1 < w.Start:
			m.t.Fatalf("watcher at %d sent back to %d", w.Start, r.Revision)
		default:
			if got, want := m.describe(r.Events), m.owed(w, r.Revision); !slices.Equal(got, want) {
				m.t.Fatalf("watcher %d through %d got %v, want %v", id, r.Revision, got, want)
			}
			w.Start = r.Revision + 1
		}
	}
}

func (m *model) actions() map[string]func(*rapid.T) {
	key := rapid.SampledFrom([]string{"a", "b", "c", "d"})
	revision := func() int64 { return m.machine.View().KV.Revision() }
	write := func(t *rapid.T) {
		changes := rapid.SliceOfNDistinct(key, 1, 3, rapid.ID).Draw(t, "keys")
		for i := range changes {
			if rapid.IntRange(0, 3).Draw(t, "kind") < 3 {
				changes[i] += "=" + strconv.Itoa(len(m.log))
			}
		}
		m.log = append(m.log, m.write(changes...)...)
	}
	return map[string]func(*rapid.T){
		"write": write,
		"snapshot": func(t *rapid.T) {
			m.muted = true
			write(t)
			m.muted = false
			m.publish(m.machine.View(), nil)
		},
		"compact": func(*rapid.T) {
			if target := revision() - 4; target > max(m.machine.View().KV.Compacted(), 0) {
				m.compact(target)
			}
		},
		"add": func(t *rapid.T) {
			r := Request{
				Key: []byte(key.Draw(t, "key")), End: []byte(rapid.SampledFrom([]string{"", "\x00", "d\x00"}).Draw(t, "end")),
				Start: max(1, revision()+rapid.Int64Range(-8, 1).Draw(t, "start")),
				NoPut: rapid.Bool().Draw(t, "noPut"), PrevKV: rapid.Bool().Draw(t, "prevKV"), ProgressNotify: true,
			}
			id, _, err := m.stream.Add(r)
			m.must(err)
			m.watchers[id] = &r
		},
		"cancel": func(t *rapid.T) {
			id := rapid.Int64Range(0, 8).Draw(t, "id")
			m.stream.Cancel(id)
			delete(m.watchers, id)
		},
		"progress": func(*rapid.T) { m.stream.RequestProgress(); m.asked = revision() },
		"tick":     func(*rapid.T) { m.stream.Tick() },
		"next": func(t *rapid.T) {
			for range rapid.IntRange(1, 4).Draw(t, "calls") {
				r, due, err := m.stream.NextWithin(rapid.IntRange(1, 60).Draw(t, "maxBytes"), rapid.IntRange(1, 800).Draw(t, "pieceBytes"))
				m.must(err)
				if len(r.Events) > 0 && m.rest.Events == 0 && rapid.IntRange(0, 4).Draw(t, "unread") == 0 {
					m.stream.Unread()
					continue
				}
				if m.join(&r, due) {
					m.check(r)
				}
				if len(m.watchers) == 0 {
					m.asked = 0
				}
			}
		},
	}
}

func TestEveryInterleavingDeliversEachEventOnceAndInOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		member := newMember(t, Options{RingBytes: rapid.SampledFrom([]int64{1, 1500, 1 << 20}).Draw(t, "ringBytes")})
		m := &model{testMember: member, stream: member.watch(), watchers: map[int64]*Request{}}
		t.Repeat(m.actions())
		if m.rest.Events > 0 {
			m.stream.Yield()
		}
		m.drain(m.stream, 30, func(r Response) {
			if m.join(&r, true) {
				m.check(r)
			}
		})
		for id, w := range m.watchers {
			if missing := m.owed(w, m.machine.View().KV.Revision()); len(missing) > 0 {
				t.Fatalf("watcher %d never got %v", id, missing)
			}
			if m.asked != 0 {
				t.Fatalf("the request for progress at %d was never answered", m.asked)
			}
		}
	})
}

func TestStreamsKeepUpWithAConcurrentPublisher(t *testing.T) {
	const last = 2000
	m := newMember(t, Options{RingBytes: 8 << 10})
	var readers sync.WaitGroup
	defer readers.Wait()
	for i := range 4 {
		s := m.watch(everything(0))
		readers.Go(func() {
			defer s.Close()
			for next := int64(2); next <= last; {
				r, due, err := s.Next(1 << (4 * i))
				if err != nil {
					t.Error(err)
					return
				}
				if !due {
					<-s.Ready()
				}
				for _, e := range r.Events {
					if e.Revision != next {
						t.Errorf("got revision %d, want %d", e.Revision, next)
						return
					}
					next++
				}
			}
		})
	}
	for range last - 1 {
		m.write("a=1")
	}
}
