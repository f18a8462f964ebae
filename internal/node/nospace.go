package node

import (
	"fmt"
	"slices"
	"syscall"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/wire"
)

// snapshotSlackBytes allows for the part of a state that its sender has not flushed.
const snapshotSlackBytes = 16 << 20

// errLeftOut has the code on which clients try another member.
var errLeftOut = status.Error(codes.Unavailable, "tenure: this member's disk is full, so it is not keeping up; use another member")

// diskAlarm is raised while no quorum has room. It bears the cluster's ID, which
// tells it from the quota's and an operator's alarms, also after a restart.
func (n *Node) diskAlarm() member.Alarm {
	return member.Alarm{Member: n.id.ClusterID, Type: pb.AlarmType_NOSPACE}
}

// checkRoom refuses a command before it takes any space in the log, and one that
// could only time out. The member's own commands and renewals always pass.
func (n *Node) checkRoom(c *wire.Command) error {
	s := n.status.Load()
	noRoom := s.QuorumRoom == replica.NoQuorumHasRoom || slices.Contains(n.View().Cluster.Alarms, n.diskAlarm())
	stuck := s.LeftOut || n.disks.logWaits.Load()
	switch {
	case c.Caller.System:
		return nil
	case noRoom && !s.LeftOut && (stuck || state.Grows(c)):
		return rpctypes.ErrGRPCNoSpace
	case stuck:
		return errLeftOut
	}
	return nil
}

// dueAlarmChange returns what this member, if it leads, should do about the alarms.
func (n *Node) dueAlarmChange() *pb.AlarmRequest {
	s := n.status.Load()
	if s.Leader != n.id.MemberID {
		return nil
	}
	change := func(action pb.AlarmRequest_AlarmAction, a member.Alarm) *pb.AlarmRequest {
		return &pb.AlarmRequest{Action: action, Alarm: a.Type, MemberID: a.Member}
	}
	cluster := n.View().Cluster
	for _, a := range cluster.Alarms {
		if cluster.IsRemoved(a.Member) || (a == n.diskAlarm() && s.QuorumRoom == replica.QuorumHasRoom) {
			return change(pb.AlarmRequest_DEACTIVATE, a)
		}
	}
	if s.QuorumRoom == replica.NoQuorumHasRoom && !slices.Contains(cluster.Alarms, n.diskAlarm()) {
		return change(pb.AlarmRequest_ACTIVATE, n.diskAlarm())
	}
	return nil
}

// keepAlarms has a goroutine to itself, because a full disk can hold up its commands.
func (n *Node) keepAlarms() error {
	for {
		select {
		case <-n.disks.alarmsDue:
		case <-n.ctx.Done():
			return nil
		}
		if change := n.dueAlarmChange(); change != nil && !n.setAlarm(change.Action, change.Alarm, change.MemberID) {
			n.sleep(n.cfg.ElectionTimeout)
		}
	}
}

// snapshotBytes estimates the room that another member needs for this one's state.
func (n *Node) snapshotBytes() uint64 {
	return uint64(max(min(n.store.DiskBytes(), n.View().LogicalBytes()), 1))
}

// stageWithinRoom stages a snapshot, unless the disk has no room for it. The size
// is the sender's estimate, or zero if it gave none. After a refusal the member
// counts as full, so the leader sends no other until there is room.
func (n *Node) stageWithinRoom(staged store.Replacement, size int64, next func() ([]byte, error)) error {
	path := n.cfg.Dir.StatePath()
	keep := n.measureDisk(path).floor()
	if size > 0 {
		keep = min(keep, size+snapshotSlackBytes)
	}
	var received int64
	err := stage(staged, func() ([]byte, error) {
		need := keep
		if received == 0 {
			need += size
		}
		if d := n.measureDisk(path); d.reserve > 0 && d.free < need {
			return nil, fmt.Errorf("no room for a snapshot of about %d bytes in %d: %w", size, d.free, syscall.ENOSPC)
		}
		chunk, err := next()
		received += int64(len(chunk))
		return chunk, err
	})
	if store.IsDiskFull(err) {
		// What was staged must be gone before the disk is measured against the need.
		staged.Discard()
		n.disks.refused.Store(&refusedSnapshot{needBytes: max(size, 2*received) + keep, at: time.Now()})
		n.disks.remeasure.Raise()
	}
	return err
}
