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
	"github.com/tenure-db/tenure/internal/server/join"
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
	wiped := !datadir.IsGuarded(options.WithDefaults().FS, options.Path) // Opening puts the guard back.
	dir, err := backup.OpenDataDir(ctx, options)
	if err != nil {
		return nil, err
	}
	if err := network.generateCertificates(); err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	if !s.wasMeantToBeWiped(ctx, dir, network, wiped) {
		return dir, nil
	}
	aside, err := dir.SetAside(time.Now())
	if err != nil {
		return nil, fmt.Errorf("data directory %s: %w", options.Path, err)
	}
	s.log.Warn("this member was removed, and member/ deleted, so it joins afresh; its old data was kept, and may be deleted", "kept-in", aside)
	return backup.OpenDataDir(ctx, options)
}

// guardAgain is for a member that stops after member/ was deleted from beside its
// data. The stop may be that of a rollback, and etcd would then serve an empty store.
func guardAgain(options backup.DataDirOptions, dir *datadir.Dir) error {
	if !dir.IsBeside() || !datadir.HasOwnData(dir.FS(), dir.Path()) {
		return nil
	}
	// Whatever is there now may be a restore, which the next start will judge.
	if names, err := datadir.List(dir.FS(), dir.FS().PathJoin(dir.Path(), datadir.MemberName)); len(names) > 0 || err != nil {
		return err
	}
	if err := dir.Guard(); err != nil {
		return err
	}
	return backup.RecordEtcdFiles(context.Background(), options, dir)
}

// wasMeantToBeWiped recognises the runbook `member remove`, `rm -rf member/`,
// and then `member add` or --join, in a directory whose data is beside member/. A missing
// member/ says nothing by itself, since users may delete it after an import. The
// cluster's word does. wiped says that member/ has gone since the member last ran.
func (s *Server) wasMeantToBeWiped(ctx context.Context, dir *datadir.Dir, network *network, wiped bool) bool {
	id, whole := dir.Identity()
	if !whole || !dir.IsBeside() || s.cfg.ForceNewCluster {
		return false
	}
	if etcds, err := datadir.HasEtcdData(dir.FS(), dir.Path()); etcds || err != nil {
		return false
	}
	if len(s.cfg.Joining.URLs) == 0 {
		return s.cfg.Join && s.wasAddedAgain(ctx, id, network)
	}
	if !wiped {
		return false // A member that was only removed must stay out, though --join is in its settings.
	}
	options, err := s.joinOptions()
	return err == nil && join.WasRemoved(ctx, options, id.ClusterID, id.MemberID)
}

// wasAddedAgain asks the members in --initial-cluster.
func (s *Server) wasAddedAgain(ctx context.Context, id datadir.Identity, network *network) bool {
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
