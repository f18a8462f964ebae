package testbed

import (
	"context"
	"io"
	"maps"
	"net"
	"sync"
	"testing"
)

// Cut silently drops peer traffic between a and b, in both directions, until
// Heal. Clients still reach both. It needs Options.Proxy.
func (c *Cluster) Cut(a, b *Member) {
	c.t.Helper()
	if c.network == nil {
		c.t.Fatal("Cut needs Options.Proxy")
	}
	c.network.mu.Lock()
	defer c.network.mu.Unlock()
	c.network.cut[link{a, b}], c.network.cut[link{b, a}] = true, true
}

// Isolate cuts m off from every other member.
func (c *Cluster) Isolate(m *Member) {
	c.t.Helper()
	for _, other := range c.Others(m) {
		c.Cut(m, other)
	}
}

// Heal undoes every Cut, and closes the connections that lost data to one.
func (c *Cluster) Heal() {
	c.network.mu.Lock()
	defer c.network.mu.Unlock()
	clear(c.network.cut)
	close(c.network.healed)
	c.network.healed = make(chan struct{})
}

// link is the dialer and the target of a peer connection.
type link struct{ from, to *Member }

// network puts a proxy in front of each member's peer port. All members dial the
// same URL for a peer, so the dialer is found by asking the kernel who owns the socket.
type network struct {
	t       testing.TB
	ctx     context.Context
	workers sync.WaitGroup

	mu     sync.Mutex
	pids   map[*Member]int
	cut    map[link]bool
	healed chan struct{}
}

func newNetwork(t testing.TB) *network {
	n := &network{t: t, ctx: t.Context(), pids: map[*Member]int{}, cut: map[link]bool{}, healed: make(chan struct{})}
	t.Cleanup(n.workers.Wait)
	return n
}

func (n *network) launched(m *Member) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.pids[m] = m.PID()
}

// proxy returns a new address that leads to target, m's real peer port.
func (n *network) proxy(m *Member, target string) string {
	listener, err := net.Listen("tcp", Addr(n.t))
	must(n.t, err)
	context.AfterFunc(n.ctx, func() { _ = listener.Close() })
	n.workers.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			n.workers.Go(func() { n.relay(conn, m, target) })
		}
	})
	return listener.Addr().String()
}

func (n *network) relay(in net.Conn, to *Member, target string) {
	ctx, hangUp := context.WithCancel(n.ctx)
	defer hangUp()
	context.AfterFunc(ctx, func() { _ = in.Close() })
	out, err := net.Dial("tcp", target)
	if err != nil {
		return
	}
	context.AfterFunc(ctx, func() { _ = out.Close() })
	route := link{n.dialer(in), to}
	n.workers.Go(func() {
		defer hangUp()
		n.pump(ctx, route, in, out)
	})
	n.pump(ctx, route, out, in)
}

func (n *network) dialer(conn net.Conn) *Member {
	n.mu.Lock()
	pids := maps.Clone(n.pids)
	n.mu.Unlock()
	dialed := dialedBy(conn.RemoteAddr().(*net.TCPAddr).Port, conn.LocalAddr().(*net.TCPAddr).Port)
	for m, pid := range pids {
		if dialed(pid) {
			return m
		}
	}
	return nil
}

// pump copies until an end closes. Once the route is cut it passes nothing more,
// not even the close, and returns at the next Heal.
func (n *network) pump(ctx context.Context, route link, dst io.Writer, src io.Reader) {
	buffer := make([]byte, 32<<10)
	for {
		size, readErr := src.Read(buffer)
		n.mu.Lock()
		cut, healed := n.cut[route], n.healed
		n.mu.Unlock()
		if cut {
			select {
			case <-healed:
			case <-ctx.Done():
			}
			return
		}
		if _, err := dst.Write(buffer[:size]); err != nil || readErr != nil {
			return
		}
	}
}
