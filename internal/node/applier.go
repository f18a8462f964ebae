package node

import (
	"time"

	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/storage/store"
)

// stateJob is entries to apply, or else a snapshot to install.
type stateJob struct {
	entries replica.Committed
	install *installJob
}

type installJob struct {
	staged store.Replacement
	index  uint64
	done   chan struct{}
}

const (
	// backlogPoll is how soon an idle applier sweeps again after a backlog in the store.
	backlogPoll = 100 * time.Millisecond
	// A long sweep rests after each turn, unless entries come. Go gives a goroutine
	// that never blocks 10 ms at a time, and while the store's merges fill the other
	// cores, a write would wait that long at each of its steps.
	sweepTurn = 2 * time.Millisecond
	sweepRest = time.Millisecond
)

// always is a channel that never blocks a receiver.
var always = func() chan struct{} {
	c := make(chan struct{})
	close(c)
	return c
}()

// runApplier takes turns between entries and one bounded step of background
// compaction, so that neither can starve the other.
func (n *Node) runApplier(a *replica.Applier) error {
	var next <-chan struct{} = always
	var retry <-chan time.Time
	var turnBegan time.Time
	apply := func(jobs []stateJob) error { return n.apply(a, jobs) }
	for n.ctx.Err() == nil {
		select {
		case <-next:
		case <-a.Woken():
		case <-retry:
		case <-n.ctx.Done():
			return nil
		}
		if next != always {
			turnBegan = time.Now()
		}
		if err := n.stateJobs.drain(apply); err != nil {
			return err
		}
		next = n.stateJobs.filled
		if a.View().KV.Backlogged() {
			// A sweep reads the store, so entries would wait behind it.
			retry = time.After(backlogPoll)
			continue
		}
		more, err := n.sweep(a)
		if err != nil {
			return err
		}
		n.metrics.observeKeys(a.TakeKeyCounts())
		n.warnOfHistory(a.View().KV)
		if view := a.View(); view != n.View() {
			n.publish(view, nil)
			n.changed.Raise()
		}
		if more && time.Since(turnBegan) < sweepTurn {
			next = always
		} else if more {
			retry = time.After(sweepRest)
		}
	}
	return nil
}

func (n *Node) apply(a *replica.Applier, jobs []stateJob) error {
	var run []replica.Committed
	for _, job := range jobs {
		if job.install == nil {
			run = append(run, job.entries)
			continue
		}
		if err := n.applyEntries(a, run); err != nil {
			return err
		}
		if err := n.applySnapshot(a, job.install); err != nil {
			return err
		}
		run = nil
	}
	return n.applyEntries(a, run)
}

func (n *Node) applyEntries(a *replica.Applier, run []replica.Committed) error {
	if len(run) == 0 {
		return nil
	}
	before := n.View()
	began := time.Now()
	applied, err := a.Apply(run)
	if err != nil {
		return err
	}
	if err := n.followFormat(applied.View.Cluster.Format); err != nil {
		return err
	}
	n.publish(applied.View, applied.Events)
	n.announce(before, applied)
	n.cfg.Audit.Applied(&applied.Outcome)
	n.observeApply(time.Since(began), applied)
	return nil
}

func (n *Node) applySnapshot(a *replica.Applier, job *installJob) error {
	n.metrics.installingSnapshot.Set(1)
	defer n.metrics.installingSnapshot.Set(0)
	before := n.View()
	applied, err := a.Install(job.staged, job.index)
	if err != nil {
		return err
	}
	if err := n.followFormat(applied.View.Cluster.Format); err != nil {
		return err
	}
	n.metrics.snapshotsInstalled.Inc()
	n.publish(applied.View, nil)
	n.announce(before, applied)
	n.logger.Info("installed a snapshot", "index", job.index, "revision", applied.View.KV.Revision())
	job.staged.Discard()
	<-n.receiving
	close(job.done)
	return nil
}

// publish makes a view the current one, for reads and watches at the same moment.
func (n *Node) publish(view *state.View, events []mvcc.Event) {
	n.hub.Prepare(view, events)
	n.view.Store(view)
	n.hub.Wake()
}

// announce follows the publishing of a view.
func (n *Node) announce(before *state.View, applied replica.ApplyResult) {
	n.changed.Raise()
	if applied.View.Move != before.Move {
		n.moveChanged.Raise()
	}
	if applied.View.Cluster != before.Cluster {
		n.followCluster(before.Cluster, applied.View.Cluster)
	}
	n.tell(func(r *replica.Replica) { r.Applied(applied) })
}

// runFlusher flushes the state when the replica asks, and tells it how far the
// state is durable, which lets it truncate the log.
func (n *Node) runFlusher() error {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	for {
		durable, err := state.DurableIndex(n.store)
		if err != nil {
			return err
		}
		n.tell(func(r *replica.Replica) { r.Durable(durable) })
		select {
		case <-n.flushes:
			if err := n.store.Flush(); err != nil {
				return err
			}
		case <-ticker.C:
		case <-n.ctx.Done():
			return nil
		}
	}
}
