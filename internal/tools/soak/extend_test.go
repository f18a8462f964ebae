package soak

import (
	"io"
	"testing"
	"time"

	"github.com/tenure-db/tenure/internal/tools/probe"
)

func TestDefaultRunGoesOnUntilItCanTell(t *testing.T) {
	// A buffer pool grows once, late in the first 30 s.
	pool := func(t float64) float64 {
		if t < 22 {
			return 20 * mib
		}
		return 21.5 * mib
	}
	// This rises ever more slowly, however long it is watched.
	endless := func(t float64) float64 { return 400*mib - 2000*mib/(5+t) }
	for _, c := range []struct {
		name    string
		options Options
		heap    func(float64) float64
		want    probe.Verdict
		lengths int
	}{
		{"flat", Options{}, constant, probe.OK, 1},
		{"leak", Options{}, func(t float64) float64 { return leak(10 * t) }, probe.Finding, 1},
		{"pool", Options{}, pool, probe.OK, 2},
		{"never clear", Options{}, endless, probe.Inconclusive, maxLengths},
		{"given duration", Options{Duration: time.Minute}, pool, probe.Inconclusive, 1},
		{"given count", Options{Count: 1000}, pool, probe.Inconclusive, 1},
		{"existing cluster", Options{Targets: []probe.Target{{}}}, pool, probe.Inconclusive, 1},
	} {
		c.options.Progress = io.Discard
		lengths := 0
		checks := newRig(scenarios[0], c.options).untilConclusive(t.Context(), func() { lengths++ }, func() []Check {
			return []Check{run(30*lengths, LiveHeap, c.heap).judgeMemory("memory")}
		})
		if worst(checks) != c.want || lengths != c.lengths {
			t.Errorf("%s: %+v after %d lengths, want %s after %d", c.name, checks, lengths, c.want, c.lengths)
		}
	}
}
