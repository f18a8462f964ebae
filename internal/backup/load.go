// Package backup moves a member's state into and out of etcd's formats: it
// serves snapshots, restores them, and takes over etcd's data directories.
//
// A snapshot holds the store only while its file is being built, however slowly
// it is then downloaded. A restore or an import yields a whole data directory or
// none, and never changes or deletes what it reads.
package backup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc64"
	"log/slog"
	"math"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/dustin/go-humanize"

	"github.com/tenure-db/tenure/internal/backup/etcdfile"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/auth"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/storage/datadir"
	"github.com/tenure-db/tenure/internal/storage/pebblestore"
	"github.com/tenure-db/tenure/internal/storage/store"
)

const (
	// loadCacheBytes sizes the store's memory during a load, which only writes.
	loadCacheBytes = 64 << 20
	// checkEveryBytes is how much is written between looks at the free space.
	checkEveryBytes = 4 << 20
)

// ErrNoSpace means that the disk is too full for a restore, import or snapshot.
var ErrNoSpace = errors.New("not enough disk space")

var errBumpTooLarge = errors.New("--bump-revision is so large that it leaves too few revisions to use")

// load fills a fresh data directory from an etcd database.
type load struct {
	db      *etcdfile.DB
	dir     *datadir.Dir
	cluster *member.Cluster
	self    uint64
	// keepClusterID turns bindClusterToData off.
	keepClusterID bool
	// bump, if not zero, is added to the revision, which is then compacted.
	bump     int64
	progress Progress
	logger   *slog.Logger
}

// run writes the state and then the identity. It returns the revision.
func (l *load) run(ctx context.Context) (revision int64, err error) {
	if err := checkSpace(l.dir, l.db.Size()); err != nil {
		return 0, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	s, err := pebblestore.Open(l.dir.StatePath(), pebblestore.Options{
		FS: l.dir.FS(), CacheBytes: loadCacheBytes, Logger: l.logger, OnFatal: cancel,
	})
	if err != nil {
		return 0, err
	}
	revision, err = l.fill(ctx, s)
	if err := errors.Join(err, s.Close()); err != nil {
		return 0, err
	}
	if err := context.Cause(ctx); err != nil {
		return 0, err
	}
	self, _ := l.cluster.Get(l.self)
	id := datadir.Identity{ClusterID: l.cluster.ID, MemberID: l.self, DiskID: cmp.Or(self.DiskID, datadir.NewDiskID())}
	return revision, l.dir.Init(id, l.cluster.Format)
}

func (l *load) fill(ctx context.Context, s store.Store) (int64, error) {
	importer, err := state.NewImporter(s)
	if err != nil {
		return 0, err
	}
	revision, historySum, err := l.copyHistory(ctx, importer)
	if err != nil {
		return 0, err
	}
	compacted := l.db.Compacted
	if l.bump > 0 {
		if l.bump > math.MaxInt64/2-revision {
			return 0, errBumpTooLarge
		}
		revision += l.bump
		historySum = 0
		compacted = revision
	}
	for _, lease := range l.db.Leases {
		if err := importer.Lease(lease.ID, lease.TTL); err != nil {
			return 0, err
		}
	}
	if err := importer.Finish(revision, compacted); err != nil {
		return 0, err
	}
	b := s.NewBatch()
	auth.Import(b, auth.Backup{Enabled: l.db.AuthEnabled, Revision: l.db.AuthRevision, Users: l.db.Users, Roles: l.db.Roles})
	if err := b.Commit(); err != nil {
		return 0, err
	}
	l.bindClusterToData(historySum, revision, compacted)
	return revision, state.Bootstrap(s, l.cluster)
}

var crcTable = crc64.MakeTable(crc64.ECMA)

// copyHistory returns the revision, and a checksum of the changes since the
// last compaction. Older ones may differ between copies of one snapshot.
func (l *load) copyHistory(ctx context.Context, importer *state.Importer) (revision int64, sum uint64, err error) {
	var copied, nextCheck int64
	revision, err = l.db.History(func(c etcdfile.Change) error {
		copied += int64(len(c.KeyValue))
		if copied >= nextCheck {
			nextCheck = copied + checkEveryBytes
			l.progress("copying", copied, l.db.Size())
			if err := errors.Join(context.Cause(ctx), checkSpace(l.dir, 0)); err != nil {
				return err
			}
		}
		if c.Revision > l.db.Compacted && len(l.cluster.Members) > 1 {
			sum = crc64.Update(sum, crcTable, c.KeyValue)
		}
		return importer.Row(mvcc.Row{Revision: c.Revision, Sub: c.Sub, Deleted: c.Delete, KV: c.KeyValue})
	})
	return revision, sum, err
}

// bindClusterToData folds the data into the ID of a cluster of several members.
// Each is restored on its own and starts at the same place in the log, so raft
// could never notice that they were given different snapshots. This way they
// refuse each other's connections instead of diverging.
func (l *load) bindClusterToData(sum uint64, revision, compacted int64) {
	if len(l.cluster.Members) == 1 || l.keepClusterID {
		return
	}
	sum = crc64.Update(sum, crcTable, fmt.Appendln(nil, l.cluster.ID, revision, compacted, l.db.AuthEnabled, len(l.db.Users), len(l.db.Roles), l.db.AuthRevision))
	for _, lease := range l.db.Leases {
		sum = crc64.Update(sum, crcTable, fmt.Appendln(nil, lease.ID, lease.TTL))
	}
	bound := *l.cluster
	bound.ID = sum | 1
	l.cluster = &bound
}

// checkSpace fails unless the directory's disk can take the given bytes and stay
// clear of the reserve, so that a backup never raises NOSPACE and a restored
// member can take writes. A file system that cannot say is taken to have room.
func checkSpace(dir *datadir.Dir, bytes int64) error {
	disk, err := dir.FS().GetDiskUsage(dir.OwnPath())
	need := uint64(bytes + headroomBytes(disk))
	if err == nil && disk.TotalBytes > 0 && disk.AvailBytes < need {
		return fmt.Errorf("%w in %s: %s is free, and %s is needed", ErrNoSpace, dir.Path(), humanize.IBytes(disk.AvailBytes), humanize.IBytes(need))
	}
	return nil
}

// RoomBytes returns how much an import may write to the disk that holds a path.
func RoomBytes(fsys vfs.FS, path string) int64 {
	disk, err := fsys.GetDiskUsage(path)
	if err != nil || disk.TotalBytes == 0 {
		return math.MaxInt64
	}
	return int64(disk.AvailBytes) - headroomBytes(disk)
}

func headroomBytes(disk vfs.DiskUsage) int64 { return datadir.ReserveBytes(disk.TotalBytes) * 5 / 4 }
