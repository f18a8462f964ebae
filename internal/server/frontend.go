package server

import (
	"context"
	"log/slog"
	"math"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/test/bufconn"

	"github.com/tenure-db/tenure/internal/api"
	"github.com/tenure-db/tenure/internal/connqueue"
	"github.com/tenure-db/tenure/internal/node"
	"github.com/tenure-db/tenure/internal/server/config"
	"github.com/tenure-db/tenure/internal/server/gateway"
	"github.com/tenure-db/tenure/internal/share"
)

const (
	maxHeaderBytes = 64 << 10
	headerTimeout  = 10 * time.Second
	bodyTimeout    = time.Minute
	// maxFrameBytes is the least that HTTP/2 allows. A connection keeps a buffer
	// for the largest frame that it has read.
	maxFrameBytes = 16 << 10
	// httpStreamWindowBytes is a part of the window of a whole connection, which
	// one stream that is not being read would otherwise use up.
	httpStreamWindowBytes = 256 << 10
	// idleTimeout is above the time for which common HTTP clients keep a spare
	// connection, so that they close first. gRPC connections are pinged instead.
	idleTimeout = 5 * time.Minute
)

// frontend is the servers that answer clients and probes.
type frontend struct {
	cfg      *config.Config
	node     *node.Node
	services *api.API
	network  *network
	metrics  prometheus.Registerer

	// native has gRPC's own transport. inner takes the calls that come by way
	// of net/http: the gateway's, and gRPC from clients that also offer
	// HTTP/1.1. They are two because such calls cannot be drained, and because
	// the gateway's one connection must not have a client's limit on streams.
	native, inner *grpc.Server
	grpcConns     *connqueue.Queue
	inProcess     *bufconn.Listener // For the program that embeds the member.
	loopback      net.Listener
	gatewayConn   *grpc.ClientConn

	clientHTTP, monitorHTTP *http.Server

	opened  chan struct{}   // closed by openAPI
	ctx     context.Context // of every HTTP request
	cancel  context.CancelFunc
	workers sync.WaitGroup
}

func (s *Server) newFrontend(network *network, services *api.API, profiles http.Handler, traced []grpc.ServerOption) (*frontend, error) {
	relay := new(share.Relay)
	loopback, gatewayConn, err := newLoopback(relay)
	if err != nil {
		return nil, err
	}
	// Base64 adds a third, and the rest leaves room for field names and for
	// the excess that the API reads in order to refuse it in etcd's words.
	json, err := gateway.New(gatewayConn, gateway.Options{
		MaxDocumentBytes: 2*int64(s.cfg.MaxRequestBytes) + 1<<20, Metrics: s.metrics,
		Relay: relay, Requests: services.JSONBudget(),
	})
	if err != nil {
		_ = gatewayConn.Close()
		return nil, err
	}
	// No handler may outlive the frontend, because the stores are closed next.
	shared := slices.Concat(services.ServerOptions(), traced, []grpc.ServerOption{grpc.WaitForHandlers(true)})
	f := &frontend{
		cfg: s.cfg, node: s.node, services: services, network: network, metrics: s.metrics,
		native:    grpc.NewServer(slices.Concat(transportOptions(s.cfg), shared)...),
		inner:     grpc.NewServer(shared...),
		grpcConns: connqueue.New(), loopback: loopback, gatewayConn: gatewayConn,
		inProcess: bufconn.Listen(writeBufferBytes),
		opened:    make(chan struct{}),
	}
	f.ctx, f.cancel = context.WithCancel(context.Background())
	services.Register(f.native)
	services.Register(f.inner)

	probes := newProbes(s.node, f.opened, s.mover.Delay, s.metrics)
	scrape := metricsHandler(s.metrics, s.log)
	// Each listener has its own limits, so that clients cannot shut out the monitors.
	monitoring := func(listener string) http.Handler {
		mux := http.NewServeMux()
		mux.Handle("/metrics", limitScrapes(scrape, listener, s.metrics))
		probes.handle(mux)
		return mux
	}
	monitors := limitAnswers(withBodyTimeout(monitoring("metrics")), "metrics", maxMonitorConnections, s.metrics)
	f.monitorHTTP = f.newHTTPServer(monitors, s.log)
	f.clientHTTP = f.newHTTPServer(f.clientHandler(json, monitoring("client"), profiles), s.log)
	return f, nil
}

func (f *frontend) newHTTPServer(handler http.Handler, log *slog.Logger) *http.Server {
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	protocols.SetHTTP2(true)
	return &http.Server{
		Handler:   handler,
		Protocols: &protocols,
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams:      int(min(f.cfg.MaxConcurrentStreams, math.MaxInt32)),
			MaxReadFrameSize:          maxFrameBytes,
			MaxReceiveBufferPerStream: httpStreamWindowBytes,
		},
		MaxHeaderBytes:    maxHeaderBytes,
		ReadHeaderTimeout: headerTimeout,
		IdleTimeout:       idleTimeout,
		BaseContext:       func(net.Listener) context.Context { return f.ctx },
		ErrorLog:          slog.NewLogLogger(log.Handler(), slog.LevelDebug), // clients' faults
	}
}

