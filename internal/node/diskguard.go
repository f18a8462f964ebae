package node

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/storage/datadir"
	"github.com/tenure-db/tenure/internal/wake"
)

const (
	// The disks are measured more often the less room they have, so that even a
	// writer this fast cannot fill them unseen.
	fastestFillBytesPerSecond = 2 << 30
	minMeasureInterval        = 10 * time.Millisecond
	maxMeasureInterval        = 250 * time.Millisecond

	// fullDiskPause is how long the log waits before it writes to a full disk again.
	fullDiskPause = 100 * time.Millisecond
	// snapshotPause is how long a snapshot that did not fit is waited for. It may
	// have shrunk by then.
	snapshotPause = time.Minute
)

// disk is the space under the state or the log.
type disk struct {
	path string
	// reserve is zero if the file system does not say how large it is.
	free, reserve int64
}

// floor is the free space below which a disk counts as full.
func (d disk) floor() int64 { return d.reserve / 4 }

// room judges the disk. It takes a margin to get better than it was before.
func (d disk) room(before replica.Room) replica.Room {
	switch {
	case d.free < d.floor(), before == replica.Full && d.free < d.floor()+d.margin():
		return replica.Full
	case d.free < d.reserve, before != replica.Ample && d.free < d.reserve+d.margin():
		return replica.Short
	}
	return replica.Ample
}

// reserves is the free space as a multiple of the reserve.
func (d disk) reserves() float64 { return float64(d.free) / float64(d.reserve) }

func (d disk) margin() int64 { return d.reserve / 16 }

// shortage is a member's finding on its disks.
type shortage struct {
	// disk is the one with less to spare.
	disk
	room replica.Room
	// needBytes is the free space that would end the shortage, and cause is what
	// it is needed for.
	needBytes int64
	cause     string
}

func (s *shortage) isCrowded() bool { return s.free < 2*s.reserve }

// diskGuard holds what the parts of a member know about its disks.
type diskGuard struct {
	latest atomic.Pointer[shortage]
	// logWaits is set when the log finds its disk full, until it has written again.
	logWaits atomic.Bool
	refused  atomic.Pointer[refusedSnapshot]
	// remeasure and alarmsDue wake guardDisks and keepAlarms.
	remeasure, alarmsDue wake.Signal
}

// refusedSnapshot is one that this member had no room for.
type refusedSnapshot struct {
	needBytes int64
	at        time.Time
}

func (n *Node) measureDisk(path string) disk {
	usage, err := n.cfg.Dir.FS().GetDiskUsage(path)
	if err != nil || usage.TotalBytes == 0 {
		return disk{path: path}
	}
	return disk{path: path, free: int64(usage.AvailBytes), reserve: datadir.ReserveBytes(usage.TotalBytes)}
}

// startDiskGuard measures the disks once, before the replica takes its first turn.
func (n *Node) startDiskGuard(r *replica.Replica) {
	n.disks.latest.Store(&shortage{})
	r.SetRoom(n.reviewDisks())

	f := promauto.With(n.cfg.Metrics)
	gauge := func(name, help string, read func(*shortage) int64) {
		f.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 { return float64(read(n.disks.latest.Load())) })
	}
	gauge("tenure_disk_free_bytes", "Free space on the disk of the state or the log, whichever has less to spare.", func(s *shortage) int64 { return s.free })
	gauge("tenure_disk_reserve_bytes", "The free space below which that disk is short.", func(s *shortage) int64 { return s.reserve })
	gauge("tenure_disk_shortage", "0 if this member has room, 1 if it is short, 2 if it is full.", func(s *shortage) int64 { return int64(s.room) })
}

