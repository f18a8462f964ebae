package server

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/cockroachdb/pebble/v2/vfs"
	"google.golang.org/grpc"

	"github.com/tenure-db/tenure/internal/api"
	"github.com/tenure-db/tenure/internal/backup"
	"github.com/tenure-db/tenure/internal/move/mover"
	"github.com/tenure-db/tenure/internal/node"
	"github.com/tenure-db/tenure/internal/server/tracing"
	"github.com/tenure-db/tenure/internal/state/auth"
	"github.com/tenure-db/tenure/internal/storage/datadir"
)

// startParts starts the member's parts in order. Whether or not it succeeds,
// stopParts undoes what it did.
func (s *Server) startParts(ctx context.Context, fs vfs.FS) error {
	// Settings, keys, certificates and sockets come first: a mistake in them
	// then leaves the data directory as it was.
	if _, err := auth.NewTokens(auth.TokenOptions{Spec: s.cfg.AuthToken}); err != nil {
		return err
	}
	profiles, err := profileHandler(s.cfg.EnablePprof)
	if err != nil {
		return err
	}
	if err := errors.Join(s.readRootPassword(ctx), s.openPod()); err != nil {
		return err
	}
	moving, err := s.moverOptions()
	if err != nil {
		return err
	}
	dirOptions := s.dataDirOptions(fs)
	if err := s.takeOver(ctx, dirOptions); err != nil {
		return err
	}
	network, err := openNetwork(ctx, s.cfg, clientConnectionLimit(s.memoryLimit), s.log, s.metrics)
	if err != nil {
		return err
	}
	s.atStop(network.close)
	if err := s.startAudit(); err != nil {
		return err
	}

	dir, err := s.openDataDir(ctx, dirOptions, network)
	if err != nil {
		return err
	}
	s.stops = append(s.stops, dir.Close,
		func() error { return s.discardIfRemoved(dir) },
		func() error { return guardAgain(dirOptions, dir) })

	s.node, err = s.startNode(ctx, dir, network)
	if err != nil {
		return err
	}
	s.stops = append(s.stops, s.node.Stop)
	if err := backup.RecordEtcdFiles(ctx, dirOptions, dir); err != nil {
		s.log.Warn("cannot note the state of member/, without which release 0.1.0 refuses this data directory", "error", err)
	}
	if s.foundsInPod {
		if err := s.pod.AwaitRecord(ctx, s.node.Status().ClusterID); err != nil {
			return err
		}
	}

	moving.Dir = dir.OwnPath()
	s.mover, err = mover.Start(s.node, moving)
	if err != nil {
		return err
	}
	s.atStop(s.mover.Stop)

	traced, err := s.startTracing(ctx)
	if err != nil {
		return err
	}
	services, err := s.newAPI(s.node, dir)
	if err != nil {
		return err
	}
	s.front, err = s.newFrontend(network, services, profiles, traced)
	if err != nil {
		services.Close()
		return err
	}
	s.front.start()
	s.atStop(s.front.stop)
	return nil
}

// atStop adds a step that cannot fail to those of stopParts.
func (s *Server) atStop(step func()) {
	s.stops = append(s.stops, func() error {
		step()
		return nil
	})
}

// stopParts stops the parts that were started, the last one first.
func (s *Server) stopParts() error {
	var errs []error
	for _, stop := range slices.Backward(s.stops) {
		errs = append(errs, stop())
	}
	return errors.Join(errs...)
}

func (s *Server) startNode(ctx context.Context, dir *datadir.Dir, network *network) (*node.Node, error) {
	cfg := s.cfg
	member := node.Config{
		Dir:                  dir,
		Name:                 cfg.Name,
		PeerURLs:             cfg.AdvertisePeerURLs,
		ClientURLs:           cfg.AdvertiseClientURLs,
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
		Audit:                s.audit,
		Logger:               s.log,
		Metrics:              s.metrics,
	}
	if _, initialized := dir.Identity(); !initialized {
		if err := s.findCluster(ctx, &member); err != nil {
			return nil, err
		}
	}
	return node.Start(ctx, member)
}

func (s *Server) newAPI(n *node.Node, dir *datadir.Dir) (*api.API, error) {
	cfg := s.cfg
	return api.New(n, api.Options{
		Auth: api.AuthOptions{
			Token: cfg.AuthToken, TokenTTL: cfg.AuthTokenTTL, BcryptCost: cfg.BcryptCost, ClientCertAuth: cfg.ClientTLS.ClientCertAuth,
		},
		Cluster:          api.ClusterOptions{MaxLearners: cfg.MaxLearners, SkipQuorumChecks: !cfg.StrictReconfigCheck},
		Snapshotter:      backup.NewSnapshotter(n.Store(), dir, backup.SnapshotterOptions{Logger: s.log, Metrics: s.metrics}),
		MaxRequestBytes:  cfg.MaxRequestBytes,
		Mover:            s.mover,
		MaxTxnOps:        cfg.MaxTxnOps,
		QuotaBytes:       cfg.QuotaBytes,
		MemoryLimitBytes: s.memoryLimit,
		ProgressInterval: cfg.WatchProgressInterval,
		SlowRequest:      cfg.SlowRequest,
		Audit:            s.audit,
		Logger:           s.log,
		Metrics:          s.metrics,
	})
}

// startTracing returns the options that make a gRPC server trace, if any.
func (s *Server) startTracing(ctx context.Context) ([]grpc.ServerOption, error) {
	t := s.cfg.Tracing
	if !t.Enabled {
		return nil, nil
	}
	tracer, err := tracing.Start(ctx, tracing.Options{
		Address: t.Address, ServiceName: t.ServiceName, InstanceID: t.InstanceID,
		SamplesPerMillion: t.SamplesPerMillion, Logger: s.log, Metrics: s.metrics,
	})
	if err != nil {
		return nil, fmt.Errorf("--enable-distributed-tracing: %w", err)
	}
	s.atStop(func() {
		ctx, cancel := context.WithTimeout(context.Background(), traceFlushTimeout)
		defer cancel()
		if err := tracer.Stop(ctx); err != nil {
			s.log.Warn("the last spans were not sent", "error", err)
		}
	})
	return []grpc.ServerOption{tracer.ServerOption()}, nil
}
