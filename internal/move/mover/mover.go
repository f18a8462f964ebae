// Package mover runs package move on a real member: it gives that its goroutines,
// its clock and its connections to the other cluster. While the cluster is not
// moving, it holds no connection and its one goroutine sleeps.
package mover

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/move"
	"github.com/tenure-db/tenure/internal/node"
	"github.com/tenure-db/tenure/internal/state"
)

// leaderInterval is how often a member of a moving cluster looks whether it leads.
const leaderInterval = 20 * time.Millisecond

// Options are a member's settings for a move.
type Options struct {
	// URLs and Standby start an empty cluster following. Later, URLs only replace
	// those that it started with.
	URLs    []string
	Standby bool
	// TLS, User and Password are for any cluster that this one follows or hands over to.
	TLS            func() *tls.Config
	User, Password string
	// Dir holds the source's snapshot and spool while this member leads.
	Dir        string
	QuotaBytes int64

	Logger  *slog.Logger
	Metrics prometheus.Registerer
}

// Mover is one member's part in moves. It is safe for concurrent use.
type Mover struct {
	*move.Passage
	node    *node.Node
	options Options
	metrics metrics

	mu sync.Mutex
	// link is to the source of the latest move, or nil.
	link *link
	// unstarted says why the request to follow has not applied, if it has been made.
	unstarted atomic.Pointer[string]

	stop func()
}

// Start fails if the member is to follow, and has data of its own.
func Start(n *node.Node, o Options) (*Mover, error) {
	if len(o.URLs) > 0 && n.View().RefusesToFollow(o.URLs) {
		return nil, errOwnData
	}
	m := &Mover{node: n, options: o}
	m.Passage = move.NewPassage(member{m.node, m}, n.RequestTimeout())
	m.metrics = newMetrics(n, o.Metrics)
	m.stop = background(m.run)
	return m, nil
}

var errOwnData = errors.New("--follow would destroy this cluster's own data: remove the flag, or start every member with an empty data directory")

// background runs some tasks, and returns the function that ends them and waits for them.
func background(tasks ...func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	for _, task := range tasks {
		running.Go(func() { task(ctx) })
	}
	return func() {
		cancel()
		running.Wait()
	}
}

// Stop ends this member's part. Another member goes on with a move in progress.
func (m *Mover) Stop() {
	m.stop()
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.link != nil {
		m.link.close()
	}
}

// AwaitReady waits until a cluster that starts out by following has caught up once.
// The member must have reached its quorum.
func (m *Mover) AwaitReady(ctx context.Context) error {
	self := member{m.node, m}
	for m.mustAsk(m.node.View().Move) {
		ask := state.Ask{Action: state.AskFollow, Source: state.Source{URLs: m.options.URLs}, Standby: m.options.Standby, Random: rand.Uint64()}
		_, err := m.node.Do(ctx, ask.Command())
		if errors.Is(err, state.ErrOwnData) {
			return errOwnData
		}
		if err == nil {
			break
		}
		cause := status.Convert(err).Message()
		if last := m.unstarted.Swap(&cause); last == nil || *last != cause {
			m.options.Logger.Warn("cannot start to follow yet", "cause", cause)
		}
		if err := self.Sleep(ctx, 10*leaderInterval); err != nil {
			return err
		}
	}
	m.explainFlags(m.node.View().Move)
	_, err := self.Await(ctx, func(v *state.View) bool { return !v.Move.FirstLoad() })
	return err
}

// mustAsk reports whether the cluster has yet to hear of this member's --follow.
func (m *Mover) mustAsk(current *state.Move) bool {
	urls := m.options.URLs
	changed := current.Mode.Follows() && !current.Source.Assigned && !slices.Equal(urls, current.Source.URLs)
	return len(urls) > 0 && (changed || !current.HasFollowed(urls))
}

func (m *Mover) explainFlags(current *state.Move) {
	switch {
	case len(m.options.URLs) == 0:
	case current.Mode.Writes() && m.options.Standby:
		m.options.Logger.Warn("this cluster was promoted, and takes writes despite --standby: remove --follow and --standby, or wipe it to make it a standby again")
	case !current.Mode.Follows() || current.Source.Assigned:
		m.options.Logger.Info("--follow and --standby have no effect after a cutover, and can be removed")
	case current.Standby != m.options.Standby:
		m.options.Logger.Warn("--standby cannot be changed once a cluster has started to follow", "standby", current.Standby)
	}
}

