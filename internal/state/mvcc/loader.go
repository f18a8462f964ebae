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
	if !l.load(r.metadata().at, &row) {
		return r
	}
	if !row.made(r) {
		l.err = damaged(l.rowKey)
		return r
	}
	l.noteMiss(r, row.encoded)
	return r.withValue(row.encoded)
}

// fetch is whole for many records at once, which lets the store read them side by
// side. It returns their encoded KeyValues. Those that it loads lie in buffer, which
// must have room for missingBytes of each.
func (l *loader) fetch(records []record, buffer []byte) [][]byte {
	kvs := make([][]byte, len(records))
	var missed []int
	for i, r := range records {
		if r.isWhole() {
			kvs[i] = r.encoded()
		} else {
			kvs[i] = buffer[:0:r.wholeSize()]
			buffer = buffer[r.wholeSize():]
			missed = append(missed, i)
		}
	}
	if len(missed) == 0 || !l.open() {
		return kvs
	}

	rowKeys := make([][]byte, len(missed))
	space := make([]byte, len(missed)*eventKeyBytes)
	for m, i := range missed {
		rowKeys[m] = appendEventKey(space[m*eventKeyBytes:][:0], records[i].metadata().at)
	}
	l.it.FindEach(rowKeys, func(m int, value []byte) {
		i := missed[m]
		var row eventRow
		if row.parse(rowKeys[m], value) == nil && row.made(records[i]) {
			kvs[i] = append(kvs[i], row.encoded...)
		}
	})
	for _, i := range missed {
		if len(kvs[i]) > 0 {
			l.noteMiss(records[i], kvs[i])
		} else {
			kvs[i] = l.whole(records[i]).encoded() // This finds out what is wrong.
		}
	}
	return kvs
}

func (l *loader) noteMiss(r record, encoded []byte) {
	if l.offers != nil && l.offers.missed(r.metadata().at, len(encoded)) {
		l.offers.add(r.withValue(encoded))
	}
}

// load reads the change at a position, and reports whether it could. The row is
// valid until the next call.
func (l *loader) load(at Position, row *eventRow) bool {
	if !l.open() {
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

// open reports whether the loader can still read.
func (l *loader) open() bool {
	if l.it == nil && l.err == nil {
		l.it, l.err = l.store.Scan([]byte{store.EventRows}, []byte{store.EventRows + 1})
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
