package move

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/backup/etcdfile"
	"github.com/tenure-db/tenure/internal/feed"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/auth"
	"github.com/tenure-db/tenure/internal/state/lease"
	"github.com/tenure-db/tenure/internal/state/mvcc"
)

const (
	// A command takes no more revisions once it has mirrorBytes. One revision may
	// make it as large as maxMirrorBytes, which is what links between members carry.
	mirrorBytes    = 512 << 10
	maxMirrorBytes = 48 << 20
	// maxSyncLeases bounds the leases that one step adds, and those that it ends.
	maxSyncLeases = 8192
	// levelLag is the lag under which a load has caught up.
	levelLag = 2 * time.Second
)

// copier applies one feed.
type copier struct {
	*Leader
	// position has the source's leases. Its revision is not kept up.
	position feed.Position
	rows     state.Mirror
}

// copy follows the source for as long as it can.
func (l *Leader) copy(ctx context.Context, view *state.View) error {
	if !view.Move.Mode.Follows() || view.Move.Diverged != "" {
		return nil
	}
	var err error
	if view.Move.Consistent {
		err = l.resume(ctx, view)
	}
	if !view.Move.Consistent || errors.Is(err, feed.ErrCompacted) {
		err = l.load(ctx, err)
	}
	switch {
	case errors.Is(err, feed.ErrCompacted):
		return fmt.Errorf("%w; if this goes on, keep more history there", err)
	case errors.Is(err, feed.ErrDiverged), errors.Is(err, mvcc.ErrMismatch):
		// URLs that lead to another cluster can be put right, so they end nothing.
		if _, err := l.inspect(ctx, l.member.View().Move); err != nil {
			return err
		}
		return l.giveUp(ctx, describe(err))
	}
	return err
}

// giveUp keeps the copy as it is. It may hold writes that the source has lost, so
// only the operator can decide to load again.
func (l *Leader) giveUp(ctx context.Context, why string) error {
	l.options.Logger.Error("the source was restored or replaced, so this cluster has stopped following it", "evidence", why)
	return l.record(ctx, state.Step{Action: state.StepDiverged, Reason: why})
}

func (l *Leader) resume(ctx context.Context, view *state.View) error {
	position := feed.Position{
		ClusterID: view.Move.Source.ClusterID, Revision: view.KV.Revision(), Compacted: max(view.KV.Compacted(), 0),
		Leases: make(map[int64]int64, view.Leases.Len()),
	}
	for known := range view.Leases.All() {
		if known.TTLMicros != lease.UnknownTTLMicros {
			position.Leases[known.ID] = known.TTL()
		}
	}
	if position.Revision > max(position.Compacted, 1) {
		var err error
		position.Digest, err = digestOf(view.KV, position.Revision)
		if err != nil {
			return err
		}
	}
	updates, err := l.member.Source(view.Move).Resume(position)
	if err != nil {
		return err
	}
	defer updates.Close()
	c := &copier{Leader: l, position: position}
	return c.follow(ctx, updates)
}

// eachChange visits the changes of one revision.
func eachChange(kv *mvcc.View, revision int64, visit func(*mvcc.Event)) (err error) {
	for next := (mvcc.Position{Revision: revision}); err == nil && next.Revision == revision; {
		next, err = kv.Events(nil, nil, next, revision, func(e *mvcc.Event) bool {
			visit(e)
			return true
		})
	}
	return err
}

func digestOf(kv *mvcc.View, revision int64) (uint64, error) {
	var r feed.Revision
	err := eachChange(kv, revision, func(e *mvcc.Event) {
		row := e.KV
		if e.Deleted {
			row, _ = proto.Marshal(&mvccpb.KeyValue{Key: e.Key}) // Bytes alone cannot fail.
		}
		r.Add(e.Deleted, row)
	})
	return r.Digest(), err
}

