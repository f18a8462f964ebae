package member

import (
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// The checks in this file refuse a change after which the cluster could not
// commit, not even the change that would undo it. They depend on what one
// member can reach, so they run before a command is proposed and never at
// apply. reachable must be true for the member that is asking.

// tally counts the voters, leaving out the one with the ID except.
func (c *Cluster) tally(except uint64, reachable func(id uint64) bool) (voters, started, up int) {
	for _, m := range c.Members {
		if m.Learner || m.ID == except {
			continue
		}
		voters++
		if m.Started() {
			started++
		}
		if reachable(m.ID) {
			up++
		}
	}
	return voters, started, up
}

func quorum(voters int) int { return voters/2 + 1 }

// SafeToAdd checks that the present voters could form the quorum of a cluster
// with one more. A lone member is exempt, or it could never grow.
func (c *Cluster) SafeToAdd(learner bool, reachable func(id uint64) bool) error {
	switch voters, started, up := c.tally(0, reachable); {
	case voters == 1:
		return nil
	case !learner && started < quorum(voters+1):
		return rpctypes.ErrGRPCMemberNotEnoughStarted
	case up < quorum(voters+1):
		return rpctypes.ErrGRPCUnhealthy
	default:
		return nil
	}
}

// SafeToPromote checks that enough voters have started for a cluster with one
// more, counting the learner.
func (c *Cluster) SafeToPromote() error {
	if voters, started, _ := c.tally(0, func(uint64) bool { return true }); started+1 < quorum(voters+1) {
		return rpctypes.ErrGRPCMemberNotEnoughStarted
	}
	return nil
}

// SafeToRemove checks that the remaining voters could form a quorum. Losing a
// learner, or a voter that is down, takes nothing from it.
func (c *Cluster) SafeToRemove(id uint64, reachable func(id uint64) bool) error {
	m, exists := c.Get(id)
	switch voters, started, up := c.tally(id, reachable); {
	case !exists || m.Learner:
		return nil
	case started < quorum(voters):
		return rpctypes.ErrGRPCMemberNotEnoughStarted
	case reachable(id) && up < quorum(voters):
		return rpctypes.ErrGRPCUnhealthy
	default:
		return nil
	}
}
