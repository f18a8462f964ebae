package main

import (
	"log/slog"
	"math"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

const (
	// heapFloorBytes is the heap size below which the collector need not run.
	// Left alone it runs whenever the heap has doubled, which for a small store
	// under load is many times a second.
	heapFloorBytes = 64 << 20
	// headroomBytes is the garbage that a larger heap may gather between
	// collections, or half of what is live if that is more. Most of such a heap
	// is values and packed keys, which hold no pointers and cost little to mark.
	headroomBytes = 112 << 20
	// runtimeFloorBytes is Go's own floor at GOGC=100. It scales with GOGC.
	runtimeFloorBytes = 4 << 20
)

// tuneGC keeps the heap within a container's limit and fits the collector's target
// to the heap's size. GOMEMLIMIT turns off the first, and GOGC the second.
func tuneGC(log *slog.Logger) (stop func()) {
	if os.Getenv("GOMEMLIMIT") == "" {
		// The tenth left over is for what the Go runtime does not count.
		if container, err := memlimit.FromCgroup(); err == nil && container > 0 && container < math.MaxInt64 {
			limit := int64(container / 10 * 9)
			debug.SetMemoryLimit(limit)
			log.Info("memory is limited by the container", "soft-limit-bytes", limit)
		}
	}
	if os.Getenv("GOGC") != "" {
		return func() {}
	}
	done := make(chan struct{})
	var tuner sync.WaitGroup
	floor := min(heapFloorBytes, debug.SetMemoryLimit(-1)/4)
	tuner.Go(func() { steerCollector(uint64(floor), done) })
	return func() {
		close(done)
		tuner.Wait()
	}
}

// steerCollector sets the collector's percentage anew after each collection.
// Unlike a ballast, that leaves the heap's metrics and profiles true.
func steerCollector(floor uint64, done <-chan struct{}) {
	defer debug.SetGCPercent(100)
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/stack:bytes"}, {Name: "/gc/scan/globals:bytes"}}
	collected := make(chan struct{}, 1)
	current := 100
	for {
		runtime.AddCleanup(new([64]byte), func(c chan struct{}) { c <- struct{}{} }, collected)
		metrics.Read(samples)
		live := samples[0].Value.Uint64()
		roots := samples[1].Value.Uint64() + samples[2].Value.Uint64()
		if percent := gcPercent(floor, live, roots); percent != current {
			debug.SetGCPercent(percent)
			current = percent
		}
		select {
		case <-collected:
		case <-done:
			return
		}
	}
}

// gcPercent solves the runtime's target, live + (live+roots) × percent/100, for
// the floor or for the headroom. It moves in steps because each change stops the world.
func gcPercent(floor, live, roots uint64) int {
	const step, fineStep = 50, 10
	if live >= floor {
		percent := int(headroomBytes * 100 / max(live, 1))
		return min(max(50, (percent+fineStep/2)/fineStep*fineStep), 100)
	}
	percent := min((floor-live)*100/max(live+roots, 1), floor*100/runtimeFloorBytes)
	return max(100, int(percent)/step*step)
}
