package mvcc

import (
	"errors"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// These bound how much history one step of background work reads, and so how long
// it keeps the next batch waiting. A deletion is small, but has four rows to remove.
// A step also reads twice what the batch before it wrote, so that no load can outrun
// the sweep.
const (
	stepBytes   = 256 << 10
	stepChanges = 256
)

// Compact gives up the history before a revision. The logical size drops at
// once; Sweep removes the rows afterwards.
func (w *Writer) Compact(revision int64) error {
	t := &w.now.totals
	switch {
	case revision <= t.compacted:
		return rpctypes.ErrGRPCCompacted
	case revision > t.revision:
		return rpctypes.ErrGRPCFutureRev
	}
	superseded, err := w.supersededAt(revision)
	if err != nil {
		return w.fail(err)
	}
	w.compactTo(revision, superseded)
	return nil
}

func (w *Writer) compactTo(revision, superseded int64) {
	t := &w.now.totals
	// The changes at the old compaction point were kept for watchers, so the
	// sweep has to see them again.
	if old := startOf(t.compacted); t.cursor.Compare(old) > 0 {
		t.cursor = old
	}
	t.compacted = revision
	t.freed = max(t.freed, superseded)
}

// supersededAt returns the running total as of a revision. If the last change
// by then was already compacted, members may find different rows, but none with
// a total above what is already freed.
func (w *Writer) supersededAt(revision int64) (int64, error) {
	if revision > w.published.Revision() {
		// The batch may have skipped revisions, but none after the compaction point.
		later := w.Revision() - revision
		return w.superseded[int64(len(w.superseded))-1-later], nil
	}
	it, err := w.now.store.Scan([]byte{store.EventRows}, []byte{store.EventRows + 1})
	if err != nil {
		return 0, err
	}
	var row eventRow
	if it.SeekLT(appendEventKey(nil, startOf(revision+1))) {
		err = row.parse(it.Key(), it.Value())
	}
	return row.superseded, errors.Join(err, it.Close())
}

// Busy reports whether Sweep has work to do.
func (w *Writer) Busy() bool {
	return w.now.Swept() < w.now.Compacted() || w.cache.warming() || w.now.caches.offers.enough()
}

// Woken gets a token when readers have made the Writer busy.
func (w *Writer) Woken() <-chan struct{} { return w.now.caches.offers.ready }

// Sweep does one bounded step of background work. It caches the values that readers
// offer, and removes compacted rows or, with none left, warms the cache. It must
// have the batch to itself, and is followed by Save and Publish like any change.
func (w *Writer) Sweep(b store.Batch) error {
	w.admit()
	t := &w.now.totals
	if t.swept == t.compacted {
		return w.warm()
	}
	next, more, err := w.step(t.cursor, t.compacted, func(row *eventRow) {
		row.obsoletes(t.compacted, func(at Position, size int) {
			w.rowKey = appendEventKey(w.rowKey[:0], at)
			b.DeleteSized(w.rowKey, size)
			w.rowKey = appendKeyRowKey(w.rowKey[:0], row.kv.key, at)
			b.Delete(w.rowKey)
			w.counts.Swept++
		})
	})
	if more {
		t.cursor = next
		t.swept = max(t.swept, next.Revision-1)
	} else {
		t.cursor = startOf(t.compacted)
		t.swept = t.compacted
	}
	return err
}

// obsoletes names the rows that a change at or before the compaction point
// makes needless. Those at the point itself all stay, deletions too, since a
// watch may start there.
func (e *eventRow) obsoletes(compacted int64, drop func(at Position, size int)) {
	if e.previous.exists() && e.previous.at.Revision < compacted {
		drop(e.previous.at, e.previous.size)
	}
	if e.deleted && e.at.Revision < compacted {
		drop(e.at, len(e.encoded))
	}
}

// step visits one step's worth of changes, and says where to resume.
func (w *Writer) step(from Position, through int64, visit func(*eventRow)) (next Position, more bool, err error) {
	bytesLeft := stepBytes + w.sweepBytes
	changesLeft := stepChanges + w.sweepChanges
	err = scanEvents(w.now.store, from, through, func(row *eventRow) bool {
		if bytesLeft <= 0 || changesLeft == 0 {
			next = row.at
			more = true
			return false
		}
		bytesLeft -= logicalSize(len(row.encoded))
		changesLeft--
		visit(row)
		return true
	})
	return next, more, w.fail(err)
}
