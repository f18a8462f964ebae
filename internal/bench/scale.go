package bench

import (
	"context"
	"errors"
	"time"
)

// largeStore loads n keys, and measures the store before and after a crash.
func largeStore(n, valueBytes int) func(*run, context.Context) ([]figure, error) {
	return func(r *run, ctx context.Context) ([]figure, error) {
		n, began := r.scaled(n), time.Now()
		if _, err := r.preload(ctx, n, valueBytes); err != nil {
			return nil, err
		}
		loading := time.Since(began)
		loaded, peakLoading, err := r.memory()
		if err != nil {
			return nil, err
		}
		disk := r.cluster.Members[0].DiskBytes()
		restart, err := r.restart(ctx)
		if err != nil {
			return nil, err
		}
		// A restart caches the oldest values, which are the start's. In a store
		// far larger than the cache, only the middle compares with the end.
		first, errFirst := r.pageTime(ctx, 0, n)
		middle, errMiddle := r.pageTime(ctx, n/2, n)
		last, errLast := r.pageTime(ctx, max(n-timedPages*pageKeys, 0), n)
		restarted, peakRestarting, err := r.memory()
		return []figure{
			{"keys", float64(n)},
			{"time to load, s", loading.Seconds()},
			{"disk, MiB", mebibytes(disk)},
			{"resident after loading, MiB", mebibytes(loaded)},
			{"peak resident while loading, MiB", mebibytes(peakLoading)},
			{"restart after SIGKILL, s", restart.Seconds()},
			{"resident after restart, MiB", mebibytes(restarted)},
			{"peak resident since restart, MiB", mebibytes(peakRestarting)},
			{"page at the start, ms", millis(first)},
			{"page in the middle, ms", millis(middle)},
			{"page at the end, ms", millis(last)},
		}, errors.Join(errFirst, errMiddle, errLast, err)
	}
}

const timedPages = 20

// pageTime returns the median time of some successive pages.
func (r *run) pageTime(ctx context.Context, from, n int) (time.Duration, error) {
	leader, err := r.leader(ctx) // Also waits for the connection to come back.
	if err != nil {
		return 0, err
	}
	var times histogram
	for at := from; at < min(n, from+timedPages*pageKeys); at += pageKeys {
		began := time.Now()
		if _, err := r.page(ctx, leader, at, n, 0); err != nil {
			return 0, err
		}
		times.add(time.Since(began))
	}
	return times.quantile(0.5), nil
}

func (r *run) idle(ctx context.Context) ([]figure, error) {
	// Starting up leaves a few writes to be flushed.
	if err := sleep(ctx, r.duration/2); err != nil {
		return nil, err
	}
	before, errBefore := r.written()
	cpuShare, err := r.cpuShare(ctx)
	after, errAfter := r.written()
	resident, _, errMemory := r.memory()
	return []figure{cpuShare, {"bytes written to disk", float64(after - before)}, {"resident, MiB", mebibytes(resident)}},
		errors.Join(errBefore, err, errAfter, errMemory)
}

// cpuShare waits for the run's duration, and reports the members' CPU over it.
func (r *run) cpuShare(ctx context.Context) (figure, error) {
	before, errBefore := r.cpu()
	err := sleep(ctx, r.duration)
	after, errAfter := r.cpu()
	return figure{"CPU, % of a core", 100 * (after - before).Seconds() / r.duration.Seconds()}, errors.Join(errBefore, err, errAfter)
}
