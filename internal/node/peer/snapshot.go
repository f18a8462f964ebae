package peer

import (
	"context"
	"errors"
	"io"
	"time"

	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/wire"
)

// snapshotStall is how long a transfer may stand still. The sender's store
// cannot reclaim space while one is open.
const snapshotStall = time.Minute

// SendSnapshot sends a MsgSnap and the chunks that produce yields, on a
// connection of their own, so that heartbeats do not wait behind them.
func (t *Transport) SendSnapshot(m *raftpb.Message, produce func(send func(chunk []byte) error) error) error {
	l := t.link(m.GetTo())
	if l == nil {
		return errors.New("no such member")
	}
	ctx, cancel := context.WithCancel(l.ctx)
	defer cancel()
	stall := time.AfterFunc(snapshotStall, cancel)
	defer stall.Stop()

	c, err := open(ctx, t.cfg.Dial, l.addresses(), snapshotStream)
	if err != nil {
		return err
	}
	defer c.close()
	if _, err := t.greet(c, l.to); err != nil {
		return err
	}
	if err = l.send(c, []wire.Message{{Raft: m}}); err == nil {
		err = produce(func(chunk []byte) error {
			stall.Reset(snapshotStall)
			l.metrics.sent.Add(float64(len(chunk)))
			return c.SendMsg(chunk)
		})
	}
	// Only a clean close tells the receiver that it has every row. io.EOF means
	// that the receiver has given up, and its reason is still to be read.
	if err == nil {
		err = c.CloseSend()
	}
	if err == nil || errors.Is(err, io.EOF) {
		_, err = receive(c)
	}
	return err
}

func (t *Transport) serveSnapshot(s grpc.ServerStream) error {
	hello, err := t.welcome(s)
	if err != nil {
		return err
	}
	frame, err := receive(s)
	if err != nil {
		return err
	}
	m, _, err := wire.NextMessage(frame)
	l := t.link(hello.From)
	if err != nil || l == nil || m.Raft.GetType() != raftpb.MsgSnap || m.Raft.GetFrom() != hello.From {
		return status.Error(codes.InvalidArgument, "the stream does not start with its sender's snapshot")
	}
	err = t.cfg.Snapshot(hello.From, m.Raft, func() ([]byte, error) {
		chunk, err := receive(s)
		l.metrics.received.Add(float64(len(chunk)))
		return chunk, err
	})
	if err != nil {
		return err
	}
	return s.SendMsg([]byte{})
}
