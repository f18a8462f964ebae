package bench

import (
	"context"
	"errors"
	"time"

	"github.com/tenure-db/tenure/internal/tools/load"
)

// largeStore loads n keys, and measures the store before and after a crash.
func largeStore(n, valueBytes int) func(*run, context.Context) ([]figure, error) {
	return func(r *run, ctx context.Context) ([]figure, error) {
		n := r.scaled(n)
		began := time.Now()
		if _, err := r.preload(ctx, n, valueBytes); err != nil {
			return nil, err
		}
		loading := time.Since(began)
		loaded, peakLoading, err := r.memory()
		if err != nil {
			return nil, err
		}
		written, err := r.written()
		if err != nil {
			return nil, err
		}
		disk := r.cluster.Members[0].DiskBytes()
		restart, err := r.restart(ctx, r.cluster.Members...)
		if err != nil {
			return nil, err
		}
		pages, errPages := r.pageTimes(ctx, n)
		restarted, peakRestarting, err := r.memory()
		return []figure{
			{"keys", float64(n)},
			{"time to load, s", loading.Seconds()},
			{"disk bytes written for each key", float64(written) / float64(n)},
			{"disk, MiB", mebibytes(disk)},
			{"resident after loading, MiB", mebibytes(loaded)},
			{"peak resident while loading, MiB", mebibytes(peakLoading)},
			{"restart after SIGKILL, s", restart.Seconds()},
			{"resident after restart, MiB", mebibytes(restarted)},
			{"peak resident since restart, MiB", mebibytes(peakRestarting)},
			{"page at the start, ms", millis(pages[0])},
			{"page in the middle, ms", millis(pages[1])},
			{"page at the end, ms", millis(pages[2])},
		}, errors.Join(errPages, err)
	}
}

const timedPages = 200

// pageTimes returns the median time of a page at the start, in the middle and
// at the end of n keys. The three take turns, because a member that has just
// restarted is still filling its cache, and would slow whichever went first.
func (r *run) pageTimes(ctx context.Context, n int) (medians [3]time.Duration, err error) {
	leader, err := r.cluster.Leader(ctx) // Also waits for the connection to come back.
	if err != nil {
		return medians, err
	}
	stretch := min(n, timedPages*pageKeys)
	var times [3]histogram
	for offset := 0; offset < stretch; offset += pageKeys {
		for i, from := range []int{0, (n - stretch) / 2, n - stretch} {
			began := time.Now()
			if _, err := r.page(ctx, leader, from+offset, n, 0); err != nil {
				return medians, err
			}
			times[i].add(time.Since(began))
		}
	}
	for i := range times {
		medians[i] = times[i].quantile(0.5)
	}
	return medians, nil
}

func (r *run) idle(ctx context.Context) ([]figure, error) {
	// Starting up leaves a few writes to be flushed.
	if err := load.Sleep(ctx, r.duration/2); err != nil {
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
	err := load.Sleep(ctx, r.duration)
	after, errAfter := r.cpu()
	return figure{"CPU, % of a core", 100 * (after - before).Seconds() / r.duration.Seconds()}, errors.Join(errBefore, err, errAfter)
}
