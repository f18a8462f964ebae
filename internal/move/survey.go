package move

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/state"
)

const (
	surveyInterval = time.Second
	// hashTimeout allows for a source that reads gigabytes from a slow disk.
	hashTimeout = 5 * time.Minute
	// hashAttempts allows for compactions that come between the two hashes.
	hashAttempts = 3
)

// survey looks at the source, and lifts what fences earlier attempts have left. One
// may even be raised long after its attempt, by a leader that was paused.
func (l *Leader) survey(ctx context.Context, view *state.View) error {
	move := view.Move
	guarding := move.Mode == state.Guarding && !move.Source.Tenure
	if !move.Mode.Follows() && !guarding {
		return nil
	}
	condition, err := l.inspect(ctx, move)
	if err != nil {
		return err
	}
	if guarding {
		return checkStillFenced(move, condition)
	}
	for _, fence := range fencesOf(condition) {
		if move.Abandoned(fence) {
			if err := l.lift(ctx, move, fence, condition.Server == Tenure); err != nil {
				return err
			}
		}
	}
	if move.Mode == state.Following && !move.Standby && move.Diverged == "" {
		if err := l.findStragglers(ctx, view); err != nil {
			return err
		}
	}
	return checkAlarms(move, condition)
}

// inspect asks the source for its condition, and gives up on one that was restored.
func (l *Leader) inspect(ctx context.Context, move *state.Move) (Condition, error) {
	var seen uint64
	l.locked(func() { seen = l.report.Index })
	limited, cancel := l.member.WithTimeout(ctx, callTimeout)
	defer cancel()
	condition, err := l.member.Source(move).Inspect(limited)
	if err != nil {
		return condition, err
	}
	if condition.Index < seen && move.Mode.Follows() && move.Source.ClusterID != 0 && move.Diverged == "" {
		why := fmt.Sprintf("the source's log is at entry %d, and was at %d", condition.Index, seen)
		return condition, errors.Join(state.ErrOvertaken, l.giveUp(ctx, why))
	}
	l.locked(func() {
		l.report.HeardAt = l.member.Now()
		l.report.Version = condition.Version
		l.report.Revision = condition.Header.GetRevision()
		l.report.Index = max(l.report.Index, condition.Index)
		l.report.Alarms = describeAlarms(move, condition)
	})
	return condition, nil
}

// fencesOf returns the IDs of all that could be fences, whoever raised them.
func fencesOf(c Condition) (fences []uint64) {
	if c.FrozenBy != 0 {
		fences = append(fences, c.FrozenBy)
	}
	for _, alarm := range c.Alarms {
		if alarm.Alarm == pb.AlarmType_CORRUPT {
			fences = append(fences, alarm.MemberID)
		}
	}
	return fences
}

// describeAlarms leaves out this cluster's own fences.
func describeAlarms(move *state.Move, c Condition) (alarms []string) {
	const most = 8
	for _, alarm := range c.Alarms {
		if !move.Raised(alarm.MemberID) && len(alarms) < most {
			alarms = append(alarms, fmt.Sprintf("%s on member %x", alarm.Alarm, alarm.MemberID))
		}
	}
	if c.FrozenBy != 0 && !move.Raised(c.FrozenBy) {
		alarms = append(alarms, "frozen by another standby")
	}
	return alarms
}

func checkAlarms(move *state.Move, c Condition) error {
	for _, alarm := range c.Alarms {
		if alarm.Alarm == pb.AlarmType_CORRUPT && state.LooksLikeFence(alarm.MemberID) && !move.Raised(alarm.MemberID) {
			return fmt.Errorf("another Tenure cluster has fenced the source (CORRUPT on member %x), so this copy may be out of date; "+
				"do not disarm that alarm or promote this cluster unless the other is lost for good; to follow the other, wipe this cluster", alarm.MemberID)
		}
	}
	if alarms := describeAlarms(move, c); len(alarms) > 0 {
		return fmt.Errorf("the other cluster has alarms, which must be dealt with there first: %s", strings.Join(alarms, ", "))
	}
	return nil
}

func checkStillFenced(move *state.Move, c Condition) error {
	switch {
	case c.Header.GetRevision() != move.Switched:
		return fmt.Errorf("the old source has taken writes that this cluster lacks: it has gone from revision %d to %d; stop it now",
			move.Switched, c.Header.GetRevision())
	case !slices.Contains(fencesOf(c), move.Fence()):
		return errors.New("the old source's fence has been lifted, so it takes writes again; stop it now")
	}
	return nil
}

func (l *Leader) compareIfAsked(ctx context.Context, view *state.View) error {
	move := view.Move
	var answered uint64
	l.locked(func() { answered = l.report.Hashes.Number })
	if answered >= move.Comparisons || move.Mode != state.Following && move.Mode != state.Guarding {
		return nil
	}
	l.compare(ctx, move)
	return l.publish(ctx, view)
}

// compare compares the hashes, and puts the outcome in the report.
func (l *Leader) compare(ctx context.Context, move *state.Move) state.Comparison {
	outcome := state.Comparison{Number: move.Comparisons}
	var err error
	for range hashAttempts {
		outcome.Revision, outcome.Agree, err = l.compareOnce(ctx, move)
		if !errors.Is(err, errCompactedApart) {
			break
		}
	}
	if err != nil {
		outcome.Problem = describe(err)
	} else if !outcome.Agree {
		l.options.Logger.Error("this cluster's hash differs from the source's", "revision", outcome.Revision)
	}
	l.locked(func() {
		if outcome.Number >= l.report.Hashes.Number {
			l.report.Hashes = outcome
		}
	})
	return outcome
}

var errCompactedApart = errors.New("the two clusters are compacted at different revisions")

func (l *Leader) compareOnce(ctx context.Context, move *state.Move) (revision int64, agree bool, err error) {
	hashing, cancel := l.member.WithTimeout(ctx, hashTimeout)
	defer cancel()
	theirs, err := l.member.Source(move).Hash(hashing)
	if err != nil {
		return 0, false, err
	}
	waiting, cancel := l.member.WithTimeout(ctx, callTimeout)
	defer cancel()
	view, err := l.member.Await(waiting, func(v *state.View) bool {
		return v.KV.Revision() >= theirs.Revision && max(v.KV.Compacted(), 0) >= theirs.Compacted
	})
	if err != nil {
		return 0, false, fmt.Errorf("this cluster has not reached the other's revision %d", theirs.Revision)
	}
	if max(view.KV.Compacted(), 0) != max(theirs.Compacted, 0) {
		return 0, false, errCompactedApart
	}
	ours, err := view.KV.HashKVWithBump(theirs.Revision, l.member.View().Move.Source.Bump)
	if err != nil && l.member.View().KV.Compacted() != view.KV.Compacted() {
		err = errCompactedApart
	}
	return theirs.Revision, ours.Sum == theirs.Sum, err
}
