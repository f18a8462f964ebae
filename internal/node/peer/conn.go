package peer

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"time"
)

// maxUngreetedBytes is the most that a caller may send before it is accepted as
// a member. gRPC alone would let anyone fill memory with one large frame.
const maxUngreetedBytes = 64 << 10

var (
	errSilent    = errors.New("the other end stopped answering")
	errUngreeted = errors.New("the caller sent too much before its greeting")
)

// conn is a connection that is closed when its time runs out. It watches bytes
// and not messages, since one message can take long on a thin link.
type conn struct {
	net.Conn
	// ctx ends with the connection, and its cause says why.
	ctx    context.Context
	hangUp context.CancelCauseFunc

	// opening has been read from the socket, and is still to be delivered.
	opening  []byte
	received atomic.Int64
	trusted  atomic.Bool

	watchdog *time.Timer
	// patience, unless zero, is the time that each read puts on the watchdog.
	patience atomic.Int64
}

// newConn returns a connection that lasts until ctx ends, or for setupTimeout
// unless it is given longer.
func newConn(ctx context.Context, raw net.Conn) *conn {
	c := &conn{Conn: raw}
	c.ctx, c.hangUp = context.WithCancelCause(ctx)
	c.watchdog = time.AfterFunc(setupTimeout, func() { c.hangUp(errSilent) })
	context.AfterFunc(c.ctx, func() { _ = c.Close() })
	return c
}

// closeAfter sets a deadline that nothing the other end sends can move.
func (c *conn) closeAfter(d time.Duration) {
	c.patience.Store(0)
	c.watchdog.Reset(d)
}

// closeIfSilent keeps the connection for as long as a byte arrives every d.
func (c *conn) closeIfSilent(d time.Duration) {
	c.patience.Store(int64(d))
	c.watchdog.Reset(d)
}

// stayOpen lifts the deadline.
func (c *conn) stayOpen() {
	c.patience.Store(0)
	c.watchdog.Stop()
}

// closeWith ends the connection when ctx ends, unless stop is called first.
func (c *conn) closeWith(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() { c.hangUp(context.Cause(ctx)) })
}

// explain returns why this end hung up, if it did. gRPC's own error would say
// only that the connection is closed.
func (c *conn) explain(err error) error {
	if cause := context.Cause(c.ctx); err != nil && cause != nil && !errors.Is(cause, net.ErrClosed) {
		return cause
	}
	return err
}

func (c *conn) Read(p []byte) (int, error) {
	if len(c.opening) > 0 {
		n := copy(p, c.opening)
		c.opening = c.opening[n:]
		return n, nil
	}
	n, err := c.Conn.Read(p)
	if c.received.Add(int64(n)) > maxUngreetedBytes && !c.trusted.Load() {
		c.hangUp(errUngreeted)
		return 0, errUngreeted
	}
	if patience := c.patience.Load(); patience != 0 && n > 0 {
		c.watchdog.Reset(time.Duration(patience))
	}
	return n, err
}

func (c *conn) Close() error {
	c.hangUp(net.ErrClosed)
	c.stayOpen()
	return c.Conn.Close()
}

// connAddr leads back from an address to its connection. gRPC and net/http show
// their handlers nothing else of it.
type connAddr struct {
	net.Addr
	conn *conn
}

func (c *conn) LocalAddr() net.Addr { return connAddr{c.Conn.LocalAddr(), c} }

// connAt returns the connection whose local address is given.
func connAt(local net.Addr) *conn { return local.(connAddr).conn }

// socketPath names the two ends of a connection. If the caller and the one
// called name them alike, there is no proxy between them.
func socketPath(caller, called net.Addr) string { return caller.String() + ">" + called.String() }
