package storetest

import (
	"sync/atomic"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// Counter is a store that counts the rows that scans look at, so that a test can
// hold a read to its cost without a clock.
type Counter struct {
	store.Store
	rows atomic.Int64
}

// Take returns the count since the last call.
func (c *Counter) Take() int { return int(c.rows.Swap(0)) }

// Scan implements store.Reader.
func (c *Counter) Scan(from, to []byte) (store.Iterator, error) {
	it, err := c.Store.Scan(from, to)
	return countingIterator{it, &c.rows}, err
}

type countingIterator struct {
	store.Iterator
	rows *atomic.Int64
}

func (it countingIterator) First() bool            { return it.count(it.Iterator.First()) }
func (it countingIterator) Next() bool             { return it.count(it.Iterator.Next()) }
func (it countingIterator) SeekGE(key []byte) bool { return it.count(it.Iterator.SeekGE(key)) }
func (it countingIterator) SeekLT(key []byte) bool { return it.count(it.Iterator.SeekLT(key)) }
func (it countingIterator) Find(key []byte) bool   { return it.count(it.Iterator.Find(key)) }

func (it countingIterator) FindEach(keys [][]byte, found func(int, []byte)) {
	it.rows.Add(int64(len(keys)))
	it.Iterator.FindEach(keys, found)
}

func (it countingIterator) count(valid bool) bool {
	it.rows.Add(1)
	return valid
}
