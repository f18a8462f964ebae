package peer

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/wire"
)

var errStalled = errors.New("the transfer stood still")

// SendSnapshot sends a MsgSnap and the chunks that produce yields, on a
// connection of their own, so that no message waits behind them.
func (t *Transport) SendSnapshot(m *raftpb.Message, produce func(send func(chunk []byte) error) error) error {
	l := t.link(m.GetTo())
	if l == nil {
		return errNoSuchMember
	}
	return l.metrics.sending.measure(func() error { return t.sendSnapshot(l, m, produce) })
}

func (t *Transport) sendSnapshot(l *link, m *raftpb.Message, produce func(send func(chunk []byte) error) error) error {
	c, err := firstOf(l.ctx, l.routes(), func(ctx context.Context, route string) (*call, error) {
		return l.openBy(ctx, route, t.greeting(snapshotStream, l.to))
	})
	if err != nil {
		return err
	}
	defer func() { _ = c.Close() }()
	defer c.conn.closeWith(l.ctx)()
	stall := time.AfterFunc(t.cfg.SnapshotStall, func() { c.conn.hangUp(errStalled) })
	defer stall.Stop()
	moved := func() { stall.Reset(t.cfg.SnapshotStall) }

	var reading sync.WaitGroup
	var outcome error
	reading.Go(func() { outcome = awaitReceipt(c, moved) })

	err = l.sendFrame(c, []wire.Message{{Raft: m}}, 0)
	if err == nil {
		err = produce(func(chunk []byte) error {
			moved()
			l.metrics.sent.Add(float64(len(chunk)))
			return c.SendMsg(chunk)
		})
	}
	// Only a clean close tells the receiver that it has every row. io.EOF means
	// that the receiver has given up, and its reason is still to be read.
	if err == nil {
		err = c.CloseSend()
	}
	if err != nil && !errors.Is(err, io.EOF) {
		c.conn.hangUp(err)
	}
	reading.Wait()
	return c.conn.explain(outcome)
}

// awaitReceipt reads echoes until the empty frame which says that all was taken.
func awaitReceipt(c *call, moved func()) error {
	for {
		frame, err := receive(c)
		if err != nil || len(frame) == 0 {
			return err
		}
		moved()
	}
}

func (t *Transport) serveSnapshot(s grpc.ServerStream, c *conn, greeting []byte) error {
	k := &contact{conn: c, echoes: make(chan wire.Echo)}
	l, err := t.welcome(s, greeting, k)
	if err != nil {
		return err
	}
	defer l.leave(k)
	c.closeIfSilent(t.cfg.SnapshotStall)
	if err := l.metrics.receiving.measure(func() error { return t.takeSnapshot(s, l, k) }); err != nil {
		return err
	}
	return s.SendMsg([]byte{})
}

func (t *Transport) takeSnapshot(s stream, l *link, k *contact) error {
	defer t.startEchoes(s, k)()
	frame, err := receive(s)
	if err != nil {
		return err
	}
	m, _, err := wire.NextMessage(frame)
	if err != nil || m.Raft.GetType() != raftpb.MsgSnap || m.Raft.GetFrom() != l.to {
		return status.Error(codes.InvalidArgument, "the stream does not start with its sender's snapshot")
	}
	return t.cfg.Snapshot(l.to, m.Raft, func() ([]byte, error) {
		chunk, err := receive(s)
		l.metrics.received.Add(float64(len(chunk)))
		return chunk, err
	})
}
