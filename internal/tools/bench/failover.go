package bench

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/tenure-db/tenure/internal/tools/load"
)

// failover kills the leader under writes that go through a follower.
func (r *run) failover(ctx context.Context) ([]figure, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	leader, err := r.cluster.Leader(ctx)
	if err != nil {
		return nil, err
	}
	overwrite := r.overwrite(r.keyCount(), smallValue)
	put := func(ctx context.Context) error { return overwrite(ctx, r.cluster.Next(leader)) }

	// These writers are stopped at the kill, but their last calls are not cancelled.
	var lastAnswers [8]time.Time
	writers := newGenerator(ctx)
	defer writers.stop()
	writers.loop(len(lastAnswers), func(_ context.Context, client int) error {
		err := put(ctx)
		lastAnswers[client] = time.Now()
		return err
	})
	if err := load.Sleep(ctx, time.Second); err != nil {
		return nil, err
	}
	killed := time.Now()
	r.cluster.Members[leader].Kill()
	writers.cancel()

	recovered, err := firstSuccess(ctx, put)
	writers.stop()
	var inFlight time.Duration
	for _, at := range lastAnswers {
		inFlight = max(inFlight, at.Sub(killed))
	}
	return []figure{{"writes succeed again, ms", millis(recovered.Sub(killed))}, {"writes in flight are answered, ms", millis(inFlight)}},
		errors.Join(err, r.cluster.Members[leader].Start())
}

// firstSuccess starts an attempt every 5 ms, without waiting for earlier ones
// that may hang, and returns the time at which one succeeded.
func firstSuccess(ctx context.Context, attempt func(context.Context) error) (time.Time, error) {
	ctx, cancel := context.WithCancel(ctx)
	var attempts sync.WaitGroup
	var first sync.Once
	var at time.Time
	for ctx.Err() == nil {
		attempts.Go(func() {
			if attempt(ctx) == nil {
				first.Do(func() {
					at = time.Now()
					cancel()
				})
			}
		})
		_ = load.Sleep(ctx, 5*time.Millisecond)
	}
	cancel()
	attempts.Wait()
	if at.IsZero() {
		return at, errors.New("no write succeeded after the leader was killed")
	}
	return at, nil
}