// guardDisks keeps the replica and the store informed of the space that is left.
// Everyone else reads its last finding, so that only it waits for a hung disk.
func (n *Node) guardDisks() error {
	var toldRoom replica.Room
	var toldLogBytes int64
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		select {
		case <-timer.C:
		case <-n.disks.remeasure:
		case <-n.ctx.Done():
			return nil
		}
		room, logBytes := n.reviewDisks()
		if room != toldRoom || logBytes != toldLogBytes {
			toldRoom = room
			toldLogBytes = logBytes
			n.tell(func(r *replica.Replica) { r.SetRoom(room, logBytes) })
		}
		if n.dueAlarmChange() != nil {
			n.disks.alarmsDue.Raise()
		}
		interval := maxMeasureInterval
		if s := n.disks.latest.Load(); s.reserve > 0 && s.room == replica.Ample {
			interval = min(interval, max(time.Duration(s.free/(fastestFillBytesPerSecond/1000))*time.Millisecond, minMeasureInterval))
		}
		timer.Reset(interval)
	}
}

// reviewDisks measures the disks. It returns their room, and the size that the log
// may reach, which is zero if there is space for any.
func (n *Node) reviewDisks() (room replica.Room, logBytes int64) {
	before := n.disks.latest.Load()
	state := n.measureDisk(n.cfg.Dir.StatePath())
	log := n.measureDisk(n.cfg.Dir.LogPath())
	s := &shortage{disk: state, cause: "keep its reserve"}
	if log.reserve > 0 && (state.reserve == 0 || log.reserves() < state.reserves()) {
		s.disk = log
	}
	s.room = s.disk.room(before.room)
	s.needBytes = s.reserve + s.margin()
	if r := n.disks.refused.Load(); r != nil && state.free < r.needBytes && time.Since(r.at) < snapshotPause {
		s = &shortage{state, replica.Full, r.needBytes, "take the leader's snapshot"}
	} else if r != nil {
		n.disks.refused.CompareAndSwap(r, nil)
	}
	if n.disks.logWaits.Load() {
		s = &shortage{log, replica.Full, log.reserve + log.margin(), "write its raft log, which the disk refuses"}
	}
	n.disks.latest.Store(s)
	n.store.SetCrowded(s.isCrowded())

	switch {
	case s.room > before.room:
		n.logger.Error("the disk is nearly full", "path", s.path, "free-bytes", s.free, "reserve-bytes", s.reserve,
			"needed-bytes", s.needBytes, "needed-to", s.cause)
	case s.room == replica.Ample && before.room != replica.Ample:
		n.logger.Info("the disk has room again", "free-bytes", s.free)
	}
	if spare := log.free + n.log.DiskBytes() - log.reserve; log.reserve > 0 && spare < 4*log.reserve {
		logBytes = max(spare, log.reserve) / 2
	}
	return s.room, logBytes
}

// DiskShortage says what space this member lacks. It is nil if there is room.
func (n *Node) DiskShortage() error {
	s := n.disks.latest.Load()
	if s.room == replica.Ample {
		return nil
	}
	return fmt.Errorf("the disk of member %x is nearly full: it has %s free, and needs %s to %s",
		n.id.MemberID, humanize.IBytes(uint64(s.free)), humanize.IBytes(uint64(s.needBytes)), s.cause)
}

// CheckDisk returns DiskShortage if clients would be better off with another
// member. When no quorum has room, they must still be able to come and delete.
func (n *Node) CheckDisk() error {
	if !n.status.Load().Dispensable {
		return nil
	}
	return n.DiskShortage()
}

// awaitLogSpace is called by the log when its disk is full.
func (n *Node) awaitLogSpace() (tryAgain bool) {
	if !n.disks.logWaits.Swap(true) {
		n.disks.remeasure.Raise()
	}
	n.sleep(fullDiskPause)
	return n.ctx.Err() == nil
}

// logWritten follows each pass of the appender.
func (n *Node) logWritten() error {
	if n.disks.logWaits.Swap(false) {
		n.disks.remeasure.Raise()
	}
	if n.disks.latest.Load().isCrowded() {
		return n.log.Shrink()
	}
	return nil
}
