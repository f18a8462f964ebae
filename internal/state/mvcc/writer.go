package mvcc

import (
	"fmt"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// rowOverheadBytes is what a change counts for beyond its encoded KeyValue. It
// is part of the logical size, so all members must agree on it.
const rowOverheadBytes = 64

// Writer changes the keys. It belongs to one goroutine, which makes any number
// of changes in one store batch, calls Save, commits the batch and calls Publish.
type Writer struct {
	// now includes the unpublished changes. Their values are always in memory,
	// since the store cannot show them yet.
	now       View
	published *View
	pending   []Event
	// superseded holds that running total after each unpublished revision.
	superseded []int64
	// changes counts those made so far in the revision being built.
	changes uint32
	// replacedBytes is the memory that forks of the published tree now hold alone.
	replacedBytes int64
	// lastEvents is how many the last batch with any had, as a guess at the next.
	lastEvents int
	// bulkBytes is the part of PendingBytes that bulk deletions wrote.
	bulkBytes int64
	// These are what the last batch adds to the next step of background work.
	sweepBytes   int64
	sweepChanges int
	// bulkKeys is the most keys that a deletion reports one by one.
	bulkKeys int

	cache   valueCache
	failure error
	counts  Counts

	scratch
}

// scratch is the buffers in which rows are built.
type scratch struct{ rowKey, rowValue, deletedKey []byte }

// View returns the view last published.
func (w *Writer) View() *View { return w.published }

// Revision returns the current revision, unpublished changes included.
func (w *Writer) Revision() int64 { return w.now.Revision() }

// LogicalBytes returns the logical size, unpublished changes included.
func (w *Writer) LogicalBytes() int64 { return w.now.LogicalBytes() }

// Pending returns the changes made since the last Publish.
func (w *Writer) Pending() []Event { return w.pending }

// PendingBytes returns the logical size of those changes.
func (w *Writer) PendingBytes() int64 { return w.now.totals.written - w.published.totals.written }

// Err returns the store failure, if any, that a change ran into. Unlike a
// refusal, it is this member's alone: the batch must not be committed, and the
// Writer is of no further use.
func (w *Writer) Err() error { return w.failure }

func (w *Writer) fail(err error) error {
	if err != nil && w.failure == nil {
		w.failure = fmt.Errorf("reading keys at revision %d: %w", w.Revision(), err)
	}
	return err
}

// Save completes a batch. The key rows are written only now, which leaves the
// event rows in one ascending run that the store takes in with little searching.
func (w *Writer) Save(b store.Batch) {
	for i := range w.pending {
		if e := &w.pending[i]; e.Bulk == nil {
			w.writeKey(b, e.current, e.Deleted)
		}
	}
	if w.now.totals != w.published.totals {
		w.now.totals.save(b)
	}
}

// Publish makes a new View once the batch has committed, and returns the
// changes since the last.
func (w *Writer) Publish() []Event {
	if w.published != nil && w.now.totals == w.published.totals && w.replacedBytes == 0 {
		return nil
	}
	w.sweepBytes = 0
	w.sweepChanges = 2 * len(w.pending)
	if len(w.pending) > 0 {
		w.lastEvents = len(w.pending)
		// The puts that made the keys of a bulk deletion have paid for sweeping it.
		w.sweepBytes = 2 * (w.PendingBytes() - w.bulkBytes)
	}
	w.evict()
	w.now.caches.trees.age(w.replacedBytes, w.now.Compacted())
	w.now.live.Freeze()
	w.published = new(w.now)

	events := w.pending
	w.pending = nil
	w.superseded = w.superseded[:0]
	w.replacedBytes = 0
	w.bulkBytes = 0
	return events
}

// nextPosition opens a revision if none is being built.
func (w *Writer) nextPosition() Position {
	if w.changes == 0 {
		w.now.totals.revision++
	}
	w.changes++
	return Position{w.Revision(), w.changes - 1}
}

func (w *Writer) endRevision() {
	if w.changes > 0 {
		w.changes = 0
		w.superseded = append(w.superseded, w.now.totals.superseded)
	}
}

// put returns the version that it replaced.
func (w *Writer) put(b store.Batch, key, value []byte, lease int64) record {
	at := w.nextPosition()
	previous, _ := w.now.live.Get(key)
	kv := keyValue{key: key, value: value, create: at.Revision, mod: at.Revision, version: 1, lease: lease}
	if previous != nil {
		old := previous.fields()
		kv.create = old.create
		kv.version = old.version + 1
	}
	current := newRecord(&kv, at.Sub, kv.size())
	w.replace(previous, current)
	w.writeEvent(b, &eventRow{at: at, previous: previous.metadata(), encoded: current.encoded()})
	w.report(newEvent(at, current, previous, false))
	return previous
}

func (w *Writer) delete(b store.Batch, key []byte) {
	previous, ok := w.now.live.Delete(key)
	if !ok {
		return
	}
	at := w.nextPosition()
	w.account(previous, nil)
	row := w.deletionRow(key, at, previous.metadata())
	w.writeEvent(b, &row)
	w.report(newEvent(at, newTombstone(key, at), previous, true))
}

func (w *Writer) report(e Event) {
	if w.pending == nil {
		w.pending = make([]Event, 0, min(w.lastEvents, 256))
	}
	w.pending = append(w.pending, e)
}

func (w *Writer) replace(previous, current record) {
	w.now.live.Set(current)
	w.account(previous, current)
}

func (w *Writer) account(previous, current record) {
	w.now.cachedBytes += current.cachedBytes() - previous.cachedBytes()
	w.replacedBytes += int64(len(previous)) + changeOverheadBytes
}

func (w *Writer) writeKey(b store.Batch, r record, deleted bool) {
	version := r.metadata()
	w.rowKey = appendKeyRowKey(w.rowKey[:0], r.Key(), version.at)
	w.rowValue = w.rowValue[:0]
	if !deleted {
		w.rowValue = version.appendTo(w.rowValue)
	}
	b.Set(w.rowKey, w.rowValue)
}

func (w *Writer) writeEvent(b store.Batch, row *eventRow) {
	w.now.totals.count(row)
	w.setEvent(b, row)
}

// deletionRow returns a row that is valid until the next call.
func (s *scratch) deletionRow(key []byte, at Position, previous metadata) eventRow {
	s.deletedKey = appendBytes(s.deletedKey[:0], tagKey, key)
	return eventRow{at: at, deleted: true, previous: previous, encoded: s.deletedKey}
}

func (s *scratch) setEvent(rows store.Rows, row *eventRow) {
	s.rowKey = appendEventKey(s.rowKey[:0], row.at)
	s.rowValue = row.appendTo(s.rowValue[:0])
	rows.Set(s.rowKey, s.rowValue)
}

// count adds a change to the totals, and gives it its running total.
func (t *totals) count(row *eventRow) {
	t.written += logicalSize(len(row.encoded))
	if row.previous.exists() {
		t.superseded += logicalSize(row.previous.size)
	}
	if row.deleted {
		t.superseded += logicalSize(len(row.encoded))
	}
	row.superseded = t.superseded
}

func logicalSize(encodedBytes int) int64 { return int64(encodedBytes) + rowOverheadBytes }
