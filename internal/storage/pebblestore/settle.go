package pebblestore

import (
	"bytes"
	"context"
	"slices"

	"github.com/cockroachdb/pebble/v2"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// Event rows hold nearly all the bytes and arrive in order, so a file of them that
// has just been flushed overlaps no other, and need never be rewritten. But when
// Pebble merges the key rows of the top level, it takes along all the files beside
// them. So the store first asks it to merge each such file alone, which only moves it.

// minSettledBytes leaves small files to be merged, or there would be too many.
const minSettledBytes = 2 << 20

// separateEvents gives event rows files of their own.
func separateEvents(start []byte) (policy pebble.SpanPolicy, end []byte, err error) {
	switch {
	case len(start) == 0 || start[0] < store.EventRows:
		end = []byte{store.EventRows}
	case start[0] == store.EventRows:
		end = []byte{store.EventRows + 1}
	}
	return policy, end, nil
}

func (s *Store) keepSettling() {
	working := s.health.working
	for {
		select {
		case <-s.flushed:
		case <-working.Done():
			return
		}
		if err := s.settleEvents(working); err != nil && working.Err() == nil {
			s.health.logger.Warn("could not move a file down; it will be merged instead", "error", err)
		}
	}
}

// settleEvents moves down the top level's large files of events that overlap no other.
func (s *Store) settleEvents(ctx context.Context) error {
	levels, err := s.db.SSTables(pebble.WithKeyRangeFilter([]byte{store.EventRows}, []byte{store.EventRows + 1}))
	if err != nil {
		return err
	}
	for _, table := range levels[0] {
		first := table.Smallest.UserKey
		last := table.Largest.UserKey
		if table.Size < minSettledBytes || bytes.Equal(first, last) || overlapsAnother(table, levels) {
			continue
		}
		if err := s.db.Compact(ctx, first, last, false); err != nil {
			return err
		}
	}
	return nil
}

func overlapsAnother(table pebble.SSTableInfo, levels [][]pebble.SSTableInfo) bool {
	overlaps := func(other pebble.SSTableInfo) bool {
		return other.FileNum != table.FileNum &&
			bytes.Compare(other.Smallest.UserKey, table.Largest.UserKey) <= 0 &&
			bytes.Compare(table.Smallest.UserKey, other.Largest.UserKey) <= 0
	}
	return slices.ContainsFunc(levels, func(level []pebble.SSTableInfo) bool { return slices.ContainsFunc(level, overlaps) })
}
