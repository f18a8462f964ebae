package api

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/api/adminpb"
	"github.com/tenure-db/tenure/internal/move"
	"github.com/tenure-db/tenure/internal/state"
)

// staleStatusAfter is how long Status waits for a quorum before it answers without one.
const staleStatusAfter = 2 * time.Second

// moveService only puts requests into the log, and reads what the leader put there.
type moveService struct {
	*API
	adminpb.UnsafeMoveServer
}

func (s moveService) Status(ctx context.Context, _ *adminpb.MoveStatusRequest) (*adminpb.MoveStatus, error) {
	ctx, cancel := context.WithTimeout(ctx, staleStatusAfter)
	defer cancel()
	_, err := s.node.Read(ctx)
	answer := moveStatus(s.node.View())
	answer.Stale = err != nil
	return answer, nil
}

func (s moveService) Ask(ctx context.Context, r *adminpb.MoveRequest) (*adminpb.MoveStatus, error) {
	switch {
	case !slices.Contains([]string{state.AskCompare, state.AskCutover, state.AskFinish, state.AskBack, state.AskStay}, r.Action):
		return nil, errUnknownAction(r.Action)
	case r.Action == state.AskBack && len(r.Urls) == 0:
		return nil, status.Error(codes.InvalidArgument, "tenure: the way back needs etcd's client URLs")
	}
	return s.ask(ctx, state.Ask{
		Action: r.Action, Source: state.Source{URLs: r.Urls}, Force: r.Force, BumpRevision: r.BumpRevision,
		IgnoreStragglers: r.IgnoreStragglers, Pause: r.Pause, By: time.Now().Add(time.Duration(r.TimeoutNanos)),
	})
}

func (s moveService) HandOver(ctx context.Context, r *adminpb.HandOverRequest) (*adminpb.MoveStatus, error) {
	follower := state.Source{URLs: r.Urls, ClusterID: r.ClusterId}
	switch r.Action {
	case move.AskCheck:
		return moveStatus(s.node.View()), s.opts.Mover.Check(ctx, follower)
	case state.AskFreeze, state.AskThaw, state.AskHandOver:
		return s.ask(ctx, state.Ask{Action: r.Action, Source: follower, Fence: r.Fence, Standby: r.Standby})
	}
	return nil, errUnknownAction(r.Action)
}

func errUnknownAction(action string) error {
	return status.Errorf(codes.InvalidArgument, "tenure: this release knows no action %.40q", action)
}

func (s moveService) ask(ctx context.Context, ask state.Ask) (*adminpb.MoveStatus, error) {
	ask.Random = rand.Uint64()
	if _, err := s.Do(ctx, ask.Command()); err != nil {
		return nil, err
	}
	return moveStatus(s.node.View()), nil
}

func moveStatus(view *state.View) *adminpb.MoveStatus {
	m := view.Move
	report := &m.Report
	answer := &adminpb.MoveStatus{
		Mode: m.Mode.String(), Standby: m.Standby, Revision: view.KV.Revision(), Diverged: m.Diverged, FrozenBy: m.FrozenBy,
		ReportedUnixNanos: unixNanos(report.At), Problems: report.Problems,
		SourceUrls: m.Source.URLs, SourceVersion: report.Version, SourceRevision: report.Revision,
		SourceHeardUnixNanos: unixNanos(report.HeardAt), HandedOver: m.Source.Assigned,
		LevelUnixNanos: unixNanos(report.LevelAt), LagNanos: int64(report.LagAt(time.Now())),
		SwitchedRevision: m.Switched, GuardedLeases: int64(view.Leases.GuardedLen()), HeldLeases: int64(report.Held),
		Hashes: &adminpb.MoveHashes{
			Pending: report.Hashes.Number < m.Comparisons, Revision: report.Hashes.Revision, Agree: report.Hashes.Agree, Problem: report.Hashes.Problem,
		},
		Stragglers: &adminpb.MoveStragglers{
			Known: report.Stragglers.Known, Writes: int64(report.Stragglers.Writes), Key: report.Stragglers.Key,
			Leases: int64(report.Stragglers.Leases), Lease: report.Stragglers.Lease,
		},
		Answer: &adminpb.MoveAnswer{Number: m.Requests, Action: m.Asked.Action, Pending: m.Pending()},
	}
	if !m.Pending() {
		answer.Answer.Refusal = m.Refusal
	}
	if m.Mode == state.Own {
		answer.Problems = nil
	}
	return answer
}

func unixNanos(t time.Time) int64 {
	if t.IsZero() {
		return 0
	}
	return t.UnixNano()
}
