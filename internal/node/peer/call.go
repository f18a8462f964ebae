package peer

import (
	"context"
	"errors"
	"net"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/tenure-db/tenure/internal/wire"
)

// call is the client's end of one stream, on a connection of its own.
type call struct {
	grpc.ClientStream
	conn    *conn
	carrier net.Conn // conn itself, or a WebSocket on it.
	client  *grpc.ClientConn

	// route is the URL that was dialled, or callBackRoute.
	route string
	// hello or report holds the answer to the first frame.
	hello  wire.Hello
	report wire.Report
}

// purpose is what a stream is opened for.
type purpose struct {
	stream string
	// begin makes the first exchange. Until that succeeds, whatever is at the
	// other end may be a stranger.
	begin func(*call) error
}

// connect dials a URL. The connection outlives ctx.
func connect(ctx context.Context, dial Dialer, peerURL string) (*conn, error) {
	dialCtx, cancel := context.WithTimeout(ctx, setupTimeout)
	defer cancel()
	raw, err := dial(dialCtx, peerURL)
	if err != nil {
		return nil, err
	}
	return newConn(context.Background(), raw), nil
}

// openAt starts a stream at a URL, inside a WebSocket if that is the only way.
func (p purpose) openAt(ctx context.Context, dial Dialer, peerURL string) (*call, error) {
	plain, err := connect(ctx, dial, peerURL)
	if err != nil {
		return nil, err
	}
	c, plainErr := p.openOn(ctx, plain, peerURL)
	if plainErr == nil {
		return c, nil
	}
	c, err = p.openWebSocket(ctx, dial, peerURL)
	if err != nil {
		return nil, errors.Join(plainErr, err)
	}
	if plain.received.Load() > 0 {
		return c, nil
	}

	// Something hung up without a word. That may have been a proxy, but more
	// likely the member was starting, and needs no WebSocket.
	_ = c.Close()
	plain, err = connect(ctx, dial, peerURL)
	if err != nil {
		return nil, err
	}
	c, err = p.openOn(ctx, plain, peerURL)
	if err == nil {
		return c, nil
	}
	return p.openWebSocket(ctx, dial, peerURL)
}

func (p purpose) openWebSocket(ctx context.Context, dial Dialer, peerURL string) (*call, error) {
	c, err := connect(ctx, dial, peerURL)
	if err != nil {
		return nil, err
	}
	defer c.closeWith(ctx)()
	carrier, err := upgrade(c, peerURL, 0)
	if err != nil {
		return nil, err
	}
	return p.openOn(ctx, carrier, peerURL)
}

// openOn starts a stream on a connection, and closes that if it cannot. The call
// outlives ctx, and has no deadline.
func (p purpose) openOn(ctx context.Context, carrier net.Conn, route string) (*call, error) {
	c := &call{conn: connAt(carrier.LocalAddr()), carrier: carrier, route: route}
	defer c.conn.closeWith(ctx)()
	c.conn.trusted.Store(true) // gRPC bounds what a client receives.
	c.conn.closeAfter(setupTimeout)

	err := c.start(p.stream)
	if err == nil {
		err = p.begin(c)
	}
	if err != nil {
		err = c.conn.explain(err)
		_ = c.Close()
		return nil, err
	}
	c.conn.stayOpen()
	return c, nil
}

func (c *call) start(stream string) (err error) {
	// gRPC must never dial again behind the caller's back.
	var used atomic.Bool
	dialOnce := func(context.Context, string) (net.Conn, error) {
		if used.Swap(true) {
			return nil, net.ErrClosed
		}
		return c.carrier, nil
	}
	c.client, err = grpc.NewClient("passthrough:///member",
		grpc.WithContextDialer(dialOnce),
		grpc.WithTransportCredentials(insecure.NewCredentials()), // The dialer has done TLS.
		grpc.WithStaticStreamWindowSize(answerWindowBytes), grpc.WithStaticConnWindowSize(answerWindowBytes),
		grpc.WithMaxHeaderListSize(maxHeaderBytes), grpc.WithWriteBufferSize(bufferBytes),
		grpc.WithDisableRetry(), grpc.WithIdleTimeout(0),
	)
	if err != nil {
		return err
	}
	// The stream ends with its connection. Were it cancelled as well, that could
	// hide the reason which the other end gave.
	c.ClientStream, err = c.client.NewStream(context.Background(), &grpc.StreamDesc{ClientStreams: true, ServerStreams: true},
		"/"+service+"/"+stream, grpc.ForceCodecV2(frameCodec{}))
	return err
}

// exchange sends one frame and returns the answer.
func (c *call) exchange(frame []byte) ([]byte, error) {
	// A failed send says only that the stream has ended. Receiving says why.
	_ = c.SendMsg(frame)
	return receive(c)
}

// Close closes the connection first, so that gRPC's farewell cannot wait on it.
func (c *call) Close() error {
	err := c.carrier.Close()
	if c.client != nil {
		_ = c.client.Close()
	}
	return err
}
