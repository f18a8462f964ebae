package sim

import (
	"testing"
	"time"

	"github.com/tenure-db/tenure/internal/node/replica"
)

func TestMemberThatWasLeftOutIsCalledBackWhenTheQuorumNeedsIt(t *testing.T) {
	scenario(t, func(w *world) {
		leader, full := w.leader(), w.follower()
		term := leader.replica.Status().Term
		full.host.setRoom(replica.Full)
		w.wait(time.Second)
		w.timeCall(leader, w.write())
		for _, p := range w.running() {
			if p != leader && p != full {
				w.crash(p.host, true)
			}
		}
		within(t, "the next commit", w.timeCall(leader, w.write()), 800*ms)
		w.wait(3 * time.Second)
		if s := leader.replica.Status(); s.Term != term || s.QuorumRoom != replica.NoQuorumHasRoom {
			t.Errorf("the leader of term %d now has %+v", term, s)
		}
	})
}

func TestMemberWithRoomSucceedsADeadLeaderAtOnce(t *testing.T) {
	scenario(t, func(w *world) {
		dead, short := w.leader(), w.follower()
		short.host.setRoom(replica.Short)
		w.wait(time.Second)
		w.crash(dead.host, false)
		within(t, "the election", w.timeUntil(func() bool { return w.leader() != nil }), 200*ms)
		if w.leader() == short {
			t.Error("the member that lacks room leads")
		}
	})
}

func TestLeaderStaysWhenNoMemberHasMoreRoom(t *testing.T) {
	scenario(t, func(w *world) {
		leader := w.leader()
		for _, h := range w.hosts {
			h.setRoom(replica.Full)
		}
		w.wait(5 * time.Second)
		w.timeCall(w.follower(), w.write())
		if s := leader.replica.Status(); w.leader() != leader || s.QuorumRoom != replica.NoQuorumHasRoom {
			t.Errorf("the leader now has %+v", s)
		}
	})
}
