package node

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tenure-db/tenure/internal/node/peer"
	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/watch"
	"github.com/tenure-db/tenure/internal/storage/datadir"
	"github.com/tenure-db/tenure/internal/storage/pebblestore"
	"github.com/tenure-db/tenure/internal/storage/raftlog"
	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/wake"
)

// ErrRemoved is why a member stops once it has been removed from its cluster.
var ErrRemoved = peer.ErrRemoved

var errStopped = errors.New("stopped")

// Node is a running member. It is safe for concurrent use.
type Node struct {
	cfg     Config
	id      datadir.Identity
	origin  uint64
	logger  *slog.Logger
	metrics *metrics

	store     *pebblestore.Store
	log       *raftlog.Log
	hub       *watch.Hub
	port      *peer.Port
	transport *peer.Transport

	inbox     *mailbox[*Call]
	events    chan func(*replica.Replica)
	logJobs   *mailbox[logJob]
	stateJobs *mailbox[stateJob]
	flushes   wake.Signal
	reads     readGate
	renewals  renewalGate
	disks     diskGuard
	logReads  logReads
	history   historyWatch
	receiving chan struct{} // Held while a snapshot is staged.
	slowSyncs int           // How many in a row. It belongs to the appender.

	syncBegan   atomic.Pointer[time.Time] // Nil unless the appender is writing.
	view        atomic.Pointer[state.View]
	status      atomic.Pointer[replica.Status]
	changed     wake.Broadcast
	moveChanged wake.Broadcast
	leaderless  wake.Broadcast
	ready       chan struct{}

	ctx     context.Context
	halt    context.CancelCauseFunc
	running sync.WaitGroup
	stop    func() error
}

// Start opens the member's data, or creates it, and joins the cluster's work.
// It does not wait for a quorum: see Ready. The context covers only the start.
func Start(ctx context.Context, cfg Config) (*Node, error) {
	n := &Node{
		cfg: cfg, origin: datadir.NewDiskID(), logger: cfg.Logger,
		inbox: newMailbox[*Call](), logJobs: newMailbox[logJob](), stateJobs: newMailbox[stateJob](),
		events:  make(chan func(*replica.Replica), maxEvents),
		flushes: wake.NewSignal(), receiving: make(chan struct{}, 1), ready: make(chan struct{}),
	}
	n.reads.opened = wake.NewSignal()
	n.renewals.open = map[string]*renewalGroup{}
	n.disks.remeasure = wake.NewSignal()
	n.disks.alarmsDue = wake.NewSignal()
	n.ctx, n.halt = context.WithCancelCause(context.Background())
	n.stop = sync.OnceValue(n.shutDown)
	n.metrics = newMetrics(cfg.Metrics)
	n.port = peer.Listen(cfg.PeerListeners, n.peerPages(), cfg.Logger)
	if err := n.start(ctx); err != nil {
		n.halt(err)
		n.port.Close()
		return nil, errors.Join(n.withRepair(err), n.closeDisks())
	}
	return n, nil
}

func (n *Node) start(ctx context.Context) error {
	applier, err := n.openData(ctx)
	if err != nil {
		return err
	}
	view := applier.View()
	n.view.Store(view)
	n.hub = watch.NewHub(n.View, watch.Options{RingBytes: n.cfg.caches().events, Metrics: n.cfg.Metrics})
	if n.cfg.InitialCorruptCheck {
		if err := n.checkAgainstPeers(ctx); err != nil {
			return err
		}
	}
	r, err := replica.New(replica.Config{
		ID: n.id.MemberID, Origin: n.origin, Logger: n.logger,
		Heartbeat: n.cfg.Heartbeat, ElectionTimeout: n.cfg.ElectionTimeout, RequestTimeout: n.RequestTimeout(),
		QuotaBytes: n.cfg.QuotaBytes, FlushEntries: n.cfg.SnapshotCount, CatchUpEntries: n.cfg.CatchUpEntries,
		ReadApplied:   n.readApplied,
		PipelineBytes: replica.DefaultPipelineBytes, BacklogBytes: n.cfg.backlogBytes(),
	}, n.log, view, 0)
	if err != nil {
		return err
	}
	n.startDiskGuard(r)
	n.status.Store(new(r.Status()))
	l := &loop{Node: n, replica: r, epoch: time.Now()}
	n.transport = n.newTransport(l)
	n.transport.SetCluster(view.Cluster)
	n.exportGauges()
	n.exportFormat()

	n.spawn("the raft loop", l.run)
	n.spawn("the raft log", n.runAppender)
	n.spawn("the state machine", func() error { return n.runApplier(applier) })
	n.spawn("flushing the state", n.runFlusher)
	n.spawn("joining the cluster", n.publishSelf)
	n.spawn("looking for the leader", n.lookForLeader)
	n.spawn("raising the format", n.raiseFormat)
	n.spawn("the disk guard", n.guardDisks)
	n.spawn("keeping the alarms", n.keepAlarms)
	n.spawn("checking the raft log", n.verifyLog)
	n.spawn("watching the syncs", n.reportStuckSyncs)
	n.spawn("auto-compaction", n.autoCompact)
	n.spawn("the corruption check", n.checkPeriodically)
	n.leaveIfRemoved(view.Cluster)
	n.transport.Serve()
	n.logger.Info("started", "member", hex(n.id.MemberID), "cluster", hex(n.id.ClusterID),
		"applied", view.Index, "revision", view.KV.Revision())
	return nil
}

