package pebblestore

import (
	"bytes"
	"fmt"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
)

func TestEventsLeaveTheTopLevelWithoutBeingRewritten(t *testing.T) {
	t.Parallel()
	s := open(t, Options{FS: vfs.NewMem(), CacheBytes: 64 << 20})
	const flushes = 3
	value := noise(minSettledBytes / 2)
	for i := range flushes {
		b := s.NewBatch()
		b.Set(bigKey(2*i), value)
		b.Set(bigKey(2*i+1), value)
		b.Set(fmt.Appendf(nil, "k%d", i), nil)
		must(t, b.Commit())
		must(t, s.Flush())
	}
	eventually(t, "each file of events has moved", func() bool { return s.db.Metrics().Levels[6].TablesMoved == flushes })
	if merged := s.db.Metrics().Levels[6].TableBytesCompacted; merged != 0 {
		t.Errorf("%d bytes were written again", merged)
	}
	for i := range 2 * flushes {
		if got, err := s.Get(bigKey(i)); !bytes.Equal(got, value) {
			t.Errorf("row %d has %d bytes, %v", i, len(got), err)
		}
	}
}
