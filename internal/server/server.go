// Package server makes a running member out of a configuration. It owns the
// sockets, decides which protocol each connection speaks, serves the
// monitoring endpoints, and starts and stops every other part in order.
//
// Monitoring answers as soon as the data is loaded. The API waits until the
// member has joined its cluster and caught up, so that no client ever sees the
// empty state of a member that is still joining.
package server

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"

	"github.com/tenure-db/tenure/internal/api"
	"github.com/tenure-db/tenure/internal/backup"
	"github.com/tenure-db/tenure/internal/node"
	"github.com/tenure-db/tenure/internal/server/config"
	"github.com/tenure-db/tenure/internal/server/tracing"
	"github.com/tenure-db/tenure/internal/state/auth"
	"github.com/tenure-db/tenure/internal/storage/datadir"
	"github.com/tenure-db/tenure/internal/version"
)

// Each step of stopping has a bound, so that neither a client, a peer nor a
// tracing collector can hold the process.
const (
	handoverTimeout   = 2 * time.Second
	drainTimeout      = time.Second
	traceFlushTimeout = 500 * time.Millisecond
)

// server holds what every step of the start needs.
type server struct {
	cfg     *config.Config
	log     *slog.Logger
	metrics *prometheus.Registry
	// memoryLimit is read once, so that all budgets are fitted to the same one.
	memoryLimit int64
}

// Run serves one member until ctx ends or the member is removed from its
// cluster, and then returns nil. Any other end is an error. It also tunes the
// process's garbage collector, so a process should run one member only.
func Run(ctx context.Context, cfg *config.Config, log *slog.Logger) error {
	log.Info("starting", "name", cfg.Name, "version", version.Tenure, "data-dir", cfg.DataDir)
	defer tuneGC(log)()
	s := &server{cfg: cfg, log: log, metrics: newRegistry(), memoryLimit: memoryLimit()}
	err := s.run(ctx)
	if ctx.Err() != nil && errors.Is(err, context.Canceled) {
		err = nil // told to stop while still starting
	}
	if err == nil {
		log.Info("stopped")
	}
	return err
}

func (s *server) run(ctx context.Context) (err error) {
	// Keys, certificates and sockets come first: a mistake in them then leaves
	// the data directory as it was.
	if _, err := auth.NewTokens(auth.TokenOptions{Spec: s.cfg.AuthToken}); err != nil {
		return err
	}
	network, err := openNetwork(ctx, s.cfg, s.log, s.metrics)
	if err != nil {
		return err
	}
	defer network.close()

	dir, err := backup.OpenDataDir(ctx, backup.DataDirOptions{
		Path: s.cfg.DataDir, WALDir: s.cfg.WALDir, ForceNewCluster: s.cfg.ForceNewCluster, Logger: s.log,
	})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, dir.Close()) }()
	if err := network.generateCertificates(); err != nil {
		return err
	}

	n, err := s.startNode(ctx, dir, network)
	if err != nil {
		return err
	}
	defer func() {
		if stopErr := n.Stop(); err == nil && !errors.Is(stopErr, node.ErrRemoved) {
			err = stopErr
		}
	}()
	return s.serve(ctx, n, dir, network)
}

func (s *server) startNode(ctx context.Context, dir *datadir.Dir, network *network) (*node.Node, error) {
	cfg := s.cfg
	var initial map[string][]string
	if _, initialized := dir.Identity(); !initialized {
		var err error
		if initial, err = cfg.Peers(ctx, nil); err != nil {
			return nil, err
		}
	}
	return node.Start(ctx, node.Config{
		Dir:                  dir,
		Name:                 cfg.Name,
		PeerURLs:             cfg.AdvertisePeerURLs,
		ClientURLs:           cfg.AdvertiseClientURLs,
		InitialCluster:       initial,
		ClusterToken:         cfg.ClusterToken,
		Join:                 cfg.Join,
		ForceNewCluster:      cfg.ForceNewCluster,
		HoldFormat:           cfg.HoldFormat,
		Heartbeat:            cfg.Heartbeat,
		ElectionTimeout:      cfg.ElectionTimeout,
		SnapshotCount:        cfg.SnapshotCount,
		CatchUpEntries:       cfg.CatchUpEntries,
		QuotaBytes:           cfg.QuotaBytes,
		CacheBytes:           cacheBytes(cfg.CacheBytes, s.memoryLimit),
		MemoryLimitBytes:     s.memoryLimit,
		MaxRequestBytes:      cfg.MaxRequestBytes,
		CompactPeriod:        cfg.CompactPeriod,
		CompactRevisions:     cfg.CompactRevisions,
		CorruptCheckInterval: cfg.CorruptCheckInterval,
		InitialCorruptCheck:  cfg.InitialCorruptCheck,
		PeerListeners:        network.acceptPeers(),
		DialPeer:             network.dialPeer,
		Logger:               s.log,
		Metrics:              s.metrics,
	})
}

