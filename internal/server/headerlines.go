package server

import (
	"bytes"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"sync/atomic"
)

// maxHeaderLines bounds what MaxHeaderBytes does not: net/http keeps about a
// hundred bytes for a line that took four to send.
const maxHeaderLines = 256

var errTooManyHeaderLines = errors.New("too many header lines")

// serveHTTP serves the connections of a listener, and ends any on which HTTP/1
// headers run on past maxHeaderLines. HTTP/2 itself charges for each field.
func serveHTTP(server *http.Server, listener net.Listener) error {
	server.ConnState = func(c net.Conn, state http.ConnState) {
		if counted, ok := c.(interface{ restartCount(bool) }); ok {
			counted.restartCount(state == http.StateNew || state == http.StateIdle)
		}
	}
	return server.Serve(lineCountingListener{listener})
}

type lineCountingListener struct{ net.Listener }

func (l lineCountingListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	secured, isTLS := c.(*tls.Conn)
	switch {
	case !isTLS:
		return &lineCountingConn{Conn: c}, nil
	case secured.ConnectionState().NegotiatedProtocol == "h2":
		return c, nil
	default:
		return lineCountingTLSConn{&lineCountingConn{Conn: c}}, nil
	}
}

// lineCountingConn counts lines while net/http waits for a request's headers.
type lineCountingConn struct {
	net.Conn
	inHeaders atomic.Bool
	lines     atomic.Int64
}

func (c *lineCountingConn) restartCount(inHeaders bool) {
	c.inHeaders.Store(inHeaders)
	c.lines.Store(0)
}

// Read refuses only when it is asked for more, since the lines that came with
// the end of the headers may be the body's.
func (c *lineCountingConn) Read(p []byte) (int, error) {
	if c.lines.Load() > maxHeaderLines {
		return 0, errTooManyHeaderLines
	}
	n, err := c.Conn.Read(p)
	if c.inHeaders.Load() {
		c.lines.Add(int64(bytes.Count(p[:n], []byte("\n"))))
	}
	return n, err
}

func (c *lineCountingConn) CloseWrite() error { return closeWrite(c.Conn) }

// lineCountingTLSConn still lets net/http fill in Request.TLS.
type lineCountingTLSConn struct{ *lineCountingConn }

func (c lineCountingTLSConn) ConnectionState() tls.ConnectionState {
	return c.Conn.(*tls.Conn).ConnectionState()
}
