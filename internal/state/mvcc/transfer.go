package mvcc

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// maxImportedRevision leaves room for every write that could ever follow.
const maxImportedRevision = math.MaxInt64 - 1<<48

// importCacheBytes spares an Importer from packing a leaf that it is about to change again.
const importCacheBytes = 64 << 20

// Row is one change, as etcd stores it.
type Row struct {
	Revision, Sub int64
	Deleted       bool
	// KV is the encoded mvccpb.KeyValue. For a deletion it holds only the key.
	KV []byte
}

// Importer writes a history into an empty store. It holds the live keys in
// memory, but no values.
type Importer struct {
	w    *Writer
	last Position
}

// NewImporter starts an import.
func NewImporter(r store.Reader) (*Importer, error) {
	w, err := Open(r, importCacheBytes, nil)
	if err != nil {
		return nil, err
	}
	if w.Revision() > 1 {
		return nil, errors.New("mvcc: cannot import into a store that has a history")
	}
	return &Importer{w: w}, nil
}

// Add writes the next change. It skips a row with no key, which is how etcd
// marks a revision that a restore raised.
func (im *Importer) Add(b store.Batch, row Row) error {
	at, kv, err := parseRow(row)
	switch {
	case err != nil || len(kv.key) == 0:
		return err
	case at.Compare(im.last) <= 0:
		return fmt.Errorf("revision %d.%d is out of order", row.Revision, row.Sub)
	}
	im.last = at
	im.w.importRow(b, at, &kv, row.Deleted)
	im.w.evict()
	return nil
}

// parseRow checks a row, unless it has no key.
func parseRow(row Row) (at Position, kv keyValue, err error) {
	kv, ok := parseKeyValue(row.KV)
	switch {
	case !ok:
		err = fmt.Errorf("the row at revision %d is not a key and value", row.Revision)
	case len(kv.key) == 0:
	case row.Revision < 1 || row.Revision > maxImportedRevision || row.Sub < 0 || row.Sub >= math.MaxUint32:
		err = fmt.Errorf("revision %d.%d is out of range", row.Revision, row.Sub)
	case row.Deleted:
		kv = keyValue{key: kv.key}
	case kv.mod != row.Revision:
		err = fmt.Errorf("the row at revision %d claims revision %d", row.Revision, kv.mod)
	}
	return Position{row.Revision, uint32(row.Sub)}, kv, err
}

// importRow writes a change as it is, and keeps no value in memory.
func (w *Writer) importRow(b store.Batch, at Position, kv *keyValue, deleted bool) (current, previous record) {
	if deleted {
		current = newTombstone(kv.key, at)
		previous, _ = w.now.live.Delete(kv.key)
		row := w.deletionRow(kv.key, at, previous.metadata())
		w.writeEvent(b, &row)
	} else {
		current = newRecord(kv, at.Sub, kv.size())
		previous, _ = w.now.live.Set(current.withoutValue())
		w.writeEvent(b, &eventRow{at: at, previous: previous.metadata(), encoded: current.encoded()})
	}
	w.account(previous, nil)
	w.writeKey(b, current, deleted)
	return current, previous
}

// Finish records the current revision and the compaction point, if that is
// positive. Every earlier batch must have committed.
func (im *Importer) Finish(b store.Batch, revision, compacted int64) error {
	w := im.w
	w.now.totals.revision = max(revision, compacted, im.last.Revision, 1)
	if w.Revision() > maxImportedRevision {
		return fmt.Errorf("revision %d is out of range", w.Revision())
	}
	w.Publish()
	if compacted > 0 {
		if err := w.Compact(compacted); err != nil {
			return err
		}
	}
	w.now.totals.save(b)
	return nil
}

// History is the changes in a store that does not change, such as a snapshot.
type History struct {
	// Compacted is -1 before the first compaction.
	Revision, Compacted int64

	store  store.Reader
	cursor Position
}

// ReadHistory prepares an export.
func ReadHistory(r store.Reader) (*History, error) {
	t, err := loadTotals(r)
	if err != nil {
		return nil, err
	}
	return &History{Revision: t.revision, Compacted: t.compacted, store: r, cursor: t.cursor}, nil
}

// Rows visits, in order, the changes that remain once compaction has finished,
// even if the sweep has not. KV is valid only during the call.
func (h *History) Rows(visit func(Row) error) error {
	var obsolete []Position
	err := scanEvents(h.store, h.cursor, h.Compacted, func(row *eventRow) bool {
		row.obsoletes(h.Compacted, func(at Position, _ int) { obsolete = append(obsolete, at) })
		return true
	})
	if err != nil {
		return err
	}
	slices.SortFunc(obsolete, Position.Compare)
	var refusal error
	err = scanEvents(h.store, Position{}, h.Revision, func(row *eventRow) bool {
		if _, skip := slices.BinarySearchFunc(obsolete, row.at, Position.Compare); !skip {
			refusal = visit(Row{row.at.Revision, int64(row.at.Sub), row.deleted, row.encoded})
		}
		return refusal == nil
	})
	return errors.Join(refusal, err)
}
