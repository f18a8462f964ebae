package peer

import (
	"fmt"
	"time"

	"google.golang.org/grpc/mem"
)

// The service has three streams, whose frames are bytes in package wire's
// formats. Each has a connection of its own. Messages and Snapshot open with a
// Hello in each direction.
//
//	Messages  frames of messages; echoes come back
//	Snapshot  a frame with one MsgSnap, then chunks of rows; echoes come back, then an empty frame
//	Report    a Question; a Report comes back
const (
	service        = "tenure.Peer"
	messagesStream = "Messages"
	snapshotStream = "Snapshot"
	reportStream   = "Report"
)

const (
	// frameBytes is the size at which a frame takes no more messages.
	frameBytes = 1 << 20
	// maxFrameMessages is well above what fits in frameBytes. It keeps a frame of
	// tiny messages from growing a hundredfold when it is decoded.
	maxFrameMessages = 1 << 14
	// windowBytes is as much as raft keeps in flight to a follower, so gRPC does
	// not slow a long link. It is fixed, which spares the pings that would size it.
	windowBytes = 16 << 20
	// answerWindowBytes is for the way back, which carries little.
	answerWindowBytes = 1 << 20
	bufferBytes       = 128 << 10
	maxHeaderBytes    = 8 << 10

	// setupTimeout bounds each step of opening a stream: the dial with its TLS,
	// the WebSocket's upgrade, and the first exchange. None takes more than three
	// round trips.
	setupTimeout = 5 * time.Second
	// greetingTimeout is how long a caller may keep a connection with no stream.
	greetingTimeout = 2 * setupTimeout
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
