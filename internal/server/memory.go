package server

import (
	"math"
	"runtime/debug"
)

const (
	defaultCacheBytes = 256 << 20
	minCacheBytes     = 1 << 20
)

// memoryLimit returns the Go runtime's soft limit, or 0 if there is none. The
// limit belongs to the process, so the server reads it and never sets it.
func memoryLimit() int64 {
	limit := debug.SetMemoryLimit(-1) // A negative value changes nothing.
	if limit == math.MaxInt64 {
		return 0
	}
	return limit
}

// cacheBytes sizes the caches. Unless --cache-bytes was given, they take at
// most a quarter of the memory limit.
func cacheBytes(given, memoryLimit int64) int64 {
	switch {
	case given > 0:
		return given
	case memoryLimit > 0:
		return max(minCacheBytes, min(defaultCacheBytes, memoryLimit/4))
	default:
		return defaultCacheBytes
	}
}
