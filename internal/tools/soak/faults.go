package soak

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// Faults act on the processes in r.local, which exists only for a cluster that
// soak started. Each one undoes itself when its context ends.

const movePause = 1500 * time.Millisecond

// leader returns the index of the member that says it leads.
func (r *rig) leader(ctx context.Context) (int, error) {
	for ok := true; ok; ok = sleep(ctx, 50*time.Millisecond) {
		for i, m := range r.members {
			if st, err := m.Status(ctx); err == nil && st.Leader == r.ids[i] {
				return i, nil
			}
		}
	}
	return 0, errors.New("no member leads")
}

func (r *rig) moveLeaders(ctx context.Context) error {
	var failure error
	moves := 0
	for ok := true; ok; ok = sleep(ctx, movePause) {
		i, err := r.leader(ctx)
		if err == nil {
			_, err = r.members[i].MoveLeader(ctx, r.ids[(i+1)%len(r.ids)])
		}
		if failure = err; err == nil {
			moves++
		}
	}
	if moves == 0 {
		return fmt.Errorf("moving the leader: %w", failure)
	}
	return nil
}

func (r *rig) killLeader(ctx context.Context) error {
	i, err := r.leader(ctx)
	if err != nil {
		return err
	}
	r.local.Members[i].Kill()
	<-ctx.Done()
	return r.local.Members[i].Start()
}

// pauseLeader stops the leader for longer than a TTL, so that it wakes to find
// every lease overdue by its own clock.
func (r *rig) pauseLeader(ctx context.Context) error {
	i, err := r.leader(ctx)
	if err != nil {
		return err
	}
	if err := r.local.Members[i].Pause(); err != nil {
		return err
	}
	sleep(ctx, expiryTTL+time.Second)
	return r.local.Members[i].Resume()
}
