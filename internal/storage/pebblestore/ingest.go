package pebblestore

import (
	"bytes"
	"cmp"
	"maps"
	"slices"

	"github.com/cockroachdb/pebble/v2"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// ingest stores a batch that is larger than a write buffer by writing its tables
// directly. Its rows are then never all in memory, and need no sorting.
func (b *batch) ingest() error {
	s := b.store
	others, err := b.sortedRows()
	if err != nil {
		return err
	}
	tables, err := s.stage(false)
	if err != nil {
		return err
	}
	defer tables.Discard()
	rows := &merger{tables: tables, others: others}
	b.later(rows)
	rows.addOthers(endOfRows)
	if err := cmp.Or(rows.err, tables.Seal()); err != nil {
		return err
	}
	// The tables are durable at once, so this flushes the batches before them.
	if err := tables.ingest(); err != nil {
		return err
	}
	return b.finish()
}

// row is one write of a batch.
type row struct {
	key, value []byte
	deleted    bool
}

// sortedRows returns the last write to each key.
func (b *batch) sortedRows() ([]row, error) {
	last := map[string]row{}
	for reader := b.batch.Reader(); ; {
		kind, key, value, ok, err := reader.Next()
		if !ok {
			return slices.SortedFunc(maps.Values(last), func(a, b row) int { return bytes.Compare(a.key, b.key) }), err
		}
		last[string(key)] = row{key, value, kind != pebble.InternalKeyKindSet}
	}
}

// merger adds ascending rows to tables, and a batch's other rows between them.
type merger struct {
	tables *staging
	others []row
	err    error
}

var _ store.Rows = (*merger)(nil)

func (m *merger) Set(key, value []byte) {
	m.addOthers(key)
	m.add(row{key: key, value: value})
}

func (m *merger) addOthers(before []byte) {
	for len(m.others) > 0 && bytes.Compare(m.others[0].key, before) < 0 {
		m.add(m.others[0])
		m.others = m.others[1:]
	}
}

func (m *merger) add(r row) {
	if m.err == nil {
		m.err = m.tables.add(r)
	}
}
