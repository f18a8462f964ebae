package sim

import (
	"fmt"
	"time"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/tenure-db/tenure/internal/node/replica"
)

// setRoom changes the space that a host's disks have left.
func (h *host) setRoom(room replica.Room) {
	h.room = room
	if h.process != nil {
		h.process.reportRoom()
	}
}

func (p *process) reportRoom() {
	var logBytes int64
	room := p.host.room
	if room != replica.Ample {
		logBytes = 64 << 10
	}
	p.tell(func() { p.replica.SetRoom(room, logBytes) })
}

// readApplied is a disk that is at times too slow for the replica to wait for.
func (p *process) readApplied(lo, hi, maxBytes uint64) []*raftpb.Entry {
	if p.world.chance(0.2) {
		p.world.note("slow read of the log", p.host.id, lo)
		return nil
	}
	entries, err := p.log.Entries(lo, hi, maxBytes)
	p.world.check(err)
	return entries
}

// fillDisk is a passing shortage, as one of the faults of a usual run.
func (w *world) fillDisk(p *process) {
	h := p.host
	h.setRoom(pick(w, replica.Short, replica.Full))
	w.note("shortage of space", h.id, h.room)
	w.after(w.faultEnd()-w.now, func() { h.setRoom(replica.Ample) })
}

// fullDiskOnOne lasts. The others must keep committing, with no election but the
// one that relieves the member, and must find that the store may grow.
func (w *world) fullDiskOnOne() allowance {
	a := w.afflict()
	h := a.afflicted
	h.setRoom(replica.Full)
	w.note("full disk on one", h.id)
	w.after(3*w.electionTimeout(), func() {
		_, last := h.process.log.Span()
		w.auditRoom(h, last)
	})
	return a
}

// auditRoom checks on a host whose disk is full, and whose log ended at last.
func (w *world) auditRoom(h *host, last uint64) {
	leader := w.leader()
	if w.stopping || leader == nil {
		return
	}
	_, end := h.process.log.Span()
	switch {
	case leader.host == h:
		w.check(fmt.Errorf("space: member %d leads, though others have room", h.id))
	case leader.replica.Status().QuorumRoom != replica.QuorumHasRoom:
		w.check(fmt.Errorf("space: the disk of member %d alone keeps the store from growing", h.id))
	case !h.process.replica.Status().LeftOut:
		w.check(fmt.Errorf("space: member %d does not know that it is left out", h.id))
	case end != last:
		w.check(fmt.Errorf("space: the log of member %d grew from %d to %d on a full disk", h.id, last, end))
	}
	w.after(time.Second, func() { w.auditRoom(h, last) })
}
