package sim

import (
	"context"
	"iter"
	"time"
)

// task is a coroutine, for code that blocks. It runs only while an event waits for
// it, so a run with tasks is as repeatable as one without.
type task struct {
	world *world
	// process, unless nil, is the one whose pauses and crashes the task shares.
	process *process
	resume  func() (struct{}, bool)
	yield   func(struct{}) bool
	// stop ends the task's context, and runs the task until it returns.
	stop           func()
	stopped, ended bool
}

// taskContext ends by the simulated clock. It has no Done channel, since a task
// blocks only in await.
type taskContext struct {
	context.Context
	task     *task
	deadline time.Duration
}

type taskKey struct{}

func (c *taskContext) Value(key any) any {
	if key == (taskKey{}) {
		return c
	}
	return c.Context.Value(key)
}

func (c *taskContext) Err() error {
	switch {
	case c.task.stopped:
		return context.Canceled
	case c.task.world.now >= c.deadline:
		return context.DeadlineExceeded
	}
	return nil
}

func withTimeout(ctx context.Context, d time.Duration) context.Context {
	parent := ctx.Value(taskKey{}).(*taskContext)
	return &taskContext{ctx, parent.task, min(parent.deadline, parent.task.world.now+d)}
}

func (w *world) newTask(p *process, run func(context.Context)) *task {
	t := &task{world: w, process: p}
	resume, stop := iter.Pull(func(yield func(struct{}) bool) {
		t.yield = yield
		run(&taskContext{context.Background(), t, forever})
		t.ended = true
	})
	t.resume = resume
	t.stop = func() {
		t.stopped = true
		t.ended = true
		stop()
	}
	t.schedule()
	return t
}

func (t *task) schedule() {
	if t.process == nil {
		t.world.after(0, func() { t.resume() })
	} else {
		t.process.later(0, nil, func() { t.resume() })
	}
}

// await starts something, and blocks until that calls done or ctx ends.
func await[T any](ctx context.Context, start func(done func(T, error))) (value T, err error) {
	c := ctx.Value(taskKey{}).(*taskContext)
	if err := c.Err(); err != nil {
		return value, err
	}
	waiting := true
	done := func(v T, e error) {
		if waiting {
			waiting = false
			value, err = v, e
			c.task.schedule()
		}
	}
	start(done)
	if w := c.task.world; c.deadline < forever {
		w.after(c.deadline-w.now, func() { done(value, context.DeadlineExceeded) })
	}
	if !c.task.yield(struct{}{}) {
		waiting = false
		return value, context.Canceled
	}
	return value, err
}

func (w *world) sleep(ctx context.Context, d time.Duration) error {
	_, err := await(ctx, func(done func(struct{}, error)) { w.after(d, func() { done(struct{}{}, nil) }) })
	return err
}
