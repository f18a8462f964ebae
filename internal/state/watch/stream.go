package watch

import (
	"bytes"
	"cmp"
	"errors"
	"slices"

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
	// Rest is what is still to come of Revision, if that comes in pieces. Only
	// when it is zero does the watcher have the whole revision.
	Rest Size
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
	batch    batch
	// takenBack counts the events that the metrics show as delivered, but were not.
	takenBack int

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
	w.next.Revision = cmp.Or(r.Start, kv.Revision()+1)
	w.compacted = kv.Compacted()
	s.hub.index.add(w, keys)
	w.wake(w.next.Revision, kv.Revision())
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
	s.progressWanted = true
	s.settled = false
	s.ready.Raise()
}

// Tick asks for progress for each watcher that wants it and has had no events
// since the last Tick.
func (s *Stream) Tick() {
	s.tickWanted = true
	s.settled = false
	s.ready.Raise()
}
