package server

import (
	"io"
	"net"

	"github.com/tenure-db/tenure/internal/share"
)

// conn is an accepted connection. It counts as open until it is closed, and it
// can be peeked at.
type conn struct {
	*share.Conn
	peeked  []byte
	release func() // tells the gate, once
}

// peek returns the first n bytes, which Read will still deliver.
func (c *conn) peek(n int) ([]byte, error) {
	c.peeked = make([]byte, n)
	_, err := io.ReadFull(c.Conn, c.peeked)
	return c.peeked, err
}

func (c *conn) Read(p []byte) (int, error) {
	if len(c.peeked) == 0 {
		return c.Conn.Read(p)
	}
	n := copy(p, c.peeked)
	c.peeked = c.peeked[n:]
	return n, nil
}

func (c *conn) CloseWrite() error { return closeWrite(c.Conn.Conn) }

// closeWrite lets net/http finish an early answer without a reset.
func closeWrite(c net.Conn) error {
	if halves, ok := c.(interface{ CloseWrite() error }); ok {
		return halves.CloseWrite()
	}
	return nil
}

func (c *conn) Close() error {
	c.release()
	return c.Conn.Close()
}

// inProcessConn is the caller's end of a connection inside the process. It is
// closed when the member stops, unless the caller has closed it before.
type inProcessConn struct {
	net.Conn
	forget func() bool
}

func (c inProcessConn) Close() error {
	c.forget()
	return c.Conn.Close()
}
