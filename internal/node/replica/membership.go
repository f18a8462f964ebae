package replica

import (
	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"
	"go.etcd.io/raft/v3/tracker"

	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/wire"
)

func confState(c *member.Cluster) *raftpb.ConfState {
	return &raftpb.ConfState{Voters: c.Voters(), Learners: c.Learners()}
}

// SnapshotAt describes a state to raft.
func SnapshotAt(index, term uint64, c *member.Cluster) *raftpb.Snapshot {
	return &raftpb.Snapshot{Metadata: &raftpb.SnapshotMetadata{Index: &index, Term: &term, ConfState: confState(c)}}
}

// removesLeader reports whether a change would succeed in removing this member.
func (r *Replica) removesLeader(change *wire.Command) bool {
	subject, err := member.Subject(change)
	return change.Kind == wire.MemberRemove && err == nil && subject.ID == r.cfg.ID && r.view.Cluster.Check(change) == nil
}

// reconfigure brings raft's membership in line with the view's. Additions come
// first, so that raft is never left with no voter.
func (r *Replica) reconfigure() {
	isLearner := map[uint64]bool{}
	var gone []uint64
	r.raft.WithProgress(func(id uint64, _ raft.ProgressType, p tracker.Progress) {
		isLearner[id] = p.IsLearner
		if _, stays := r.view.Cluster.Get(id); !stays {
			gone = append(gone, id)
		}
	})
	change := func(kind raftpb.ConfChangeType, id uint64) {
		r.raft.ApplyConfChange(&raftpb.ConfChange{Type: &kind, NodeId: &id})
	}
	for _, m := range r.view.Cluster.Members {
		switch was, known := isLearner[m.ID]; {
		case known && was == m.Learner:
		case m.Learner:
			change(raftpb.ConfChangeAddLearnerNode, m.ID)
		default:
			change(raftpb.ConfChangeAddNode, m.ID)
		}
	}
	for _, id := range gone {
		change(raftpb.ConfChangeRemoveNode, id)
		delete(r.peers, id)
		if r.leader != nil {
			delete(r.leader.followers, id)
		}
	}
}
