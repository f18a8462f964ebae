package soak

import (
	"fmt"
	"slices"
	"time"

	"github.com/tenure-db/tenure/internal/tools/probe"
)

var (
	databaseTolerance = tolerance{bytes: 16 << 20, share: 0.2}
	// Logs are allocated and freed in files of up to 64 MiB.
	diskTolerance = tolerance{bytes: 128 << 20, share: 0.2}
)

const (
	cpuFlat  = 1.25
	cpuDrift = 1.5
	// cpuTick is the resolution of a process's CPU time.
	cpuTick = 0.01

	// etcd before 3.6 keeps up to this many log entries in memory by default.
	logCycle = 100_000

	tooShort = "the run was too short to judge; give it a longer --duration"
)

// stretch is a part of one member's samples, to be judged.
type stretch struct {
	member  string
	samples []Sample
	unit    string
	// guest is set on a cluster that soak did not start, where it controls
	// neither compaction nor the other clients.
	guest bool
	// cached is set if soak has sized the member's caches.
	cached bool
}

func (s stretch) check(name string, v probe.Verdict, format string, args ...any) Check {
	return Check{Name: name, Member: s.member, Role: role(s.samples), Verdict: v, Detail: fmt.Sprintf(format, args...)}
}

func role(samples []Sample) string {
	led := slices.ContainsFunc(samples, func(s Sample) bool { return s.Leader })
	followed := slices.ContainsFunc(samples, func(s Sample) bool { return !s.Leader })
	switch {
	case led && followed:
		return "leader at times"
	case led:
		return "leader"
	case followed:
		return "follower"
	default:
		return "silent"
	}
}

// change returns how far a quantity moved over the stretch.
func (s stretch) change(g Gauge) float64 {
	ps := points(s.samples, g)
	if len(ps) == 0 {
		return 0
	}
	return ps[len(ps)-1].value - ps[0].value
}

// windows cuts up a quantity, or returns the check that says why it cannot.
func (s stretch) windows(name string, g Gauge) (w [windows][]point, refusal *Check) {
	ps := points(s.samples, g)
	w, ok := split(ps)
	var c Check
	switch {
	case len(ps) == 0 && len(s.samples) > 0:
		c = s.check(name, probe.NotMeasured, "the member does not expose it; see --metrics-urls")
	case s.change(StartTime) > 1:
		c = s.check(name, probe.Inconclusive, "the member restarted during the run")
	case !ok:
		c = s.check(name, probe.Inconclusive, tooShort)
	default:
		return w, nil
	}
	return w, &c
}

func (s stretch) judgeStorage() []Check {
	judge := func(name string, g Gauge, least tolerance) Check {
		w, refusal := s.windows(name, g)
		if refusal != nil {
			return *refusal
		}
		return s.judgeTrend(name, g, findTrend(w, least))
	}
	checks := []Check{judge("database size", Database, databaseTolerance)}
	if !s.guest {
		checks = append(checks, judge("disk", Disk, diskTolerance))
	}
	return checks
}

func (s stretch) judgeTrend(name string, g Gauge, t trend) Check {
	growth := t.to - t.from
	span := fmt.Sprintf("from %s to %s", probe.Bytes(t.from), probe.Bytes(t.to))
	switch t.shape {
	case flat:
		return s.check(name, probe.OK, "flat at %s: any growth is under %s a %s",
			probe.Bytes(t.to), probe.Bytes(max(t.tolerance/t.ops, 1)), s.unit)
	case levelled:
		return s.check(name, probe.OK, "grew %s and levelled off, as a cache does", span)
	case slowing:
		return s.check(name, probe.Inconclusive, "grew %s ever more slowly, as a filling cache does; run longer", span)
	case uneven:
		return s.check(name, probe.Inconclusive, "grew %s, but not steadily; run longer", span)
	}
	rate := fmt.Sprintf("%s a %s (%s an hour), %s", probe.Bytes(growth/t.ops), s.unit, probe.Bytes(growth/t.seconds*3600), span)
	if excuse := s.excuse(g, growth); excuse != "" {
		return s.check(name, probe.Inconclusive, "grew %s, but %s", rate, excuse)
	}
	return s.check(name, probe.Finding, "leaks %s", rate)
}

