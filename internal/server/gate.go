package server

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/time/rate"

	"github.com/tenure-db/tenure/internal/share"
)

const (
	maxClientConnections  = 65536
	minClientConnections  = 64
	maxPeerConnections    = 256
	maxMonitorConnections = 128
	// spareConnections may exceed a limit for as long as it takes to tell them
	// so. Any more are closed without a word.
	spareConnections = 16
	// connectionBytes covers the buffers and stacks of an idle gRPC connection
	// under TLS, which is the dearest kind.
	connectionBytes = 64 << 10
	// reservedFiles are the descriptors that clients may never take from the
	// store, which stops the member if it cannot open a file.
	reservedFiles = 4096

	// setupTimeout bounds the time from accepting a connection until a server
	// has it: the TLS handshake, and the bytes that tell the protocol.
	setupTimeout = 10 * time.Second
)

// clientConnectionLimit fits the limit to the process's file descriptors, and
// to an eighth of its memory limit if it has one.
func clientConnectionLimit(memoryLimit int64) int64 {
	limit := int64(maxClientConnections)
	var files syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files); err == nil {
		limit = int64(min(maxClientConnections, files.Cur-min(files.Cur/2, reservedFiles)))
	}
	if memoryLimit > 0 {
		limit = min(limit, max(minClientConnections, memoryLimit/8/connectionBytes))
	}
	return limit
}

// gate accepts one kind of connection, keeps their number under a limit, and
// hands each to the server for its protocol.
type gate struct {
	name  string
	limit int64
	log   *slog.Logger

	open         atomic.Int64
	warnings     *rate.Limiter
	full, failed prometheus.Counter

	ctx     context.Context
	cancel  context.CancelFunc
	workers sync.WaitGroup
}

func newGate(name string, limit int64, log *slog.Logger, reg prometheus.Registerer) *gate {
	g := &gate{name: name, limit: limit, log: log.With("listener", name), warnings: rate.NewLimiter(rate.Every(time.Second), 1)}
	g.ctx, g.cancel = context.WithCancel(context.Background())
	metrics := promauto.With(reg)
	labels := prometheus.Labels{"listener": name}
	metrics.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "tenure_connections_open", Help: "Incoming connections that are open.", ConstLabels: labels,
	}, func() float64 { return float64(g.open.Load()) })
	metrics.NewGauge(prometheus.GaugeOpts{
		Name: "tenure_connections_limit", Help: "The most incoming connections that are served at once.", ConstLabels: labels,
	}).Set(float64(limit))
	refused := metrics.NewCounterVec(prometheus.CounterOpts{
		Name: "tenure_connections_refused_total", Help: "Incoming connections closed before any request, by reason.", ConstLabels: labels,
	}, []string{"reason"})
	g.full = refused.WithLabelValues("limit")
	g.failed = refused.WithLabelValues("handshake")
	return g
}

// accept routes the connections of sockets until those are closed.
func (g *gate) accept(sockets []*socket, to routes) {
	for _, s := range sockets {
		g.log.Info("listening", "address", s.Addr().String(), "tls", s.secure, "clear-text", s.plain)
		g.workers.Go(func() { g.acceptLoop(s, to) })
	}
}

// close drops every connection, including those that a server cannot reach:
// one stuck in a handshake, or a WebSocket. The sockets must have been closed.
func (g *gate) close() {
	g.cancel()
	g.workers.Wait()
}

func (g *gate) acceptLoop(s *socket, to routes) {
	for {
		raw, err := s.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // out of descriptors or memory, which may pass
			g.warn("cannot accept a connection", "error", err)
			time.Sleep(50 * time.Millisecond)
			continue
		}
		c, excess := g.track(raw)
		if excess > 0 {
			g.full.Inc()
			g.warn("refusing connections: too many are open", "limit", g.limit)
		}
		if excess > spareConnections {
			_ = c.Close()
			continue
		}
		g.workers.Go(func() { g.admit(c, s, to, excess > 0) })
	}
}

// track counts raw as open, and returns by how much that exceeds the limit.
func (g *gate) track(raw net.Conn) (c *conn, excess int64) {
	forget := context.AfterFunc(g.ctx, func() { _ = raw.Close() })
	c = &conn{Conn: share.NewConn(raw), release: sync.OnceFunc(func() {
		forget()
		g.open.Add(-1)
	})}
	return c, g.open.Add(1) - g.limit
}

func (g *gate) admit(c *conn, s *socket, to routes, full bool) {
	ctx, cancel := context.WithTimeout(g.ctx, setupTimeout)
	defer cancel()
	keep := context.AfterFunc(ctx, func() { _ = c.Close() })

	ready, queue, err := to.route(ctx, c, s)
	switch {
	case errors.Is(err, errSilent): // a TCP health check, not worth a line
	case err != nil:
		g.failed.Inc()
		g.warn("rejected connection on "+g.name+" endpoint", "remote-addr", c.RemoteAddr().String(), "error", err)
	case full:
		refuse(ready, queue == to.grpc)
	case keep() && queue.Offer(ctx, ready) == nil:
		return
	}
	_ = c.Close()
}

// warn logs at most once a second, since strangers decide how often it is called.
func (g *gate) warn(message string, args ...any) {
	if g.ctx.Err() == nil && g.warnings.Allow() {
		g.log.Warn(message, args...)
	}
}
