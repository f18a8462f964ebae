package soak

import (
	"errors"
	"math"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/tenure-db/tenure/internal/tools/load"
	"github.com/tenure-db/tenure/internal/tools/probe"
)

const mib = 1 << 20

// run makes a sample a second at 500 operations a second, with gauge g following f.
func run(length int, g Gauge, f func(t float64) float64) stretch {
	s := stretch{member: "m1", unit: "lease"}
	for i := range length {
		t := float64(i)
		s.samples = append(s.samples, Sample{Seconds: t, Ops: int64(i) * 500, Values: map[Gauge]float64{g: f(t)}})
	}
	return s
}

func (s stretch) with(g Gauge, f func(t float64) float64) stretch {
	for _, sample := range s.samples {
		sample.Values[g] = f(sample.Seconds)
	}
	return s
}

func (s stretch) asGuest() stretch {
	s.guest = true
	return s
}

func expect(t *testing.T, name string, got Check, want probe.Verdict, detail string) {
	t.Helper()
	if got.Verdict != want || !strings.Contains(got.Detail, detail) {
		t.Errorf("%s: got %s (%s), want %s (%s)", name, got.Verdict, got.Detail, want, detail)
	}
}

func constant(float64) float64    { return 20 * mib }
func leak(t float64) float64      { return 20*mib + 70*500*t }
func sawtooth(t float64) float64  { return math.Mod(t, 6) * 8 * mib }
func perSecond(t float64) float64 { return t }

func TestMemoryVerdictTellsALeakFromOtherGrowth(t *testing.T) {
	for _, c := range []struct {
		name   string
		heap   func(float64) float64
		want   probe.Verdict
		detail string
	}{
		{"constant", constant, probe.OK, "flat at 20.0 MiB"},
		{"shrinking", func(t float64) float64 { return 200*mib - t*mib }, probe.OK, "flat"},
		{"leak", leak, probe.Finding, "leaks 70 B a lease"},
		{"sawtooth", func(t float64) float64 { return constant(t) + sawtooth(t) }, probe.OK, "flat"},
		{"leak under a sawtooth", func(t float64) float64 { return constant(t) + t*mib + sawtooth(t) }, probe.Finding, "leaks"},
		{"cache full in warm-up", func(t float64) float64 { return min(t, 20) * mib }, probe.OK, "flat"},
		{"cache full later", func(t float64) float64 { return min(t, 50) * mib }, probe.OK, "levelled off"},
		{"cache filling", func(t float64) float64 { return 100 * mib * (1 - math.Exp(-t/40)) }, probe.Inconclusive, "ever more slowly"},
		{"one late step", func(t float64) float64 { return 20 * mib * (1 + math.Floor(t/90)) }, probe.Inconclusive, "not steadily"},
	} {
		expect(t, c.name, run(120, LiveHeap, c.heap).judgeMemory("memory"), c.want, c.detail)
	}
}

func TestNoiseIsNeverALeakAndDoesNotHideOne(t *testing.T) {
	for seed := range uint64(500) {
		random := rand.New(rand.NewPCG(seed, 0))
		garbage := run(40, Heap, func(float64) float64 { return 20 * mib * (1 + random.Float64()) })
		if c := garbage.judgeMemory("memory"); c.Verdict == probe.Finding {
			t.Errorf("seed %d: garbage %s", seed, c.Detail)
		}
		noisy := run(90, LiveHeap, func(t float64) float64 { return leak(t) + random.Float64()*300_000 })
		expect(t, "noisy leak", noisy.judgeMemory("memory"), probe.Finding, "leaks")
	}
}

func TestBlockCacheLeaksOnlyPastItsSize(t *testing.T) {
	for bytesPerSecond, want := range map[float64]probe.Verdict{cacheBytes / 200: probe.OK, cacheBytes / 20: probe.Finding} {
		held := func(t float64) float64 { return mib + t*bytesPerSecond }
		s := run(120, LiveHeap, func(t float64) float64 { return constant(t) + held(t) })
		for i, sample := range s.samples {
			s.samples[i].heap.ByFunction = map[string]float64{blockAllocator: held(sample.Seconds)}
		}
		expect(t, "a cache of unknown size", s.judgeMemory("memory"), probe.Finding, "leaks")
		s.cached = true
		expect(t, "a cache that soak sized", s.judgeMemory("memory"), want, "")
	}
}

