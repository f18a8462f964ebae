package node

import (
	"errors"
	"fmt"
	"io"
	"time"

	"go.etcd.io/raft/v3/raftpb"

	"github.com/tenure-db/tenure/internal/node/peer"
	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/version"
	"github.com/tenure-db/tenure/internal/wire"
)

// proxyBlip lets a proxy restart within 100 ms, and still leaves time to replace
// a leader that has died behind one within 300 ms.
const proxyBlip = 125 * time.Millisecond

// ErrMustRejoin is part of why a member stops once its cluster has shown that the
// data directory lacks votes or writes that the member has acknowledged.
var ErrMustRejoin = errors.New("it cannot vote safely under its old ID")

func (n *Node) newTransport(l *loop) *peer.Transport {
	return peer.New(peer.Config{
		Self: wire.Hello{
			ClusterID: n.id.ClusterID, From: n.id.MemberID, DiskID: n.id.DiskID, BootID: n.origin, PeerURLs: n.cfg.PeerURLs,
			Format: wire.NewestFormat, Release: version.Tenure, HoldFormat: n.cfg.HoldFormat,
		},
		Port: n.port, Dial: n.cfg.DialPeer, MaxRequestBytes: n.cfg.MaxRequestBytes,
		Silence: max(5*time.Second, 3*n.cfg.ElectionTimeout), Blip: proxyBlip, SnapshotStall: time.Minute,
		Receive: n.receive, Link: n.linkChanged, Snapshot: l.receiveSnapshot, Report: n.reportSelf, Refused: n.refused,
		Logger: n.logger, Metrics: n.cfg.Metrics,
	})
}

func (n *Node) receive(from uint64, messages []wire.Message) {
	n.tell(func(r *replica.Replica) {
		for _, m := range messages {
			if err := r.Receive(from, m); err != nil {
				n.halt(n.mustRejoin(err))
				return
			}
		}
	})
}

func (n *Node) linkChanged(id uint64, event peer.LinkEvent) {
	n.tell(func(r *replica.Replica) {
		switch event {
		case peer.Up:
			r.Connected(id)
		case peer.Down:
			r.Disconnected(id)
		case peer.Gone:
			r.Gone(id)
		}
	})
}

func (n *Node) refused(cause error) {
	if errors.Is(cause, peer.ErrWiped) {
		cause = n.mustRejoin(cause)
	}
	n.halt(cause)
}

// mustRejoin tells the operator of a member that lost data what to do.
func (n *Node) mustRejoin(cause error) error {
	return fmt.Errorf("%w; %w, so replace it: %s", cause, ErrMustRejoin, n.rejoinSteps())
}

func (n *Node) sendSnapshot(m *raftpb.Message) {
	began := time.Now()
	rows := n.store.Snapshot()
	described, err := replica.DescribeSnapshot(m, rows)
	if err == nil {
		described.RejectHint = new(n.snapshotBytes()) // Raft leaves this field unused.
		err = n.transport.SendSnapshot(described, func(send func([]byte) error) error { return replica.ChunkSnapshot(rows, send) })
	}
	err = errors.Join(err, rows.Close())
	if err == nil {
		n.metrics.snapshotsSent.Inc()
		n.logger.Info("sent a snapshot", "member", hex(m.GetTo()), "took", time.Since(began).String())
	} else {
		n.logger.Warn("could not send a snapshot", "member", hex(m.GetTo()), "error", err)
		n.sleep(n.cfg.ElectionTimeout) // Raft would try again at the next heartbeat.
	}
	n.tell(func(r *replica.Replica) { r.SnapshotSent(m.GetTo(), err == nil) })
}

func (n *Node) sleep(d time.Duration) {
	select {
	case <-time.After(d):
	case <-n.ctx.Done():
	}
}

// receiveSnapshot stages a snapshot and offers it to the replica. If the
// replica takes it, the applier finishes the job and frees n.receiving.
func (l *loop) receiveSnapshot(from uint64, m *raftpb.Message, next func() ([]byte, error)) error {
	select {
	case l.receiving <- struct{}{}:
	default:
		return errors.New("another snapshot is being received")
	}
	staged, err := l.store.Replace()
	if err != nil {
		<-l.receiving
		return err
	}
	err = l.stageWithinRoom(staged, int64(m.GetRejectHint()), next)
	if err == nil {
		taken := ask(l.Node, func(r *replica.Replica) bool {
			if !r.OfferSnapshot(from, m) {
				return false
			}
			l.staged = staged
			return true
		})
		// When stopping, the applier may yet use the rows. The next start clears them.
		if taken || l.ctx.Err() != nil {
			return nil
		}
	}
	staged.Discard()
	<-l.receiving
	return err
}

func stage(staged store.Replacement, next func() ([]byte, error)) error {
	for {
		chunk, err := next()
		if errors.Is(err, io.EOF) {
			return staged.Seal()
		}
		if err == nil {
			err = wire.EachRow(chunk, staged.Add)
		}
		if err != nil {
			return err
		}
	}
}
