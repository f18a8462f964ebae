package store

import (
	"bytes"
	"errors"
	"sync"

	"github.com/tenure-db/tenure/internal/state/cowtree"
)

// Memory is a Store with no disk and no goroutine, so a run over it can be
// replayed exactly.
type Memory struct {
	mu               sync.Mutex
	current, durable rows
}

// NewMemory returns an empty store.
func NewMemory() *Memory { return &Memory{} }

type row struct{ key, value []byte }

func (r row) Key() []byte            { return r.key }
func (r row) Compare(key []byte) int { return bytes.Compare(r.key, key) }

func newRow(key, value []byte) row {
	return row{bytes.Clone(key), append([]byte{}, value...)}
}

// rows is a frozen tree, which makes it a Snapshot.
type rows struct{ tree cowtree.Tree[[]byte, row] }

func (r rows) Get(key []byte) ([]byte, error) {
	found, _ := r.tree.Get(key)
	return bytes.Clone(found.value), nil
}

func (rows) Backlogged() bool { return false }

func (r rows) Scan(from, to []byte) (Iterator, error) {
	it := &memoryIterator{rows: r, low: r.tree.Rank(from), high: r.tree.Len()}
	if to != nil {
		it.high = r.tree.Rank(to)
	}
	return it, nil
}

func (rows) Close() error { return nil }

// Snapshot implements Store.
func (m *Memory) Snapshot() Snapshot {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.current
}

// Get implements Reader.
func (m *Memory) Get(key []byte) ([]byte, error) { return m.Snapshot().Get(key) }

// Scan implements Reader.
func (m *Memory) Scan(from, to []byte) (Iterator, error) { return m.Snapshot().Scan(from, to) }

// Backlogged implements Reader.
func (*Memory) Backlogged() bool { return false }

// GetDurable implements Store.
func (m *Memory) GetDurable(key []byte) ([]byte, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.durable.Get(key)
}

// Flush implements Store.
func (m *Memory) Flush() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.durable = m.current
	return nil
}

// Crash drops the batches committed since the last Flush.
func (m *Memory) Crash() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.current = m.durable
}

// Close implements Store. There is nothing to release.
func (m *Memory) Close() error { return nil }

// NewBatch implements Store.
func (m *Memory) NewBatch() Batch { return &memoryBatch{store: m} }

// Replace implements Store.
func (m *Memory) Replace() (Replacement, error) { return &memoryReplacement{store: m}, nil }

type memoryIterator struct {
	rows          rows
	low, high, at int
	row           row
}

func (it *memoryIterator) move(to int) bool {
	it.at = to
	it.row, _ = it.rows.tree.At(to)
	return it.low <= to && to < it.high
}

func (it *memoryIterator) First() bool   { return it.move(it.low) }
func (it *memoryIterator) Next() bool    { return it.move(it.at + 1) }
func (it *memoryIterator) Key() []byte   { return it.row.key }
func (it *memoryIterator) Value() []byte { return it.row.value }
func (it *memoryIterator) Close() error  { return nil }

func (it *memoryIterator) SeekGE(key []byte) bool {
	return it.move(max(it.rows.tree.Rank(key), it.low))
}

func (it *memoryIterator) SeekLT(key []byte) bool {
	return it.move(min(it.rows.tree.Rank(key), it.high) - 1)
}

func (it *memoryIterator) Find(key []byte) bool {
	return it.SeekGE(key) && bytes.Equal(it.Key(), key)
}

func (it *memoryIterator) FindEach(keys [][]byte, found func(int, []byte)) {
	for index, key := range keys {
		if it.Find(key) {
			found(index, it.Value())
		}
	}
}

type memoryBatch struct {
	store  *Memory
	writes []func(*cowtree.Tree[[]byte, row])
}

func (b *memoryBatch) Set(key, value []byte) {
	r := newRow(key, value)
	b.writes = append(b.writes, func(t *cowtree.Tree[[]byte, row]) { t.Set(r) })
}

func (b *memoryBatch) Delete(key []byte) {
	key = bytes.Clone(key)
	b.writes = append(b.writes, func(t *cowtree.Tree[[]byte, row]) { t.Delete(key) })
}

func (b *memoryBatch) DeleteSized(key []byte, _ int) { b.Delete(key) }

func (b *memoryBatch) DeleteRange(from, to []byte) {
	from = bytes.Clone(from)
	to = bytes.Clone(to)
	b.writes = append(b.writes, func(t *cowtree.Tree[[]byte, row]) { t.DeleteSlice(t.Rank(from), t.Rank(to)) })
}

func (b *memoryBatch) SetLater(_ int, write func(Rows)) { write(b) }

func (b *memoryBatch) Commit() error {
	b.store.mu.Lock()
	defer b.store.mu.Unlock()
	tree := b.store.current.tree
	for _, write := range b.writes {
		write(&tree)
	}
	b.store.current = rows{tree.Freeze()}
	return nil
}

// Mistakes in the use of a Replacement.
var (
	ErrUnordered = errors.New("store: staged keys do not ascend")
	ErrUnsealed  = errors.New("store: the replacement is not sealed")
)

type memoryReplacement struct {
	store  *Memory
	tree   cowtree.Tree[[]byte, row]
	sealed bool
}

func (r *memoryReplacement) Add(key, value []byte) error {
	if r.tree.Rank(key) < r.tree.Len() {
		return ErrUnordered
	}
	r.tree.Append(newRow(key, value))
	return nil
}

func (r *memoryReplacement) Seal() error {
	r.sealed = true
	return nil
}

func (r *memoryReplacement) Install() error {
	if !r.sealed {
		return ErrUnsealed
	}
	r.store.mu.Lock()
	defer r.store.mu.Unlock()
	r.store.current = rows{r.tree.Freeze()}
	r.store.durable = r.store.current
	return nil
}

func (r *memoryReplacement) Discard() { *r = memoryReplacement{store: r.store} }
