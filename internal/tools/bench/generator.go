package bench

import (
	"context"
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tenure-db/tenure/internal/tools/load"
)

// maxOffered bounds the operations that offer has under way, and so the generator's memory.
const maxOffered = 4096

// An operation is one unit of work by one of a generator's clients.
type operation func(ctx context.Context, client int) error

// within gives each call of op a timeout.
func within(timeout time.Duration, op operation) operation {
	return func(ctx context.Context, client int) error {
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		return op(ctx, client)
	}
}

// A generator is a set of clients that run until stop, and a tally of what they did.
type generator struct {
	ctx    context.Context
	cancel context.CancelFunc
	wg     sync.WaitGroup
	tally  atomic.Pointer[tally]

	draining atomic.Bool
	offered  atomic.Int64 // operations that offer has started
}

// A tally covers one window of time.
type tally struct {
	latency   histogram
	failures  atomic.Int64
	lastError atomic.Pointer[error]
	// Set when the window closes.
	elapsed, serverCPU, ownCPU time.Duration
	diskBytes                  uint64
}

func newGenerator(ctx context.Context) *generator {
	g := &generator{}
	g.ctx, g.cancel = context.WithCancel(ctx)
	g.tally.Store(&tally{})
	return g
}

func (g *generator) stop() {
	g.cancel()
	g.wg.Wait()
}

// drain ends offer, and returns the tally once the operations under way are in
// it. Cancelling them would leave out the slowest.
func (g *generator) drain() *tally {
	g.draining.Store(true)
	g.wg.Wait()
	g.cancel()
	return g.tally.Load()
}

func (g *generator) fail(err error) {
	t := g.tally.Load()
	t.failures.Add(1)
	t.lastError.Store(&err)
}

// loop has each client repeat op. Only its failures are counted.
func (g *generator) loop(clients int, op operation) {
	for client := range clients {
		g.wg.Go(func() {
			// Each call registers with its context, so a shared one would be a shared lock.
			ctx, cancel := context.WithCancel(g.ctx)
			defer cancel()
			for ctx.Err() == nil {
				if err := op(ctx, client); err != nil {
					g.fail(err)
					_ = load.Sleep(ctx, 10*time.Millisecond) // A failing client must not spin.
				}
			}
		})
	}
}

// repeat has each client start op again as soon as it returns, and times it.
func (g *generator) repeat(clients int, op operation) {
	g.loop(clients, func(ctx context.Context, client int) error { return g.timed(ctx, client, op, time.Now()) })
}

// pace runs op at a fixed rate. It is timed from when it was due, so that a
// stall counts against every operation that it delays.
func (g *generator) pace(clients, perSecond int, op operation) {
	schedule := load.NewSchedule(float64(perSecond))
	g.loop(clients, func(ctx context.Context, client int) error {
		turn, err := schedule.Wait(ctx)
		if err != nil {
			return err
		}
		return g.timed(ctx, client, op, turn.Due)
	})
}

// offer is pace with a new client for each operation, so that none waits for an
// earlier one. An operation beyond maxOffered fails without being sent.
func (g *generator) offer(perSecond float64, op operation) {
	g.wg.Go(func() {
		var clients errgroup.Group
		clients.SetLimit(maxOffered)
		defer func() { _ = clients.Wait() }() // Failures go to the tally.
		schedule := load.NewSchedule(perSecond)
		for {
			turn, err := schedule.Wait(g.ctx)
			if err != nil || g.draining.Load() {
				return
			}
			started := clients.TryGo(func() error {
				if err := g.timed(g.ctx, int(turn.Number), op, turn.Due); err != nil {
					g.fail(err)
				}
				return nil
			})
			if started {
				g.offered.Add(1)
			} else {
				g.fail(errors.New("too many operations are under way"))
			}
		}
	})
}

func (g *generator) timed(ctx context.Context, client int, op operation, from time.Time) error {
	err := op(ctx, client)
	if err == nil {
		g.tally.Load().latency.add(time.Since(from))
	}
	return err
}

// measure tallies what the clients do while during runs.
func (g *generator) measure(during func() error) (*tally, error) {
	t := &tally{}
	began := time.Now()
	g.tally.Store(t)
	err := during()
	g.tally.Store(&tally{})
	t.elapsed = time.Since(began)
	return t, err
}

// sample tallies what the clients do in the next d.
func (g *generator) sample(d time.Duration) (*tally, error) {
	return g.measure(func() error { return load.Sleep(g.ctx, d) })
}

// window is measure with the CPU that was used and the bytes that were written. It
// fails if no operation succeeded.
func (r *run) window(g *generator, during func() error) (*tally, error) {
	before, errBefore := r.used()
	ownBefore := ownCPU()
	t, err := g.measure(during)
	t.ownCPU = ownCPU() - ownBefore
	after, errAfter := r.used()
	t.serverCPU = after.cpu - before.cpu
	t.diskBytes = after.diskBytes - before.diskBytes
	if err == nil && t.latency.count() == 0 {
		err = errors.Join(errors.New("no operation succeeded"), t.err())
	}
	return t, errors.Join(err, errBefore, errAfter)
}

func (t *tally) rate() float64 { return float64(t.latency.count()) / t.elapsed.Seconds() }

// p99 is in milliseconds, over the operations that succeeded. It is NaN if none did.
func (t *tally) p99() float64 {
	if t.latency.count() == 0 {
		return math.NaN()
	}
	return millis(t.latency.quantile(0.99))
}

func (t *tally) err() error {
	if err := t.lastError.Load(); err != nil {
		return *err
	}
	return nil
}

func (t *tally) cpuMicrosPerOperation() float64 {
	return t.serverCPU.Seconds() * 1e6 / float64(t.latency.count())
}

func (t *tally) diskBytesPerOperation() float64 { return perOperation(t.diskBytes, t.latency.count()) }

// perOperation returns whole bytes, or NaN if there were no operations.
func perOperation(bytes uint64, operations int64) float64 {
	if operations == 0 {
		return math.NaN()
	}
	return math.Round(float64(bytes) / float64(operations))
}

// throughput warms up, measures the load for the run's duration, and stops it.
func (r *run) throughput(ctx context.Context, g *generator) ([]figure, error) {
	defer g.stop()
	if err := load.Sleep(ctx, min(r.duration/4, time.Second)); err != nil {
		return nil, err
	}
	var profiles errgroup.Group
	if r.profileDir != "" {
		profiles.Go(func() error { return r.saveProfiles(ctx) })
	}
	t, err := r.window(g, func() error { return load.Sleep(ctx, r.duration) })
	return []figure{
		{figureRate, t.rate()},
		{figureP50, millis(t.latency.quantile(0.5))},
		{figureP99, t.p99()},
		{figureCPU, t.cpuMicrosPerOperation()},
		{figureDisk, t.diskBytesPerOperation()},
		{"generator CPU, µs/op", t.ownCPU.Seconds() * 1e6 / float64(t.latency.count())},
		{figureFailures, float64(t.failures.Load())},
	}, errors.Join(err, profiles.Wait())
}

// forEach shares the items 0 to n-1 among clients, and stops at the first error.
func forEach(ctx context.Context, clients, n int, do func(ctx context.Context, client, item int) error) error {
	group, ctx := errgroup.WithContext(ctx)
	var taken atomic.Int64
	for client := range clients {
		group.Go(func() error {
			for item := int(taken.Add(1)) - 1; item < n; item = int(taken.Add(1)) - 1 {
				if err := do(ctx, client, item); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return group.Wait()
}
