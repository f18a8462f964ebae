package replica

import (
	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/tracker"
)

// peer is a member to which the link is up.
type peer struct {
	silentTicks int
}

func (r *Replica) reachable(id uint64) bool { return r.peers[id] != nil }

// Connected reports a new link to a member. Whatever was sent on the previous
// one may have been lost.
func (r *Replica) Connected(id uint64) {
	r.peers[id] = &peer{}
	r.lastAck = ack{}
	switch r.status.Leader {
	case id:
		r.askLeaderAgain()
		r.forwardAgain()
	case raft.None:
		r.fastElection.wanted = true
	}
}

// askLeaderAgain repeats what is harmless to repeat: renewals and reads.
func (r *Replica) askLeaderAgain() {
	r.requests.resend(isRenewal)
	r.reads.askAgain()
}

// Disconnected reports that the link to a member is down.
func (r *Replica) Disconnected(id uint64) {
	delete(r.peers, id)
	r.Dropped(id)
}

// Dropped reports that messages to a member were not sent.
func (r *Replica) Dropped(id uint64) { r.raft.ReportUnreachable(id) }

// eachFollower visits, in order of ID, the members that are in touch and not left out.
func (r *Replica) eachFollower(visit func(uint64, tracker.Progress)) {
	r.raft.WithProgress(func(id uint64, _ raft.ProgressType, p tracker.Progress) {
		if r.inTouch(id) {
			visit(id, p)
		}
	})
}
