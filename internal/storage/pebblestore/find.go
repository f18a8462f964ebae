package pebblestore

import (
	"cmp"
	"sync"

	"github.com/cockroachdb/pebble/v2"
)

// A disk answers several reads in about the time of one, so FindEach shares its
// keys with helpers. Each may hold a thread while it waits, hence a bound for the
// whole store. A call that finds none free does the work itself.
const (
	keysPerShare = 32
	maxShares    = 8
	maxHelpers   = 32
)

// Find opens only the files whose keys span the one wanted, where a seek would read
// a block in each level. To Pebble, a key's prefix is all of it.
func (i *iterator) Find(key []byte) bool { return i.err == nil && i.arrive(i.it.SeekPrefixGE(key)) }

// FindEach does not sort the keys. Asked for a later key of the same file, Pebble
// first tries stepping to it, which among large values reads blocks for nothing.
func (i *iterator) FindEach(keys [][]byte, found func(index int, value []byte)) {
	findShare := func(it *iterator, from, to int) {
		for index := from; index < to; index++ {
			if it.Find(keys[index]) {
				found(index, it.Value())
			}
		}
	}
	helpers := i.recruit(min(len(keys)/keysPerShare, maxShares) - 1)
	size := len(keys) / (len(helpers) + 1)
	var running sync.WaitGroup
	for n, helper := range helpers {
		running.Go(func() { findShare(helper, n*size, (n+1)*size) })
	}
	findShare(i, len(helpers)*size, len(keys))
	running.Wait()
	for _, helper := range helpers {
		i.err = cmp.Or(i.err, helper.Close())
		i.store.helpers.Release(1)
	}
}

// recruit returns up to so many iterators over the same rows.
func (i *iterator) recruit(wanted int) (helpers []*iterator) {
	for len(helpers) < wanted && i.err == nil && i.store.helpers.TryAcquire(1) {
		var helper *iterator
		helper, i.err = i.store.track(func() (*pebble.Iterator, error) { return i.it.Clone(pebble.CloneOptions{}) })
		if i.err != nil {
			i.store.helpers.Release(1)
			break
		}
		helpers = append(helpers, helper)
	}
	return helpers
}
