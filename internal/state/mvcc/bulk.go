package mvcc

import (
	"iter"
	"sort"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// Bulk is the deletion of many keys at once, in key order. Its rows are those of
// so many single deletions, but it makes their events only on demand: a million
// of those would cost the applier seconds, and watchers read few of them.
type Bulk struct {
	first Position
	// deleted is the versions that were live, in order.
	deleted []record
	bytes   int64
}

// Len returns the number of keys.
func (b *Bulk) Len() int { return len(b.deleted) }

// Bytes returns about how much memory the deletion holds.
func (b *Bulk) Bytes() int64 { return b.bytes }

// Key returns the i'th key.
func (b *Bulk) Key(i int) []byte { return b.deleted[i].Key() }

// Rank returns how many of the keys sort before key.
func (b *Bulk) Rank(key []byte) int {
	return sort.Search(b.Len(), func(i int) bool { return b.deleted[i].Compare(key) >= 0 })
}

// Event returns the deletion of the i'th key.
func (b *Bulk) Event(i int) Event {
	at := b.position(i)
	return newEvent(at, newTombstone(b.Key(i), at), b.deleted[i], true)
}

// Leased yields each key that had a lease, with the lease's ID.
func (b *Bulk) Leased() iter.Seq2[[]byte, int64] {
	return func(yield func([]byte, int64) bool) {
		for _, r := range prefetched(b.deleted) {
			if kv := r.fields(); kv.lease != 0 && !yield(kv.key, kv.lease) {
				return
			}
		}
	}
}

func (b *Bulk) position(i int) Position { return Position{b.first.Revision, b.first.Sub + uint32(i)} }

// Each yields a Writer's events with every Bulk spelled out.
func Each(events []Event) iter.Seq[Event] {
	return func(yield func(Event) bool) {
		for _, e := range events {
			if e.Bulk == nil && !yield(e) {
				return
			}
			for i := 0; e.Bulk != nil && i < e.Bulk.Len(); i++ {
				if !yield(e.Bulk.Event(i)) {
					return
				}
			}
		}
	}
}

const (
	// deletionRowBytes is about the most that a deletion's two rows take besides its key.
	deletionRowBytes = 72
	// usualKeyBytes keeps one long key from spoiling a guess at the size of all.
	usualKeyBytes = 128
)

// writeBulk records the deletion of keys that have just left the tree. It only
// counts their rows, and leaves the making of them to the store.
func (w *Writer) writeBulk(b store.Batch, deleted []record) {
	bulk := &Bulk{first: w.nextPosition(), deleted: deleted}
	w.changes += uint32(len(deleted) - 1)
	before := w.now.totals
	for i, r := range prefetched(deleted) {
		kv := r.fields()
		row := w.deletionRow(kv.key, bulk.position(i), r.metadataOf(&kv))
		w.now.totals.count(&row)
		w.now.cachedBytes -= int64(len(kv.value))
		bulk.bytes += int64(len(r)) + slotBytes
	}
	rowBytes := len(deleted) * (deletionRowBytes + 2*min(len(bulk.Key(0)), usualKeyBytes))
	b.SetLater(rowBytes, func(rows store.Rows) { bulk.writeRows(rows, before) })
	w.replacedBytes += bulk.bytes
	w.bulkBytes += w.now.totals.written - before.written
	w.report(Event{Position: bulk.first, Deleted: true, Bulk: bulk})
}

// writeRows takes the totals from before the deletion. It may run on any goroutine.
func (b *Bulk) writeRows(rows store.Rows, t totals) {
	var s scratch
	for i, r := range prefetched(b.deleted) {
		kv := r.fields()
		row := s.deletionRow(kv.key, b.position(i), r.metadataOf(&kv))
		t.count(&row)
		s.setEvent(rows, &row)
	}
	for i, r := range prefetched(b.deleted) {
		s.rowKey = appendKeyRowKey(s.rowKey[:0], r.Key(), b.position(i))
		rows.Set(s.rowKey, nil)
	}
}

// prefetched yields records with their indexes. Neighbouring keys lie far apart in
// memory, and a loop that does much with each would wait for every one in turn. A
// short loop over the next few first lets the processor fetch them together.
func prefetched(records []record) iter.Seq2[int, record] {
	const ahead = 64
	return func(yield func(int, record) bool) {
		for i, r := range records {
			if i%ahead == 0 {
				fetch(records[i:min(i+ahead, len(records))])
			}
			if !yield(i, r) {
				return
			}
		}
	}
}

// fetch is not inlined, so that it reads the records even if its result is dropped.
//
//go:noinline
func fetch(records []record) (sum byte) {
	for _, r := range records {
		sum += r[0] + r[len(r)-1]
	}
	return sum
}
