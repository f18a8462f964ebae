package soak

import (
	"cmp"
	"maps"
	"slices"

	"github.com/tenure-db/tenure/internal/tools/probe"
)

var (
	liveHeapTolerance = tolerance{bytes: 1 << 20, share: 0.02}
	// Without a forced collection, samples seldom land on the sawtooth's foot.
	heapTolerance = tolerance{bytes: 4 << 20, share: 0.3}
)

const (
	// A function leaks if it grows steadily by at least this many bytes, and
	// this many of the profiler's samples.
	functionBytes  = 512 << 10
	functionGrains = 16
	functionsShown = 4
)

// heapGauge prefers the exact live heap to the floor of the collector's sawtooth.
func heapGauge(samples []Sample) Gauge {
	if 2*len(points(samples, LiveHeap)) > len(samples) {
		return LiveHeap
	}
	return Heap
}

func (s stretch) judgeMemory(name string) Check {
	gauge := heapGauge(s.samples)
	w, refusal := s.windows(name, gauge)
	if refusal != nil {
		return *refusal
	}
	if gauge == Heap {
		c := s.judgeTrend(name, gauge, findTrend(w, heapTolerance))
		c.Detail += "; without pprof this is coarse and names no function"
		return c
	}
	if s.cached {
		w = levelBlockCache(w)
	}
	t := findTrend(w, liveHeapTolerance)
	functions := functionTrends(w)
	if leaked := steadyGrowth(functions); t.shape != rising && leaked > 0 {
		t.shape = rising
		t.to = t.from + leaked
	}
	c := s.judgeTrend(name, gauge, t)
	if c.Verdict != probe.OK {
		c.Grew = largestGrowth(functions, t.shape == rising)
	}
	return c
}

// blockAllocator makes the block cache and write buffers of a Tenure built without cgo.
const blockAllocator = "github.com/cockroachdb/pebble/v2/internal/manual.New"

// levelBlockCache counts the block cache at its peak throughout, up to the size
// that soak gave the caches. It empties whenever files are merged, so no warm-up
// keeps it full, and it can refill for longer than a run lasts.
func levelBlockCache(w [windows][]point) (levelled [windows][]point) {
	var peak float64
	for _, p := range slices.Concat(w[:]...) {
		peak = max(peak, min(p.heap.ByFunction[blockAllocator], cacheBytes))
	}
	for i, window := range w {
		for _, p := range window {
			if held := p.heap.ByFunction[blockAllocator]; held > 0 && held < peak {
				p.value += peak - held
				p.heap.ByFunction = maps.Clone(p.heap.ByFunction)
				p.heap.ByFunction[blockAllocator] = peak
			}
			levelled[i] = append(levelled[i], p)
		}
	}
	return levelled
}

// functionTrends follows each function's live bytes through the profiles.
func functionTrends(w [windows][]point) map[string]trend {
	trends := map[string]trend{}
	least := tolerance{bytes: max(functionBytes, functionGrains*w[0][0].heap.Grain)}
	// A function that is in neither of these has a floor of zero at both ends.
	for _, p := range []point{w[0][0], w[windows-1][0]} {
		for function := range p.heap.ByFunction {
			var own [windows][]point
			for i, window := range w {
				for _, p := range window {
					own[i] = append(own[i], point{value: p.heap.ByFunction[function]})
				}
			}
			trends[function] = findTrend(own, least)
		}
	}
	return trends
}

// steadyGrowth returns the bytes gained by functions that grew in every window,
// which shows a small leak beside large swings in the rest of the heap. It is
// zero if other functions gave up as much, as when a cache changes hands.
func steadyGrowth(functions map[string]trend) float64 {
	var steady, net float64
	for _, t := range functions {
		net += t.to - t.from
		if t.shape == rising {
			steady += t.to - t.from
		}
	}
	if net < steady/2 {
		return 0
	}
	return steady
}

// largestGrowth lists the functions whose floors rose most. For a leak, those
// that rose steadily are the suspects, if there are any.
func largestGrowth(functions map[string]trend, leak bool) []Growth {
	var all, steady []Growth
	for function, t := range functions {
		if t.to > t.from {
			all = append(all, Growth{function, t.to - t.from})
		}
		if t.shape == rising {
			steady = append(steady, Growth{function, t.to - t.from})
		}
	}
	if leak && len(steady) > 0 {
		all = steady
	}
	slices.SortFunc(all, func(a, b Growth) int {
		return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(a.Function, b.Function))
	})
	// Far below the largest, the sampling's noise takes over.
	n := 0
	for n < min(len(all), functionsShown) && all[n].Bytes >= all[0].Bytes/5 {
		n++
	}
	return all[:n]
}
