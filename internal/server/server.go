// Package server makes a running member out of a configuration. It owns the
// sockets, decides which protocol each connection speaks, serves the
// monitoring endpoints, and starts and stops every other part in order.
//
// Monitoring answers as soon as the data is loaded. The API waits until the
// member has joined its cluster and caught up, so that no client ever sees the
// empty state of a member that is still joining.
//
// A process may run several members, beside work of its own. So the package
// changes nothing that belongs to the process, and leaves no goroutine behind.
package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/tenure-db/tenure/internal/audit"
	"github.com/tenure-db/tenure/internal/move/mover"
	"github.com/tenure-db/tenure/internal/node"
	"github.com/tenure-db/tenure/internal/server/config"
	"github.com/tenure-db/tenure/internal/server/pod"
	"github.com/tenure-db/tenure/internal/version"
)

// Each step of stopping has a bound, so that neither a client, a peer nor a
// tracing collector can hold the process.
const (
	handoverTimeout   = 2 * time.Second
	drainTimeout      = time.Second
	traceFlushTimeout = 500 * time.Millisecond
)

// ErrRemoved is why a member stops once it has been removed from its cluster.
var ErrRemoved = node.ErrRemoved

// ErrMustRejoin is why a member stops whose cluster goes on without its data.
var ErrMustRejoin = node.ErrMustRejoin

var errClusterStopping = errors.New("the whole cluster is stopping")

// Options is what a member takes from its process, beside its settings.
type Options struct {
	Logger *slog.Logger
	// FS holds the data directory. Nil means the disk.
	FS vfs.FS
}

// Server is a running member. It is safe for concurrent use.
type Server struct {
	cfg     *config.Config
	log     *slog.Logger
	metrics *prometheus.Registry
	// memoryLimit is read once, so that all budgets are fitted to the same one.
	memoryLimit int64

	// rootHash is empty without --auth-root-password-file, and pod nil without --statefulset.
	rootHash    string
	pod         *pod.Pod
	foundsInPod bool

	audit *audit.Log // Nil without --audit-log.
	node  *node.Node
	mover *mover.Mover
	front *frontend
	stops []func() error // In the order in which the parts were started.

	// cannotFollow is why the member stops, if its cluster turns out to have data.
	cannotFollow error

	askToStop context.CancelCauseFunc
	done      chan struct{}
	err       error // Set before done is closed.
}

// Start loads the member's data and joins its cluster's work. It does not wait
// for a quorum: see AwaitReady. The context covers only the start.
func Start(ctx context.Context, cfg *config.Config, opts Options) (*Server, error) {
	log := opts.Logger
	for _, warning := range cfg.Warnings {
		log.Warn(warning)
	}
	log.Info("starting", "name", cfg.Name, "version", version.Tenure, "data-dir", cfg.DataDir)
	life, askToStop := context.WithCancelCause(context.Background())
	s := &Server{
		cfg: cfg, log: log, metrics: newRegistry(cfg), memoryLimit: memoryLimit(),
		askToStop: askToStop, done: make(chan struct{}),
	}
	if err := s.startParts(ctx, opts.FS); err != nil {
		askToStop(err)
		s.logVerdict(err)
		return nil, errors.Join(err, s.stopParts())
	}
	go s.run(life)
	return s, nil
}

// AwaitReady waits until the member has reached a quorum, has caught up and
// serves its API. If the member stops first, it returns what Close would.
func (s *Server) AwaitReady(ctx context.Context) error {
	select {
	case <-s.front.opened:
		return nil
	case <-s.done:
		return cmp.Or(s.err, errStarting)
	case <-ctx.Done():
		return fmt.Errorf("%w: %w", errStarting, context.Cause(ctx))
	}
}

// Dial opens a connection to the gRPC API that stays inside the process. It
// carries no certificate, so its callers have only the rights of their token.
func (s *Server) Dial(ctx context.Context) (net.Conn, error) {
	c, err := s.front.inProcess.DialContext(ctx)
	if err != nil {
		return nil, err
	}
	// gRPC cannot stop while a connection has yet to send its preface.
	forget := context.AfterFunc(s.front.ctx, func() { _ = c.Close() })
	return inProcessConn{Conn: c, forget: forget}, nil
}

// Done is closed once the member has stopped and has let go of its sockets and
// its data directory, whether by itself or through Close.
func (s *Server) Done() <-chan struct{} { return s.done }

// Close stops the member, which first hands over its leadership. If the member
// had already stopped by itself, Close returns why.
func (s *Server) Close() error { return s.stop(nil) }

// CloseWithCluster is Close for when the other members are stopping too, so
// that there is nobody to hand over to.
func (s *Server) CloseWithCluster() error { return s.stop(errClusterStopping) }

func (s *Server) stop(cause error) error {
	s.askToStop(cause)
	<-s.done
	return s.err
}

func (s *Server) run(life context.Context) {
	defer close(s.done)
	if s.pod != nil {
		s.serveInPod(life)
	} else {
		s.serve(life)
	}
	cause := cmp.Or(s.node.Err(), s.cannotFollow)
	stopErr := s.stopParts()
	s.logVerdict(cause)
	// A member that failed often cannot stop cleanly either, and the first
	// failure is the one worth reading.
	s.err = cmp.Or(cause, stopErr)
	if s.err == nil {
		s.log.Info("stopped")
	}
}

// logVerdict says so if the cluster has refused this data directory for good. The
// words are etcd's, on which Bitnami's start script deletes it and joins afresh.
func (s *Server) logVerdict(cause error) {
	switch {
	case errors.Is(cause, ErrRemoved):
		s.log.Warn("the member has been permanently removed from the cluster; its data directory cannot be used again")
	case errors.Is(cause, ErrMustRejoin):
		s.log.Warn("ignored streaming request; ID mismatch: the cluster knows this member with other data than its directory holds")
	}
}

// serve puts the node before its clients until there is cause to stop.
func (s *Server) serve(life context.Context) {
	select {
	case <-s.node.Ready():
	case <-s.node.Done():
		return
	case <-life.Done():
		return
	}
	if !s.awaitCopy(life) || !s.requireAuth(life) {
		return
	}
	s.log.Info("ready to serve client requests", "urls", s.cfg.AdvertiseClientURLs)
	s.front.openAPI()
	s.front.network.logServing()

	select {
	case <-s.node.Done():
	case <-life.Done():
		s.log.Info("stopping")
		if errors.Is(context.Cause(life), errClusterStopping) {
			return
		}
		// Clients are still served meanwhile, so their writes follow the new leader.
		ctx, cancel := context.WithTimeout(context.Background(), handoverTimeout)
		defer cancel()
		s.node.StepDown(ctx)
	}
}
