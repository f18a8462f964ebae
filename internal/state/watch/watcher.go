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
	next   mvcc.Position
	until  int64
	behind bool
	// rest is what is left of a revision that it is getting in pieces.
	rest Size
	// compacted is the compaction point when the watcher was added. It gets nothing
	// that was gone by then, whatever the ring and the caches happen to hold.
	compacted int64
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
	s.woken = append(s.woken, w)
	if len(s.woken) == 1 {
		s.ready.Raise()
	}
}

func (w *watcher) wants(e *mvcc.Event) bool {
	if e.Deleted {
		return !w.noDelete
	}
	return !w.noPut
}

// size returns the length of what the watcher gets of an event.
func (w *watcher) size(e *mvcc.Event) int {
	if w.prevKV {
		return len(e.KV) + e.PrevBytes()
	}
	return len(e.KV)
}
