package node

import (
	"errors"
	"fmt"
	"time"

	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/storage/store"
)

// logJob is one turn's work for the log.
type logJob struct {
	appends []replica.Append
	// staged is set if one of the appends installs a snapshot. There is never
	// more than one on its way.
	staged   store.Replacement
	truncate uint64
}

const (
	// logQuietTime is how long the log keeps, for new entries, the space that its
	// last truncation or reset freed.
	logQuietTime = 5 * time.Second
	// While every sync takes a quarter of a heartbeat or more, the log's files grow
	// larger, so that writes seldom wait for the syncs that beginning one takes.
	slowSyncsInARow   = 3
	slowDiskFileBytes = 64 << 20
)

func (n *Node) runAppender() (err error) {
	quiet := time.NewTimer(logQuietTime)
	defer quiet.Stop()
	for lastBase := uint64(0); err == nil; {
		select {
		case <-n.logJobs.filled:
			err = errors.Join(n.logJobs.drain(n.persist), n.logWritten())
			if base, _ := n.log.Span(); base != lastBase {
				lastBase = base
				quiet.Reset(logQuietTime)
			}
		case <-quiet.C:
			err = n.log.Shrink()
		case <-n.ctx.Done():
			return nil
		}
	}
	return err
}

func (n *Node) persist(jobs []logJob) error {
	all := jobs[0]
	for _, job := range jobs[1:] {
		all.appends = append(all.appends, job.appends...)
		all.truncate = max(all.truncate, job.truncate)
		if job.staged != nil {
			all.staged = job.staged
		}
	}
	n.log.Forget(all.truncate)
	if len(all.appends) > 0 {
		began := time.Now()
		if all.staged == nil {
			n.syncBegan.Store(&began)
		}
		err := replica.Persist(n.log, all.appends, func(index uint64) error { return n.install(all.staged, index) })
		n.syncBegan.Store(nil)
		if err != nil {
			return err
		}
		if all.staged == nil {
			n.observeSync(time.Since(began))
		}
		for _, a := range all.appends {
			add(n.metrics.logBytes, a.Bytes())
		}
		n.tell(func(r *replica.Replica) { r.Persisted(all.appends) })
	}
	return n.log.Reclaim()
}

func (n *Node) observeSync(took time.Duration) {
	n.metrics.logSync.Observe(took.Seconds())
	n.slowSyncs++
	if took < n.cfg.Heartbeat/4 {
		n.slowSyncs = 0
	}
	if n.slowSyncs >= slowSyncsInARow && !n.disks.latest.Load().isCrowded() {
		n.log.Stretch(slowDiskFileBytes)
	} else {
		n.log.Stretch(0)
	}
	if took > time.Second {
		n.logger.Warn("slow fdatasync", "took", took.String())
	}
}

// syncAge returns for how long the log has been waiting for its disk.
func (n *Node) syncAge() time.Duration {
	if began := n.syncBegan.Load(); began != nil {
		return time.Since(*began)
	}
	return 0
}

// StuckSync describes a write to the log that has not ended in an election timeout.
// The histogram of syncs and their warning know only of those that end.
func (n *Node) StuckSync() error {
	if age := n.syncAge(); age > n.cfg.ElectionTimeout {
		return fmt.Errorf("tenure: the raft log has been waiting %v for its disk", age.Round(time.Second/10))
	}
	return nil
}

func (n *Node) reportStuckSyncs() error {
	return n.every(10*n.cfg.ElectionTimeout, func() error {
		if err := n.StuckSync(); err != nil {
			n.logger.Warn("this member's disk does not answer", "error", err)
		}
		return nil
	})
}

// install has the applier switch to a snapshot, and waits until it has.
func (n *Node) install(staged store.Replacement, index uint64) error {
	job := &installJob{staged: staged, index: index, done: make(chan struct{})}
	n.stateJobs.push(stateJob{install: job})
	select {
	case <-job.done:
		return nil
	case <-n.ctx.Done():
		return errStopped
	}
}
