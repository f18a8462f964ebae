package archive

import (
	"context"
	"errors"
	"io/fs"
	"time"

	"github.com/tenure-db/tenure/internal/archive/target"
)

// upkeepIntervals is the time between rounds of upkeep. One also follows each base.
const upkeepIntervals = 600

// keepUp applies the retention, packs segments, and asks for a new base if the current one is no longer good.
func (w *writer) keepUp(ctx context.Context) {
	ticker := time.NewTicker(upkeepIntervals * w.interval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-w.upkeepDue:
		case <-ctx.Done():
			return
		}
		if err := w.upkeep(ctx); err != nil && ctx.Err() == nil {
			w.metrics.failures.Inc()
			w.log.Error("cannot tidy the target, and will try again", "error", err)
		}
	}
}

func (w *writer) upkeep(ctx context.Context) error {
	base := w.base.Load()
	catalog, err := List(ctx, w.Target)
	if err != nil {
		return err
	}
	for _, problem := range catalog.Problems {
		w.log.Error(problem.Text)
	}
	if catalog.currentBase() == nil {
		w.base.CompareAndSwap(base, nil)
	}
	kept, err := catalog.expire(ctx, w.Target, w.cutoff())
	if err != nil {
		return err
	}
	problems, err := pack(ctx, w.Target, kept)
	for _, problem := range problems {
		w.log.Error(problem.Text)
		for _, needy := range catalog.basesNeeding(problem.Segment) {
			err = errors.Join(err, recordVerdict(ctx, w.Target, needy, false))
			if base != nil && needy.Segment == base.Segment {
				w.base.CompareAndSwap(base, nil)
			}
		}
	}
	return err
}

// createOnce creates a file whose name says what it holds, unless it is there already.
func createOnce(ctx context.Context, t target.Target, name string, data []byte) error {
	if err := t.Create(ctx, name, data); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

func deleteAll(ctx context.Context, t target.Target, files []numberedFile) error {
	for _, file := range files {
		if err := errors.Join(t.Delete(ctx, file.name), ctx.Err()); err != nil {
			return err
		}
	}
	return nil
}
