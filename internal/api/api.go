// Package api serves etcd's v3 gRPC services from a node, with etcd's
// results and error texts. It owns request validation, access checks and the
// bounds on what clients can make a member hold in memory. Every route into a
// member, the JSON gateway included, passes through API.serve.
package api

import (
	"cmp"
	"context"
	"log/slog"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/tenure-db/tenure/internal/api/accounts"
	"github.com/tenure-db/tenure/internal/api/backend"
	"github.com/tenure-db/tenure/internal/api/lock"
	"github.com/tenure-db/tenure/internal/api/lockpb"
	"github.com/tenure-db/tenure/internal/api/reply"
	"github.com/tenure-db/tenure/internal/audit"
	"github.com/tenure-db/tenure/internal/backup"
	"github.com/tenure-db/tenure/internal/move/mover"
	"github.com/tenure-db/tenure/internal/node"
)

// Options configures an API. A zero field takes the default in its comment.
type Options struct {
	// Auth configures tokens, passwords and certificate names.
	Auth AuthOptions
	// Cluster configures the checks on membership changes.
	Cluster ClusterOptions
	// Snapshotter builds the files that the Snapshot call sends. Without one,
	// the call is refused.
	Snapshotter *backup.Snapshotter
	// Mover serves calls while the cluster follows another or hands over. A member
	// whose cluster never does may have none.
	Mover *mover.Mover

	// MaxRequestBytes bounds a write, and sizes watch fragments (1.5 MiB).
	MaxRequestBytes int
	// MaxTxnOps bounds the operations along any path of a transaction (128).
	MaxTxnOps int
	// MaxStreams bounds the streams and waiting lock calls of all clients
	// together (100,000).
	MaxStreams int64
	// MaxWatchers bounds the watchers of all clients together (1,000,000).
	MaxWatchers int64
	// CallBudgetBytes bounds the calls in progress, with their requests and
	// their small responses (256 MiB).
	CallBudgetBytes int64
	// ReadBudgetBytes bounds the large responses that clients have yet to take
	// (256 MiB). One response at a time may exceed it.
	ReadBudgetBytes int64
	// WatchBudgetBytes does the same for watch responses (64 MiB).
	WatchBudgetBytes int64
	// MemoryLimitBytes is the process's memory limit, to which the default
	// budgets are fitted. Zero means that there is none.
	MemoryLimitBytes int64
	// QuotaBytes is the quota that Status reports.
	QuotaBytes int64

	// ProgressInterval is how often an idle watcher that asked for progress
	// hears the revision (10 minutes; at least 100 ms).
	ProgressInterval time.Duration
	// SlowRequest is how long a unary call may take before it is logged (300 ms).
	SlowRequest time.Duration

	// Audit is told of snapshots and of refusals of permission. It may be nil.
	Audit *audit.Log
	// Logger receives warnings, and at the debug level every call. Nil discards them.
	Logger *slog.Logger
	// Metrics receives the package's series. Nil exports none.
	Metrics prometheus.Registerer
}

func (o Options) withDefaults() Options {
	o.MaxRequestBytes = cmp.Or(o.MaxRequestBytes, 1536<<10)
	o.MaxTxnOps = cmp.Or(o.MaxTxnOps, 128)
	o.MaxStreams = cmp.Or(o.MaxStreams, o.fitted(100_000, 2, streamBytes))
	o.MaxWatchers = cmp.Or(o.MaxWatchers, o.fitted(1_000_000, 1, watcherBytes))
	o.CallBudgetBytes = cmp.Or(o.CallBudgetBytes, o.fitted(256<<20, 3, 1))
	o.ReadBudgetBytes = cmp.Or(o.ReadBudgetBytes, o.fitted(256<<20, 2, 1))
	o.WatchBudgetBytes = cmp.Or(o.WatchBudgetBytes, o.fitted(64<<20, 1, 1))
	o.ProgressInterval = max(cmp.Or(o.ProgressInterval, 10*time.Minute), 100*time.Millisecond)
	o.SlowRequest = cmp.Or(o.SlowRequest, 300*time.Millisecond)
	o.Logger = cmp.Or(o.Logger, slog.New(slog.DiscardHandler))
	return o
}

