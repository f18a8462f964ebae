// Package network carries the traffic between servers on one machine through
// proxies on loopback, which can cut it, delay it and limit its bandwidth.
//
// It works on TCP streams, so it needs no privilege and loses no single packet.
// A proxy whose server is dead still accepts connections, and then closes them.
package network

import (
	"context"
	"maps"
	"net"
	"sync"

	"golang.org/x/sync/errgroup"
)

// Network is a set of hosts and the links between them. Any goroutine may use it.
type Network struct {
	ctx     context.Context
	stop    context.CancelFunc
	workers sync.WaitGroup

	mu     sync.Mutex
	pids   map[*Host]int
	lines  map[route]*line
	cut    map[route]bool // by dialer and target
	healed chan struct{}
}

// Host is the place of one server in a Network. It outlasts the server's restarts.
type Host struct{ network *Network }

type route struct{ from, to *Host }

// New returns an empty network, whose links are perfect until they are shaped.
func New() *Network {
	ctx, stop := context.WithCancel(context.Background())
	return &Network{
		ctx:    ctx,
		stop:   stop,
		pids:   map[*Host]int{},
		lines:  map[route]*line{},
		cut:    map[route]bool{},
		healed: make(chan struct{}),
	}
}

// Close ends every proxy and connection, and waits for them.
func (n *Network) Close() {
	n.stop()
	n.workers.Wait()
}

// NewHost adds a host.
func (n *Network) NewHost() *Host { return &Host{network: n} }

// SetPID names the process that now runs on the host. All servers dial the same
// address for a peer, so a dialer is known only by the process that owns its socket.
func (h *Host) SetPID(pid int) {
	h.network.mu.Lock()
	defer h.network.mu.Unlock()
	h.network.pids[h] = pid
}

// Proxy listens on addr, and leads each connection to target, the host's real port.
func (h *Host) Proxy(addr, target string) error {
	n := h.network
	config := net.ListenConfig{Control: shrinkBuffers}
	listener, err := config.Listen(n.ctx, "tcp", addr)
	if err != nil {
		return err
	}
	n.workers.Go(func() {
		<-n.ctx.Done()
		_ = listener.Close()
	})
	n.workers.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			n.workers.Go(func() { n.relay(conn, h, target) })
		}
	})
	return nil
}

// Shape sets how bytes travel from one host to another, whichever of the two
// dialed. It applies to open connections too.
func (n *Network) Shape(from, to *Host, shape Shape) {
	n.line(from, to).setShape(shape)
}

// Cut silently drops all that passes, either way, on the connections that dialer
// makes to target, until Heal. Those that target makes to dialer still work.
func (n *Network) Cut(dialer, target *Host) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.cut[route{dialer, target}] = true
}

// Heal undoes every Cut, and closes the connections that lost data to one.
func (n *Network) Heal() {
	n.mu.Lock()
	defer n.mu.Unlock()
	clear(n.cut)
	close(n.healed)
	n.healed = make(chan struct{})
}

func (n *Network) line(from, to *Host) *line {
	n.mu.Lock()
	defer n.mu.Unlock()
	r := route{from, to}
	if n.lines[r] == nil {
		n.lines[r] = &line{}
	}
	return n.lines[r]
}

// relay serves one connection, until either end closes it.
func (n *Network) relay(in net.Conn, to *Host, target string) {
	defer func() { _ = in.Close() }()
	from := n.dialer(in)
	forth := n.line(from, to)
	back := n.line(to, from)

	// TCP's handshake takes a round trip before the first byte can leave.
	if sleep(n.ctx, forth.getShape().Delay+back.getShape().Delay) != nil {
		return
	}
	dialer := net.Dialer{Control: shrinkBuffers}
	out, err := dialer.DialContext(n.ctx, "tcp", target)
	if err != nil {
		return
	}

	group, ctx := errgroup.WithContext(n.ctx)
	gate := func() error { return n.holdIfCut(ctx, route{from, to}) }
	for _, s := range []*stream{newStream(forth, in, out), newStream(back, out, in)} {
		group.Go(func() error { return s.send(ctx) })
		group.Go(func() error { return s.deliver(ctx, gate) })
	}
	<-ctx.Done()
	_ = in.Close()
	_ = out.Close()
	_ = group.Wait() // The ends learn of an error by the close.
}

// dialer returns the host that made conn, or nil if it was no host's process.
func (n *Network) dialer(conn net.Conn) *Host {
	n.mu.Lock()
	pids := maps.Clone(n.pids)
	n.mu.Unlock()
	dialed := dialedBy(conn.RemoteAddr().(*net.TCPAddr).Port, conn.LocalAddr().(*net.TCPAddr).Port)
	for host, pid := range pids {
		if dialed(pid) {
			return host
		}
	}
	return nil
}

// holdIfCut returns nil if r is whole. Otherwise it fails, but only at the next
// Heal, so that a cut passes nothing, not even the close.
func (n *Network) holdIfCut(ctx context.Context, r route) error {
	n.mu.Lock()
	cut := n.cut[r]
	healed := n.healed
	n.mu.Unlock()
	if !cut {
		return nil
	}
	select {
	case <-healed:
	case <-ctx.Done():
	}
	return net.ErrClosed
}
