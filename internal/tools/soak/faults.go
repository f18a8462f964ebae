package soak

import (
	"context"
	"fmt"
	"time"

	"github.com/tenure-db/tenure/internal/tools/load"
)

// Faults act on the processes in r.local, which exists only for a cluster that
// soak started. Each one undoes itself when its context ends.

const movePause = 1500 * time.Millisecond

func (r *rig) ownCluster() load.Cluster {
	c := load.Cluster{Cluster: r.local}
	for _, m := range r.members {
		c.Conns = append(c.Conns, m.ActiveConnection())
	}
	return c
}

// moveLeaders fails only if no move succeeded.
func (r *rig) moveLeaders(ctx context.Context) error {
	var err error
	moved := false
	load.Repeat(ctx, movePause, func() {
		err = r.ownCluster().MoveLeader(ctx)
		moved = moved || err == nil
	})
	if !moved {
		return fmt.Errorf("moving the leader: %w", err)
	}
	return nil
}

func (r *rig) killLeader(ctx context.Context) error {
	return r.ownCluster().KillLeader(ctx, maxPhase)
}

// pauseLeader stops the leader for longer than a TTL, so that it wakes to find
// every lease overdue by its own clock.
func (r *rig) pauseLeader(ctx context.Context) error {
	return r.ownCluster().PauseLeader(ctx, expiryTTL+time.Second)
}