// API is one member's set of services. Each service is a small type of its own
// that embeds *API for what they share.
type API struct {
	*backend.Backend
	node    *node.Node
	opts    Options
	log     *slog.Logger
	access  *access
	metrics *metrics
	health  *health.Server
	codec   reply.Codec
	budgets budgets

	accounts *accounts.Book
	watches  openWatches
	// logsCalls is set at the debug level. To ask the logger would cost each call.
	logsCalls bool

	locks *lock.Services
	// slowWarnings throttles the log, since overload makes every call slow.
	slowWarnings *rate.Limiter

	// closing ends when Close is called.
	closing context.Context
	close   context.CancelFunc
}

// New returns the services of n.
func New(n *node.Node, o Options) (*API, error) {
	o = o.withDefaults()
	b := backend.New(n, o.Mover, o.MaxRequestBytes)
	access, err := newAccess(n, b, o)
	if err != nil {
		return nil, err
	}
	m := newMetrics(o.Metrics)
	a := &API{
		Backend: b, node: n, opts: o, log: o.Logger, access: access, metrics: m,
		locks:        lock.New(n, b, o.Logger),
		slowWarnings: rate.NewLimiter(10, 1),
		health:       health.NewServer(),
		codec:        reply.Codec{SentBytes: m.sentBytes, ReceivedBytes: m.receivedBytes},
		budgets:      newBudgets(o, m, n.RequestTimeout()),
		accounts:     accounts.NewBook(time.Now()),
		logsCalls:    o.Logger.Enabled(context.Background(), slog.LevelDebug),
	}
	m.factory.NewCounterFunc(prometheus.CounterOpts{
		Name: "tenure_api_accounts_evicted_total", Help: "Accounts of light clients and prefixes that were given up to keep the heaviest.",
	}, func() float64 { return float64(a.accounts.Evicted()) })
	a.closing, a.close = context.WithCancel(context.Background())
	return a, nil
}

// requestOverheadBytes is what a message may exceed MaxRequestBytes by and still
// be read, so that it gets etcd's refusal and not gRPC's.
const requestOverheadBytes = 512 << 10

// maxMessageBytes bounds any request, and a watch response's fragments.
func (a *API) maxMessageBytes() int { return a.opts.MaxRequestBytes + requestOverheadBytes }

// ServerOptions returns what a gRPC server must be built with to serve the API.
// Its connections must be those of package share.
func (a *API) ServerOptions() []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.ForceServerCodecV2(a.codec),
		grpc.StaticStreamWindowSize(streamWindowBytes),
		grpc.StaticConnWindowSize(connectionWindowBytes),
	}
}

// Register adds every service to s. One API may serve several servers.
func (a *API) Register(s *grpc.Server) {
	r := registrar{api: a, server: s}
	r.RegisterService(kvServiceDesc(), kvService{API: a})
	pb.RegisterWatchServer(r, watchService{})
	r.RegisterService(leaseServiceDesc(), leaseService{API: a})
	pb.RegisterMaintenanceServer(r, maintenanceService{API: a})
	pb.RegisterAuthServer(r, authService{API: a})
	pb.RegisterClusterServer(r, clusterService{API: a})
	lockpb.RegisterLockServer(r, a.locks)
	lockpb.RegisterElectionServer(r, a.locks)
	grpc_health_v1.RegisterHealthServer(r, a.health)
	a.registerAdmin(r)
}

// Close ends open streams and waiting lock calls with an error on which
// clients turn to another member. Other calls go on until the node stops.
func (a *API) Close() {
	a.health.Shutdown()
	a.close()
}
