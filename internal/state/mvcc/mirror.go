package mvcc

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// A Writer can copy another cluster's history in place of making its own. It first
// takes the rows that the other's last compaction kept, between BeginLoad and
// EndLoad, and then each later revision through Mirror.

// ErrMismatch means that another cluster's rows do not continue this history.
var ErrMismatch = errors.New("the source's history does not continue the one that was copied")

// Compacted returns the compaction point, unpublished changes included.
func (w *Writer) Compacted() int64 { return w.now.Compacted() }

// BeginLoad drops every key and all history, pending changes included. The new
// compaction point must not be before the old revision, so that to old views and to
// watchers this is only a compaction. Until EndLoad the revision stays behind it,
// and nothing but Load may be called.
func (w *Writer) BeginLoad(b store.Batch, compacted int64) error {
	t := &w.now.totals
	if max(compacted, 1) < max(t.revision, t.compacted) || compacted > maxImportedRevision {
		return fmt.Errorf("%w: it is compacted at %d, and the copy has reached %d", ErrMismatch, compacted, max(t.revision, t.compacted))
	}
	for _, rows := range []byte{store.EventRows, store.KeyRows} {
		b.DeleteRange([]byte{rows}, []byte{rows + 1})
	}
	w.now.live = tree{}
	w.now.cachedBytes = 0
	w.cache.warmThrough = 0
	w.pending = nil
	w.superseded = w.superseded[:0]
	w.bulkBytes = 0
	w.replacedBytes++ // The next Publish makes a view even if no total has changed.
	if compacted > 0 {
		t.compacted = compacted
	}
	t.swept = t.compacted
	t.cursor = startOf(t.compacted)
	t.superseded = t.written
	t.freed = t.written
	return nil
}

// Load adds a row that is no later than the compaction point. Rows must come in
// order. The change that it returns is not among the Writer's events.
func (w *Writer) Load(b store.Batch, row Row) (Event, error) {
	at, kv, err := parseRow(row)
	if err != nil || len(kv.key) == 0 || row.Revision > w.Compacted() {
		return Event{}, fmt.Errorf("%w: a row at revision %d is out of place", ErrMismatch, row.Revision)
	}
	current, previous := w.importRow(b, at, &kv, row.Deleted)
	return newEvent(at, current, previous, row.Deleted), nil
}

// EndLoad moves the revision to the compaction point. The source may not have
// finished that compaction, so the sweep goes over all that was loaded.
func (w *Writer) EndLoad() {
	t := &w.now.totals
	t.revision = max(t.revision, t.compacted)
	t.freed = t.superseded
	t.swept = -1
	t.cursor = Position{}
	w.cache.warmFrom = Position{}
	w.cache.warmThrough = t.revision
}

// Mirror makes the next revision from the rows that another cluster made of it. It
// refuses them, and changes nothing, unless they are the very rows that it would write.
func (w *Writer) Mirror(b store.Batch, rows []Row) error {
	changes := make([]keyValue, len(rows))
	// A deletion by range or by lease has its keys in order, and may be very large.
	deletesInOrder := true
	for i, row := range rows {
		_, kv, err := parseRow(row)
		if err != nil || len(kv.key) == 0 {
			return fmt.Errorf("%w: revision %d is malformed", ErrMismatch, row.Revision)
		}
		changes[i] = kv
		if !row.Deleted || i > 0 && bytes.Compare(changes[i-1].key, kv.key) >= 0 {
			deletesInOrder = false
		}
	}
	if err := w.checkMirror(rows, changes, len(rows) > 1 && !deletesInOrder); err != nil {
		return err
	}
	if deletesInOrder {
		keys := make([][]byte, len(changes))
		for i := range changes {
			keys[i] = changes[i].key
		}
		w.DeleteKeys(b, keys)
		return nil
	}
	defer w.endRevision()
	for i, kv := range changes {
		if rows[i].Deleted {
			w.delete(b, kv.key)
		} else {
			w.put(b, kv.key, kv.value, kv.lease)
		}
	}
	return nil
}

func (w *Writer) checkMirror(rows []Row, changes []keyValue, keysMayRepeat bool) error {
	// earlier has what the revision has so far made of each key.
	earlier := map[string]*keyValue{}
	for i, row := range rows {
		kv := &changes[i]
		old := earlier[string(kv.key)]
		if old == nil {
			live, _ := w.now.live.Get(kv.key)
			old = new(live.fields())
		}
		matches := old.version > 0
		if !row.Deleted {
			matches = kv.version == old.version+1 && kv.create == cmp.Or(old.create, row.Revision)
		}
		if !matches {
			return fmt.Errorf("%w: revision %d changes a key that is at another version here", ErrMismatch, row.Revision)
		}
		if keysMayRepeat {
			earlier[string(kv.key)] = kv
		}
	}
	return nil
}

// Bump skips some revisions, and compacts up to the last of them.
func (w *Writer) Bump(revisions int64) error {
	t := &w.now.totals
	if revisions < 1 || revisions > maxImportedRevision-t.revision {
		return fmt.Errorf("cannot raise the revision by %d", revisions)
	}
	t.revision += revisions
	w.compactTo(t.revision, t.superseded)
	return nil
}
