// Package connqueue hands connections that were accepted in one place to a server
// that wants a listener.
package connqueue

import (
	"context"
	"net"
	"sync"
)

// Queue is a listener whose connections were accepted elsewhere. It has no
// buffer, so closing it strands none.
type Queue struct {
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
}

// New returns an open queue.
func New() *Queue {
	return &Queue{conns: make(chan net.Conn), closed: make(chan struct{})}
}

// Offer waits until the server takes c. On error c is still the caller's.
func (q *Queue) Offer(ctx context.Context, c net.Conn) error {
	select {
	case q.conns <- c:
		return nil
	case <-q.closed:
		return net.ErrClosed
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Accept waits for an offer. It fails only once the queue is closed.
func (q *Queue) Accept() (net.Conn, error) {
	select {
	case c := <-q.conns:
		return c, nil
	case <-q.closed:
		return nil, net.ErrClosed
	}
}

// Close ends every Offer and Accept.
func (q *Queue) Close() error {
	q.once.Do(func() { close(q.closed) })
	return nil
}

// Addr returns a placeholder, since the queue has no socket.
func (q *Queue) Addr() net.Addr { return &net.UnixAddr{Net: "queue", Name: "routed"} }
