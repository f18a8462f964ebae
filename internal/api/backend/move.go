package backend

import (
	"context"
	"errors"

	"github.com/tenure-db/tenure/internal/move"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/wire"
)

// A cluster that is not moving pays one comparison for each of these. Its member's
// view may be old, but apply then refuses the command, and the mover takes it over.

func (b *Backend) isMoving() bool { return b.node.View().Move.Mode != state.Own }

func (b *Backend) replicate(ctx context.Context, cmd wire.Command) (state.Result, error) {
	if !state.IsWrite(cmd.Kind) || !b.isMoving() {
		result, err := b.node.Do(ctx, cmd)
		if err == nil || !errors.Is(err, state.ErrNotOwn) {
			return result, err
		}
	}
	result, err := b.mover.Write(ctx, cmd)
	if result.Passed {
		b.node.AuditPassed(ctx, &cmd, &result)
	}
	return result, err
}

// Renew renews some leases. The result has a TTL for each.
func (b *Backend) Renew(ctx context.Context, ids []int64) (state.Result, error) {
	if !b.isMoving() {
		result, err := b.node.Renew(ctx, ids)
		if err == nil || !errors.Is(err, state.ErrNotOwn) {
			return result, err
		}
	}
	return b.mover.Renew(ctx, ids)
}

// View returns the state to answer a read from: the member's own if serializable,
// and otherwise one that has every acknowledged write, the source's included. If
// there is none, the error is move.ErrAskSource.
func (b *Backend) View(ctx context.Context, serializable bool) (*state.View, error) {
	if serializable {
		return whole(b.node.View())
	}
	view, err := b.node.Read(ctx)
	if err != nil || view.Move.Mode.Decides() {
		return view, err
	}
	return b.mover.Confirm(ctx, view)
}

// ViewAfter returns a view to replace one that outlived its rows. Being newer,
// it is as linearizable as the old one was.
func (b *Backend) ViewAfter(ctx context.Context, stale *state.View) (*state.View, error) {
	view, err := b.AwaitView(ctx, func(v *state.View) bool { return v != stale })
	if err != nil {
		return nil, err
	}
	return whole(view)
}

// whole refuses a view that has only some of the keys.
func whole(view *state.View) (*state.View, error) {
	if view.Move.Partial() {
		return nil, move.ErrAskSource
	}
	return view, nil
}
