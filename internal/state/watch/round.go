package watch

import (
	"cmp"
	"errors"
	"math"
	"slices"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// keptEvents is the most room for events that an idle stream holds on to.
const keptEvents = 64

// Next returns a response if one is due. Its events stop at the first revision
// that takes them to maxBytes. Next waits for no writer and does bounded work for
// each watcher: if it gives up with more to do, it leaves a token in Ready. An
// error means that the store failed.
func (s *Stream) Next(maxBytes int) (Response, bool, error) {
	return s.NextWithin(maxBytes, math.MaxInt)
}

// NextWithin is Next for a caller that cannot hold a revision of any size. One
// that takes more than pieceBytes of memory comes in pieces of about that size.
// After a response with a Rest, the next is always due, and is that watcher's next
// piece or its end, unless it has been cancelled.
func (s *Stream) NextWithin(maxBytes, pieceBytes int) (Response, bool, error) {
	for begun := false; ; begun = true {
		for s.turn < len(s.round) {
			w := s.round[s.turn]
			r, due, err := s.serve(w, maxBytes, pieceBytes)
			if r.Rest.Events == 0 {
				s.turn++
			}
			if due || err != nil {
				return r, due, err
			}
		}
		if s.settled {
			s.queueProgress()
		}
		for len(s.progress) > 0 {
			id := s.progress[0]
			s.progress = s.progress[1:]
			if id == AllWatchers || s.watchers[id] != nil {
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
	} else {
		s.Release()
	}
	return Response{}, false, nil
}

// Unread takes back the events of the last response, which must have been whole
// revisions or a first piece. It keeps none, and the next call reads them again.
func (s *Stream) Unread() {
	b := &s.batch
	w := b.watcher
	if w.rest.Events == 0 {
		s.turn--
	}
	w.next = b.events[0].Position
	w.rest = Size{}
	w.behind = true
	s.takenBack += len(b.events)
	s.Release()
	s.ready.Raise()
}

// Release drops the events of the last response, for a caller that has used them
// and may now wait a long time.
func (s *Stream) Release() {
	events := s.batch.events
	s.batch = batch{}
	if cap(events) <= keptEvents {
		clear(events)
		s.batch.events = events[:0]
	}
}

func (s *Stream) beginRound() {
	s.round = slices.DeleteFunc(s.round, func(w *watcher) bool { return !w.behind || w.ended })
	s.turn = 0
	s.settled = true

	s.hub.lock()
	defer s.hub.unlock()
	s.revision = s.hub.history.Load().revision()
	for _, w := range s.woken {
		w.until = w.wokenTo
		if !w.behind && !w.ended && w.next.Revision <= w.until {
			w.next.Revision = max(w.next.Revision, w.wokenFrom)
			w.behind = true
			s.round = append(s.round, w)
		}
		w.wokenFrom = 0
	}
	clear(s.woken)
	s.woken = s.woken[:0]

	s.oldestOwed = 0
	s.owing = len(s.round)
	for _, w := range s.round {
		s.oldestOwed = min(cmp.Or(s.oldestOwed, w.next.Revision), w.next.Revision)
	}
}

// serve gives a watcher its turn.
func (s *Stream) serve(w *watcher, maxBytes, pieceBytes int) (Response, bool, error) {
	if w.ended {
		return Response{}, false, nil
	}
	h := s.hub.history.Load()
	if w.next.Revision < w.compacted {
		return s.endCompacted(w, h, 0)
	}
	b := &s.batch
	clear(b.events)
	*b = batch{watcher: w, maxBytes: maxBytes, pieceBytes: pieceBytes, events: b.events[:0]}
	through := w.until
	if w.rest.Events > 0 {
		through = w.next.Revision
	}
	var rest Size
	next, err := b.fill(h, through)
	if err == nil {
		rest, err = b.rest(h, next)
	}
	switch {
	case errors.Is(err, errOvertaken) && w.rest.Events == 0:
		return Response{}, false, nil // A newer view is on its way.
	case errors.Is(err, errOvertaken), errors.Is(err, rpctypes.ErrGRPCCompacted):
		return s.endCompacted(w, h, b.lost)
	case err != nil:
		return Response{}, false, err
	}
	w.next = next
	w.rest = rest
	w.behind = next.Revision <= w.until
	if len(b.events) == 0 {
		return Response{}, false, nil
	}
	w.active = true
	counted := min(s.takenBack, len(b.events))
	s.takenBack -= counted
	s.hub.metrics.delivered.Add(float64(len(b.events) - counted))
	return Response{ID: w.id, Revision: lastRevision(b.events), Events: b.events, Rest: rest}, true, nil
}

// endCompacted ends a watcher that could not be given the revision lost, if
// known. That can be the compaction's own, whose prev_kv is gone; to name it
// would send a client that resumes there round in circles.
func (s *Stream) endCompacted(w *watcher, h *history, lost int64) (Response, bool, error) {
	compacted, err := h.view.KV.StoredCompaction()
	if err != nil {
		return Response{}, false, err
	}
	s.Cancel(w.id)
	s.hub.metrics.compacted.Inc()
	return Response{ID: w.id, Revision: h.revision(), Compacted: max(compacted, lost+1)}, true, nil
}

// queueProgress answers Tick and RequestProgress at the end of a round.
func (s *Stream) queueProgress() {
	// A client resumes after the revision that it is told, so that must not
	// precede a start in the future by more than one.
	current := func(w *watcher) bool { return !w.behind && w.next.Revision <= s.revision+1 }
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