func TestWhatCannotBeJudgedIsNotFine(t *testing.T) {
	expect(t, "short", run(10, LiveHeap, constant).judgeMemory("memory"), probe.Inconclusive, "too short")
	expect(t, "short leak", run(10, LiveHeap, leak).judgeMemory("memory"), probe.Inconclusive, "too short")
	expect(t, "no samples", stretch{}.judgeMemory("memory"), probe.Inconclusive, "too short")
	expect(t, "no metrics", run(120, Database, constant).judgeMemory("memory"), probe.NotMeasured, "does not expose")
	expect(t, "no CPU", run(120, Database, constant).judgeCPU(), probe.NotMeasured, "does not expose")
	expect(t, "restart", run(120, LiveHeap, constant).with(StartTime, perSecond).judgeMemory("memory"), probe.Inconclusive, "restarted")
	expect(t, "no pprof", run(600, Heap, leak).judgeMemory("memory"), probe.Finding, "without pprof")
	expect(t, "few leases", run(30, LiveHeap, constant).judgeLeaseMemory(), probe.Inconclusive, "30000 leases")
	expect(t, "enough leases", run(70, LiveHeap, constant).judgeLeaseMemory(), probe.OK, "flat")
	idle := run(120, LiveHeap, constant)
	for i := range idle.samples {
		idle.samples[i].Ops = 0
	}
	expect(t, "no load", idle.judgeMemory("memory"), probe.Inconclusive, "too short")
}

func TestGrowthOnAnotherClusterIsALeakOnlyWithNoInnocentCause(t *testing.T) {
	s := run(120, LiveHeap, leak).asGuest()
	expect(t, "uncompacted", s.judgeMemory("memory"), probe.Inconclusive, "never compacted")
	expect(t, "log kept", s.with(Turnovers, perSecond).judgeMemory("memory"), probe.Inconclusive, "raft log")
	s = s.with(LogIndex, func(t float64) float64 { return t * 10_000 })
	expect(t, "no excuse", s.judgeMemory("memory"), probe.Finding, "leaks")
	expect(t, "more data", s.with(InUse, leak).judgeMemory("memory"), probe.Inconclusive, "data grew")
}

func TestALeakNamesTheFunctionsThatGrewNotTheLargest(t *testing.T) {
	s := run(120, LiveHeap, leak)
	for i := range s.samples {
		at := s.samples[i].Seconds
		s.samples[i].heap.ByFunction = map[string]float64{"cache.Fill": 500 * mib, "lease.Grant": 25_000 * at, "lease.Push": 10_000 * at, "noise": 10 * at}
	}
	c := s.judgeMemory("memory")
	if len(c.Grew) != 2 || c.Grew[0].Function != "lease.Grant" || c.Grew[1].Function != "lease.Push" || c.Subject() != "memory of m1 (follower)" {
		t.Errorf("%s grew in %v", c.Subject(), c.Grew)
	}
}

func TestProfilesShowALeakThatOtherMemoryDrownsOut(t *testing.T) {
	judge := func(other func(float64) float64) Check {
		s := run(120, LiveHeap, func(t float64) float64 { return 200*mib + leak(t) + other(t) })
		for i := range s.samples {
			at := s.samples[i].Seconds
			s.samples[i].heap = probe.Heap{Grain: 32 << 10, ByFunction: map[string]float64{"lease.Grant": leak(at), "other": other(at)}}
		}
		return s.judgeMemory("memory")
	}
	c := judge(sawtooth)
	if expect(t, "under a sawtooth", c, probe.Finding, "leaks 70 B a lease"); len(c.Grew) != 1 || c.Grew[0].Function != "lease.Grant" {
		t.Errorf("grew in %v", c.Grew)
	}
	faint := run(120, LiveHeap, constant)
	for i := range faint.samples {
		faint.samples[i].heap = probe.Heap{Grain: 32 << 10, ByFunction: map[string]float64{"store.Put": float64(i) * 5000}}
	}
	expect(t, "within the profiler's noise", faint.judgeMemory("memory"), probe.OK, "flat")
	expect(t, "a cache changing hands", judge(func(t float64) float64 { return 50*mib - leak(t) }), probe.OK, "flat")
}

func TestCPUDriftNeedsASteadyRise(t *testing.T) {
	expect(t, "steady", run(120, CPU, func(t float64) float64 { return t / 4 }).judgeCPU(), probe.OK, "500µs a lease")
	expect(t, "climbing", run(120, CPU, func(t float64) float64 { return t * t / 400 }).judgeCPU(), probe.Finding, "drifts upward")
	spike := func(t float64) float64 { return t/4 - min(max(t-75, 0), 20)/8 + max(t-110, 0) }
	expect(t, "spike", run(120, CPU, spike).judgeCPU(), probe.Inconclusive, "no clear drift")
}

