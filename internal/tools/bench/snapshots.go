package bench

import (
	"context"
	"errors"
	"io"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// snapshots compares a steady load before, during and after many backups of
// the first member. Each steady phase follows a time to settle.
func (r *run) snapshots(ctx context.Context) ([]figure, error) {
	const valueBytes = 1024
	n, count := r.scaled(50_000), r.scaled(200)
	if _, err := r.preload(ctx, n, valueBytes); err != nil {
		return nil, err
	}
	l := newLoad(ctx)
	defer l.stop()
	l.pace(pacedClients, writesPerSecond, r.overwrite(n, valueBytes))
	l.loop(1, r.compactEachSecond())

	before, diskBefore, err := r.settled(ctx, l)
	if err != nil {
		return nil, err
	}
	during, err := r.window(l, func() error {
		return forEach(ctx, 1, count, func(ctx context.Context, _, _ int) error { return r.download(ctx) })
	})
	if err != nil {
		return nil, err
	}
	after, diskAfter, err := r.settled(ctx, l)
	if err != nil {
		return nil, err
	}
	writesCPUMillis := before.cpuMicrosPerOperation() / 1000 * float64(during.latency.count())
	return []figure{
		{"snapshots", float64(count)},
		{"CPU per write before, µs", before.cpuMicrosPerOperation()},
		{"CPU per write after, µs", after.cpuMicrosPerOperation()},
		{"disk before, MiB", diskBefore},
		{"disk after, MiB", diskAfter},
		{"write p99 before, ms", millis(before.latency.quantile(0.99))},
		{"write p99 during, ms", millis(during.latency.quantile(0.99))},
		{"CPU per snapshot, ms", (millis(during.serverCPU) - writesCPUMillis) / float64(count)},
		{"time per snapshot, ms", millis(during.elapsed) / float64(count)},
		{figureFailures, float64(before.failures.Load() + during.failures.Load() + after.failures.Load())},
	}, nil
}

// settled waits, then measures the load and the median size on disk in MiB,
// since files come and go.
func (r *run) settled(ctx context.Context, l *load) (*tally, float64, error) {
	if err := sleep(ctx, r.duration); err != nil {
		return nil, 0, err
	}
	const samples = 15
	var sizes []float64
	t, err := r.window(l, func() error {
		for range samples {
			sizes = append(sizes, mebibytes(r.cluster.Members[0].DiskBytes()))
			if err := sleep(ctx, r.duration/samples); err != nil {
				return err
			}
		}
		return nil
	})
	return t, median(sizes), err
}

func (r *run) compactEachSecond() operation {
	kv := pb.NewKVClient(r.conn(0))
	var compacted int64
	return func(ctx context.Context, _ int) error {
		if err := sleep(ctx, time.Second); err != nil {
			return err
		}
		now, err := kv.Range(ctx, &pb.RangeRequest{Key: key(0)})
		if err != nil || now.Header.GetRevision() == compacted {
			return err
		}
		compacted = now.Header.GetRevision()
		_, err = kv.Compact(ctx, &pb.CompactionRequest{Revision: compacted})
		return err
	}
}

func (r *run) download(ctx context.Context) error {
	stream, err := pb.NewMaintenanceClient(r.conn(0)).Snapshot(ctx, &pb.SnapshotRequest{})
	for err == nil {
		err = stream.RecvMsg(scanner(func([]byte) {}))
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}
