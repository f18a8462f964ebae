package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/tools/load"
)

// The disk must be what limits the server, since the generator shares its cores.
const (
	overloadSyncDelay  = 300 * time.Millisecond
	overloadValueBytes = 256 << 10
	overloadKeys       = 64
	overloadFactor     = 5
	overloadTimeout    = 5 * time.Second
)

// overloadFlags keep a long run from ending in a full store.
var overloadFlags = []string{largeQuotaFlag, "--auto-compaction-mode=periodic", "--auto-compaction-retention=10s"}

// overload finds how many writes a slow disk lets the server take, and then
// offers it several times as many, whatever it answers.
func (r *run) overload(ctx context.Context) ([]figure, error) {
	if err := r.slowDisks(ctx, overloadSyncDelay, r.cluster.Members...); err != nil {
		return nil, err
	}
	value := load.Noise(overloadValueBytes)
	put := within(overloadTimeout, func(ctx context.Context, client int) error {
		return r.conn(client).Invoke(ctx, pb.KV_Put_FullMethodName, &pb.PutRequest{Key: key(client % overloadKeys), Value: value}, discard)
	})
	capacity, err := r.capacity(ctx, put)
	if err != nil {
		return nil, err
	}
	if err := r.awaitWrite(ctx); err != nil {
		return nil, err
	}
	diskBefore, err := r.written()
	if err != nil {
		return nil, err
	}

	g := newGenerator(ctx)
	defer g.stop()
	began := time.Now()
	g.offer(overloadFactor*capacity, put)
	var tenths []figure
	var successes, failures int64
	for tenth := 1; tenth <= 10; tenth++ {
		t, err := g.sample(r.duration / 10)
		if err != nil {
			return nil, err
		}
		tenths = append(tenths, figure{fmt.Sprintf("succeeded in tenth %d, %% of capacity", tenth), 100 * t.rate() / capacity})
		successes += t.latency.count()
		failures += t.failures.Load()
	}
	offered := float64(g.offered.Load()) / time.Since(began).Seconds()
	diskAfter, errDisk := r.written()
	_, peak, err := r.memory()
	return slices.Concat(
		[]figure{{"capacity, writes/s", capacity}, {"offered, % of capacity", 100 * offered / capacity}},
		tenths,
		[]figure{
			{figureFailures, float64(failures)},
			{figureDisk, perOperation(diskAfter-diskBefore, successes)},
			{"peak resident, MiB", mebibytes(peak)},
		},
	), errors.Join(err, errDisk)
}

// capacity returns the best rate of clients that each wait for their answer. It
// adds clients for as long as that raises the rate by a tenth.
func (r *run) capacity(ctx context.Context, put operation) (float64, error) {
	// A step must span many syncs, since answers come in batches.
	step := max(r.duration/30, 20*overloadSyncDelay)
	g := newGenerator(ctx)
	defer g.stop()
	var best float64
	running := 0
	for _, clients := range []int{8, 32, 128, 512} {
		g.repeat(clients-running, put)
		running = clients
		_ = load.Sleep(ctx, step/4) // An interruption ends the next step too.
		t, err := g.sample(step)
		if err != nil {
			return 0, err
		}
		if best == 0 && t.rate() == 0 {
			return 0, errors.Join(errors.New("no write succeeded"), t.err())
		}
		if t.rate() < 1.1*best {
			return max(best, t.rate()), nil
		}
		best = t.rate()
	}
	return best, nil
}

// awaitWrite returns once a small write succeeds, so that those before it are done with.
func (r *run) awaitWrite(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	put := r.overwrite(1, smallValue)
	for {
		err := put(ctx, 0)
		if err == nil || load.Sleep(ctx, 100*time.Millisecond) != nil {
			return err
		}
	}
}
