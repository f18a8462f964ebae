package main

import (
	"fmt"
	"log/slog"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func runtimeMetric(name string) uint64 {
	sample := []metrics.Sample{{Name: name}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}

func awaitHeapGoal(t *testing.T, low, high uint64) {
	t.Helper()
	testbed.Eventually(t, "the collector's target to settle", func() error {
		runtime.GC()
		if goal := runtimeMetric("/gc/heap/goal:bytes"); goal < low || goal > high {
			return fmt.Errorf("it is %d, want %d to %d", goal, low, high)
		}
		return nil
	})
}

func TestHeapTargetHasAFloorThatALargeHeapOutgrows(t *testing.T) {
	t.Setenv("GOGC", "")
	t.Setenv("GOMEMLIMIT", "off")
	defer tuneGC(slog.New(slog.DiscardHandler))()
	awaitHeapGoal(t, heapFloorBytes*3/4, heapFloorBytes*5/4)
	large := make([]byte, 2*heapFloorBytes)
	awaitHeapGoal(t, heapFloorBytes*7/2, 9*heapFloorBytes/2)
	larger := make([]byte, 6*heapFloorBytes)
	awaitHeapGoal(t, 12*heapFloorBytes, 14*heapFloorBytes) // Half as much again as is live.
	runtime.KeepAlive(large)
	runtime.KeepAlive(larger)
	awaitHeapGoal(t, heapFloorBytes*3/4, heapFloorBytes*5/4)
}

func TestMemoryLimitLowersTheFloor(t *testing.T) {
	t.Setenv("GOGC", "")
	t.Setenv("GOMEMLIMIT", "128MiB")
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(128 << 20))
	defer tuneGC(slog.New(slog.DiscardHandler))()
	awaitHeapGoal(t, 24<<20, 40<<20)
}
