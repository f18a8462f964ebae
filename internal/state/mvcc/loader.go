package mvcc

import (
	"cmp"
	"errors"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// A loader fetches the values that are not in memory, through one iterator.
type loader struct {
	store store.Reader
	// revision is one at which the records were live, and gone is the error
	// to give if compaction has passed it since.
	revision int64
	gone     error
	// offers, unless nil, hears of each value that is fetched.
	offers *offers

	it     store.Iterator
	rowKey []byte
	err    error
}

// whole returns r with its value. After a failure it returns r as it is, so
// results count only if close returns nil.
func (l *loader) whole(r record) record {
	if r.isWhole() {
		return r
	}
	var row eventRow
	if !l.loadVersion(r, &row) {
		return r
	}
	return newRecord(&row.kv, r.sub(), r.wholeSize())
}

// borrow is whole without the copy. It returns an encoded KeyValue that is valid
// until the next call.
func (l *loader) borrow(r record) []byte {
	var row eventRow
	if !l.loadVersion(r, &row) {
		return r.encoded()
	}
	return row.encoded
}

// loadVersion is load for the change that made a record.
func (l *loader) loadVersion(r record, row *eventRow) bool {
	if !l.load(r.metadata().at, row) {
		return false
	}
	if r.Compare(row.kv.key) != 0 || len(row.encoded) != r.wholeSize() {
		l.err = damaged(l.rowKey)
		return false
	}
	if l.offers != nil && l.offers.missed(row.at, r.wholeSize()) {
		l.offers.add(newRecord(&row.kv, r.sub(), r.wholeSize()))
	}
	return true
}

// load reads the change at a position, and reports whether it could. The row is
// valid until the next call.
func (l *loader) load(at Position, row *eventRow) bool {
	if l.it == nil && l.err == nil {
		l.it, l.err = l.store.Scan([]byte{store.EventRows}, []byte{store.EventRows + 1})
	}
	if l.err != nil {
		return false
	}
	l.rowKey = appendEventKey(l.rowKey[:0], at)
	if l.it.Find(l.rowKey) {
		l.err = row.parse(l.rowKey, l.it.Value())
	} else {
		l.err = l.explainMissing()
	}
	return l.err == nil
}

// confirm checks, after a read, that the rows of the loader's revision were all there.
func (l *loader) confirm() error {
	err := confirm(l.store, l.revision)
	if errors.Is(err, rpctypes.ErrGRPCCompacted) {
		return l.gone
	}
	return err
}

func (l *loader) explainMissing() error { return cmp.Or(l.confirm(), damaged(l.rowKey)) }

func (l *loader) close() error {
	if it := l.it; it != nil {
		l.it = nil
		if err := it.Close(); err != nil {
			l.err = err
		}
	}
	return l.err
}
