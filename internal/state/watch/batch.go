package watch

import (
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/state/mvcc"
)

// Size measures some events. Bytes counts their KV, and Prev if that was asked for.
type Size struct {
	Events int
	Bytes  int64
}

// A batch gathers one watcher's events for one response.
type batch struct {
	watcher *watcher
	// The batch ends at the first revision after maxBytes, or inside a revision
	// that has cost pieceBytes.
	maxBytes, pieceBytes int

	events []mvcc.Event
	bytes  int
	// revisionBytes is what the events of the last revision cost in memory.
	revisionBytes int
	full          bool
	// lost is the revision whose prev_kv has been compacted, if one has.
	lost int64
}

// fill gathers events from the watcher's cursor through a revision, and returns
// where it stopped. That is inside a revision that it has events of only if the
// batch is full.
func (b *batch) fill(h *history, through int64) (next mvcc.Position, err error) {
	w := b.watcher
	next = w.next
	for {
		next, err = h.scan(w.group.span, next, through, b.add)
		if err != nil {
			return next, err
		}
		begun := b.endsIn(next.Revision) || w.rest.Events > 0
		if b.full || next.Revision > through || !begun {
			return next, b.loadPrevious(h)
		}
	}
}

func (b *batch) endsIn(revision int64) bool {
	return len(b.events) > 0 && b.events[len(b.events)-1].Revision == revision
}

func (b *batch) add(e *mvcc.Event) bool {
	if !b.watcher.wants(e) {
		return true
	}
	if b.endsIn(e.Revision) {
		b.full = b.revisionBytes >= b.pieceBytes
	} else {
		b.full = len(b.events) > 0 && b.bytes >= b.maxBytes
		b.revisionBytes = 0
	}
	if b.full {
		return false
	}
	size := b.watcher.size(e)
	b.bytes += size
	b.revisionBytes += size + eventOverheadBytes
	b.events = append(b.events, *e)
	if !b.watcher.prevKV {
		b.events[len(b.events)-1].Prev = nil
	}
	return true
}

func (b *batch) loadPrevious(h *history) error {
	if !b.watcher.prevKV {
		return nil
	}
	for i := 0; i < len(b.events) && b.events[i].Revision <= b.watcher.compacted; i++ {
		if e := &b.events[i]; e.HasPrev() {
			b.lost = e.Revision
			return rpctypes.ErrGRPCCompacted
		}
	}
	failed, err := h.view.KV.LoadPrevious(b.events)
	if err != nil {
		b.lost = b.events[failed].Revision
	}
	return err
}

// rest returns what the watcher has yet to get of the revision that the batch
// ends in. It gathers nothing, and measures each revision once.
func (b *batch) rest(h *history, next mvcc.Position) (rest Size, err error) {
	w := b.watcher
	revision := next.Revision
	switch {
	case !b.endsIn(revision):
		return Size{}, nil
	case w.rest.Events > 0:
		return Size{w.rest.Events - len(b.events), w.rest.Bytes - int64(b.bytes)}, nil
	}
	for err == nil && next.Revision == revision {
		next, err = h.scan(w.group.span, next, revision, func(e *mvcc.Event) bool {
			if w.wants(e) {
				rest.Events++
				rest.Bytes += int64(w.size(e))
			}
			return true
		})
	}
	return rest, err
}
