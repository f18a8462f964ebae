package pebblestore

import (
	"bytes"
	"context"
	"slices"
	"time"
)

// Pebble merges files only as writes push it to, so an idle store would keep
// deleted rows for ever. Once they make up a good part of it, the store rewrites
// itself. Waiting for that share bounds the cost by the bytes deleted.
const (
	minGarbageBytes = 4 << 20
	garbageShare    = 3 // One part in this many.
	// On a crowded disk, space is worth more than the work.
	crowdedMinGarbageBytes = 256 << 10
	crowdedGarbageShare    = 16
	// settleTime lets a run of deletions end before the rewrite starts.
	settleTime = time.Second
)

// endOfRows is past every row: a row's first byte is a letter.
var endOfRows = []byte{0xff}

// SetCrowded says whether the disk is running out of space. While it is, the
// store gives back the space of deleted rows much sooner.
func (s *Store) SetCrowded(crowded bool) {
	if s.crowded.Swap(crowded) != crowded {
		s.garbageAdded.Raise()
	}
}

func (s *Store) addGarbage(size int64) {
	s.garbageBytes.Add(size)
	s.garbageAdded.Raise()
}

// Reclaim rewrites the store without its deleted rows. Reads and writes go on
// meanwhile.
func (s *Store) Reclaim(ctx context.Context) error {
	if err := s.enter(); err != nil {
		return err
	}
	defer s.leave()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.health.working, cancel)()

	garbage := s.garbageBytes.Swap(0)
	err := s.health.judge(s.rewrite(ctx))
	if err != nil {
		s.garbageBytes.Add(garbage)
	}
	return err
}

// rewrite goes one part of the keys at a time. A merge frees its input only when
// it ends, so one merge of everything would need room for a second store.
func (s *Store) rewrite(ctx context.Context) error {
	if err := s.Flush(); err != nil {
		return err
	}
	ends, err := s.partEnds()
	if err != nil {
		return err
	}
	var from []byte
	for _, to := range ends {
		if err := s.db.Compact(ctx, from, to, true); err != nil {
			return err
		}
		from = append(slices.Clip(to), 0)
	}
	s.measure()
	return nil
}

// partEnds returns the last key of each part. A part is one file of the level
// that holds the most.
func (s *Store) partEnds() (ends [][]byte, err error) {
	levels, err := s.db.SSTables()
	if err != nil {
		return nil, err
	}
	var most uint64
	for _, tables := range levels {
		var size uint64
		var lastKeys [][]byte
		for _, table := range tables {
			size += table.Size
			// Pebble refuses a part whose first key is also its last.
			if bytes.Compare(table.Largest.UserKey, endOfRows) < 0 && !bytes.HasPrefix(table.Largest.UserKey, table.Smallest.UserKey) {
				lastKeys = append(lastKeys, table.Largest.UserKey)
			}
		}
		if size > most {
			most = size
			ends = lastKeys
		}
	}
	slices.SortFunc(ends, bytes.Compare)
	ends = slices.CompactFunc(ends, func(a, b []byte) bool { return bytes.HasPrefix(a, b) || bytes.HasPrefix(b, a) })
	return append(ends, endOfRows), nil
}

func (s *Store) isWorthReclaiming() bool {
	if s.crowded.Load() {
		return s.garbageBytes.Load() >= max(crowdedMinGarbageBytes, s.DiskBytes()/crowdedGarbageShare)
	}
	return s.garbageBytes.Load() >= max(minGarbageBytes, s.DiskBytes()/garbageShare)
}

func (s *Store) reclaimUnaided() {
	working := s.health.working
	for {
		select {
		case <-s.garbageAdded:
		case <-working.Done():
			return
		}
		select {
		case <-time.After(settleTime):
		case <-working.Done():
			return
		}
		if !s.isWorthReclaiming() {
			continue
		}
		if err := s.Reclaim(working); err != nil && working.Err() == nil {
			s.health.logger.Warn("could not reclaim disk space; will try again", "error", err)
			s.garbageAdded.Raise()
		}
	}
}
