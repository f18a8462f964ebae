package node

import (
	"slices"
	"sync"

	"github.com/tenure-db/tenure/internal/state/member"
)

// lookForLeader has a member with no leader ask the others who is in the cluster
// and where. A leader that cannot dial this member depends on being dialled, and
// this member may have just joined, or been away while that one joined or moved.
func (n *Node) lookForLeader() error {
	for n.ctx.Err() == nil && len(n.View().Cluster.Members) == 0 {
		if n.status.Load().Leader == 0 {
			n.meetInitialMembers()
		}
		n.sleep(n.cfg.ElectionTimeout)
	}
	return n.every(n.cfg.ElectionTimeout, func() error {
		if n.status.Load().Leader == 0 {
			n.meetNewerMembers()
		}
		return nil
	})
}

// meetInitialMembers is for a member that has no state until its first snapshot.
func (n *Node) meetInitialMembers() {
	accounts, _ := n.askOthers(n.ctx, joinTimeout)
	for _, c := range slices.Backward(accounts) {
		if c.ID == n.id.ClusterID {
			n.transport.Introduce(c.Members)
		}
	}
}

// meetNewerMembers learns from those that have applied more than this member.
func (n *Node) meetNewerMembers() {
	view := n.View()
	var asking sync.WaitGroup
	for _, m := range view.Cluster.Members {
		if !n.transport.Connected(m.ID) {
			continue
		}
		asking.Go(func() {
			report, err := n.transport.Ask(n.ctx, m.ID, 0, askTimeout)
			if err != nil || report.Applied <= view.Index {
				return
			}
			if c, err := member.Unmarshal(report.Cluster); err == nil && c.ID == n.id.ClusterID {
				n.transport.Introduce(c.Members)
			}
		})
	}
	asking.Wait()
}
