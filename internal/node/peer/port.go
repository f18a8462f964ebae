package peer

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"sync"

	"github.com/tenure-db/tenure/internal/connqueue"
)

// http2Opening is how gRPC begins. No HTTP/1 request is shorter.
const http2Opening = "PRI * HTTP/2"

// Port is where other members reach this one, by gRPC or by HTTP/1.1. Until a
// Transport serves it, it hangs up on every caller. Members that start together
// would otherwise wait for each other's answers.
type Port struct {
	listeners []net.Listener
	logger    *slog.Logger
	grpcConns *connqueue.Queue
	httpConns *connqueue.Queue
	web       *http.Server
	// served is closed once a Transport serves the port.
	served    chan struct{}
	callBacks callBacks
	// overflowed counts what a limit turned away. It is set before served closes.
	overflowed func(limit string)

	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
}

// Listen starts to accept connections, whose TLS must be set up already. HTTP
// requests that are not a member's go to other.
func Listen(listeners []net.Listener, other http.Handler, logger *slog.Logger) *Port {
	p := &Port{
		listeners: listeners, logger: logger,
		grpcConns: connqueue.New(), httpConns: connqueue.New(), served: make(chan struct{}),
	}
	p.ctx, p.cancel = context.WithCancel(context.Background())

	routes := http.NewServeMux()
	routes.HandleFunc("GET "+webSocketPath, p.serveWebSocket)
	routes.Handle("/", other)
	p.web = &http.Server{
		Handler: routes, MaxHeaderBytes: maxHeaderBytes, ReadHeaderTimeout: greetingTimeout,
		ErrorLog: slog.NewLogLogger(logger.Handler(), slog.LevelDebug),
	}
	// A connection that carries no member is closed after greetingTimeout, so it
	// must not be kept for a later request.
	p.web.SetKeepAlivesEnabled(false)
	p.running.Go(func() { _ = p.web.Serve(p.httpConns) }) // Fails only when the port closes.

	for _, l := range listeners {
		p.running.Go(func() { p.accept(l) })
	}
	return p
}

// Close closes the listeners and every connection that came through them.
func (p *Port) Close() {
	p.cancel()
	for _, l := range p.listeners {
		_ = l.Close()
	}
	_ = p.web.Close()
	p.running.Wait()
}

func (p *Port) accept(l net.Listener) {
	for {
		raw, err := l.Accept()
		if err != nil {
			if p.ctx.Err() == nil && !errors.Is(err, net.ErrClosed) {
				p.logger.Error("stopped listening for members", "address", l.Addr().String(), "error", err)
			}
			return
		}
		select {
		case <-p.served:
			p.running.Go(func() { p.route(newConn(p.ctx, raw)) })
		default:
			_ = raw.Close()
		}
	}
}

// route gives a connection to the server of its protocol, and sees it to its end.
func (p *Port) route(c *conn) {
	defer func() { _ = c.Close() }()
	c.closeAfter(greetingTimeout)
	opening := make([]byte, len(http2Opening))
	if _, err := io.ReadFull(c, opening); err != nil {
		return
	}
	c.opening = opening
	queue := p.httpConns
	if string(opening) == http2Opening {
		queue = p.grpcConns
	}
	if queue.Offer(c.ctx, c) != nil {
		return
	}
	<-c.ctx.Done()
	if errors.Is(context.Cause(c.ctx), errUngreeted) {
		p.overflowed(greetingLimit)
	}
}
