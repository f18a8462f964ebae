package move

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/feed"
	"github.com/tenure-db/tenure/internal/state"
)

const (
	// idleInterval is how often a task looks for work, and retryInterval how long it
	// waits after a failure.
	idleInterval  = 50 * time.Millisecond
	retryInterval = 500 * time.Millisecond
	// Each login that is refused has cost the source a hash.
	deniedInterval = 5 * time.Second
	// callTimeout bounds a small request of the source.
	callTimeout = 3 * time.Second
	// maxProblemBytes bounds a message in the report.
	maxProblemBytes = 600
)

// Options is what a leader needs to know of its own member.
type Options struct {
	QuotaBytes int64
	Logger     *slog.Logger
}

// Leader is the leader's part in a move, for one term and one source. All that must
// outlast it is in the log, so its tasks may be stopped at any moment.
type Leader struct {
	member  Member
	options Options
	// term and sources say which term and which source it is for.
	term, sources uint64

	// mu is never held across a wait.
	mu       sync.Mutex
	report   state.Report
	problems map[string]string // By task.
	// feed is nil unless the source is being copied, and mark is the last from it
	// that has been applied.
	feed Feed
	mark *feed.Mark
	// auth is the source's status as of authAt, when its users were last read.
	auth       feed.Auth
	authAt     time.Time
	stragglers stragglers
	// kept says when to renew each lease of the etcd on the way back.
	kept map[int64]time.Time
}

// NewLeader takes a view of the term in which the member leads.
func NewLeader(member Member, view *state.View, o Options) *Leader {
	l := &Leader{member: member, options: o, term: view.Term, sources: view.Move.Sources, problems: map[string]string{}}
	l.report = view.Move.Report
	l.report.Stragglers = state.Stragglers{}
	return l
}

// Serves reports whether the leader is the one for a view. If not, it must be stopped.
func (l *Leader) Serves(view *state.View) bool {
	return view.Term == l.term && view.Move.Sources == l.sources
}

// Tasks returns the functions to run side by side. Each returns when its context ends.
func (l *Leader) Tasks() []func(context.Context) {
	return []func(context.Context){
		l.task("copying the source", idleInterval, l.copy),
		l.task("copying users and roles", idleInterval, l.copyAuth),
		l.task("looking at the source", surveyInterval, l.survey),
		l.task("comparing hashes", idleInterval, l.compareIfAsked),
		l.task("serving a request", idleInterval, l.steer),
		l.task("guarding leases", guardInterval, l.guard),
		l.task("renewing etcd's leases", idleInterval, l.keepLeases),
		l.task("reporting", surveyInterval, l.publish),
	}
}

// task repeats a piece of work. Its last failure stands in the report until it succeeds.
func (l *Leader) task(name string, interval time.Duration, work func(context.Context, *state.View) error) func(context.Context) {
	return func(ctx context.Context) {
		for {
			view := l.member.View()
			if !l.Serves(view) {
				return
			}
			err := work(ctx, view)
			if ctx.Err() != nil {
				return
			}
			pause := interval
			if !errors.Is(err, state.ErrOvertaken) {
				l.setProblem(name, err)
				pause = max(interval, pauseAfter(err))
			}
			if l.member.Sleep(ctx, pause) != nil {
				return
			}
		}
	}
}

func pauseAfter(err error) time.Duration {
	switch {
	case errors.Is(err, feed.ErrDenied):
		return deniedInterval
	case err != nil:
		return retryInterval
	}
	return 0
}

func (l *Leader) setProblem(task string, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err == nil {
		delete(l.problems, task)
		return
	}
	if problem := describe(err); problem != l.problems[task] {
		l.problems[task] = problem
		l.options.Logger.Warn("the move has a problem", "while", task, "problem", problem)
	}
}

// describe returns an error's text for an operator.
func describe(err error) string {
	text := err.Error()
	var coded interface{ GRPCStatus() *status.Status }
	if errors.As(err, &coded) {
		s := coded.GRPCStatus()
		text = strings.ReplaceAll(text, s.String(), strings.TrimPrefix(s.Message(), "tenure: "))
	}
	text = strings.ReplaceAll(text, "\n", "; ")
	return strings.ToValidUTF8(text[:min(len(text), maxProblemBytes)], "")
}

// step takes a step in the epoch of the move on which it was decided.
func (l *Leader) step(ctx context.Context, decidedOn *state.Move, s state.Step) error {
	if decidedOn.Sources != l.sources {
		return state.ErrOvertaken
	}
	s.Term = l.term
	s.Epoch = decidedOn.Epoch
	_, err := l.member.Do(ctx, s.Command())
	return err
}

// record takes a step that only brings facts, which hold in any epoch.
func (l *Leader) record(ctx context.Context, s state.Step) error {
	for {
		move := l.member.View().Move
		err := l.step(ctx, move, s)
		if !errors.Is(err, state.ErrOvertaken) || l.member.View().Move.Epoch == move.Epoch {
			return err
		}
	}
}

// locked runs a change of the leader's shared fields.
func (l *Leader) locked(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
}

// publish commits the report.
func (l *Leader) publish(ctx context.Context, view *state.View) error {
	if view.Move.Mode == state.Own {
		return nil
	}
	var report state.Report
	l.locked(func() {
		report = l.report
		report.At = l.member.Now()
		report.Problems = slices.Compact(slices.Sorted(maps.Values(l.problems)))
		report.SpoolBytes = 0
		if l.feed != nil {
			report.SpoolBytes = l.feed.Backlog()
		}
	})
	return l.record(ctx, state.Step{Action: state.StepReport, Report: report})
}

// steer serves the operator's request, if there is one. If that fails, it commits
// the refusal, unless the request has been answered after all.
func (l *Leader) steer(ctx context.Context, view *state.View) error {
	if !view.Move.Pending() {
		return nil
	}
	var failure error
	switch ask := view.Move.Asked; {
	case ask.Action == state.AskBack:
		failure = l.goBack(ctx, view)
	case view.Move.Mode == state.Fencing:
		failure = l.fenceAndSwitch(ctx, view.Move)
	case l.member.Now().After(ask.By):
		failure = errors.New("no leader took up the request in time")
	case ask.Action == state.AskFinish:
		failure = l.finish(ctx, view.Move)
	case ask.Force:
		failure = l.force(ctx, view.Move)
	default:
		failure = l.cutOver(ctx, view.Move)
	}
	move := l.member.View().Move
	if failure == nil || ctx.Err() != nil || !move.Pending() || move.Requests != view.Move.Requests {
		return nil
	}
	reason := describe(failure)
	if err := l.step(ctx, move, state.Step{Action: state.StepRefuse, Reason: reason}); err != nil {
		return err
	}
	l.options.Logger.Warn("a request was refused", "request", "move "+move.Asked.Action, "reason", reason)
	if move.Mode != state.Fencing {
		return nil
	}
	return l.lift(ctx, l.member.View().Move, move.Fence(), move.Source.Tenure)
}
