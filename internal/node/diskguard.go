package node

import (
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/storage/datadir"
)

// guardDisk raises NOSPACE while the disk is nearly full, so that deletes and
// expiry still have room to work, and clears it when space is back.
func (n *Node) guardDisk() error {
	alarm := member.Alarm{Member: n.id.MemberID, Type: pb.AlarmType_NOSPACE}
	low := false
	return n.every(250*time.Millisecond, func() error {
		free, reserve := n.tightestDisk()
		raised := slices.Contains(n.View().Cluster.Alarms, alarm)
		switch {
		case free < reserve:
			if low = true; !raised {
				n.logger.Error("the disk is nearly full", "free-bytes", free, "reserve-bytes", reserve)
				n.setAlarm(pb.AlarmRequest_ACTIVATE, alarm.Type, alarm.Member)
			}
		case low && free > reserve+reserve/2:
			// If the quota is exceeded too, the next write raises the alarm again.
			n.logger.Info("the disk has room again", "free-bytes", free)
			low = raised && !n.setAlarm(pb.AlarmRequest_DEACTIVATE, alarm.Type, alarm.Member)
		}
		return nil
	})
}

// tightestDisk looks at the disks of the state and of the log, and returns the
// free space and reserve of the one with less to spare.
func (n *Node) tightestDisk() (free, reserve int64) {
	dir := n.cfg.Dir
	for _, path := range []string{dir.StatePath(), dir.LogPath()} {
		usage, err := dir.FS().GetDiskUsage(path)
		if err != nil || usage.TotalBytes == 0 {
			continue // Some file systems do not say.
		}
		f, r := int64(usage.AvailBytes), datadir.ReserveBytes(usage.TotalBytes)
		if reserve == 0 || f-r < free-reserve {
			free, reserve = f, r
		}
	}
	return free, reserve
}