// Delay says what AwaitReady is waiting for, or returns nil.
func (m *Mover) Delay() error {
	view := m.node.View()
	report := &view.Move.Report
	switch cause := m.unstarted.Load(); {
	case cause != nil && view.Move.FenceBase == 0:
		return errors.New("it cannot start to follow: " + *cause)
	case view.Move.Mode != state.Loading:
		return nil
	case view.Move.Diverged != "":
		return errors.New("the source was restored or replaced during the load: " + view.Move.Diverged)
	case len(report.Problems) > 0:
		return errors.New("it is loading the source: " + strings.Join(report.Problems, "; "))
	}
	return fmt.Errorf("it is loading the source, and has reached revision %d of %d", view.KV.Revision(), report.Revision)
}

// Check makes sure that this member could follow the cluster that is about to take over.
func (m *Mover) Check(ctx context.Context, successor state.Source) error {
	l := m.newLink(&state.Move{Source: successor})
	defer l.close()
	l.clusterID.Store(successor.ClusterID)
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	if _, err := l.Inspect(ctx); err != nil {
		return status.Errorf(codes.FailedPrecondition,
			"tenure: the source could not follow this cluster afterwards; give its members --follow-user, --follow-cacert, --follow-cert and --follow-key as needed: %v", err)
	}
	return nil
}

func (m *Mover) run(ctx context.Context) {
	for {
		changed := m.node.MoveChanged()
		if current := m.node.View().Move; current.Mode != state.Own {
			m.runMove(ctx)
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}

// runMove runs the leader's tasks whenever this member leads, until the cluster is on its own.
func (m *Mover) runMove(ctx context.Context) {
	defer background(m.Tell)()
	var leader *move.Leader
	stopLeader := func() {}
	defer func() { stopLeader() }()
	ticker := time.NewTicker(leaderInterval)
	defer ticker.Stop()
	for mode := state.Own; ; {
		changed := m.node.MoveChanged()
		view := m.node.View()
		if view.Move.Mode != mode {
			mode = view.Move.Mode
			m.options.Logger.Info("the mode of the move has changed", "mode", mode.String(), "revision", view.KV.Revision())
		}
		switch current := m.linkTo(view.Move); mode {
		case state.Guarding:
			current.takeOver()
		case state.Own:
			current.close()
			return
		}
		raft := m.node.Status()
		leads := raft.Leader == raft.MemberID && raft.Term == view.Term
		if leader != nil && (!leads || !leader.Serves(view)) {
			stopLeader()
			leader = nil
		}
		if leader == nil && leads {
			leader = move.NewLeader(member{m.node, m}, view, move.Options{QuotaBytes: m.options.QuotaBytes, Logger: m.options.Logger})
			stopLeader = background(leader.Tasks()...)
		}
		select {
		case <-changed:
		case <-ticker.C:
		case <-ctx.Done():
			return
		}
	}
}

// linkTo returns the link to a move's source. For a source that has been replaced,
// that link is closed.
func (m *Mover) linkTo(current *state.Move) *link {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.link != nil && m.link.number > current.Sources {
		old := m.newLink(current)
		old.close()
		return old
	}
	if m.link != nil && m.link.number < current.Sources {
		m.link.close()
		m.link = nil
	}
	if m.link == nil {
		m.link = m.newLink(current)
	}
	m.link.clusterID.CompareAndSwap(0, current.Source.ClusterID)
	return m.link
}

// member implements move.Member.
type member struct {
	*node.Node
	mover *Mover
}

func (m member) Source(current *state.Move) move.Source { return m.mover.linkTo(current) }

func (member) Now() time.Time { return time.Now() }

func (member) WithTimeout(ctx context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, d)
}

func (m member) Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return ctx.Err()
	case <-ctx.Done():
		return ctx.Err()
	case <-m.Done():
		return rpctypes.ErrGRPCStopped
	}
}
