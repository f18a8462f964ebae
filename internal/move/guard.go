package move

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/tenure-db/tenure/internal/state"
)

const (
	guardInterval = 200 * time.Millisecond
	// maxAsked bounds the leases that are asked about at once.
	maxAsked = 2048
)

// guard releases the inherited leases that have run out both here and on the source.
// It asks only about those that are due here: the rest lose nothing by their guard.
func (l *Leader) guard(ctx context.Context, view *state.View) error {
	move := view.Move
	var due []int64
	if move.Mode == state.Guarding {
		for inherited := range view.Leases.Guarded() {
			if inherited.DeadlineMicros <= view.ClockMicros {
				due = append(due, inherited.ID)
			}
		}
	}
	held := len(due)
	defer l.locked(func() { l.report.Held = held })
	for len(due) > 0 {
		var ids []int64
		ids, due = cut(due, maxAsked)
		over, err := l.over(ctx, move, ids)
		if err != nil {
			return fmt.Errorf("leases that are due are being kept, because the old source cannot confirm that they are over; once it is stopped, run `tenure move finish`: %w", err)
		}
		if len(over) > 0 {
			if err := l.record(ctx, state.Step{Action: state.StepRelease, Ended: over}); err != nil {
				return err
			}
		}
		held -= len(over)
	}
	if move.Mode == state.Guarding && move.Source.Tenure {
		return l.takeFollower(ctx, move)
	}
	return nil
}

// over returns those of some leases that no client can be holding on the source. A
// frozen Tenure has renewed none since before the switch filled them.
func (l *Leader) over(ctx context.Context, move *state.Move, ids []int64) (over []int64, err error) {
	if move.Source.Tenure {
		return ids, nil
	}
	ctx, cancel := l.member.WithTimeout(ctx, 2*callTimeout)
	defer cancel()
	seconds, _, err := l.member.Source(move).TimesToLive(ctx, ids)
	for i, left := range seconds {
		if left < 0 {
			over = append(over, ids[i])
		}
	}
	return over, err
}

// takeFollower ends a move from Tenure, which follows this cluster from then on.
func (l *Leader) takeFollower(ctx context.Context, move *state.Move) error {
	limited, cancel := l.member.WithTimeout(ctx, callTimeout)
	defer cancel()
	err := l.member.Source(move).Ask(limited, state.Ask{Action: state.AskHandOver, Fence: move.Fence(), Standby: move.Standby})
	if err != nil {
		return fmt.Errorf("the old source stays frozen until it can be told to follow; if it is gone, run `tenure move finish`: %w", err)
	}
	return l.step(ctx, move, state.Step{Action: state.StepFinish})
}

func (l *Leader) finish(ctx context.Context, move *state.Move) error {
	if !move.Asked.Force && l.answers(ctx, move) {
		return errors.New("the old source still answers, so a client could still renew a lock there; stop all its members first")
	}
	return l.step(ctx, move, state.Step{Action: state.StepFinish})
}
