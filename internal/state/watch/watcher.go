package watch

import "github.com/tenure-db/tenure/internal/state/mvcc"

// watcher is a cursor over the events of one span.
type watcher struct {
	id     int64
	stream *Stream

	noPut, noDelete, prevKV, progressNotify bool

	// These belong to the hub's lock. The revisions from wokenFrom to wokenTo
	// hold events that the stream has not heard about; zero means none do.
	group              *group
	slot               int
	wokenFrom, wokenTo int64

	// These belong to the stream. While behind, the watcher is in its stream's
	// rounds, and is owed its events from next to until.
	next, until int64
	behind      bool
	// tooOld is set if the start was compacted when the watcher was added, so
	// that the outcome does not depend on what the ring happens to hold.
	tooOld bool
	// active is set if events were sent since the last Tick.
	active bool
	ended  bool
}

// wake notes that revisions first to last may concern the watcher. The caller
// holds the hub's lock.
func (w *watcher) wake(first, last int64) {
	if last < first {
		return
	}
	w.wokenTo = last
	if w.wokenFrom != 0 {
		return
	}
	w.wokenFrom = first
	s := w.stream
	if s.oldestOwed == 0 || first < s.oldestOwed {
		s.oldestOwed = first
	}
	if s.woken = append(s.woken, w); len(s.woken) == 1 {
		s.ready.Raise()
	}
}

func (w *watcher) wants(e *mvcc.Event) bool {
	if e.Deleted && w.noDelete || !e.Deleted && w.noPut {
		return false
	}
	return w.group.contains(e.Key)
}

// read appends the watcher's next events to out, in whole revisions, stopping
// once they reach maxBytes. It returns the first revision that it left unread.
func (w *watcher) read(h *history, maxBytes int, out []mvcc.Event) (_ []mvcc.Event, next int64, err error) {
	var batches [][]mvcc.Event
	if w.next >= h.ringFrom {
		batches, next = h.since(w.next), w.until+1
	} else {
		batches = make([][]mvcc.Event, 1)
		if batches[0], next, err = h.view.KV.Events(w.next, maxBytes, w.group.contains); err != nil {
			return out, 0, err
		}
	}
	bytes := 0
	for e := range eachEvent(batches, w.next) {
		if e.Revision > w.until {
			break
		}
		if bytes >= maxBytes && len(out) > 0 && e.Revision != out[len(out)-1].Revision {
			return out, e.Revision, nil
		}
		if !w.wants(e) {
			continue
		}
		var prev []byte
		if w.prevKV {
			if prev, err = h.view.KV.Previous(e); err != nil {
				return out, e.Revision, err
			}
		}
		out = append(out, *e)
		out[len(out)-1].Prev = prev
		bytes += len(e.KV) + len(prev)
	}
	return out, min(next, w.until+1), nil
}
