package pebblestore

import (
	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/sstable"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// formatVersion is pinned, so that a newer Pebble does not make files that an
// older Tenure cannot read. From this version on, a table's footer has a
// checksum like the rest of it.
const formatVersion = pebble.FormatTableFormatV6

const (
	minCacheBytes    = 4 << 20
	maxMemTableBytes = 16 << 20
)

func pebbleOptions(o Options, h *health) *pebble.Options {
	cacheBytes := max(o.CacheBytes, minCacheBytes)
	options := &pebble.Options{
		FS:                 tableFS{o.FS},
		FormatMajorVersion: formatVersion,
		DisableWAL:         true,
		// Pebble takes its write buffers out of the cache's size.
		CacheSize:                   cacheBytes,
		MemTableSize:                uint64(min(cacheBytes/4, maxMemTableBytes)),
		MemTableStopWritesThreshold: 4,
		// Most reads are served from memory, so fewer merges are worth a deeper
		// top level. A stall would hold up lease expiry, so it is a last resort.
		L0CompactionThreshold: 8,
		L0StopWritesThreshold: 200,
		Logger:                h,
		EventListener:         &pebble.EventListener{BackgroundError: h.backgroundError, DataCorruption: h.corruption},
	}
	options.Levels[0].BlockSize = 8 << 10
	options.TargetFileSizes[0] = 8 << 20
	options.ApplyCompressionSettings(func() pebble.DBCompressionSettings { return pebble.DBCompressionFastest })
	// What a flush writes is soon merged, and compressed then.
	options.Levels[0].Compression = func() *sstable.CompressionProfile { return sstable.NoCompression }
	options.Experimental.SpanPolicyFunc = separateEvents
	// Without a log, an ingested table that waited among the write buffers would
	// not be durable when Install returns.
	options.Experimental.DisableIngestAsFlushable = func() bool { return true }
	options.Experimental.ReadSamplingMultiplier = -1
	options.EnsureDefaults()
	return options
}

// separateEvents gives event rows files of their own. They hold nearly all the
// bytes and arrive in order, so after their first merge such files overlap
// nothing, and move down the levels without being rewritten.
func separateEvents(start []byte) (policy pebble.SpanPolicy, end []byte, err error) {
	switch {
	case len(start) == 0 || start[0] < store.EventRows:
		end = []byte{store.EventRows}
	case start[0] == store.EventRows:
		end = []byte{store.EventRows + 1}
	}
	return policy, end, nil
}
