package pebblestore

import (
	"cmp"
	"errors"
	"sync"

	"github.com/cockroachdb/pebble/v2"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// Get implements store.Reader.
func (s *Store) Get(key []byte) ([]byte, error) {
	if err := s.enter(); err != nil {
		return nil, err
	}
	defer s.leave()
	s.awaitBacklog()
	value, closer, err := s.db.Get(key)
	if errors.Is(err, pebble.ErrNotFound) {
		return nil, s.health.err()
	}
	if err != nil {
		return nil, err
	}
	value = append([]byte{}, value...)
	return value, s.health.judge(closer.Close())
}

// GetDurable implements store.Store.
func (s *Store) GetDurable(key []byte) ([]byte, error) {
	it, err := s.open(&pebble.IterOptions{OnlyReadGuaranteedDurable: true})
	if err != nil {
		return nil, err
	}
	return getAndClose(it, key)
}

func getAndClose(it store.Iterator, key []byte) (value []byte, err error) {
	if it.Find(key) {
		value = append([]byte{}, it.Value()...)
	}
	if err := it.Close(); err != nil {
		return nil, err
	}
	return value, nil
}

// Scan implements store.Reader.
func (s *Store) Scan(from, to []byte) (store.Iterator, error) {
	s.awaitBacklog()
	it, err := s.open(&pebble.IterOptions{LowerBound: from, UpperBound: to})
	if err != nil {
		return nil, err
	}
	return it, nil
}

func (s *Store) open(o *pebble.IterOptions) (*iterator, error) {
	return s.track(func() (*pebble.Iterator, error) { return s.db.NewIter(o) })
}

func (s *Store) track(open func() (*pebble.Iterator, error)) (*iterator, error) {
	if err := s.enter(); err != nil {
		return nil, err
	}
	it, err := open()
	if err != nil {
		s.leave()
		return nil, err
	}
	return &iterator{store: s, it: it}, nil
}

// iterator keeps its first error. Pebble forgets one at the next seek, which
// would pass off a damaged block as a gap.
type iterator struct {
	store *Store
	it    *pebble.Iterator
	value []byte
	err   error
}

func (i *iterator) First() bool            { return i.err == nil && i.arrive(i.it.First()) }
func (i *iterator) Next() bool             { return i.err == nil && i.arrive(i.it.Next()) }
func (i *iterator) SeekGE(key []byte) bool { return i.err == nil && i.arrive(i.it.SeekGE(key)) }
func (i *iterator) SeekLT(key []byte) bool { return i.err == nil && i.arrive(i.it.SeekLT(key)) }
func (i *iterator) Key() []byte            { return i.it.Key() }
func (i *iterator) Value() []byte          { return i.value }

func (i *iterator) arrive(valid bool) bool {
	switch {
	case i.store.users.Load()&closedBit != 0:
		i.err = ErrClosed // A long scan must not hold up Close.
	case i.store.health.err() != nil:
		i.err = i.store.health.err()
	case valid:
		i.value, i.err = i.it.ValueAndErr()
	default:
		i.err = i.it.Error()
	}
	return valid && i.err == nil
}

func (i *iterator) Close() error {
	if i.it != nil {
		i.err = cmp.Or(i.err, i.it.Close())
		i.it = nil
		i.store.leave()
	}
	return i.err
}

// Snapshot implements store.Store. It holds on to files and not to versions, as
// Pebble's own snapshots do. Compaction therefore drops deleted rows as usual
// meanwhile, and the space returns the moment that the snapshot is closed.
func (s *Store) Snapshot() store.Snapshot {
	s.awaitBacklog()
	origin, err := s.open(nil)
	return &snapshot{origin: origin, err: err}
}

type snapshot struct {
	mu     sync.Mutex
	origin *iterator
	err    error
}

func (s *snapshot) Get(key []byte) ([]byte, error) {
	it, err := s.Scan(key, nil)
	if err != nil {
		return nil, err
	}
	return getAndClose(it, key)
}

func (*snapshot) Backlogged() bool { return false }

func (s *snapshot) Scan(from, to []byte) (store.Iterator, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err != nil {
		return nil, s.err
	}
	it, err := s.origin.store.track(func() (*pebble.Iterator, error) {
		return s.origin.it.Clone(pebble.CloneOptions{IterOptions: &pebble.IterOptions{LowerBound: from, UpperBound: to}})
	})
	if err != nil {
		return nil, err
	}
	return it, nil
}

func (s *snapshot) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err != nil {
		return nil
	}
	s.err = ErrClosed
	return s.origin.Close()
}
