package sim

import (
	"bytes"
	"cmp"
	"errors"
	"time"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/wire"
)

// weather is the state of the network.
type weather struct {
	// cut holds, for each direction between two members, when it heals.
	cut map[[2]uint64]time.Duration
	// Until stormUntil, messages are lost, repeated and held up.
	stormUntil time.Duration
	loss       float64
	delay      time.Duration
	// distance is added to every message's delay.
	distance time.Duration
}

// link is one direction between two members. As in the transport, appends and
// forwarded writes have a lane of their own, which the small messages overtake.
type link struct {
	// lastBulk and lastSmall are when the last message of each lane arrives.
	lastBulk, lastSmall time.Duration
	// busyUntil is when a thin link will have sent what it has been given.
	busyUntil time.Duration
}

// arrival returns when a message arrives on a good day, on which lanes keep order.
func (w *world) arrival(from *process, e replica.Envelope, bytes int) time.Duration {
	l := from.links[e.To]
	if l == nil {
		l = &link{}
		from.links[e.To] = l
	}
	if e.Urgent() {
		l.lastSmall = max(l.lastSmall, w.now+w.delay())
		return l.lastSmall
	}
	l.busyUntil = max(l.busyUntil, w.now)
	if rate := cmp.Or(from.host.bytesPerSecond, w.hosts[e.To-1].bytesPerSecond); rate != 0 {
		l.busyUntil += time.Duration(bytes) * time.Second / time.Duration(rate)
	}
	if to := w.hosts[e.To-1].process; to != nil {
		to.slowUntil(l.busyUntil)
	}
	l.lastBulk = max(l.lastBulk, l.busyUntil+w.delay())
	return l.lastBulk
}

func (w *world) isCut(from, to uint64) bool { return w.weather.cut[[2]uint64{from, to}] > w.now }

func (w *world) storming() bool { return w.weather.stormUntil > w.now }

func (w *world) delay() time.Duration {
	if w.storming() && w.chance(0.3) {
		return w.upTo(w.weather.delay)
	}
	return w.weather.distance + w.between(w.network/2, w.network)
}

func (w *world) loses(from, to uint64) bool {
	return w.isCut(from, to) || w.storming() && w.chance(w.weather.loss)
}

func (w *world) send(from *process, e replica.Envelope) {
	if e.Raft.GetType() == raftpb.MsgSnap {
		w.sendSnapshot(from, e.Raft)
		return
	}
	if w.loses(from.host.id, e.To) {
		return
	}
	// Encoding it, as the transport does, also keeps members from sharing memory.
	frame, err := wire.AppendMessage(nil, e.Message)
	w.check(err)
	deliver := func() {
		to := w.hosts[e.To-1].process
		if to == nil {
			return
		}
		m, _, err := wire.NextMessage(bytes.Clone(frame))
		w.check(err)
		to.tell(func() { w.check(to.replica.Receive(from.host.id, m)) })
	}
	if !w.storming() {
		w.after(w.arrival(from, e, len(frame))-w.now, deliver)
		return
	}
	w.after(w.delay(), deliver)
	if w.chance(0.2) {
		w.after(w.delay(), deliver)
	}
}

func (w *world) sendSnapshot(from *process, m *raftpb.Message) {
	report := func(ok bool) { from.tell(func() { from.replica.SnapshotSent(m.GetTo(), ok) }) }
	rows := from.host.state.Snapshot()
	described, err := replica.DescribeSnapshot(m, rows)
	w.after(w.delay()+w.upTo(5*w.disk), func() {
		to := w.hosts[m.GetTo()-1].process
		if err != nil || to == nil || to.receiving || w.loses(from.host.id, m.GetTo()) {
			report(false)
			return
		}
		staged, err := to.host.state.Replace()
		w.check(err)
		err = replica.ChunkSnapshot(rows, func(chunk []byte) error { return wire.EachRow(chunk, staged.Add) })
		w.check(errors.Join(err, staged.Seal()))
		to.receiving = true
		to.tell(func() {
			to.receiving = to.replica.OfferSnapshot(from.host.id, described)
			if to.receiving {
				to.staged = staged
			}
		})
		w.after(w.delay(), func() { report(true) })
	})
}
