package replica

import (
	"testing"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/wire"
)

// restart loses what the member had not synced to its log, its commit index included.
func (s *script) restart(m *actor) {
	replica, err := New(m.cfg, m.log, m.applier.View(), s.now)
	s.must(err)
	*m = actor{Replica: replica, script: s, applier: m.applier, answered: m.answered}
	for _, other := range s.actors() {
		if other != m {
			m.Connected(other.cfg.ID)
		}
	}
}

func TestRemovedMemberWithTheLongestLogDoesNotBlockAnElection(t *testing.T) {
	s := newScript(t, wire.Format2)
	s.a.submit(member.Remove(3))
	s.wait(10 * ms)
	s.c.paused = true

	// Only b applies its removal, and only b stores the entry after it.
	s.a.applyTime = hung
	s.a.submit(member.Remove(2))
	s.wait(10 * ms)
	s.a.syncTime = hung
	s.a.submit(put(1))
	s.wait(10 * ms)
	if !s.b.view.Cluster.IsRemoved(2) || s.a.view.Cluster.IsRemoved(2) {
		t.Fatal("the removal did not apply on b alone")
	}

	s.restart(s.a)
	s.until(func() bool { return s.a.leader != nil })
	if voters := s.a.view.Cluster.Voters(); len(voters) != 1 {
		t.Fatalf("the voters are %v", voters)
	}
}

func TestCommitIndexInAPreVoteCountsOnlyForTheSameEntry(t *testing.T) {
	s := newScript(t, wire.Format2)
	s.isolate(s.a)
	s.a.submit(put(1))
	s.until(func() bool { return s.a.status.Leader == 0 && s.b.view.Term > s.a.view.Term })

	// The others have committed another entry at the index of a's put.
	s.must(s.a.Receive(2, wire.Message{Raft: &raftpb.Message{
		Type: raftpb.MsgPreVote.Enum(), From: new(uint64(2)), To: new(uint64(1)), Term: new(s.b.status.Term + 1),
		Commit: new(s.b.view.Index), RejectHint: new(s.b.view.Term),
	}}))
	s.wait(10 * ms)
	s.a.wantPuts(0)
}
