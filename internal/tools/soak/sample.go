package soak

import (
	"context"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/tenure-db/tenure/internal/tools/load"
	"github.com/tenure-db/tenure/internal/tools/probe"
)

// Gauge names a quantity in a Sample.
type Gauge string

// The quantities sampled from each member.
const (
	// LiveHeap is the Go heap straight after a collection, from pprof.
	LiveHeap Gauge = "live_heap_bytes"
	// Heap is the Go heap with its garbage, from /metrics.
	Heap     Gauge = "heap_bytes"
	Resident Gauge = "resident_bytes"
	CPU      Gauge = "cpu_seconds"
	// Database and InUse are the sizes in the member's status.
	Database Gauge = "db_bytes"
	InUse    Gauge = "db_in_use_bytes"
	// Disk is the size of the data directory, known only for a local cluster.
	Disk Gauge = "disk_bytes"
	// Lateness is the latest expiry that the member reported since the last sample.
	Lateness  Gauge = "lateness_seconds"
	LogIndex  Gauge = "log_index"
	StartTime Gauge = "start_time_seconds"
	// Turnovers counts the times that all history then existing was later compacted.
	Turnovers Gauge = "history_turnovers"
)

// Series is one member's samples, oldest first.
type Series struct {
	Name    string   `json:"name"`
	Samples []Sample `json:"samples"`
}

// Sample is one look at a member. What could not be measured is absent from Values.
type Sample struct {
	Seconds float64           `json:"seconds"`
	Ops     int64             `json:"ops"`
	Leader  bool              `json:"leader"`
	Values  map[Gauge]float64 `json:"values"`

	heap probe.Heap
}

const (
	// maxSamples bounds a series. On reaching it every other sample is
	// dropped and the interval doubles.
	maxSamples  = 400
	minInterval = 500 * time.Millisecond
	maxInterval = 30 * time.Second
)

// record samples every member until the returned function is called. It aims
// for enough samples to judge a stretch of the given length. Profiling forces a
// collection, so scenarios that do not judge memory go without.
func (r *rig) record(ctx context.Context, stretch time.Duration, profile bool) (stop func()) {
	interval := min(max(stretch/40, minInterval), maxInterval)
	r.began = time.Now()
	ctx, cancel := context.WithCancel(ctx)
	var wg sync.WaitGroup
	if profile {
		wg.Go(func() { r.follow(ctx, interval, r.profileAll) })
	} else {
		// Each on its own, so that a paused member leaves a gap only in its own series.
		for i := range r.members {
			wg.Go(func() { r.follow(ctx, interval, func(ctx context.Context) { r.sample(ctx, i, probe.Heap{}) }) })
		}
	}
	wg.Go(func() { r.showProgress(ctx, max(interval, 5*time.Second)) })
	return sync.OnceFunc(func() {
		cancel()
		wg.Wait()
		r.result.Seconds = time.Since(r.began).Seconds()
	})
}

// follow calls take at an interval that doubles whenever the series are thinned.
func (r *rig) follow(ctx context.Context, interval time.Duration, take func(context.Context)) {
	next := time.Now()
	for n := 1; load.Sleep(ctx, time.Until(next)) == nil; n++ {
		if n == maxSamples {
			n /= 2
			interval *= 2
		}
		next = time.Now().Add(interval)
		take(ctx)
	}
}

// profileAll samples every member, with the load held back while they collect.
// Whatever is allocated during a collection counts as live, which under load is
// megabytes of noise.
func (r *rig) profileAll(ctx context.Context) {
	var measured, done sync.WaitGroup
	r.quiet.Lock()
	for i, m := range r.members {
		measured.Add(1)
		done.Go(func() {
			heap, _ := m.Heap(ctx, measured.Done) // the memory check says when there is no pprof
			r.sample(ctx, i, heap)
		})
	}
	measured.Wait()
	r.quiet.Unlock()
	done.Wait()
}

// sample adds to a member's series, unless the member is down.
func (r *rig) sample(ctx context.Context, i int, heap probe.Heap) {
	m := r.members[i]
	st, err := m.Status(ctx)
	if err != nil {
		return
	}
	metrics, _ := m.Metrics(ctx) // a missing value is reported by the check that needs it
	s := Sample{
		Seconds: time.Since(r.began).Seconds(), Ops: r.tally.ops.Load(), Leader: st.Leader == st.Header.GetMemberId(),
		Values: map[Gauge]float64{
			Database: float64(st.DbSize), InUse: float64(st.DbSizeInUse),
			LogIndex: float64(st.RaftIndex), Turnovers: float64(r.turnovers.Load()),
		},
	}
	for gauge, name := range map[Gauge]string{
		Heap: "go_memstats_heap_alloc_bytes", Resident: "process_resident_memory_bytes",
		CPU: "process_cpu_seconds_total", StartTime: "process_start_time_seconds",
	} {
		if v, ok := metrics.Value(name); ok {
			s.Values[gauge] = v
		}
	}
	if r.local != nil {
		s.Values[Disk] = float64(r.local.Members[i].DiskBytes())
	}
	if heap.LiveBytes > 0 {
		s.Values[LiveHeap] = heap.LiveBytes
		s.heap = heap
	}
	if late, ok := r.lateness.take(i); ok {
		s.Values[Lateness] = late.Seconds()
	}
	if ctx.Err() != nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	series := &r.result.Members[i]
	series.Samples = append(series.Samples, s)
	if len(series.Samples) == maxSamples {
		series.Samples = thin(series.Samples)
	}
}

// thin keeps every other sample, and every peak of lateness.
func thin(samples []Sample) []Sample {
	kept := make([]Sample, 0, maxSamples)
	for i := 0; i+1 < len(samples); i += 2 {
		s := samples[i+1]
		if late, ok := samples[i].Values[Lateness]; ok && late >= s.Values[Lateness] {
			s.Values = maps.Clone(s.Values)
			s.Values[Lateness] = late
		}
		kept = append(kept, s)
	}
	return kept
}

func (r *rig) showProgress(ctx context.Context, interval time.Duration) {
	var lastOps int64
	for load.Sleep(ctx, interval) == nil {
		ops := r.tally.ops.Load()
		line := fmt.Sprintf("%s %v: %d %ss, %.0f/s, %d failed; heap", r.name, seconds(time.Since(r.began).Seconds()),
			ops, r.unit, float64(ops-lastOps)/interval.Seconds(), r.tally.failures().failed)
		lastOps = ops
		r.mu.Lock()
		for _, m := range r.result.Members {
			size := "unknown"
			if heap := points(m.Samples, heapGauge(m.Samples)); len(heap) > 0 {
				size = probe.Bytes(heap[len(heap)-1].value)
			}
			line += fmt.Sprintf("  %s %s", probe.Printable(m.Name), size)
		}
		r.mu.Unlock()
		fmt.Fprintln(r.o.Progress, line)
	}
}
