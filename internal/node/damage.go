package node

import (
	"errors"
	"fmt"
	"time"

	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/storage/journal"
	"github.com/tenure-db/tenure/internal/storage/raftlog"
	"github.com/tenure-db/tenure/internal/storage/store"
)

// verifyInterval is how often a running member looks for its log's files.
const verifyInterval = 2 * time.Second

// withRepair adds to a report of damage, or of a full disk, what the operator can do about it.
func (n *Node) withRepair(cause error) error {
	alone := "move the data directory away and restore a snapshot with `tenure snapshot restore`"
	switch {
	case errors.Is(cause, store.ErrDamaged):
	case errors.Is(cause, journal.ErrDamaged):
		alone += ", or start it once with --force-new-cluster, which keeps what can still be read and gives up the rest"
	case store.IsDiskFull(cause):
		return fmt.Errorf("%w. Make room on that disk, but delete nothing in the data directory, and start again", cause)
	default:
		return cause
	}
	return fmt.Errorf("%w. If the cluster has other members, replace this one: %s. If it has none, %s", cause, n.rejoinSteps(), alone)
}

func (n *Node) rejoinSteps() string {
	return fmt.Sprintf("run `etcdctl member remove %x` and `etcdctl member add`, "+
		"then start it on an empty data directory with --initial-cluster-state=existing; "+
		"or just start it on an empty one with --join CLIENT_URLS", n.id.MemberID)
}

// verifyLog stops a member whose log loses a file under it. It flushes the state
// first, since that is then the only copy here of what the file held.
func (n *Node) verifyLog() error {
	return n.every(verifyInterval, func() error {
		if err := n.log.Verify(); err != nil {
			return errors.Join(err, n.store.Flush())
		}
		return nil
	})
}

// salvage makes a cluster of this member alone from its state and what is left of
// its log. The damaged files stay until the state holds all of that, so a crash
// on the way leaves a member that still refuses to start unforced.
func (n *Node) salvage(damage error) (*replica.Applier, error) {
	if n.log != nil {
		err := n.log.Close()
		n.log = nil
		if err != nil {
			return nil, err
		}
	}
	view, hard, err := n.applySalvaged()
	if err != nil {
		return nil, fmt.Errorf("salvage the raft log: %w", err)
	}
	aside, err := journal.SetAside(n.logOptions(), "damaged-"+time.Now().UTC().Format("20060102T150405.000Z"))
	if err != nil {
		return nil, err
	}
	n.logger.Error("gave up the damaged part of the raft log, as --force-new-cluster allows; any later writes are lost",
		"damage", damage.Error(), "last-revision", view.KV.Revision(), "old-log", aside)

	fresh, err := raftlog.Open(n.logOptions(), 0)
	if err != nil {
		return nil, err
	}
	err = fresh.Reset(view.Index, view.Term)
	if err == nil {
		err = fresh.Append(hard, nil)
	}
	if err := errors.Join(err, fresh.Close()); err != nil {
		return nil, err
	}
	return n.recoverState()
}

func (n *Node) applySalvaged() (*state.View, raftlog.HardState, error) {
	index, term, err := state.Position(n.store)
	if err != nil {
		return nil, raftlog.HardState{}, err
	}
	rest, err := raftlog.Salvage(n.logOptions(), index, term)
	if err != nil {
		return nil, raftlog.HardState{}, err
	}
	defer func() { _ = rest.Close() }() // It is only in memory.
	applier, err := replica.Recover(rest, n.store, state.Options{}, n.origin)
	if err == nil {
		err = applier.ForceNewCluster(rest, n.id.MemberID)
	}
	if err != nil {
		return nil, raftlog.HardState{}, err
	}
	return applier.View(), rest.HardState(), nil
}
