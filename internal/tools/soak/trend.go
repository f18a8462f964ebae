package soak

import (
	"math"
	"slices"

	"github.com/tenure-db/tenure/internal/tools/probe"
)

// A series is judged by dropping its first quarter as warm-up and cutting the
// rest into windows. The lowest value in each window is its floor: garbage and
// anything else that is freed in cycles never lifts a floor, a cache lifts the
// early ones, and only a leak lifts them all.
const (
	windows          = 4
	minWindowSamples = 4
	minJudgedSeconds = 12
	minJudgedOps     = 500
)

type point struct {
	seconds, ops, value float64
	heap                probe.Heap
}

// points extracts one quantity, from the samples that have it.
func points(samples []Sample, g Gauge) []point {
	var ps []point
	for _, s := range samples {
		if v, ok := s.Values[g]; ok {
			ps = append(ps, point{s.Seconds, float64(s.Ops), v, s.heap})
		}
	}
	return ps
}

// split returns the windows after warm-up, or false if the run is too short.
// Warm-up is measured in time, since thinning leaves samples unevenly spaced.
func split(ps []point) (w [windows][]point, ok bool) {
	if len(ps) == 0 {
		return w, false
	}
	last := ps[len(ps)-1]
	warm := ps[0].seconds + (last.seconds-ps[0].seconds)/4
	ps = ps[slices.IndexFunc(ps, func(p point) bool { return p.seconds >= warm }):]
	if len(ps) < windows*minWindowSamples || last.seconds-ps[0].seconds < minJudgedSeconds || last.ops-ps[0].ops < minJudgedOps {
		return w, false
	}
	for i := range w {
		w[i] = ps[i*len(ps)/windows : (i+1)*len(ps)/windows]
	}
	return w, true
}

type shape int

const (
	flat     shape = iota
	levelled       // grew, then stopped: a cache filled
	slowing        // still growing, ever less: a cache may be filling
	uneven         // grew by fits
	rising         // grew in every window
)

// trend describes how a series' floor moved from its first window to its last.
type trend struct {
	shape     shape
	from, to  float64
	tolerance float64 // growth up to this counts as flat
	ops       float64 // operations between the two windows
	seconds   float64
}

// tolerance is the least growth that counts: bytes, or a share of the floor.
type tolerance struct{ bytes, share float64 }

func findTrend(w [windows][]point, least tolerance) trend {
	var floors, jitter [windows]float64
	for i, window := range w {
		values := make([]float64, len(window))
		for j, p := range window {
			values[j] = p.value
		}
		slices.Sort(values)
		// How far the low samples stand above the lowest says how well the
		// samples have found the foot of a sawtooth.
		floors[i] = values[0]
		jitter[i] = values[len(values)/4] - values[0]
	}
	slices.Sort(jitter[:])
	first := w[0][0]
	last := w[windows-1][0]
	t := trend{
		from: floors[0], to: floors[windows-1],
		tolerance: max(least.bytes, least.share*floors[0], 2*jitter[windows/2]),
		ops:       math.Max(last.ops-first.ops, 1), seconds: last.seconds - first.seconds,
	}
	growth := t.to - t.from
	early := floors[1] - floors[0]
	middle := floors[2] - floors[1]
	late := floors[3] - floors[2]
	switch {
	case growth <= t.tolerance:
		t.shape = flat
	case middle+late <= t.tolerance/2:
		t.shape = levelled
	case early > middle && middle > late && late < early/2:
		t.shape = slowing
	case min(early, middle, late) >= growth/10:
		t.shape = rising
	default:
		t.shape = uneven
	}
	return t
}
