package peer

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/wire"
)

// The service has three streams, whose frames are bytes in package wire's
// formats. Messages and Snapshot open with a Hello in each direction.
//
//	Messages  frames of messages; pings come back
//	Snapshot  a frame with one MsgSnap, then chunks of rows
//	Report    a revision to hash, or zero; a Report comes back
const (
	service        = "tenure.Peer"
	messagesStream = "Messages"
	snapshotStream = "Snapshot"
	reportStream   = "Report"
)

// The codes by which a handshake is refused.
const (
	codeRemoved  = codes.PermissionDenied
	codeWiped    = codes.DataLoss
	codeStranger = codes.FailedPrecondition
)

const (
	// frameBytes is the size at which a frame takes no more messages.
	frameBytes = 1 << 20
	// windowBytes is fixed, which spares the pings by which gRPC would size it.
	windowBytes  = 4 << 20
	bufferBytes  = 128 << 10
	dialTimeout  = 3 * time.Second
	pingInterval = time.Second
)

// maxFrameBytes leaves room for members whose request limits differ.
func maxFrameBytes(maxRequestBytes int) int { return 64<<20 + 2*maxRequestBytes }

// frameCodec sends a []byte as it is, and receives into a new one.
type frameCodec struct{}

func (frameCodec) Name() string { return "tenure" }

func (frameCodec) Marshal(v any) (mem.BufferSlice, error) {
	frame, ok := v.([]byte)
	if !ok {
		return nil, fmt.Errorf("cannot send a %T", v)
	}
	return mem.BufferSlice{mem.SliceBuffer(frame)}, nil
}

func (frameCodec) Unmarshal(data mem.BufferSlice, v any) error {
	frame, ok := v.(*[]byte)
	if !ok {
		return fmt.Errorf("cannot receive into a %T", v)
	}
	*frame = data.Materialize()
	return nil
}

// stream is what the two ends of a gRPC stream have in common.
type stream interface {
	SendMsg(any) error
	RecvMsg(any) error
}

func receive(s stream) (frame []byte, err error) {
	err = s.RecvMsg(&frame)
	return frame, err
}

// call is one stream on a connection of its own.
type call struct {
	grpc.ClientStream
	close func()
}

// errNobodyListens means that every URL of a member refused the connection.
var errNobodyListens = errors.New("nothing is listening")

// open starts a stream at the first of the URLs that accepts a connection. The
// connection is never dialled again behind the caller's back.
func open(ctx context.Context, dial Dialer, urls []string, name string) (*call, error) {
	var failures error
	refused := 0
	for _, u := range urls {
		dialCtx, cancel := context.WithTimeout(ctx, dialTimeout)
		conn, err := dial(dialCtx, u)
		cancel()
		if err == nil {
			return openOn(ctx, conn, name)
		}
		if errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.ENOENT) {
			refused++
		}
		failures = errors.Join(failures, err)
	}
	if refused == len(urls) {
		failures = errors.Join(errNobodyListens, failures)
	}
	return nil, failures
}

func openOn(ctx context.Context, conn net.Conn, name string) (*call, error) {
	var used atomic.Bool
	client, err := grpc.NewClient("passthrough:///member",
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
			if used.Swap(true) {
				return nil, net.ErrClosed
			}
			return conn, nil
		}),
		grpc.WithTransportCredentials(insecure.NewCredentials()), // The dialer has done TLS.
		grpc.WithStaticStreamWindowSize(windowBytes), grpc.WithStaticConnWindowSize(windowBytes),
		grpc.WithWriteBufferSize(bufferBytes), grpc.WithDisableRetry(), grpc.WithIdleTimeout(0),
	)
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	c := &call{close: func() { _, _ = client.Close(), conn.Close() }}
	c.ClientStream, err = client.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true},
		"/"+service+"/"+name, grpc.ForceCodecV2(frameCodec{}))
	if err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

// exchange sends one frame and returns the answer.
func (c *call) exchange(frame []byte) ([]byte, error) {
	// A failed send says only that the stream has ended. Receiving says why.
	_ = c.SendMsg(frame)
	return receive(c)
}

// greet introduces this member to another, and returns that one's greeting.
func (t *Transport) greet(c *call, to uint64) (wire.Hello, error) {
	hello := t.cfg.Self
	hello.To = to
	frame, err := c.exchange(hello.Marshal())
	if err == nil {
		answer, err := wire.UnmarshalHello(frame)
		if err != nil {
			return answer, err
		}
		t.mu.RLock()
		defer t.mu.RUnlock()
		return answer, t.checkFormat(answer)
	}
	if code := status.Code(err); code == codeRemoved {
		t.cfg.Refused(ErrRemoved)
	} else if code == codeWiped {
		t.cfg.Refused(ErrWiped)
	}
	return wire.Hello{}, err
}
