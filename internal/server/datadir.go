package server

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/tenure-db/tenure/internal/address"
	"github.com/tenure-db/tenure/internal/backup"
	"github.com/tenure-db/tenure/internal/node/peer"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/storage/datadir"
)

// readdedTimeout is how long a start waits for members that may know it to be
// removed and added again.
const readdedTimeout = 3 * time.Second

func (s *Server) dataDirOptions(fs vfs.FS) backup.DataDirOptions {
	return backup.DataDirOptions{
		FS: fs, Path: s.cfg.DataDir, WALDir: s.cfg.WALDir,
		ForceNewCluster: s.cfg.ForceNewCluster, Logger: s.log,
	}
}

// openDataDir opens the data directory, and makes the certificates that go in it.
func (s *Server) openDataDir(ctx context.Context, options backup.DataDirOptions, network *network) (*datadir.Dir, error) {
	dir, err := s.openOrReplaceDataDir(ctx, options, network)
	if err != nil {
		return nil, err
	}
	promauto.With(s.metrics).NewGaugeFunc(prometheus.GaugeOpts{
		Name: "tenure_disk_placeholder_files", Help: "Empty files that keep the names of removed ones, for whoever is copying the directory.",
	}, func() float64 { return float64(dir.Placeholders()) })
	return dir, nil
}

func (s *Server) openOrReplaceDataDir(ctx context.Context, options backup.DataDirOptions, network *network) (*datadir.Dir, error) {
	dir, err := backup.OpenDataDir(ctx, options)
	if err != nil {
		return nil, err
	}
	if err := network.generateCertificates(); err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	if !s.wasMeantToBeWiped(ctx, dir, network) {
		return dir, nil
	}
	aside, err := dir.SetAside(time.Now())
	if err != nil {
		return nil, fmt.Errorf("data directory %s: %w", options.Path, err)
	}
	s.log.Warn("this member was removed and added again, so it joins afresh; its old data was kept, and may be deleted", "kept-in", aside)
	return backup.OpenDataDir(ctx, options)
}

// wasMeantToBeWiped recognises the runbook `member remove`, `rm -rf member/`,
// `member add` in a directory whose data is beside member/. A missing member/ says
// nothing by itself, since users may delete it after an import. The cluster's word does.
func (s *Server) wasMeantToBeWiped(ctx context.Context, dir *datadir.Dir, network *network) bool {
	id, whole := dir.Identity()
	if !whole || !dir.IsBeside() || !s.cfg.Join || s.cfg.ForceNewCluster {
		return false
	}
	if etcds, err := datadir.HasEtcdData(dir.FS(), dir.Path()); etcds || err != nil {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, readdedTimeout)
	defer cancel()
	peers, _ := s.cfg.Peers(ctx, nil) // A member with data starts whatever these settings say.
	var readded atomic.Bool
	var asking sync.WaitGroup
	for name, urls := range peers {
		if name == s.cfg.Name {
			continue
		}
		asking.Go(func() {
			report, err := peer.Ask(ctx, network.dialPeer, urls, 0)
			if err != nil {
				return
			}
			cluster, err := member.Unmarshal(report.Cluster)
			if err == nil && s.awaitsSuccessor(cluster, id) {
				readded.Store(true)
				cancel()
			}
		})
	}
	asking.Wait()
	return readded.Load()
}

// awaitsSuccessor reports whether a cluster has removed a member, and has added
// one at this member's peer URLs that has yet to start.
func (s *Server) awaitsSuccessor(c *member.Cluster, id datadir.Identity) bool {
	return c.ID == id.ClusterID && slices.Contains(c.Removed, id.MemberID) &&
		slices.ContainsFunc(c.Members, func(m member.Member) bool {
			return !m.Started() && address.SameSet(m.PeerURLs, s.cfg.AdvertisePeerURLs)
		})
}