// excuse names an innocent cause of steady growth that the run cannot rule out.
func (s stretch) excuse(g Gauge, growth float64) string {
	switch {
	case !s.guest:
		return ""
	case s.change(Turnovers) < windows:
		return "history was seldom or never compacted during the run, and grows until it is"
	case s.change(InUse) > growth/2:
		return "the stored data grew too"
	case (g == LiveHeap || g == Heap) && s.change(LogIndex) < windows*logCycle:
		return "the raft log may not have been truncated often enough to tell; run longer"
	}
	return ""
}

func (s stretch) judgeCPU() Check {
	const name = "CPU"
	w, refusal := s.windows(name, CPU)
	if refusal != nil {
		return *refusal
	}
	var cost [windows]float64
	var grain float64 // the least difference in cost that the clock can show
	for i, window := range w {
		first := window[0]
		last := window[len(window)-1]
		ops := last.ops - first.ops
		if ops == 0 {
			return s.check(name, probe.Inconclusive, "the load stalled during the run")
		}
		cost[i] = (last.value - first.value) / ops
		grain = max(grain, 2*cpuTick/ops)
	}
	micros := func(v float64) time.Duration { return time.Duration(v * float64(time.Second)).Round(time.Microsecond) }
	span := fmt.Sprintf("%v a %s at first, %v at the end", micros(cost[0]), s.unit, micros(cost[windows-1]))
	switch end := cost[windows-1] - grain; {
	case end <= cpuFlat*max(cost[0], cost[1]):
		return s.check(name, probe.OK, "flat: %s", span)
	case end < cpuDrift*cost[0] || !slices.IsSorted(cost[:]):
		return s.check(name, probe.Inconclusive, "%s, but no clear drift; run longer, on a quiet machine", span)
	case s.excuse(CPU, s.change(Database)) != "":
		return s.check(name, probe.Inconclusive, "%s, but the database grew or other clients were busy", span)
	default:
		return s.check(name, probe.Finding, "drifts upward: %s", span)
	}
}

// failures counts the requests that did not succeed.
type failures struct {
	failed, timeouts int64
	first            error
}

func judgeRequests(succeeded int64, f failures) Check {
	c := Check{Name: "requests"}
	switch {
	case f.failed > 0 && succeeded == 0:
		c.Verdict = probe.NotMeasured
		c.Detail = fmt.Sprintf("none succeeded: %v", f.first)
	case f.failed > 0:
		c.Verdict = probe.Finding
		c.Detail = fmt.Sprintf("%d failed, %d of them by timeout; the first: %v", f.failed, f.timeouts, f.first)
	case succeeded == 0:
		c.Verdict = probe.Inconclusive
		c.Detail = tooShort
	default:
		c.Verdict = probe.OK
		c.Detail = "none failed or timed out"
	}
	return c
}

// leftovers is what remained of a run's leases well after the last was due.
type leftovers struct {
	waited time.Duration
	listed int
	// ghosts were still listed after revoke said that it did not know them.
	ghosts []int64
	keys   int64
}

func judgeLeftovers(l leftovers) Check {
	c := Check{Name: "leases left", Verdict: probe.Finding}
	waited := l.waited.Round(time.Second)
	switch {
	case len(l.ghosts) > 0:
		c.Detail = fmt.Sprintf("%d still listed %v after the load, and revoke does not know %d of those tried, such as %016x", l.listed, waited, len(l.ghosts), l.ghosts[0])
	case l.listed > 0:
		c.Detail = fmt.Sprintf("%d still listed %v after the load", l.listed, waited)
	case l.keys > 0:
		c.Detail = fmt.Sprintf("none is listed, but %d keys outlived their leases", l.keys)
	default:
		c.Verdict = probe.OK
		c.Detail = fmt.Sprintf("no member lists one %v after the load, and no key remains", waited)
	}
	return c
}
