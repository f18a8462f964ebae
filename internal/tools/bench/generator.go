package bench

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

// An operation is one unit of work by one of a load's clients.
type operation func(ctx context.Context, client int) error

// A load is a set of clients that run until stop, and a tally of what they did.
type load struct {
	ctx    context.Context
	cancel context.CancelFunc
	wg     sync.WaitGroup
	tally  atomic.Pointer[tally]
}

// A tally covers one window of time.
type tally struct {
	latency   histogram
	failures  atomic.Int64
	lastError atomic.Pointer[error]
	// Set when the window closes.
	elapsed, serverCPU, ownCPU time.Duration
}

func newLoad(ctx context.Context) *load {
	l := &load{}
	l.ctx, l.cancel = context.WithCancel(ctx)
	l.tally.Store(&tally{})
	return l
}

func (l *load) stop() {
	l.cancel()
	l.wg.Wait()
}

// fail counts a failure, and holds the client back so that it cannot spin.
func (l *load) fail(err error) {
	t := l.tally.Load()
	t.failures.Add(1)
	t.lastError.Store(&err)
	_ = sleep(l.ctx, 10*time.Millisecond)
}

// loop has each client repeat op. Only its failures are counted.
func (l *load) loop(clients int, op operation) {
	for client := range clients {
		l.wg.Go(func() {
			// Each call registers with its context, so a shared one would be a shared lock.
			ctx, cancel := context.WithCancel(l.ctx)
			defer cancel()
			for ctx.Err() == nil {
				if err := op(ctx, client); err != nil {
					l.fail(err)
				}
			}
		})
	}
}

// repeat has each client start op again as soon as it returns, and times it.
func (l *load) repeat(clients int, op operation) {
	l.loop(clients, func(ctx context.Context, client int) error { return l.timed(ctx, client, op, time.Now()) })
}

// pace runs op at a fixed rate. It is timed from when it was due, so that a
// stall counts against every operation that it delays.
func (l *load) pace(clients, perSecond int, op operation) {
	began, interval := time.Now(), time.Second/time.Duration(perSecond)
	var issued atomic.Int64
	l.loop(clients, func(ctx context.Context, client int) error {
		due := began.Add(time.Duration(issued.Add(1)) * interval)
		if err := sleep(ctx, time.Until(due)); err != nil {
			return err
		}
		return l.timed(ctx, client, op, due)
	})
}

func (l *load) timed(ctx context.Context, client int, op operation, from time.Time) error {
	err := op(ctx, client)
	if err == nil {
		l.tally.Load().latency.add(time.Since(from))
	}
	return err
}

// window tallies what the load does while during runs.
func (r *run) window(l *load, during func() error) (*tally, error) {
	t := &tally{}
	cpuBefore, errBefore := r.cpu()
	began, ownBefore := time.Now(), ownCPU()
	l.tally.Store(t)
	err := during()
	l.tally.Store(&tally{})
	t.elapsed, t.ownCPU = time.Since(began), ownCPU()-ownBefore
	cpuAfter, errAfter := r.cpu()
	t.serverCPU = cpuAfter - cpuBefore
	if err == nil && t.latency.count() == 0 {
		err = errors.Join(errors.New("no operation succeeded"), t.err())
	}
	return t, errors.Join(err, errBefore, errAfter)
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

// throughput warms up, measures the load for the run's duration, and stops it.
func (r *run) throughput(ctx context.Context, l *load) ([]figure, error) {
	defer l.stop()
	if err := sleep(ctx, min(r.duration/4, time.Second)); err != nil {
		return nil, err
	}
	var profiles errgroup.Group
	if r.profileDir != "" {
		profiles.Go(func() error { return r.saveProfiles(ctx) })
	}
	t, err := r.window(l, func() error { return sleep(ctx, r.duration) })
	return []figure{
		{figureRate, float64(t.latency.count()) / t.elapsed.Seconds()},
		{figureP50, millis(t.latency.quantile(0.5))},
		{figureP99, millis(t.latency.quantile(0.99))},
		{figureCPU, t.cpuMicrosPerOperation()},
		{"generator CPU, µs/op", t.ownCPU.Seconds() * 1e6 / float64(t.latency.count())},
		{figureFailures, float64(t.failures.Load())},
	}, errors.Join(err, profiles.Wait())
}

// forEach shares the items 0 to n-1 among clients, and stops at the first error.
func forEach(ctx context.Context, clients, n int, do func(ctx context.Context, client, item int) error) error {
	g, ctx := errgroup.WithContext(ctx)
	var taken atomic.Int64
	for client := range clients {
		g.Go(func() error {
			for item := int(taken.Add(1)) - 1; item < n; item = int(taken.Add(1)) - 1 {
				if err := do(ctx, client, item); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return g.Wait()
}
