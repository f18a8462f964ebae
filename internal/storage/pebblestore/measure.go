package pebblestore

import (
	"github.com/cockroachdb/pebble/v2"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// listener hears of Pebble's work. Pebble calls it with its lock held.
func (s *Store) listener() *pebble.EventListener {
	return &pebble.EventListener{
		BackgroundError: s.health.backgroundError,
		DataCorruption:  s.health.corruption,
		FlushBegin:      func(pebble.FlushInfo) { s.flushingBytes.Store(s.unflushedBytes.Load()) },
		FlushEnd: func(info pebble.FlushInfo) {
			if !store.IsDiskFull(info.Err) {
				s.unflushedBytes.Add(-s.flushingBytes.Swap(0))
				s.progress.Raise()
				s.filesChanged.Raise()
				s.flushed.Raise()
			}
		},
		CompactionEnd:    func(pebble.CompactionInfo) { s.filesChanged.Raise() },
		TableDeleted:     func(pebble.TableDeleteInfo) { s.filesChanged.Raise() },
		TableStatsLoaded: func(pebble.TableStatsInfo) { s.statsLoaded.Raise() },
	}
}

// DiskBytes returns the space that the store's files took when they last changed.
// It never waits. Pebble's own answer would wait for a sync of its manifest.
func (s *Store) DiskBytes() int64 { return s.diskBytes.Load() }

func (s *Store) measure() {
	s.measuring.Lock()
	defer s.measuring.Unlock()
	m := s.db.Metrics()
	s.diskBytes.Store(int64(m.DiskSpaceUsage()))
	s.l0Sublevels.Store(m.Levels[0].Sublevels)
	s.progress.Raise()
}

func (s *Store) keepMeasuring() {
	for {
		select {
		case <-s.filesChanged:
			s.measure()
		case <-s.statsLoaded:
			// What was deleted before a restart is still worth reclaiming.
			garbage := s.db.Metrics().Table.Garbage
			s.addGarbage(int64(garbage.PointDeletionsBytesEstimate + garbage.RangeDeletionsBytesEstimate))
		case <-s.health.working.Done():
			return
		}
	}
}