// load replaces the keys with a snapshot's, and follows from there. The cause is nil
// for a load that had begun before.
func (l *Leader) load(ctx context.Context, cause error) error {
	// A restore that raises the revision looks like a compaction, except to inspect.
	move := l.member.View().Move
	if _, err := l.inspect(ctx, move); err != nil {
		return err
	}
	if cause != nil {
		l.setProblem("copying the source", fmt.Errorf("loading a new snapshot, because %w", cause))
	}
	if move.Mode != state.Loading {
		if err := l.step(ctx, move, state.Step{Action: state.StepBehind}); err != nil {
			return err
		}
	}
	snapshot, updates, err := l.member.Source(move).Start(ctx)
	if err != nil {
		return fmt.Errorf("cannot take a snapshot of the source: %w", err)
	}
	defer updates.Close()
	c := &copier{Leader: l, position: snapshot.Position}
	if err := errors.Join(c.loadSnapshot(ctx, snapshot), snapshot.Close()); err != nil {
		return err
	}
	return c.follow(ctx, updates)
}

func authOf(s *Snapshot) *auth.Backup {
	return &auth.Backup{Enabled: s.AuthEnabled, Revision: s.AuthRevision, Users: s.Users, Roles: s.Roles}
}

func (c *copier) loadSnapshot(ctx context.Context, snapshot *Snapshot) error {
	move := c.member.View().Move
	if move.Diverged != "" {
		return state.ErrOvertaken
	}
	c.options.Logger.Info("loading the source's snapshot", "revision", snapshot.Position.Revision)
	begin := state.Step{
		Action: state.StepLoad, ClusterID: snapshot.Position.ClusterID, Compacted: snapshot.Compacted, Bump: snapshot.Bump, Auth: authOf(snapshot),
	}
	if err := c.step(ctx, move, begin); err != nil {
		return err
	}
	c.noteAuth(snapshot.Auth)
	move = c.member.View().Move

	// The rows after the compaction point are whole revisions, like those to come.
	loadEpoch := move.Epoch
	endLoad := func() error {
		if loadEpoch == 0 {
			return nil
		}
		if err := c.flush(ctx, loadEpoch); err != nil {
			return err
		}
		loadEpoch = 0
		if err := c.step(ctx, move, state.Step{Action: state.StepConsistent}); err != nil {
			return err
		}
		return c.sync(ctx, 0)
	}
	var last int64
	_, err := snapshot.History(func(change etcdfile.Change) (err error) {
		if change.Revision > snapshot.Compacted {
			err = endLoad()
		}
		if err == nil && c.rows.Bytes() >= mirrorBytes && (loadEpoch != 0 || change.Revision != last) {
			err = c.flush(ctx, loadEpoch)
		}
		last = change.Revision
		c.add(change)
		return err
	})
	if err == nil {
		err = endLoad()
	}
	if err != nil {
		return err
	}
	return c.flush(ctx, 0)
}

func (c *copier) add(change etcdfile.Change) {
	c.rows.Add(mvcc.Row{Revision: change.Revision, Sub: change.Sub, Deleted: change.Delete, KV: change.KeyValue})
}

func (c *copier) flush(ctx context.Context, loadEpoch uint64) error {
	if c.rows.Bytes() == 0 {
		return nil
	}
	command := c.rows.Take(c.term, loadEpoch)
	if len(command.Body) > maxMirrorBytes {
		return fmt.Errorf("a revision of %d bytes is too large to copy; compact the source past it", len(command.Body))
	}
	_, err := c.member.Do(ctx, command)
	return err
}

// follow applies updates until the feed fails, or this cluster stops following. Each
// command takes all that came while the last was being committed.
func (c *copier) follow(ctx context.Context, updates Feed) error {
	c.locked(func() { c.feed = updates })
	defer c.locked(func() {
		c.feed = nil
		c.mark = nil
	})
	for {
		view := c.member.View()
		if !view.Move.Mode.Follows() || view.Move.Diverged != "" {
			return nil
		}
		update, err := c.next(ctx, updates)
		if update.Revision != nil {
			for change := range update.Revision.Changes() {
				c.add(change)
			}
			c.locked(func() { c.stragglers.noteRevision(c.member.Now(), view, update.Revision) })
			if updates.Backlog() > 0 && c.rows.Bytes() < mirrorBytes {
				continue
			}
		}
		if err := cmp.Or(c.flush(ctx, 0), err); err != nil {
			return err
		}
		if update.Mark != nil {
			if err := c.applyMark(ctx, update.Mark); err != nil {
				return err
			}
		}
	}
}

