package pebblestore

import (
	"syscall"

	"github.com/cockroachdb/pebble/v2"
)

// formatVersion is pinned, so that a newer Pebble does not make files that an
// older Tenure cannot read. From this version on, a table's footer has a
// checksum like the rest of it.
const formatVersion = pebble.FormatTableFormatV6

const (
	minCacheBytes    = 4 << 20
	maxMemTableBytes = 16 << 20
	// The events of one flush fit one file.
	topFileBytes = maxMemTableBytes
	// A merge takes one file and up to ten that it overlaps in the next level.
	filesPerReserve = 16
	// neverStall is beyond the store's own limits, which are in awaitFlushes.
	neverStall = 10_000
)

func pebbleOptions(o Options, h *health, listener *pebble.EventListener, merges *scheduler) *pebble.Options {
	cacheBytes := max(o.CacheBytes, minCacheBytes)
	options := &pebble.Options{
		FS:                 disk{o.FS, h},
		ErrorIfNotExists:   o.MustExist,
		FormatMajorVersion: formatVersion,
		MaxOpenFiles:       maxOpenFiles(),
		DisableWAL:         true,
		// Pebble takes its write buffers out of the cache's size.
		CacheSize:                   cacheBytes,
		MemTableSize:                uint64(min(cacheBytes/4, maxMemTableBytes)),
		MemTableStopWritesThreshold: neverStall,
		// Most reads are served from memory, so fewer merges are worth a deeper
		// top level.
		L0CompactionThreshold: 16,
		L0StopWritesThreshold: neverStall,
		Logger:                h,
		EventListener:         listener,
	}
	options.Levels[0].BlockSize = 8 << 10
	// A block that is this many percent full takes no row that would overfill it. A
	// read of one large value then fetches no other.
	options.Levels[0].BlockSizeThreshold = 40
	for level := range options.TargetFileSizes {
		size := int64(topFileBytes) << max(level-1, 0)
		if o.ReserveBytes > 0 {
			size = min(size, o.ReserveBytes/filesPerReserve)
		}
		options.TargetFileSizes[level] = size
	}
	options.Experimental.CompactionScheduler = merges
	options.ApplyCompressionSettings(func() pebble.DBCompressionSettings { return pebble.DBCompressionFastest })
	options.Experimental.SpanPolicyFunc = separateEvents
	// Without a log, an ingested table that waited among the write buffers would
	// not be durable when Install returns.
	options.Experimental.DisableIngestAsFlushable = func() bool { return true }
	options.Experimental.ReadSamplingMultiplier = -1
	options.EnsureDefaults()
	return options
}

// maxOpenFiles is three quarters of the descriptors that the server keeps from its
// clients. That holds about 35 GB of tables open, and a read of one that is not
// costs several times as much.
func maxOpenFiles() int {
	files := syscall.Rlimit{Cur: 1024}
	_ = syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files) // Only a bad argument makes it fail.
	return int(min(files.Cur/2, 4096) * 3 / 4)
}

// scheduler lets Pebble run one merge at a time, and none until it has opened.
// An Open that fails waits neither for a merge, whose statistics would then panic
// on the released files, nor for the goroutine of Pebble's default scheduler.
type scheduler struct {
	*pebble.ConcurrencyLimitScheduler
	onlySlot pebble.CompactionGrantHandle
}

// newScheduler needs no periodic grants, which only serve a limit that changes.
func newScheduler() *scheduler {
	return &scheduler{ConcurrencyLimitScheduler: pebble.NewConcurrencyLimitSchedulerWithNoPeriodicGrantingForTest()}
}

// Register implements pebble.CompactionScheduler.
func (s *scheduler) Register(goroutinesPerCompaction int, db pebble.DBForCompaction) {
	s.ConcurrencyLimitScheduler.Register(goroutinesPerCompaction, db)
	_, s.onlySlot = s.TrySchedule()
}

func (s *scheduler) begin() { s.onlySlot.Done() }
