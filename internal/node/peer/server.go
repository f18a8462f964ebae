package peer

import (
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	grpcpeer "google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/wire"
)

// maxEchoes bounds the echoes that wait for a caller. More are dropped: a later
// ping does as well, and a request for a call back is made again.
const maxEchoes = 16

// handler serves a stream on a connection, given the stream's first frame.
type handler func(s grpc.ServerStream, c *conn, first []byte) error

func (t *Transport) newServer() *grpc.Server {
	server := grpc.NewServer(
		grpc.ForceServerCodecV2(frameCodec{}),
		grpc.MaxRecvMsgSize(maxFrameBytes(t.cfg.MaxRequestBytes)),
		grpc.MaxConcurrentStreams(1), grpc.MaxHeaderListSize(maxHeaderBytes),
		grpc.StaticStreamWindowSize(windowBytes), grpc.StaticConnWindowSize(windowBytes), grpc.ReadBufferSize(bufferBytes),
		grpc.WaitForHandlers(true),
	)
	server.RegisterService(&grpc.ServiceDesc{ServiceName: service, Streams: []grpc.StreamDesc{
		describe(messagesStream, t.serveMessages),
		describe(snapshotStream, t.serveSnapshot),
		describe(reportStream, t.serveReport),
	}}, nil)
	return server
}

// describe makes a stream of a handler. The connection has a deadline except
// while the handler runs, so a caller cannot keep one that it does not use.
func describe(name string, serve handler) grpc.StreamDesc {
	return grpc.StreamDesc{StreamName: name, ClientStreams: true, ServerStreams: true, Handler: func(_ any, s grpc.ServerStream) error {
		first, err := receive(s)
		if err != nil {
			return err
		}
		caller, _ := grpcpeer.FromContext(s.Context())
		c := connAt(caller.LocalAddr)
		c.stayOpen()
		defer c.closeAfter(greetingTimeout)
		return serve(s, c, first)
	}}
}

func (t *Transport) serveMessages(s grpc.ServerStream, c *conn, greeting []byte) error {
	k := &contact{conn: c, echoes: make(chan wire.Echo, maxEchoes), takesRequests: true}
	l, err := t.welcome(s, greeting, k)
	if err != nil {
		return err
	}
	defer l.leave(k)
	c.closeIfSilent(t.cfg.Silence)
	defer t.startEchoes(s, k)()
	for {
		frame, err := receive(s)
		if err != nil {
			return err
		}
		l.metrics.received.Add(float64(len(frame)))
		messages, err := k.unpack(frame)
		if err != nil {
			l.metrics.unreadable.Inc()
			return err
		}
		if len(messages) > 0 {
			t.cfg.Receive(l.to, messages)
		}
	}
}

// unpack echoes a frame's pings and returns its other messages, except those
// that claim to be from someone else.
func (k *contact) unpack(frame []byte) (messages []wire.Message, err error) {
	for count := 0; len(frame) > 0; count++ {
		var m wire.Message
		m, frame, err = wire.NextMessage(frame)
		switch {
		case err != nil:
			return nil, status.Error(codes.InvalidArgument, err.Error())
		case count == maxFrameMessages:
			return nil, status.Error(codes.InvalidArgument, "the frame holds too many messages")
		case m.Ping != 0:
			k.echo(wire.Echo{Ping: m.Ping})
		case m.Raft == nil || m.Raft.GetFrom() == k.hello.From:
			messages = append(messages, m)
		}
	}
	return messages, nil
}

func (k *contact) echo(e wire.Echo) {
	select {
	case k.echoes <- e:
	default:
	}
}

// startEchoes sends an incoming stream's echoes until stop is called. A ping can
// wait long behind large messages, so while bytes keep arriving it also sends
// empty echoes, which tell the caller that a thin link is moving.
func (t *Transport) startEchoes(s stream, k *contact) (stop func()) {
	done := make(chan struct{})
	var sending sync.WaitGroup
	sending.Go(func() {
		quiet := time.NewTicker(t.pingInterval())
		defer quiet.Stop()
		for reported := k.conn.received.Load(); ; {
			var e wire.Echo
			select {
			case e = <-k.echoes:
			case <-quiet.C:
				if k.hello.Links == 0 || k.conn.received.Load() == reported {
					continue
				}
			case <-done:
				return
			}
			reported = k.conn.received.Load()
			if s.SendMsg(e.Marshal()) != nil {
				return
			}
		}
	})
	return func() {
		// A send can be stuck on a caller that does not read.
		k.conn.closeAfter(greetingTimeout)
		close(done)
		sending.Wait()
	}
}