// next returns no update if none comes for a while.
func (c *copier) next(ctx context.Context, updates Feed) (feed.Update, error) {
	limited, cancel := c.member.WithTimeout(ctx, retryInterval)
	defer cancel()
	update, err := updates.Next(limited)
	if err != nil && errors.Is(err, limited.Err()) {
		return feed.Update{}, ctx.Err()
	}
	return update, err
}

func (c *copier) applyMark(ctx context.Context, mark *feed.Mark) error {
	c.position.Advance(feed.Update{Mark: mark})
	if err := c.sync(ctx, mark.Compacted); err != nil {
		return err
	}
	lag := max(c.member.Now().Sub(mark.Time), 0)
	c.locked(func() {
		c.mark = mark
		c.report.LevelAt = mark.Time
		c.report.Lag = lag
	})
	move := c.member.View().Move
	if lag >= levelLag {
		return nil
	}
	c.setProblem("copying the source", nil)
	if move.Mode != state.Loading {
		return nil
	}
	c.options.Logger.Info("caught up with the source", "revision", mark.Revision)
	return c.step(ctx, move, state.Step{Action: state.StepLevel})
}

// sync brings the leases and the compaction point into line with the source's. It
// compares with the view, not with what it sent before, so no lost step matters.
func (c *copier) sync(ctx context.Context, compacted int64) error {
	view := c.member.View()
	granted, ended := compareLeases(view.Leases, c.position.Leases)
	for behind := compacted > max(view.KV.Compacted(), 0); behind || len(granted)+len(ended) > 0; behind = false {
		s := state.Step{Action: state.StepSync, Compacted: compacted}
		s.Granted, granted = cut(granted, maxSyncLeases)
		s.Ended, ended = cut(ended, maxSyncLeases)
		if err := c.record(ctx, s); err != nil {
			return err
		}
	}
	return nil
}

// compareLeases returns what a copy needs to match the source's list. Revisions wait
// for it, so it makes a second pass only if a lease is missing.
func compareLeases(copied *lease.View, listed map[int64]int64) (granted [][2]int64, ended []int64) {
	missing := len(listed)
	for have := range copied.All() {
		ttl, isListed := listed[have.ID]
		if isListed {
			missing--
		}
		switch {
		case !isListed && !copied.HasKeys(have.ID):
			ended = append(ended, have.ID)
		case isListed && (have.TTL() != max(ttl, 1) || have.TTLMicros == lease.UnknownTTLMicros):
			granted = append(granted, [2]int64{have.ID, ttl})
		}
	}
	for id, ttl := range listed {
		if missing == 0 {
			break
		}
		if _, live := copied.Get(id); !live {
			granted = append(granted, [2]int64{id, ttl})
			missing--
		}
	}
	slices.SortFunc(granted, func(a, b [2]int64) int { return cmp.Compare(a[0], b[0]) })
	return granted, ended
}

// cut returns at most n items, and the rest.
func cut[T any](items []T, n int) (first, rest []T) {
	n = min(n, len(items))
	return items[:n], items[n:]
}

// drain returns a mark that was read wholly after the call, once it has been applied.
func (l *Leader) drain(ctx context.Context) (*feed.Mark, error) {
	var asked Feed
	var serial uint64
	for {
		var mark *feed.Mark
		l.locked(func() {
			if l.feed != nil && l.feed != asked {
				asked = l.feed
				serial = asked.RequestMark()
			}
			mark = l.mark
		})
		if mark != nil && mark.Serial >= serial {
			return mark, nil
		}
		if l.member.Sleep(ctx, time.Millisecond) != nil {
			return nil, errors.New("the copy did not catch up with the source in time")
		}
	}
}
