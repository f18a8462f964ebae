package watch

import (
	"bytes"
	"cmp"
	"errors"
	"slices"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/wake"
)

// AllWatchers is the ID of a progress response that speaks for a whole stream.
const AllWatchers = -1

// Reasons to refuse a watcher. Clients see the text, which is etcd's.
var (
	ErrEmptyRange  = errors.New("mvcc: watcher range is empty")
	ErrDuplicateID = errors.New("mvcc: duplicate watch ID provided on the WatchStream")
)

// keptEvents is the most room for events that an idle stream holds on to.
const keptEvents = 64

// Request describes a watcher.
type Request struct {
	// ID names the watcher within its stream. Zero lets the stream choose.
	ID int64
	// Key and End are a range in etcd's notation.
	Key, End []byte
	// Start is the first revision wanted. Zero means the next to be published.
	Start int64
	// NoPut and NoDelete leave out events of one kind.
	NoPut, NoDelete bool
	// PrevKV asks for what each event replaced. If that has been compacted the
	// watcher ends; it never gets the event without it.
	PrevKV bool
	// ProgressNotify asks for a progress response at each Tick that finds the
	// watcher idle.
	ProgressNotify bool
}

// Response is a batch of events, a watcher's end, or with neither, progress.
type Response struct {
	ID int64
	// Revision is one through which the watcher now has all its events, unless
	// it has ended.
	Revision int64
	// Events is valid until the next call to Next. Prev is set only if asked for.
	Events []mvcc.Event
	// Compacted, if not zero, ends the watcher. It is the oldest revision that
	// the same request could start from.
	Compacted int64
}

// Stream is the watchers of one client stream. One goroutine at a time may use it.
//
// It works in rounds. A round fixes a revision, and gives one turn to each
// watcher that is owed events up to it. If they all catch up, the whole stream
// stands at exactly that revision, and only then is progress reported.
type Stream struct {
	hub   *Hub
	ready wake.Signal

	// These belong to the hub's lock. oldestOwed and owing serve the metrics.
	woken      []*watcher
	oldestOwed int64
	owing      int

	watchers map[int64]*watcher
	nextID   int64
	events   []mvcc.Event

	round    []*watcher
	turn     int
	revision int64 // The round's.
	// settled means that the round covers every watcher and request so far.
	settled bool

	progressWanted, tickWanted bool
	progress                   []int64 // IDs to be told the round's revision.
}

// NewStream returns a stream with no watchers. It must be closed.
func (h *Hub) NewStream() *Stream {
	s := &Stream{hub: h, ready: wake.NewSignal(), watchers: map[int64]*watcher{}}
	h.lock()
	defer h.unlock()
	h.streams[s] = struct{}{}
	return s
}

// Close ends the stream and its watchers.
func (s *Stream) Close() {
	for id := range s.watchers {
		s.Cancel(id)
	}
	s.hub.lock()
	defer s.hub.unlock()
	delete(s.hub.streams, s)
}

// Ready has a token when Next may have something, or permissions have changed.
func (s *Stream) Ready() <-chan struct{} { return s.ready }

// Yield leaves a token in Ready, for a caller that stops before Next runs dry.
func (s *Stream) Yield() { s.ready.Raise() }

// Add starts a watcher, and returns its ID and the current revision.
func (s *Stream) Add(r Request) (id, revision int64, err error) {
	keys := newSpan(r.Key, r.End)
	if keys.end != nil && bytes.Compare(keys.begin, keys.end) >= 0 {
		return 0, 0, ErrEmptyRange
	}
	if r.ID == 0 {
		for s.watchers[s.nextID] != nil {
			s.nextID++
		}
		r.ID = s.nextID
		s.nextID++
	} else if s.watchers[r.ID] != nil {
		return 0, 0, ErrDuplicateID
	}
	w := &watcher{id: r.ID, stream: s, noPut: r.NoPut, noDelete: r.NoDelete, prevKV: r.PrevKV, progressNotify: r.ProgressNotify}
	s.watchers[w.id] = w
	s.settled = false
	// Progress not yet sent would be taken to speak for the new watcher.
	if slices.Contains(s.progress, AllWatchers) {
		s.RequestProgress()
	}
	s.progress = slices.DeleteFunc(s.progress, func(id int64) bool { return id == AllWatchers || id == w.id })

	s.hub.lock()
	defer s.hub.unlock()
	kv := s.hub.history.Load().view.KV
	w.next = cmp.Or(r.Start, kv.Revision()+1)
	w.tooOld = w.next < kv.Compacted()
	s.hub.index.add(w, keys)
	w.wake(w.next, kv.Revision())
	s.hub.metrics.watchers.Inc()
	return w.id, kv.Revision(), nil
}

// Cancel ends a watcher, and reports whether there was one.
func (s *Stream) Cancel(id int64) bool {
	w := s.watchers[id]
	if w == nil {
		return false
	}
	delete(s.watchers, id)
	w.ended = true
	s.hub.metrics.watchers.Dec()
	s.hub.lock()
	defer s.hub.unlock()
	s.hub.index.remove(w)
	return true
}