func TestStorageDriftIsGrowthThatIsNotGivenBack(t *testing.T) {
	cycling := func(t float64) float64 { return 100*mib + 4*sawtooth(t) }
	swelling := func(t float64) float64 { return cycling(t) + 5*mib*t }
	for _, c := range run(120, Database, cycling).with(Disk, cycling).judgeStorage() {
		expect(t, c.Name, c, probe.OK, "flat")
	}
	for _, c := range run(120, Database, swelling).with(Disk, swelling).judgeStorage() {
		expect(t, c.Name, c, probe.Finding, "leaks")
	}
}

func TestFailedRequestsAreAFinding(t *testing.T) {
	var n tally
	n.count(errors.New("permission denied"))
	expect(t, "all refused", judgeRequests(0, n.failures()), probe.NotMeasured, "permission denied")
	n.count(errors.New("grant: etcdserver: request timed out"))
	expect(t, "timeout", judgeRequests(100, n.failures()), probe.Finding, "2 failed, 1 of them by timeout")
	expect(t, "clean", judgeRequests(100, failures{}), probe.OK, "none failed")

	expect(t, "snapshots failed", judgeSnapshots(9, n.failures()), probe.Finding, "2 failed")
	expect(t, "few snapshots", judgeSnapshots(1, failures{}), probe.Inconclusive, "only 1")
	expect(t, "snapshots", judgeSnapshots(9, failures{}), probe.OK, "9 saved")
}

func TestLeftoverLeasesAreAFinding(t *testing.T) {
	expect(t, "none", judgeLeftovers(leftovers{}), probe.OK, "no member lists one")
	expect(t, "listed", judgeLeftovers(leftovers{listed: 3}), probe.Finding, "3 still listed")
	expect(t, "ghost", judgeLeftovers(leftovers{listed: 3, ghosts: []int64{255}}), probe.Finding, "00000000000000ff")
	expect(t, "orphan key", judgeLeftovers(leftovers{keys: 1}), probe.Finding, "outlived")
}

func TestExpiryVerdictFollowsEachKeysDeadline(t *testing.T) {
	due := time.Now()
	// Keys 0 to 99 are due within 100 ms of due, and go at the offset given.
	judge := func(goes func(d *load.Deadlines, key string, i int) (time.Duration, bool)) Check {
		var d load.Deadlines
		for i := range 100 {
			key := string(rune(i))
			d.Expect(key, due, due.Add(100*time.Millisecond))
			if offset, ok := goes(&d, key, i); ok {
				d.Saw(key, due.Add(offset))
				d.Saw(key, due.Add(time.Hour)) // a paused member's watcher
			}
		}
		sum := expiries{limit: 250 * time.Millisecond}
		sum.settle(d.Take(), true)
		return sum.judge("at rest")
	}
	first := func(n int, offset time.Duration) Check {
		return judge(func(_ *load.Deadlines, _ string, i int) (time.Duration, bool) {
			if i < n {
				return offset, true
			}
			return 0, true
		})
	}
	expect(t, "on time", first(100, 110*time.Millisecond), probe.OK, "10ms at worst")
	expect(t, "one hiccup", first(5, time.Second), probe.OK, "900ms at worst")
	expect(t, "late", first(6, time.Second), probe.Finding, "6 of 100 keys went over 250ms late")
	expect(t, "early", first(1, -time.Second), probe.Finding, "1 of 100 keys went early, by up to 1s")
	expect(t, "stuck", judge(func(_ *load.Deadlines, _ string, i int) (time.Duration, bool) { return 0, i > 0 }), probe.Finding, "1 of 100 keys were still there")
	expect(t, "renewal ignored", judge(func(d *load.Deadlines, key string, _ int) (time.Duration, bool) {
		d.Extend(key, due.Add(time.Second), due.Add(time.Second))
		return 0, true
	}), probe.Finding, "early")
	expect(t, "renewal unanswered", judge(func(d *load.Deadlines, key string, i int) (time.Duration, bool) {
		d.Extend(key, time.Time{}, due.Add(time.Second))
		return time.Duration(i%2) * time.Second, true
	}), probe.OK, "none early")
	expect(t, "no keys", new(expiries).judge("at rest"), probe.Inconclusive, "only 0")
}

func TestTracingIsMeasuredOnlyIfSpansArrive(t *testing.T) {
	expect(t, "none", judgeExports(0), probe.NotMeasured, "no span")
	expect(t, "some", judgeExports(3), probe.OK, "3 batches")
	flags, err := tracingFlags("  --experimental-distributed-tracing-sampling-rate '0'", "addr")
	if err != nil || flags[0] != "--experimental-enable-distributed-tracing" {
		t.Errorf("for etcd 3.5, tracingFlags() = %v, %v", flags, err)
	}
	if _, err := tracingFlags("  --name 'default'", "addr"); err == nil {
		t.Error("a server without tracing was given tracing flags")
	}
}