// spawn runs a part of the member. If the part fails, the member stops: going
// on without it could lose or corrupt data. Raft and Pebble report damage by
// panicking, which is treated the same way.
func (n *Node) spawn(part string, run func() error) {
	n.running.Go(func() {
		defer func() {
			if cause := recover(); cause != nil {
				n.logger.Error("recovered from a panic", "part", part, "stack", string(debug.Stack()))
				n.halt(fmt.Errorf("%s failed: %v", part, cause))
			}
		}()
		if err := run(); err != nil {
			n.halt(fmt.Errorf("%s failed: %w", part, err))
		}
	})
}

// every calls step at each interval until it fails or the member stops.
func (n *Node) every(interval time.Duration, step func() error) error {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			if err := step(); err != nil {
				return err
			}
		case <-n.ctx.Done():
			return nil
		}
	}
}

// Halt ends the member's work, and so releases the calls that wait for a full disk.
// The stores stay open until Stop.
func (n *Node) Halt() { n.halt(errStopped) }

// Stop ends the member and closes its stores. Calls in progress fail.
func (n *Node) Stop() error { return n.stop() }

// shutDown does not wait for ever on a disk that has failed or hangs. All that
// was acknowledged is in the log already.
func (n *Node) shutDown() error {
	n.Halt()
	patience := 30 * time.Second
	if n.Err() != nil {
		patience = 2 * time.Second
	}
	closed := make(chan error, 1)
	go func() { closed <- n.finishAndClose() }()
	select {
	case err := <-closed:
		return err
	case <-time.After(patience):
		return errors.New("stopped without closing the stores, because the disk does not answer")
	}
}

func (n *Node) finishAndClose() error {
	n.transport.Stop()
	n.running.Wait()
	var err error
	if cause := n.Err(); cause == nil || errors.Is(cause, ErrRemoved) {
		err = n.store.Flush() // Spares the next start its replay.
	}
	if store.IsDiskFull(err) {
		err = nil
	}
	return errors.Join(err, n.closeDisks())
}

// Ready is closed once the member has reached a quorum and caught up.
func (n *Node) Ready() <-chan struct{} { return n.ready }

// Done is closed when the member stops working, by Stop or for the cause in Err.
func (n *Node) Done() <-chan struct{} { return n.ctx.Done() }

// Err returns why the member stopped by itself, or nil.
func (n *Node) Err() error {
	if cause := context.Cause(n.ctx); !errors.Is(cause, errStopped) {
		return n.withRepair(cause)
	}
	return nil
}

// View returns the state as this member has applied it. Watches and reads share
// it, so neither is ever ahead of the other.
func (n *Node) View() *state.View { return n.view.Load() }

// Changed returns a channel that is closed when there is a newer view. Call it
// before View.
func (n *Node) Changed() <-chan struct{} { return n.changed.Next() }

// Leaderless returns a channel that is closed once the member has had no leader
// for three election timeouts, and at each turn while that lasts.
func (n *Node) Leaderless() <-chan struct{} { return n.leaderless.Next() }

// Watches returns the hub that delivers this member's events.
func (n *Node) Watches() *watch.Hub { return n.hub }

// Store returns the applied state's rows, for reading only.
func (n *Node) Store() *pebblestore.Store { return n.store }

// Connected reports whether the member with the given ID can be reached.
func (n *Node) Connected(id uint64) bool { return id == n.id.MemberID || n.transport.Connected(id) }

// RequestTimeout is how long Do and Read wait before they give up.
func (n *Node) RequestTimeout() time.Duration { return n.cfg.requestTimeout() }

// MinLeaseTTL is the shortest lease, in seconds: one that outlasts an election.
func (n *Node) MinLeaseTTL() int64 { return int64(math.Ceil(1.5 * n.cfg.ElectionTimeout.Seconds())) }

// Status is a member's place in its cluster. Leader is zero if it knows of none.
type Status struct {
	ClusterID, MemberID           uint64
	Leader, Term, Commit, Applied uint64
	Learner                       bool
}

// Status returns what the member knows now, without asking any other.
func (n *Node) Status() Status {
	s := n.status.Load()
	view := n.View()
	self, _ := view.Cluster.Get(n.id.MemberID)
	return Status{
		ClusterID: n.id.ClusterID, MemberID: n.id.MemberID, Learner: self.Learner,
		Leader: s.Leader, Term: s.Term, Commit: max(s.Commit, view.Index), Applied: view.Index,
	}
}

func (n *Node) leads() bool { return n.status.Load().Leader == n.id.MemberID }

func hex(id uint64) string { return fmt.Sprintf("%x", id) }
