package move

import (
	"context"
	"errors"
	"fmt"

	"github.com/tenure-db/tenure/internal/feed"
	"github.com/tenure-db/tenure/internal/state"
)

// Only a snapshot has the hashes of passwords. So a change of auth on the source
// costs a download, which is a task of its own so that revisions do not wait for it.

func (l *Leader) copyAuth(ctx context.Context, view *state.View) error {
	var changed bool
	l.locked(func() { changed = l.mark != nil && l.mark.Time.After(l.authAt) && !l.hasAuth(view, l.mark.Auth) })
	if !changed || view.Move.Mode == state.Fencing {
		return nil
	}
	l.options.Logger.Info("users or roles have changed on the source, and are being read from a snapshot")
	return l.rereadAuth(ctx, view.Move)
}

// hasAuth reports whether a view has the source's users and roles, as far as its
// status can tell. The caller holds mu.
func (l *Leader) hasAuth(view *state.View, status feed.Auth) bool {
	same := status.Enabled == view.Auth.Enabled() && max(status.Revision, 1) == view.Auth.Revision()
	return !status.Known || same || status == l.auth
}

func (l *Leader) rereadAuth(ctx context.Context, move *state.Move) error {
	snapshot, err := l.member.Source(move).Snapshot(ctx)
	if err != nil {
		return fmt.Errorf("cannot read the source's users and roles: %w", err)
	}
	if snapshot.Position.ClusterID != move.Source.ClusterID {
		err = feed.ErrDiverged
	} else {
		err = l.step(ctx, move, state.Step{Action: state.StepSync, Auth: authOf(snapshot)})
	}
	if err == nil {
		l.noteAuth(snapshot.Auth)
	}
	return errors.Join(err, snapshot.Close())
}

func (l *Leader) noteAuth(status feed.Auth) {
	l.locked(func() {
		l.auth = status
		l.authAt = l.member.Now()
	})
}

// checkAuth fails unless the view has the users and roles of a mark.
func (l *Leader) checkAuth(mark *feed.Mark) (err error) {
	l.locked(func() {
		if !l.hasAuth(l.member.View(), mark.Auth) {
			err = errors.New("users or roles have just changed on the source; try again in a moment")
		}
	})
	return err
}