func (s *server) newAPI(n *node.Node, dir *datadir.Dir) (*api.API, error) {
	cfg := s.cfg
	return api.New(n, api.Options{
		Auth: api.AuthOptions{
			Token: cfg.AuthToken, TokenTTL: cfg.AuthTokenTTL, BcryptCost: cfg.BcryptCost, ClientCertAuth: cfg.ClientTLS.ClientCertAuth,
		},
		Cluster:          api.ClusterOptions{MaxLearners: cfg.MaxLearners, SkipQuorumChecks: !cfg.StrictReconfigCheck},
		Snapshotter:      backup.NewSnapshotter(n.Store(), dir, backup.SnapshotterOptions{Logger: s.log, Metrics: s.metrics}),
		MaxRequestBytes:  cfg.MaxRequestBytes,
		MaxTxnOps:        cfg.MaxTxnOps,
		QuotaBytes:       cfg.QuotaBytes,
		MemoryLimitBytes: s.memoryLimit,
		ProgressInterval: cfg.WatchProgressInterval,
		SlowRequest:      cfg.SlowRequest,
		Logger:           s.log,
		Metrics:          s.metrics,
	})
}

// serve puts a started node before its clients until there is cause to stop.
func (s *server) serve(ctx context.Context, n *node.Node, dir *datadir.Dir, network *network) error {
	traced, stopTracing, err := s.startTracing(ctx)
	if err != nil {
		return err
	}
	defer stopTracing()
	services, err := s.newAPI(n, dir)
	if err != nil {
		return err
	}
	front, err := s.newFrontend(n, services, traced)
	if err != nil {
		services.Close()
		return err
	}
	defer front.stop()
	front.start(network)

	select {
	case <-n.Ready():
	case <-n.Done():
		return n.Err()
	case <-ctx.Done():
		return nil
	}
	front.openAPI()
	s.log.Info("ready to serve client requests", "urls", s.cfg.AdvertiseClientURLs)
	s.notifySystemd(daemon.SdNotifyReady)

	select {
	case <-n.Done():
		if !errors.Is(n.Err(), node.ErrRemoved) {
			return n.Err()
		}
		// Not a failure: a supervisor must not keep restarting a removed member.
		s.log.Warn("this member was removed from the cluster; its data directory cannot be used again")
	case <-ctx.Done():
		s.log.Info("stopping")
		s.notifySystemd(daemon.SdNotifyStopping)
		// Clients are still served meanwhile, so their writes follow the new leader.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), handoverTimeout)
		defer cancel()
		n.StepDown(ctx)
	}
	return nil
}

// startTracing returns the options that make a gRPC server trace, if any.
func (s *server) startTracing(ctx context.Context) (options []grpc.ServerOption, stop func(), err error) {
	t := s.cfg.Tracing
	if !t.Enabled {
		return nil, func() {}, nil
	}
	tracer, err := tracing.Start(ctx, tracing.Options{
		Address: t.Address, ServiceName: t.ServiceName, InstanceID: t.InstanceID,
		SamplesPerMillion: t.SamplesPerMillion, Logger: s.log, Metrics: s.metrics,
	})
	if err != nil {
		return nil, nil, fmt.Errorf("--enable-distributed-tracing: %w", err)
	}
	return []grpc.ServerOption{tracer.ServerOption()}, func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), traceFlushTimeout)
		defer cancel()
		if err := tracer.Stop(ctx); err != nil {
			s.log.Warn("the last spans were not sent", "error", err)
		}
	}, nil
}

// notifySystemd does nothing unless systemd started the process.
func (s *server) notifySystemd(state string) {
	if _, err := daemon.SdNotify(false, state); err != nil {
		s.log.Warn("cannot notify systemd", "state", state, "error", err)
	}
}
