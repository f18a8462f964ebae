package sim

import (
	"bytes"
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
}

func (w *world) isCut(from, to uint64) bool { return w.weather.cut[[2]uint64{from, to}] > w.now }

func (w *world) storming() bool { return w.weather.stormUntil > w.now }

func (w *world) delay() time.Duration {
	if w.storming() && w.chance(0.3) {
		return w.upTo(w.weather.delay)
	}
	return w.between(w.network/2, w.network)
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
	// Links keep order on a good day.
	at := w.now + w.delay()
	if !w.storming() {
		at = max(at, from.lastArrival[e.To])
		from.lastArrival[e.To] = at
	} else if w.chance(0.2) {
		w.after(w.delay(), deliver)
	}
	w.after(at-w.now, deliver)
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
			if to.receiving = to.replica.OfferSnapshot(from.host.id, described); to.receiving {
				to.staged = staged
			}
		})
		w.after(w.delay(), func() { report(true) })
	})
}
