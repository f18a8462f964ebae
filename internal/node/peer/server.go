package peer

import (
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/wire"
)

const (
	// A member opens one stream on each connection.
	maxStreamsPerConnection = 4
	maxHeaderBytes          = 8 << 10
	idleTimeout             = 10 * time.Second
)

func (t *Transport) newServer() *grpc.Server {
	server := grpc.NewServer(
		grpc.ForceServerCodecV2(frameCodec{}),
		grpc.MaxRecvMsgSize(maxFrameBytes(t.cfg.MaxRequestBytes)),
		grpc.MaxConcurrentStreams(maxStreamsPerConnection), grpc.MaxHeaderListSize(maxHeaderBytes),
		grpc.StaticStreamWindowSize(windowBytes), grpc.StaticConnWindowSize(windowBytes), grpc.ReadBufferSize(bufferBytes),
		grpc.ConnectionTimeout(idleTimeout),
		grpc.KeepaliveParams(keepalive.ServerParameters{MaxConnectionIdle: idleTimeout, Time: idleTimeout, Timeout: idleTimeout}),
		grpc.WaitForHandlers(true),
	)
	describe := func(name string, serve func(grpc.ServerStream) error) grpc.StreamDesc {
		handler := func(_ any, s grpc.ServerStream) error { return serve(s) }
		return grpc.StreamDesc{StreamName: name, ClientStreams: true, ServerStreams: true, Handler: handler}
	}
	server.RegisterService(&grpc.ServiceDesc{ServiceName: service, Streams: []grpc.StreamDesc{
		describe(messagesStream, t.serveMessages),
		describe(snapshotStream, t.serveSnapshot),
		describe(reportStream, t.serveReport),
	}}, nil)
	return server
}

// welcome answers a caller's greeting, or refuses it.
func (t *Transport) welcome(s stream) (wire.Hello, error) {
	frame, err := receive(s)
	if err != nil {
		return wire.Hello{}, err
	}
	hello, err := wire.UnmarshalHello(frame)
	if err != nil {
		return hello, status.Error(codes.InvalidArgument, "the greeting is malformed")
	}
	if err := t.admit(hello); err != nil {
		return hello, err
	}
	answer := t.cfg.Self
	answer.To = hello.From
	return hello, s.SendMsg(answer.Marshal())
}

func (t *Transport) admit(h wire.Hello) error {
	self := t.cfg.Self
	switch {
	case h.Protocol != self.Protocol:
		return status.Errorf(codeStranger, "this member speaks protocol %d, not %d", self.Protocol, h.Protocol)
	case h.ClusterID != self.ClusterID:
		return status.Errorf(codeStranger, "cluster ID mismatch: this is %x, not %x", self.ClusterID, h.ClusterID)
	case h.To != self.From || h.From == self.From || h.From == 0:
		return status.Errorf(codeStranger, "member ID mismatch: this is %x, and %x called for %x", self.From, h.From, h.To)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	m, known := t.cluster.Get(h.From)
	outdated := t.checkFormat(h)
	switch {
	case t.cluster.IsRemoved(h.From):
		return status.Error(codeRemoved, ErrRemoved.Error())
	case outdated != nil:
		return status.Error(codeStranger, outdated.Error())
	case m.DiskID != 0 && m.DiskID != h.DiskID:
		return status.Error(codeWiped, ErrWiped.Error())
	case !known && t.links[h.From] == nil && len(t.links) >= len(t.cluster.Members)+maxGuests:
		return status.Error(codes.ResourceExhausted, "too many unknown members")
	case !known:
		// It may have joined, and even lead, since this member last heard.
		t.linkTo(h.From, h.PeerURLs)
	}
	return nil
}

func (t *Transport) serveMessages(s grpc.ServerStream) error {
	hello, err := t.welcome(s)
	if err != nil {
		return err
	}
	l := t.link(hello.From)
	if l == nil {
		return status.Error(codes.Unavailable, "this member is stopping")
	}
	l.greeted(hello)
	if !l.isUp() {
		signal(l.redial)
	}
	for {
		frame, err := receive(s)
		if err != nil {
			return err
		}
		if l.ctx.Err() != nil {
			return status.Error(codes.Unavailable, "the link is closed")
		}
		l.metrics.received.Add(float64(len(frame)))
		messages, err := unpack(s, frame, hello.From)
		if err != nil {
			return err
		}
		if len(messages) > 0 {
			t.cfg.Receive(hello.From, messages)
		}
	}
}

// unpack echoes a frame's pings and returns its other messages, except those
// that claim to be from someone else.
func unpack(s stream, frame []byte, from uint64) (messages []wire.Message, err error) {
	for len(frame) > 0 {
		m, rest, err := wire.NextMessage(frame)
		switch {
		case err != nil:
			return nil, status.Error(codes.InvalidArgument, err.Error())
		case m.Raft == nil && m.Forward == nil:
			if err := s.SendMsg(frame[:len(frame)-len(rest)]); err != nil {
				return nil, err
			}
		case m.Forward != nil || m.Raft.GetFrom() == from:
			messages = append(messages, m)
		}
		frame = rest
	}
	return messages, nil
}
