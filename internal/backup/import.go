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
// beside etcd's data. etcd cannot start on a directory that it returns whole.
func OpenDataDir(ctx context.Context, o DataDirOptions) (*datadir.Dir, error) {
	o = o.WithDefaults()
	layout, err := etcdfile.Locate(o.FS, o.Path, o.WALDir)
	if err != nil {
		return nil, fmt.Errorf("data directory %s: %w", o.Path, err)
	}
	etcds, err := datadir.HasEtcdData(o.FS, o.Path)
	if err != nil {
		return nil, fmt.Errorf("data directory %s: %w", o.Path, err)
	}
	if etcds && !datadir.HasOwnData(o.FS, o.Path) {
		return o.importFrom(ctx, layout)
	}
	dir, err := datadir.Open(o.Place())
	if err != nil {
		return nil, err
	}
	if _, whole := dir.Identity(); !whole {
		return dir, nil
	}
	if aside := dir.Superseded(); aside != "" {
		o.noteReplaced(aside)
	}
	verdict := alreadyImported
	if etcds {
		verdict, err = o.judgeEtcdFiles(ctx, dir, layout)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("data directory %s: %w", o.Path, err), dir.Close())
	}
	return o.reopen(ctx, dir, layout, verdict)
}

// WithDefaults fills in the options that may be nil.
func (o DataDirOptions) WithDefaults() DataDirOptions {
	o.FS = cmp.Or(o.FS, vfs.Default)
	o.Logger = cmp.Or(o.Logger, slog.New(slog.DiscardHandler))
	return o
}

// Place says where the directory is.
func (o DataDirOptions) Place() datadir.Options {
	return datadir.Options{FS: o.FS, Path: o.Path, WALDir: o.WALDir}
}

func (o DataDirOptions) etcdPath() string { return o.FS.PathJoin(o.Path, datadir.MemberName) }

// reopen acts on the choice between Tenure's data and etcd's.
func (o DataDirOptions) reopen(ctx context.Context, dir *datadir.Dir, layout etcdfile.Layout, verdict verdict) (*datadir.Dir, error) {
	switch verdict {
	case alreadyImported:
		if len(layout.Segments) > 0 {
			o.Logger.Info("etcd's data was imported earlier and is out of date; move it away once it is no longer a way back", "path", o.etcdPath())
		}
		if err := dir.Guard(); err != nil {
			return nil, errors.Join(fmt.Errorf("data directory %s: %w", o.Path, err), dir.Close())
		}
		return dir, nil
	case conflicting:
		return nil, errors.Join(fmt.Errorf(
			"data directory %s holds both Tenure's data and etcd data that Tenure has not imported, and either may have writes that the other lacks. "+
				"To keep Tenure's, move %s and %s away. To import etcd's, move %s away",
			o.Path, o.FS.PathDir(layout.DB), o.FS.PathJoin(o.FS.PathDir(o.Place().GuardPath(datadir.GuardName)), "*.wal"), dir.OwnPath()), dir.Close())
	}
	aside, err := dir.SetAside(time.Now())
	if err != nil {
		return nil, fmt.Errorf("data directory %s: %w", o.Path, err)
	}
	o.noteReplaced(aside)
	return o.importFrom(ctx, layout)
}

func (o DataDirOptions) noteReplaced(aside string) {
	o.Logger.Warn("found a later restore in the data directory; the data that it replaces was kept, and may be deleted", "kept-in", aside)
}

func (o DataDirOptions) importFrom(ctx context.Context, layout etcdfile.Layout) (*datadir.Dir, error) {
	if o.Place().HasGuard(datadir.GuardName) {
		return nil, fmt.Errorf("data directory %s: Tenure has run in it, but its files are gone, and etcd's in %s are out of date. "+
			"Put Tenure's back, or delete %[2]s to start afresh. To import etcd's all the same, delete %s",
			o.Path, o.etcdPath(), o.Place().GuardPath(datadir.GuardName))
	}
	source, err := etcdfile.OpenDir(layout)
	if err != nil {
		return nil, o.Refusal(layout, err)
	}
	defer func() { _ = source.Close() }() // It was only read.
	cluster, err := o.clusterOf(source)
	if err != nil {
		return nil, o.Refusal(layout, err)
	}
	return o.Import(ctx, Import{
		Layout: layout, Cluster: cluster, Self: source.MemberID,
		Source: func(*datadir.Dir) (*etcdfile.DB, error) { return source.DB, nil },
	})
}

