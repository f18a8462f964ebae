package move

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/dustin/go-humanize"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/feed"
	"github.com/tenure-db/tenure/internal/state"
)

const (
	// pauseTimeout is the longest that one leader holds writes for a switch. It is
	// under the request timeout, so that those writes can still go to the source.
	pauseTimeout = 5 * time.Second
	// quotaMargin is the share of its quota that the source must have free. On etcd
	// 3.4 and 3.5, raising NOSPACE would undo the fence.
	quotaMargin = 20
	// goneAttempts is how often a cluster must fail to answer before it counts as
	// stopped. That takes 2 s if it refuses connections, and 17 s if it is silent.
	goneAttempts = 5
)

// cutOver does all that can fail before writes are held, and then the rest.
func (l *Leader) cutOver(ctx context.Context, move *state.Move) error {
	if move.Diverged != "" {
		return fmt.Errorf("this cluster no longer follows the source: %s", move.Diverged)
	}
	condition, err := l.inspect(ctx, move)
	if err != nil {
		return fmt.Errorf("%w; if the source is gone for good, use --force", err)
	}
	if err := l.checkRoom(); err != nil {
		return err
	}
	if err := l.checkSource(ctx, move, condition); err != nil {
		return err
	}
	if !move.Standby && !move.Asked.IgnoreStragglers {
		if err := l.checkStragglers(ctx); err != nil {
			return err
		}
	}
	switch hashes := l.compare(ctx, move); {
	case hashes.Problem != "":
		return fmt.Errorf("the hashes could not be compared: %s", hashes.Problem)
	case !hashes.Agree:
		return fmt.Errorf("the hashes differ at revision %d; check that the source's members agree with each other, and load this cluster again", hashes.Revision)
	}
	if err := l.checkLevel(ctx, move); err != nil {
		return err
	}
	if err := l.step(ctx, move, state.Step{Action: state.StepFence, Tenure: condition.Server == Tenure}); err != nil {
		return err
	}
	return l.fenceAndSwitch(ctx, l.member.View().Move)
}

// checkRoom makes sure that this cluster could take the writes that it is about to get.
func (l *Leader) checkRoom() error {
	view := l.member.View()
	if alarms := view.Cluster.Alarms; len(alarms) > 0 {
		return fmt.Errorf("this cluster has the alarm %s", alarms[0].Type)
	}
	if quota := l.options.QuotaBytes; quota > 0 && view.LogicalBytes() >= quota {
		return fmt.Errorf("the data takes %s, which is over this cluster's --quota-backend-bytes", humanize.IBytes(uint64(view.LogicalBytes())))
	}
	return nil
}

func (l *Leader) checkSource(ctx context.Context, move *state.Move, condition Condition) error {
	if err := checkAlarms(move, condition); err != nil {
		return err
	}
	ctx, cancel := l.member.WithTimeout(ctx, 2*callTimeout)
	defer cancel()
	source := l.member.Source(move)
	switch condition.Server {
	case EarlyTenure:
		return errors.New("the source runs a release of Tenure that cannot hand over; upgrade it first")
	case Tenure:
		return source.Ask(ctx, state.Ask{Action: AskCheck, Source: l.self()})
	}
	quota, err := source.QuotaBytes(ctx)
	if err == nil && condition.Bytes > quota-quota/quotaMargin {
		return fmt.Errorf("the source has used %s of its quota of %s; compact and defragment it, or raise the quota",
			humanize.IBytes(uint64(condition.Bytes)), humanize.IBytes(uint64(quota)))
	}
	return err
}

// self returns this cluster as a source for another.
func (l *Leader) self() state.Source {
	cluster := l.member.View().Cluster
	self := state.Source{ClusterID: cluster.ID}
	for _, m := range cluster.Members {
		if !m.Learner {
			self.URLs = append(self.URLs, m.ClientURLs...)
		}
	}
	return self
}

// checkLevel leaves as little as it can for the pause.
func (l *Leader) checkLevel(ctx context.Context, move *state.Move) error {
	limited, cancel := l.member.WithTimeout(ctx, pauseTimeout)
	defer cancel()
	mark, err := l.drain(limited)
	if err != nil || mark.Auth.Known && l.checkAuth(mark) == nil {
		return err
	}
	return l.rereadAuth(ctx, move)
}