// clientHandler serves everything on a client URL that is not native gRPC.
func (f *frontend) clientHandler(json, monitoring, profiles http.Handler) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("/", monitoring)
	if f.cfg.EnableGateway {
		for _, prefix := range gateway.Prefixes() {
			mux.Handle(prefix, f.onceOpen(f.withoutCertificateUser(json)))
		}
	}
	if profiles != nil {
		mux.Handle(profilesPath, profiles)
	}
	web := withBodyTimeout(gateway.Guard(mux, f.cfg.CORS, f.cfg.HostWhitelist))
	web = limitAnswers(web, "client", f.network.clientGate.limit, f.metrics)
	calls := f.onceOpen(api.OverHTTP(f.inner))
	sharesPort := len(f.cfg.ListenClientHTTPURLs) == 0
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if sharesPort && r.ProtoMajor == 2 && strings.HasPrefix(r.Header.Get("Content-Type"), "application/grpc") {
			calls.ServeHTTP(w, r)
		} else {
			web.ServeHTTP(w, r)
		}
	})
}

// withBodyTimeout also covers a body that no handler wants, which net/http
// would otherwise wait for without end. Server.ReadTimeout would end streams.
func withBodyTimeout(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.ContentLength != 0 {
			_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(bodyTimeout))
		}
		next.ServeHTTP(w, r)
	})
}

// onceOpen holds a request that comes early, as a gRPC connection is held.
func (f *frontend) onceOpen(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !isClosed(f.opened) {
			ctx, cancel := context.WithTimeout(r.Context(), setupTimeout)
			defer cancel()
			select {
			case <-f.opened:
			case <-ctx.Done():
				http.Error(w, errStarting.Error(), http.StatusServiceUnavailable)
				return
			}
		}
		next.ServeHTTP(w, r)
	})
}

// withoutCertificateUser refuses a JSON client whose certificate would make it
// a user over gRPC, rather than serve it as somebody else. The text is etcd's,
// which clients' documentation tells people to look for.
func (f *frontend) withoutCertificateUser(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		named := r.TLS != nil && len(r.TLS.VerifiedChains) > 0 && r.TLS.VerifiedChains[0][0].Subject.CommonName != ""
		if named && f.cfg.ClientTLS.ClientCertAuth && f.node.View().Auth.Enabled() {
			http.Error(w, "CommonName of client sending a request against gateway will be ignored and not used as expected", http.StatusBadRequest)
			return
		}
		next.ServeHTTP(w, r)
	})
}

// start accepts connections. Until openAPI, only monitoring is answered.
func (f *frontend) start() {
	n := f.network
	httpConns := connqueue.New()
	monitorConns := connqueue.New()
	// A queue fails only by being closed, so Serve has nothing to report.
	f.workers.Go(func() { _ = serveHTTP(f.clientHTTP, httpConns) })
	f.workers.Go(func() { _ = serveHTTP(f.monitorHTTP, monitorConns) })

	clients := routes{tls: n.clientTLS, grpc: f.grpcConns}
	if len(n.httpClients) == 0 {
		clients.http = httpConns
	}
	n.clientGate.accept(n.clients, clients)
	n.clientGate.accept(n.httpClients, routes{tls: n.clientTLS, http: httpConns})
	n.monitorGate.accept(n.monitors, routes{tls: n.clientTLS, http: monitorConns})
}

func (f *frontend) openAPI() {
	f.workers.Go(func() { _ = f.native.Serve(f.grpcConns) })
	f.workers.Go(func() { _ = f.native.Serve(share.Listener(f.inProcess)) })
	f.workers.Go(func() { _ = f.inner.Serve(f.loopback) })
	close(f.opened)
}

// stop ends streams at once, gives other calls drainTimeout to finish, and then
// closes every connection.
func (f *frontend) stop() {
	closeSockets(slices.Concat(f.network.clients, f.network.httpClients, f.network.monitors))
	f.services.Close()

	ctx, cancel := context.WithTimeout(context.Background(), drainTimeout)
	defer cancel()
	var draining sync.WaitGroup
	draining.Go(f.native.GracefulStop)
	draining.Go(func() { _ = f.clientHTTP.Shutdown(ctx) })
	f.workers.Go(func() {
		draining.Wait()
		cancel()
	})
	<-ctx.Done()

	f.cancel()
	f.network.clientGate.close()
	_ = f.clientHTTP.Close()
	_ = f.monitorHTTP.Close()
	_ = f.gatewayConn.Close()
	_ = f.inProcess.Close() // The API may never have been opened.
	// These wait for every call, and one that waits for a full disk ends only with the node.
	overdue := time.AfterFunc(drainTimeout, f.node.Halt)
	defer overdue.Stop()
	f.native.Stop()
	f.inner.Stop()
	f.workers.Wait()
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
