package load

import (
	"context"
	"errors"
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/tenure-db/tenure/internal/tools/localcluster"
)

const (
	statusTimeout = time.Second
	leaderPoll    = 10 * time.Millisecond
	leaderTimeout = 2 * time.Minute
)

// Cluster is a local cluster with a connection to each member. Faults need one,
// so they can reach only processes that their caller started.
type Cluster struct {
	*localcluster.Cluster
	// Conns[i] leads to Members[i].
	Conns []*grpc.ClientConn
}

// Status asks a member for its status, and gives up on a silent one quickly.
func (c Cluster) Status(ctx context.Context, member int) (*pb.StatusResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	return pb.NewMaintenanceClient(c.Conns[member]).Status(ctx, &pb.StatusRequest{})
}

// Leader waits for a member to say that it leads, and returns its index.
func (c Cluster) Leader(ctx context.Context) (int, error) {
	ctx, cancel := context.WithTimeout(ctx, leaderTimeout)
	defer cancel()
	for {
		for i := range c.Members {
			if status, err := c.Status(ctx, i); err == nil && status.Leader == status.Header.GetMemberId() {
				return i, nil
			}
		}
		if err := Sleep(ctx, leaderPoll); err != nil {
			return 0, fmt.Errorf("no member leads: %w", err)
		}
	}
}

// Next returns the member after the given one.
func (c Cluster) Next(member int) int { return (member + 1) % len(c.Members) }

// Transfer asks the leader to hand leadership to another member.
func (c Cluster) Transfer(ctx context.Context, leader, to int) error {
	target, err := c.Status(ctx, to)
	if err != nil {
		return err
	}
	_, err = pb.NewMaintenanceClient(c.Conns[leader]).MoveLeader(ctx, &pb.MoveLeaderRequest{TargetID: target.Header.GetMemberId()})
	return err
}

// MoveLeader makes the member after the leader lead.
func (c Cluster) MoveLeader(ctx context.Context) error {
	leader, err := c.Leader(ctx)
	if err != nil {
		return err
	}
	return c.Transfer(ctx, leader, c.Next(leader))
}

// KillLeader kills the leader, and starts it again after down or when ctx ends.
func (c Cluster) KillLeader(ctx context.Context, down time.Duration) error {
	leader, err := c.Leader(ctx)
	if err != nil {
		return err
	}
	c.Members[leader].Kill()
	_ = Sleep(ctx, down)
	return c.Members[leader].Start()
}

// PauseLeader freezes the leader for d, or until ctx ends.
func (c Cluster) PauseLeader(ctx context.Context, d time.Duration) error {
	leader, err := c.Leader(ctx)
	if err != nil {
		return err
	}
	err = c.Members[leader].Pause()
	_ = Sleep(ctx, d)
	return errors.Join(err, c.Members[leader].Resume())
}