// fenceAndSwitch can be run again by each new leader, until the attempt is decided.
func (l *Leader) fenceAndSwitch(ctx context.Context, move *state.Move) error {
	if move.Mode != state.Fencing {
		return state.ErrOvertaken
	}
	began := l.member.Now()
	limited, cancel := l.member.WithTimeout(ctx, pauseTimeout)
	defer cancel()
	if err := l.setFence(limited, move, move.Fence(), move.Source.Tenure, true); err != nil {
		return fmt.Errorf("cannot fence the source: %w", err)
	}
	mark, err := l.drain(limited)
	if err != nil {
		return err
	}
	if mark.Unread > 0 {
		return fmt.Errorf("the source lists %d leases whose TTLs it cannot give yet; try again in a moment", mark.Unread)
	}
	if err := l.checkAuth(mark); err != nil {
		return err
	}
	// Of two clusters that fence one source, at least one sees the other here.
	condition, err := l.inspect(limited, move)
	if err != nil {
		return err
	}
	if err := checkAlarms(move, condition); err != nil {
		return err
	}
	if !slices.Contains(fencesOf(condition), move.Fence()) {
		return errors.New("something lifted the source's fence")
	}
	if err := l.step(ctx, move, state.Step{Action: state.StepSwitch, Revision: condition.Header.GetRevision()}); err != nil {
		return err
	}
	l.options.Logger.Info("this cluster has taken over from the source", "revision", mark.Revision, "pause", l.member.Now().Sub(began))
	return nil
}

func (l *Leader) setFence(ctx context.Context, move *state.Move, fence uint64, tenure, raised bool) error {
	ask := state.Ask{Action: state.AskThaw, Fence: fence}
	alarm := &pb.AlarmRequest{Action: pb.AlarmRequest_DEACTIVATE, Alarm: pb.AlarmType_CORRUPT, MemberID: fence}
	if raised {
		ask = state.Ask{Action: state.AskFreeze, Fence: fence, Source: l.self()}
		alarm.Action = pb.AlarmRequest_ACTIVATE
	}
	source := l.member.Source(move)
	if tenure {
		return source.Ask(ctx, ask)
	}
	_, err := source.Call(ctx, alarm)
	return err
}

// lift lifts a fence, if the log has ruled out its switch.
func (l *Leader) lift(ctx context.Context, move *state.Move, fence uint64, tenure bool) error {
	if !move.Abandoned(fence) {
		return nil
	}
	ctx, cancel := l.member.WithTimeout(ctx, callTimeout)
	defer cancel()
	if err := l.setFence(ctx, move, fence, tenure, false); err != nil {
		return fmt.Errorf("the source may still be fenced, and that will be lifted when it answers: %w", err)
	}
	return nil
}

// answers reports whether the other cluster has a quorum that this member can reach.
// One failure shows little: a member may have hung, or an election be under way.
func (l *Leader) answers(ctx context.Context, move *state.Move) bool {
	for attempt := 1; ; attempt++ {
		limited, cancel := l.member.WithTimeout(ctx, callTimeout)
		_, err := l.member.Source(move).Inspect(limited)
		cancel()
		if err == nil || errors.Is(err, feed.ErrDenied) {
			return true
		}
		if attempt == goneAttempts || l.member.Sleep(ctx, retryInterval) != nil {
			return ctx.Err() != nil // A leader that is stopping has learned nothing.
		}
	}
}

// force promotes a follower whose source is gone, or thaws a cluster whose standby is.
func (l *Leader) force(ctx context.Context, move *state.Move) error {
	switch {
	case !l.answers(ctx, move):
	case move.Mode == state.Frozen:
		return errors.New("the standby still answers, so both could take writes; if `tenure move status` there says own, wipe this cluster and start it with --follow")
	case move.Diverged != "":
		return errors.New("the source still answers, so both would take writes; stop it first")
	default:
		return errors.New("the source still answers, so both would take writes; run the cutover without --force, or stop the source first")
	}
	if err := l.step(ctx, move, state.Step{Action: state.StepForce}); err != nil {
		return err
	}
	l.options.Logger.Warn("this cluster was promoted by force, and the other must not be used again")
	return nil
}
