package bench

import (
	"context"
	"time"

	"github.com/tenure-db/tenure/internal/tools/load"
)

// snapshots compares a steady load before, during and after many backups of
// the first member. Each steady phase follows a time to settle.
func (r *run) snapshots(ctx context.Context) ([]figure, error) {
	const valueBytes = 1024
	n := r.scaled(50_000)
	count := r.scaled(200)
	if _, err := r.preload(ctx, n, valueBytes); err != nil {
		return nil, err
	}
	g := newGenerator(ctx)
	defer g.stop()
	g.pace(pacedClients, writesPerSecond, r.overwrite(n, valueBytes))
	g.loop(1, r.compactEachSecond())

	before, diskBefore, err := r.settled(ctx, g)
	if err != nil {
		return nil, err
	}
	during, err := r.window(g, func() error {
		return forEach(ctx, 1, count, func(ctx context.Context, _, _ int) error { return load.DownloadSnapshot(ctx, r.conn(0)) })
	})
	if err != nil {
		return nil, err
	}
	after, diskAfter, err := r.settled(ctx, g)
	if err != nil {
		return nil, err
	}
	writesCPUMillis := before.cpuMicrosPerOperation() / 1000 * float64(during.latency.count())
	return []figure{
		{"snapshots", float64(count)},
		{"CPU per write before, µs", before.cpuMicrosPerOperation()},
		{"CPU per write after, µs", after.cpuMicrosPerOperation()},
		{"disk bytes per write before", before.diskBytesPerOperation()},
		{"disk bytes per write after", after.diskBytesPerOperation()},
		{"disk before, MiB", diskBefore},
		{"disk after, MiB", diskAfter},
		{"write p99 before, ms", before.p99()},
		{"write p99 during, ms", during.p99()},
		{"CPU per snapshot, ms", (millis(during.serverCPU) - writesCPUMillis) / float64(count)},
		{"time per snapshot, ms", millis(during.elapsed) / float64(count)},
		{figureFailures, float64(before.failures.Load() + during.failures.Load() + after.failures.Load())},
	}, nil
}

// settled waits, then measures the load and the median size on disk in MiB,
// since files come and go.
func (r *run) settled(ctx context.Context, g *generator) (*tally, float64, error) {
	if err := load.Sleep(ctx, r.duration); err != nil {
		return nil, 0, err
	}
	const samples = 15
	var sizes []float64
	t, err := r.window(g, func() error {
		for range samples {
			sizes = append(sizes, mebibytes(r.cluster.Members[0].DiskBytes()))
			if err := load.Sleep(ctx, r.duration/samples); err != nil {
				return err
			}
		}
		return nil
	})
	return t, median(sizes), err
}

func (r *run) compactEachSecond() operation {
	var compactor load.Compactor
	return func(ctx context.Context, _ int) error {
		if err := load.Sleep(ctx, time.Second); err != nil {
			return err
		}
		return compactor.Step(ctx, r.conn(0))
	}
}
