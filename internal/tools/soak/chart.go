package soak

import (
	"fmt"
	"math"
	"strings"

	"github.com/tenure-db/tenure/internal/tools/probe"
)

// The plot's edges inside the chart's 360 by 200 view box.
const (
	plotLeft, plotRight = 58.0, 344.0
	plotTop, plotBottom = 10.0, 178.0
)

// chart is one quantity over time, laid out for the page's SVG.
type chart struct {
	Title          string
	Lines          []line // empty if nothing was measured
	XTicks, YTicks []tick
	Phases         []tick
}

type line struct {
	Member int
	Path   string
}

type tick struct {
	At    float64
	Label string
}

// axis says how a quantity is labelled.
type axis struct {
	base   float64 // the ratio between its units
	format func(float64) string
	// span, if set, lets the axis start above zero, and is the least it covers.
	span float64
}

var (
	byteAxis    = axis{base: 1024, format: func(v float64) string { return strings.Replace(probe.Bytes(v), ".0 ", " ", 1) }}
	growthAxis  = axis{base: 1024, format: byteAxis.format, span: 4 << 20}
	percentAxis = axis{base: 1000, format: func(v float64) string { return fmt.Sprintf("%.4g%%", v) }}
	secondAxis  = axis{base: 1000, format: func(v float64) string {
		if v > 0 && v < 1 {
			return fmt.Sprintf("%.3g ms", v*1000)
		}
		return fmt.Sprintf("%.3g s", v)
	}}
)

// charts lays out the result's memory, CPU, disk and, if it was measured, lateness.
func (r *Result) charts() []chart {
	var all []Sample
	for _, m := range r.Members {
		all = append(all, m.Samples...)
	}
	if len(all) == 0 {
		return nil
	}
	of := func(g Gauge) func([]Sample) []point { return func(s []Sample) []point { return points(s, g) } }
	heap := r.chart("Heap, with garbage", byteAxis, of(Heap))
	if heapGauge(all) == LiveHeap {
		heap = r.chart("Live heap", growthAxis, of(LiveHeap))
	}
	disk := r.chart("Data directory", byteAxis, of(Disk))
	if len(disk.Lines) == 0 {
		disk = r.chart("Database size", byteAxis, of(Database))
	}
	lead := r.chart("Lateness of expiry", secondAxis, of(Lateness))
	charts := []chart{lead, heap}
	if len(lead.Lines) == 0 {
		charts = []chart{heap, r.chart("Resident memory", byteAxis, of(Resident))}
	}
	return append(charts, r.chart("CPU, of one core", percentAxis, cpuPercent), disk)
}

func cpuPercent(samples []Sample) []point {
	var rates []point
	ps := points(samples, CPU)
	for i := 1; i < len(ps); i++ {
		if used := ps[i].value - ps[i-1].value; used >= 0 { // a restart resets the counter
			rates = append(rates, point{seconds: ps[i].seconds, value: 100 * used / (ps[i].seconds - ps[i-1].seconds)})
		}
	}
	return rates
}

func (r *Result) chart(title string, a axis, extract func([]Sample) []point) chart {
	c := chart{Title: title}
	low := math.Inf(1)
	top := 0.001
	end := max(r.Seconds, 1)
	series := make([][]point, len(r.Members))
	for i, m := range r.Members {
		series[i] = extract(m.Samples)
		for _, p := range series[i] {
			low = min(low, p.value)
			top = max(top, p.value)
		}
	}
	bottom, step, steps := a.scale(low, top)
	x := func(s float64) float64 { return math.Round(10*(plotLeft+(plotRight-plotLeft)*s/end)) / 10 }
	y := func(v float64) float64 {
		return math.Round(10*(plotBottom-(plotBottom-plotTop)*(v-bottom)/(steps*step))) / 10
	}

	for i := range int(steps) + 1 {
		v := bottom + float64(i)*step
		c.YTicks = append(c.YTicks, tick{y(v), a.format(v)})
	}
	unit, suffix := timeUnit(end)
	for t := 0.0; t*unit <= end; t += max(roundStep(end/unit/5, 1000), 1) {
		c.XTicks = append(c.XTicks, tick{x(t * unit), fmt.Sprintf("%.0f %s", t, suffix)})
	}
	for _, p := range r.Phases {
		c.Phases = append(c.Phases, tick{x(p.Seconds), p.Name})
	}
	for i, ps := range series {
		var path strings.Builder
		for j, p := range ps {
			// Lift the pen over a gap, which is an outage or a pause between phases.
			pen := "L"
			if j == 0 || p.seconds-ps[j-1].seconds > max(end/25, 4*typicalGap(ps)) {
				pen = "M"
			}
			fmt.Fprintf(&path, "%s%v %vh0", pen, x(p.seconds), y(p.value))
		}
		if len(ps) > 0 {
			c.Lines = append(c.Lines, line{i, path.String()})
		}
	}
	return c
}

// scale chooses round ticks that cover the values from low to top.
func (a axis) scale(low, top float64) (bottom, step, steps float64) {
	if a.span == 0 || low > top {
		low = 0
	}
	top = max(top, low+a.span)
	// Ticks any closer than a fiftieth of their value would share a label.
	step = roundStep(max((top-low)/4, top/50), a.base)
	bottom = math.Floor(low/step) * step
	return bottom, step, math.Ceil((top - bottom) / step)
}

func typicalGap(ps []point) float64 {
	return (ps[len(ps)-1].seconds - ps[0].seconds) / float64(len(ps))
}

// roundStep returns the least step of 1, 2 or 5 times a power of ten, in whole
// units of the axis, that is at least the given one.
func roundStep(least, base float64) float64 {
	unit := math.Pow(base, math.Floor(math.Log(least)/math.Log(base)))
	for _, n := range []float64{1, 2, 5, 10, 20, 50, 100, 200, 500} {
		if n*unit >= least {
			return n * unit
		}
	}
	return base * unit
}

func timeUnit(span float64) (seconds float64, suffix string) {
	switch {
	case span > 3*3600:
		return 3600, "h"
	case span > 5*60:
		return 60, "min"
	default:
		return 1, "s"
	}
}
