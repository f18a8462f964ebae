package node

import (
	"errors"
	"sync"
	"time"

	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"
)

const (
	// readPatience is how long the loop waits for the log's disk. The page cache
	// answers well within it.
	readPatience = 5 * time.Millisecond
	// maxLogReads bounds the reads in progress, and so the memory that they hold.
	maxLogReads = 8
	// readLifetime is how long a slow read waits for raft to ask again.
	readLifetime = time.Second
)

// logReads are the reads of old entries for followers that lag. Raft makes them
// on the loop, where a slow disk would hold up the heartbeats. So each has a
// goroutine, and raft gets no entries until it has ended.
type logReads struct {
	mu      sync.Mutex
	byIndex map[uint64]chan []*raftpb.Entry
}

// readApplied implements replica.Config.ReadApplied.
func (n *Node) readApplied(lo, hi, maxBytes uint64) []*raftpb.Entry {
	result, isNew := n.startLogRead(lo, hi, maxBytes)
	var entries []*raftpb.Entry
	if isNew {
		select {
		case entries = <-result:
		case <-time.After(readPatience):
			n.metrics.slowLogReads.Inc()
		}
	} else {
		select {
		case entries = <-result:
		default:
		}
	}
	return entries[:min(uint64(len(entries)), hi-lo)]
}

// startLogRead returns nil if too many reads are in progress.
func (n *Node) startLogRead(lo, hi, maxBytes uint64) (result chan []*raftpb.Entry, isNew bool) {
	reads := &n.logReads
	reads.mu.Lock()
	defer reads.mu.Unlock()
	if result := reads.byIndex[lo]; result != nil || len(reads.byIndex) >= maxLogReads {
		return result, false
	}
	if reads.byIndex == nil {
		reads.byIndex = map[uint64]chan []*raftpb.Entry{}
	}
	result = make(chan []*raftpb.Entry)
	reads.byIndex[lo] = result
	n.spawn("reading the raft log", func() error {
		defer func() {
			reads.mu.Lock()
			defer reads.mu.Unlock()
			delete(reads.byIndex, lo)
		}()
		entries, err := n.log.Entries(lo, hi, maxBytes)
		if errors.Is(err, raft.ErrCompacted) {
			return nil // Raft will see that for itself.
		}
		if err != nil {
			return err
		}
		select {
		case result <- entries:
		case <-time.After(max(readLifetime, 2*n.cfg.Heartbeat)):
		case <-n.ctx.Done():
		}
		return nil
	})
	return result, true
}
