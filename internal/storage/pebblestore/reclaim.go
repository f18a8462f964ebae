package pebblestore

import (
	"context"
	"time"
)

// Pebble merges files only as writes push it to, so an idle store would keep
// deleted rows for ever. Once they make up a good part of it, the store rewrites
// itself. Waiting for that share bounds the cost by the bytes deleted.
const (
	minGarbageBytes = 4 << 20
	garbageShare    = 3 // one part in
	// settleTime lets a run of deletions end before the rewrite starts.
	settleTime = time.Second
)

// endOfRows is past every row: a row's first byte is a letter.
var endOfRows = []byte{0xff}

// Reclaim rewrites the store without its deleted rows. Reads and writes go on
// meanwhile.
func (s *Store) Reclaim(ctx context.Context) error {
	if err := s.enter(); err != nil {
		return err
	}
	defer s.leave()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.closing, cancel)()

	garbage := s.garbageBytes.Swap(0)
	err := s.Flush()
	if err == nil {
		err = s.health.guard(func() error { return s.db.Compact(ctx, nil, endOfRows, true) })
	}
	if err != nil {
		s.garbageBytes.Add(garbage)
	}
	return err
}

func (s *Store) reclaimUnaided() {
	for {
		select {
		case <-s.garbageAdded:
		case <-s.closing.Done():
			return
		}
		select {
		case <-time.After(settleTime):
		case <-s.closing.Done():
			return
		}
		if s.garbageBytes.Load() < max(minGarbageBytes, s.DiskBytes()/garbageShare) {
			continue
		}
		if err := s.Reclaim(s.closing); err != nil && s.closing.Err() == nil && s.health.err() == nil {
			s.health.logger.Warn("could not reclaim disk space; will try again", "error", err)
			signal(s.garbageAdded)
		}
	}
}
