package replica

import (
	"errors"
	"fmt"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/tenure-db/tenure/internal/wire"
)

// ErrLogLost means that the leader counts on entries which this member once
// acknowledged and no longer has.
var ErrLogLost = errors.New("this member's raft log has lost entries that it acknowledged")

// maxQueuedAppends bounds the work that piles up behind a stalled disk.
const maxQueuedAppends = 4096

// Receive takes a message from another member. Snapshots go to OfferSnapshot.
func (r *Replica) Receive(from uint64, m wire.Message) error {
	if r.view.Cluster.IsRemoved(from) {
		return nil
	}
	if p := r.peers[from]; p != nil {
		p.silentTicks = 0
	}
	switch {
	case m.Forward != nil:
		r.takeForward(from, m.Forward)
	case m.Renewed != nil:
		r.takeRenewed(m.Renewed)
	case r.admits(from, m.Raft) && r.takeRoom(m.Raft):
		return r.takeRaftMessage(m.Raft)
	}
	return nil
}

func (r *Replica) takeRaftMessage(m *raftpb.Message) error {
	switch m.GetType() {
	case raftpb.MsgHeartbeat:
		// The answer to a stale leader is an ack too, and must not pass for a repeat.
		r.lastAck = ack{}
		if m.GetTerm() < r.raft.BasicStatus().GetTerm() {
			break
		}
		if _, last := r.log.Span(); m.GetCommit() > last {
			return fmt.Errorf("%w: it ends at %d, and the leader knows of %d", ErrLogLost, last, m.GetCommit())
		}
	case raftpb.MsgHeartbeatResp, raftpb.MsgAppResp:
		r.noteAnswer(m)
	}
	r.step(m)
	r.takeCommit(m)
	return nil
}

// admits keeps from raft the messages that no member should send, and those that
// would add to a disk queue that is already full.
func (r *Replica) admits(from uint64, m *raftpb.Message) bool {
	if m.GetFrom() != from || m.GetTo() != r.cfg.ID {
		return false
	}
	switch m.GetType() {
	case raftpb.MsgApp, raftpb.MsgVote, raftpb.MsgPreVote:
		return m.GetTerm() > 0 && r.queuedAppends < maxQueuedAppends
	case raftpb.MsgAppResp, raftpb.MsgVoteResp, raftpb.MsgPreVoteResp, raftpb.MsgHeartbeat,
		raftpb.MsgHeartbeatResp, raftpb.MsgTimeoutNow, raftpb.MsgReadIndexResp:
		return m.GetTerm() > 0
	case raftpb.MsgReadIndex:
		return len(m.GetEntries()) == 1
	default:
		return false
	}
}
