package share

import (
	"crypto/tls"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
)

// connections numbers the connections, whose addresses need not differ.
var connections atomic.Uint64

// strideBytes is how much a connection must carry to count as moving.
const strideBytes = 64 << 10

// Conn is a client's connection. A call finds it through its local address,
// which is the one thing that TLS, net/http and gRPC all pass on untouched.
type Conn struct {
	net.Conn
	name string
	// identity has the address, and the certificate's name if there is one.
	identity Identity
	// relay is set on the gateway's own connection.
	relay *Relay
	// carried counts the bytes both ways, and movedAt is when they last made a stride.
	carried, movedAt atomic.Int64

	mu sync.Mutex
	// sent holds the loans of responses that the client has yet to take.
	sent   []*Loan
	closed bool
}

// NewConn returns c as a connection that can hold loans.
func NewConn(c net.Conn) *Conn {
	address := fmt.Sprint(c.RemoteAddr())
	conn := &Conn{Conn: c, name: fmt.Sprintf("connection %d from %s", connections.Add(1), address), identity: Identity{Address: address}}
	conn.movedAt.Store(now())
	return conn
}

// Secured names the connection after the client's certificate, if the handshake
// verified one. It must come before the first call.
func (c *Conn) Secured(state tls.ConnectionState) {
	if len(state.VerifiedChains) > 0 && state.VerifiedChains[0][0].Subject.CommonName != "" {
		c.name = state.VerifiedChains[0][0].Subject.CommonName
		c.identity.Certificate = c.name
	}
}

// Identity returns what the connection alone tells of its client.
func (c *Conn) Identity() Identity { return c.identity }

// Client returns the client of a call that names no user.
func (c *Conn) Client() Client { return Client{Name: c.name, Conn: c} }

func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.carry(n)
	return n, err
}

// Write writes in pieces, so that a slow client is seen to move.
func (c *Conn) Write(p []byte) (int, error) {
	written := 0
	for piece := range slices.Chunk(p, 2*strideBytes) {
		n, err := c.Conn.Write(piece)
		written += n
		c.carry(n)
		if err != nil {
			return written, err
		}
	}
	return written, nil
}

func (c *Conn) carry(n int) {
	if c.carried.Add(int64(n))%strideBytes < int64(n) {
		c.movedAt.Store(now())
	}
}

type localAddr struct {
	net.Addr
	conn *Conn
}

// LocalAddr returns an address from which ConnAt finds the connection.
func (c *Conn) LocalAddr() net.Addr { return localAddr{Addr: c.Conn.LocalAddr(), conn: c} }

// ConnAt returns the connection with a local address, or nil if it is no Conn.
func ConnAt(local net.Addr) *Conn {
	addr, _ := local.(localAddr)
	return addr.conn
}

// Close closes the connection, and repays the loans of what it never sent.
func (c *Conn) Close() error {
	err := c.Conn.Close()
	c.mu.Lock()
	sent := c.sent
	c.sent = nil
	c.closed = true
	c.mu.Unlock()
	for _, l := range sent {
		l.Repay()
	}
	return err
}

// remember reports whether the connection is open, and so will repay the loan.
func (c *Conn) remember(l *Loan) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return false
	}
	c.sent = append(c.sent, l)
	l.sentIndex = len(c.sent)
	return true
}

func (c *Conn) forget(l *Loan) {
	if c == nil {
		return // A loan with its own way to end needs no connection.
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed || l.sentIndex == 0 {
		return
	}
	last := len(c.sent) - 1
	moved := c.sent[last]
	c.sent[l.sentIndex-1] = moved
	moved.sentIndex = l.sentIndex
	c.sent[last] = nil
	c.sent = c.sent[:last]
	l.sentIndex = 0
}

// Listener returns l with each of its connections as a Conn.
func Listener(l net.Listener) net.Listener { return listener{Listener: l} }

type listener struct {
	net.Listener
	relay *Relay
}

func (l listener) Accept() (net.Conn, error) {
	accepted, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	c := NewConn(accepted)
	c.relay = l.relay
	return c, nil
}
