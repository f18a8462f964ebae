package backup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/tenure-db/tenure/internal/backup/etcdfile"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/storage/datadir"
	"github.com/tenure-db/tenure/internal/wire"
)

// DataDirOptions says which data directory a server is to open.
type DataDirOptions struct {
	// FS is the file system. Nil means the disk.
	FS vfs.FS
	// Path and WALDir are --data-dir and --wal-dir.
	Path, WALDir string
	// ForceNewCluster allows the directory of one of several etcd members to be
	// imported, as a cluster of that member alone.
	ForceNewCluster bool
	Logger          *slog.Logger
}

// OpenDataDir opens a server's data directory. If etcd's data is there and has
// not been imported, it imports it or fails: it never returns a fresh directory
// beside etcd's data.
func OpenDataDir(ctx context.Context, o DataDirOptions) (*datadir.Dir, error) {
	o.FS = cmp.Or(o.FS, vfs.Default)
	o.Logger = cmp.Or(o.Logger, slog.New(slog.DiscardHandler))
	etcdFiles, err := datadir.List(o.FS, o.etcdPath())
	if err != nil {
		return nil, fmt.Errorf("data directory %s: %w", o.Path, err)
	}
	if len(etcdFiles) == 0 {
		return datadir.Open(datadir.Options{FS: o.FS, Path: o.Path, WALDir: o.WALDir})
	}
	layout, err := etcdfile.Locate(o.FS, o.Path, o.WALDir)
	if err != nil {
		return nil, fmt.Errorf("data directory %s: %w", o.Path, err)
	}
	if _, err := o.FS.Stat(o.ownPath()); err != nil {
		return o.importFrom(ctx, layout)
	}
	dir, err := o.openBesideEtcd()
	if err != nil {
		return nil, err
	}
	if _, whole := dir.Identity(); whole {
		return o.reopen(ctx, dir, layout)
	}
	if err := dir.Close(); err != nil {
		return nil, err
	}
	return o.importFrom(ctx, layout)
}

func (o DataDirOptions) etcdPath() string { return o.FS.PathJoin(o.Path, datadir.EtcdName) }
func (o DataDirOptions) ownPath() string  { return o.FS.PathJoin(o.Path, datadir.OwnName) }

func (o DataDirOptions) openBesideEtcd() (*datadir.Dir, error) {
	return datadir.Open(datadir.Options{FS: o.FS, Path: o.Path, WALDir: o.WALDir, Importing: true})
}

// reopen decides between Tenure's data and etcd's, when the directory has both.
func (o DataDirOptions) reopen(ctx context.Context, dir *datadir.Dir, layout etcdfile.Layout) (*datadir.Dir, error) {
	verdict, err := compareWithImported(ctx, dir, layout)
	switch {
	case err != nil:
		return nil, errors.Join(fmt.Errorf("data directory %s: %w", o.Path, err), dir.Close())
	case verdict == alreadyImported:
		o.Logger.Info("etcd's data was imported earlier and is out of date; move it away once it is no longer a way back", "path", o.etcdPath())
		return dir, nil
	case verdict == conflicting:
		return nil, errors.Join(fmt.Errorf(
			"data directory %[1]s holds both Tenure's data and etcd data that Tenure has not imported, and either may have writes that the other lacks. "+
				"To keep Tenure's, move %[2]s away. To import etcd's, move %[3]s away",
			o.Path, o.etcdPath(), o.ownPath()), dir.Close())
	}
	aside, err := dir.SetAside(time.Now())
	if err != nil {
		return nil, fmt.Errorf("data directory %s: %w", o.Path, err)
	}
	o.Logger.Warn("found a later restore in the data directory; the data that it replaces was kept, and may be deleted", "kept-in", aside)
	return o.importFrom(ctx, layout)
}

func (o DataDirOptions) importFrom(ctx context.Context, layout etcdfile.Layout) (*datadir.Dir, error) {
	source, err := etcdfile.OpenDir(layout)
	if err != nil {
		return nil, o.refusal(layout, err)
	}
	defer func() { _ = source.Close() }() // It was only read.
	l := load{db: source.DB, self: source.MemberID, logger: o.Logger}
	l.cluster, err = o.clusterOf(source)
	if err != nil {
		return nil, o.refusal(layout, err)
	}
	l.dir, err = o.openBesideEtcd()
	if err != nil {
		return nil, err
	}
	l.progress = Progress(func(_ string, done, total int64) {
		o.Logger.Info("importing etcd's data", "copied-bytes", done, "database-bytes", total)
	}).Every(5 * time.Second)

	o.Logger.Info("importing etcd's data", "from", o.etcdPath(), "database-bytes", source.Size())
	var revision int64
	if _, whole := l.dir.Identity(); whole {
		err = errors.New("another process has just imported it")
	} else if err = recordImport(ctx, l.dir, layout); err == nil {
		revision, err = l.run(ctx)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("import etcd's data from %s: %w", o.etcdPath(), err), l.dir.Abandon())
	}
	o.Logger.Info("imported etcd's data; its files are unchanged, and will not be kept up to date", "from", o.etcdPath(), "revision", revision)
	return l.dir, nil
}

func (o DataDirOptions) clusterOf(source *etcdfile.Dir) (*member.Cluster, error) {
	c := &member.Cluster{ID: source.ClusterID, Removed: source.Removed, Format: wire.Format1}
	for _, m := range source.Members {
		urls := slices.Sorted(slices.Values(m.PeerURLs))
		c.Members = append(c.Members, member.Member{ID: m.ID, Name: m.Name, PeerURLs: urls, Learner: m.Learner})
	}
	switch {
	case o.ForceNewCluster:
		return c.Only(source.MemberID), nil
	case len(c.Members) > 1 && !source.Restored:
		return nil, fmt.Errorf("it is one of %d members, and the others may have writes that it lacks", len(c.Members))
	}
	return c, nil
}

// refusal explains why etcd's data cannot be imported, and what to do instead.
func (o DataDirOptions) refusal(layout etcdfile.Layout, cause error) error {
	advice := "Start etcd on it again, run `etcdctl snapshot save FILE`, stop etcd, and give each member a new directory with `tenure snapshot restore FILE --data-dir DIR`. " +
		"If etcd cannot start, `tenure snapshot restore --skip-hash-check " + layout.DB + " --data-dir DIR` takes what its database holds"
	if errors.Is(cause, etcdfile.ErrRunning) {
		advice = "Stop etcd first, or move the data with `etcdctl snapshot save` and `tenure snapshot restore`"
	}
	return fmt.Errorf("data directory %s holds etcd's data, which Tenure will not import: %w. %s", o.Path, cause, advice)
}
