package peer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"
	"time"
)

// headStart is how long one route is tried alone, before the next joins it.
const headStart = 250 * time.Millisecond

// race looks for a route to a member that works. Attempts overlap, so a route
// that swallows packets delays the others only by its head start.
type race[T io.Closer] struct {
	// attempt must give up when its context ends, but what it returns must
	// outlive that context.
	attempt func(ctx context.Context, route string) (T, error)

	ctx      context.Context
	cancel   context.CancelFunc
	running  sync.WaitGroup
	outcomes chan outcome[T]

	busy     map[string]bool
	failures map[string]error // The latest of each route.
	winner   *outcome[T]
}

type outcome[T any] struct {
	route  string
	result T
	err    error
}

func newRace[T io.Closer](ctx context.Context, attempt func(context.Context, string) (T, error)) *race[T] {
	r := &race[T]{attempt: attempt, outcomes: make(chan outcome[T]), busy: map[string]bool{}, failures: map[string]error{}}
	r.ctx, r.cancel = context.WithCancel(ctx)
	return r
}

// firstOf tries each route once, and returns the first success.
func firstOf[T io.Closer](ctx context.Context, routes []string, attempt func(context.Context, string) (T, error)) (T, error) {
	r := newRace(ctx, attempt)
	r.round(routes)
	for len(r.busy) > 0 && !r.over() {
		r.await(nil, nil)
	}
	return r.finish()
}

func (r *race[T]) over() bool { return r.winner != nil || r.ctx.Err() != nil }

// round starts each route that is not being tried already, once the one before
// has failed or had its head start.
func (r *race[T]) round(routes []string) {
	for _, route := range routes {
		if r.over() || r.busy[route] {
			continue
		}
		r.start(route)
		overdue := time.After(headStart)
		for r.busy[route] && r.await(overdue, nil) {
		}
	}
}

func (r *race[T]) start(route string) {
	r.busy[route] = true
	r.running.Go(func() {
		result, err := r.attempt(r.ctx, route)
		select {
		case r.outcomes <- outcome[T]{route, result, err}:
		case <-r.ctx.Done():
			if err == nil {
				_ = result.Close()
			}
		}
	})
}

// await waits for an attempt to end, or for either channel. It reports whether
// what ended the wait was a failed attempt.
func (r *race[T]) await(timeout <-chan time.Time, interrupt <-chan struct{}) bool {
	select {
	case o := <-r.outcomes:
		delete(r.busy, o.route)
		if o.err != nil {
			r.failures[o.route] = o.err
			return true
		}
		r.winner = &o
	case <-timeout:
	case <-interrupt:
	case <-r.ctx.Done():
	}
	return false
}

// failure says what is wrong with each route.
func (r *race[T]) failure() error {
	errs := []error{r.ctx.Err()}
	for _, route := range slices.Sorted(maps.Keys(r.failures)) {
		errs = append(errs, fmt.Errorf("%s: %w", route, r.failures[route]))
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	return errors.New("no URL has answered")
}

// finish ends the attempts that are still running.
func (r *race[T]) finish() (result T, err error) {
	defer r.running.Wait()
	defer r.cancel()
	if r.winner == nil {
		return result, r.failure()
	}
	return r.winner.result, nil
}