// Import describes the filling of a data directory that holds etcd's files.
type Import struct {
	// Layout is where those files are. They must not change meanwhile.
	Layout  etcdfile.Layout
	Cluster *member.Cluster
	Self    uint64
	// Agreed says that the members have made sure that they all import the same
	// data. Otherwise a cluster of several gets an ID that depends on the data.
	Agreed bool
	// Source returns the database to import. It may write to the fresh directory.
	Source func(*datadir.Dir) (*etcdfile.DB, error)
}

// Import returns a whole directory, or leaves none.
func (o DataDirOptions) Import(ctx context.Context, i Import) (*datadir.Dir, error) {
	place := o.Place()
	place.Importing = true
	place.Beside = true
	dir, err := datadir.Open(place)
	if err != nil {
		return nil, err
	}
	if err := o.fill(ctx, dir, i); err != nil {
		return nil, errors.Join(fmt.Errorf("import etcd's data into %s: %w", o.Path, err), dir.Abandon())
	}
	return dir, nil
}

func (o DataDirOptions) fill(ctx context.Context, dir *datadir.Dir, i Import) error {
	if _, whole := dir.Identity(); whole {
		return errors.New("another process has just imported it")
	}
	db, err := i.Source(dir)
	if err != nil {
		return err
	}
	o.Logger.Info("importing etcd's data", "database-bytes", db.Size())
	if err := o.record(ctx, dir, i.Layout); err != nil {
		return err
	}
	l := load{db: db, dir: dir, cluster: i.Cluster, self: i.Self, keepClusterID: i.Agreed, logger: o.Logger}
	l.progress = Progress(func(_ string, done, total int64) {
		o.Logger.Info("importing etcd's data", "copied-bytes", done, "database-bytes", total)
	}).Every(5 * time.Second)
	revision, err := l.run(ctx)
	if err != nil {
		return err
	}
	o.Logger.Info("imported etcd's data; its files are unchanged, and will not be kept up to date", "path", o.etcdPath(), "revision", revision)
	return nil
}

// ClusterOf returns the membership that an etcd member's directory records.
func ClusterOf(source *etcdfile.Dir) *member.Cluster {
	c := &member.Cluster{ID: source.ClusterID, Removed: source.Removed, Format: wire.Format1}
	for _, m := range source.Members {
		urls := slices.Sorted(slices.Values(m.PeerURLs))
		c.Members = append(c.Members, member.Member{ID: m.ID, Name: m.Name, PeerURLs: urls, Learner: m.Learner})
	}
	return c
}

func (o DataDirOptions) clusterOf(source *etcdfile.Dir) (*member.Cluster, error) {
	c := ClusterOf(source)
	switch {
	case o.ForceNewCluster:
		return c.Only(source.MemberID), nil
	case len(c.Members) > 1 && !source.Restored:
		return nil, fmt.Errorf("it is one of %d members, and the others may have writes that it lacks", len(c.Members))
	}
	return c, nil
}

// Refusal explains why etcd's data cannot be imported, and what to do instead.
func (o DataDirOptions) Refusal(layout etcdfile.Layout, cause error) error {
	advice := "Start etcd on it again, run `etcdctl snapshot save FILE`, stop etcd, and give each member a new directory with `tenure snapshot restore FILE --data-dir DIR`. " +
		"If etcd cannot start, `tenure snapshot restore --skip-hash-check " + layout.DB + " --data-dir DIR` takes what its database holds"
	if errors.Is(cause, etcdfile.ErrRunning) {
		advice = "Stop etcd first, or move the data with `etcdctl snapshot save` and `tenure snapshot restore`"
	}
	return fmt.Errorf("data directory %s holds etcd's data, which Tenure will not import: %w. %s", o.Path, cause, advice)
}
