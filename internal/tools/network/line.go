package network

import (
	"bytes"
	"context"
	"io"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
)

// The buffers are bounded as on a real path. When one is full the proxy stops
// reading, and the sender's writes block.
const (
	// routerQueue is how much may wait for a limited line, as time on that line.
	// A connection that fills the line delays the others by about this much.
	routerQueue = 20 * time.Millisecond
	// A connection has at most this much on its way in each direction. It is half
	// of Linux's 4 MiB send window, as the other half would await acknowledgement.
	windowBytes  = 2 << 20
	windowChunks = 4096

	packetBytes   = 1460
	maxChunkBytes = 32 << 10
)

// Shape describes one direction of a link. The zero value is a perfect one.
type Shape struct {
	// Delay is how long a byte travels: half of the round trip.
	Delay time.Duration
	// BitsPerSecond is the bandwidth that all connections share. Zero means no limit.
	BitsPerSecond int64
}

// chunkBytes returns how much to read at once. Chunks are small on a thin line,
// so that its connections take turns as they would with packets.
func (s Shape) chunkBytes() int {
	if s.BitsPerSecond == 0 {
		return maxChunkBytes
	}
	perMillisecond := s.BitsPerSecond / 8 / 1000
	return int(min(max(2*perMillisecond, packetBytes), maxChunkBytes))
}

// A line is one direction of a link. It sends one chunk at a time, in the order booked.
type line struct {
	mu     sync.Mutex
	shape  Shape
	freeAt time.Time
}

func (l *line) setShape(shape Shape) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.shape = shape
}

func (l *line) getShape() Shape {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.shape
}

// book returns when size more bytes will have left, and when they will arrive.
func (l *line) book(now time.Time, size int) (leaves, arrives time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.freeAt.Before(now) {
		l.freeAt = now
	}
	if l.shape.BitsPerSecond > 0 {
		l.freeAt = l.freeAt.Add(time.Duration(8*size) * time.Second / time.Duration(l.shape.BitsPerSecond))
	}
	return l.freeAt, l.freeAt.Add(l.shape.Delay)
}

// A stream is one direction of one connection.
type stream struct {
	line     *line
	src      io.Reader
	dst      io.Writer
	window   *semaphore.Weighted
	inFlight chan *chunk
}

type chunk struct {
	data    []byte
	err     error // what ended the source, after data
	arrives time.Time
}

func newStream(l *line, src io.Reader, dst io.Writer) *stream {
	return &stream{
		line:     l,
		src:      src,
		dst:      dst,
		window:   semaphore.NewWeighted(windowBytes),
		inFlight: make(chan *chunk, windowChunks),
	}
}

// send puts what the source writes on the line. The source's end travels like data.
func (s *stream) send(ctx context.Context) error {
	buffer := make([]byte, maxChunkBytes)
	for {
		size, readErr := s.src.Read(buffer[:s.line.getShape().chunkBytes()])
		if err := s.window.Acquire(ctx, int64(size)); err != nil {
			return err
		}
		leaves, arrives := s.line.book(time.Now(), size)
		select {
		case s.inFlight <- &chunk{data: bytes.Clone(buffer[:size]), err: readErr, arrives: arrives}:
		case <-ctx.Done():
			return ctx.Err()
		}
		if readErr != nil {
			return nil
		}
		if err := sleep(ctx, time.Until(leaves)-routerQueue); err != nil {
			return err
		}
	}
}

// deliver writes each chunk when it arrives, if gate lets it. It always ends with an error.
func (s *stream) deliver(ctx context.Context, gate func() error) error {
	for {
		var c *chunk
		select {
		case c = <-s.inFlight:
		case <-ctx.Done():
			return ctx.Err()
		}
		if err := sleep(ctx, time.Until(c.arrives)); err != nil {
			return err
		}
		if err := gate(); err != nil {
			return err
		}
		if _, err := s.dst.Write(c.data); err != nil {
			return err
		}
		if c.err != nil {
			return c.err
		}
		s.window.Release(int64(len(c.data)))
	}
}

func sleep(ctx context.Context, d time.Duration) error {
	if d <= 0 {
		return nil
	}
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