// RequestProgress asks for a response that names the current revision or a later
// one, once every watcher has its events up to there. There is none if the
// stream has no watchers, or one that would resume too early from it.
func (s *Stream) RequestProgress() {
	s.progressWanted, s.settled = true, false
	s.ready.Raise()
}

// Tick asks for progress for each watcher that wants it and has had no events
// since the last Tick.
func (s *Stream) Tick() {
	s.tickWanted, s.settled = true, false
	s.ready.Raise()
}

// Next returns a response if one is due. Its events stop at the first revision
// that takes them to maxBytes. Next never blocks and does bounded work: if it
// gives up with more to do, it leaves a token in Ready. An error means that the
// store failed.
func (s *Stream) Next(maxBytes int) (Response, bool, error) {
	clear(s.events)
	for begun := false; ; begun = true {
		for s.turn < len(s.round) {
			w := s.round[s.turn]
			s.turn++
			if r, ok, err := s.serve(w, maxBytes); ok || err != nil {
				return r, ok, err
			}
		}
		if s.settled {
			s.queueProgress()
		}
		for len(s.progress) > 0 {
			id := s.progress[0]
			if s.progress = s.progress[1:]; id == AllWatchers || s.watchers[id] != nil {
				return Response{ID: id, Revision: s.revision}, true, nil
			}
		}
		if begun {
			break
		}
		s.beginRound()
	}
	if len(s.round) > 0 {
		s.ready.Raise()
	} else if cap(s.events) > keptEvents {
		s.events = nil
	}
	return Response{}, false, nil
}

func (s *Stream) beginRound() {
	s.round = slices.DeleteFunc(s.round, func(w *watcher) bool { return !w.behind || w.ended })
	s.turn, s.settled = 0, true

	s.hub.lock()
	defer s.hub.unlock()
	s.revision = s.hub.history.Load().view.KV.Revision()
	for _, w := range s.woken {
		w.until = w.wokenTo
		if !w.behind && !w.ended && w.next <= w.until {
			w.next, w.behind = max(w.next, w.wokenFrom), true
			s.round = append(s.round, w)
		}
		w.wokenFrom = 0
	}
	clear(s.woken)
	s.woken = s.woken[:0]

	s.oldestOwed, s.owing = 0, len(s.round)
	for _, w := range s.round {
		s.oldestOwed = min(cmp.Or(s.oldestOwed, w.next), w.next)
	}
}

// serve gives a watcher its turn.
func (s *Stream) serve(w *watcher, maxBytes int) (Response, bool, error) {
	if w.ended {
		return Response{}, false, nil
	}
	h := s.hub.history.Load()
	if w.tooOld {
		return s.endCompacted(w, h, 0), true, nil
	}
	if w.next < h.ringFrom {
		s.hub.metrics.storeReads.Inc()
	}
	events, next, err := w.read(h, maxBytes, s.events[:0])
	s.events = events
	switch {
	case err == nil:
	case errors.Is(err, rpctypes.ErrGRPCCompacted):
		return s.endCompacted(w, h, next), true, nil
	case errors.Is(err, mvcc.ErrStale):
		return Response{}, false, nil // A newer view is on its way.
	default:
		return Response{}, false, err
	}
	w.next, w.behind = next, next <= w.until
	if len(events) == 0 {
		return Response{}, false, nil
	}
	w.active = true
	s.hub.metrics.delivered.Add(float64(len(events)))
	return Response{ID: w.id, Revision: events[len(events)-1].Revision, Events: events}, true, nil
}

// endCompacted ends a watcher that could not be given the revision lost, if
// known. That can be the compaction's own, whose prev_kv is gone; to name it
// would send a client that resumes there round in circles.
func (s *Stream) endCompacted(w *watcher, h *history, lost int64) Response {
	s.Cancel(w.id)
	s.hub.metrics.compacted.Inc()
	return Response{ID: w.id, Revision: h.view.KV.Revision(), Compacted: max(h.view.KV.Compacted(), lost+1)}
}

// queueProgress answers Tick and RequestProgress at the end of a round.
func (s *Stream) queueProgress() {
	// A client resumes after the revision that it is told, so that must not
	// precede a start in the future by more than one.
	current := func(w *watcher) bool { return !w.behind && w.next <= s.revision+1 }
	if s.tickWanted {
		s.tickWanted = false
		for id, w := range s.watchers {
			if w.progressNotify && !w.active && current(w) {
				s.progress = append(s.progress, id)
			}
			w.active = false
		}
		slices.Sort(s.progress)
	}
	if !s.progressWanted || slices.ContainsFunc(s.round, func(w *watcher) bool { return w.behind && !w.ended }) {
		return
	}
	s.progressWanted = false
	for _, w := range s.watchers {
		if !current(w) {
			return
		}
	}
	if len(s.watchers) > 0 {
		s.progress = append(s.progress, AllWatchers)
	}
}
