package backup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"slices"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/tenure-db/tenure/internal/backup/etcdfile"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/storage/datadir"
)

// RestoreOptions describes one member of the cluster that a snapshot is to found.
type RestoreOptions struct {
	// FS holds the snapshot and the directories. Nil means the disk.
	FS vfs.FS
	// Snapshot is the file's path.
	Snapshot string
	// DataDir must be empty or missing. WALDir is optional.
	DataDir, WALDir string

	// Name must be in InitialCluster, which maps names to peer URLs.
	Name           string
	InitialCluster map[string][]string
	ClusterToken   string

	// SkipHashCheck accepts a file whose checksum is missing or wrong.
	SkipHashCheck bool
	// BumpRevision, if not zero, is added to the revision, and all history up to
	// the result is compacted, so that clients' caches cannot mistake old for new.
	BumpRevision int64
	Progress     Progress
}

// Restored describes a restored data directory.
type Restored struct {
	datadir.Identity
	Revision int64
}

// Restore writes a data directory from a snapshot. If it fails it leaves
// nothing; if it is killed, the server refuses what is left and Restore clears it.
func Restore(ctx context.Context, o RestoreOptions) (r Restored, err error) {
	o.FS = cmp.Or(o.FS, vfs.Default)
	o.Progress = o.Progress.orSilent()
	l := load{bump: o.BumpRevision, progress: o.Progress, logger: slog.New(slog.DiscardHandler)}
	l.cluster, l.self, err = o.founders()
	if err != nil {
		return r, err
	}
	if err := o.checkEmpty(); err != nil {
		return r, err
	}
	f, err := openSnapshot(o.FS, o.Snapshot)
	if err != nil {
		return r, err
	}
	defer closeInto(&err, f)
	if err := o.verify(ctx, f); err != nil {
		return r, fmt.Errorf("%s: %w", o.Snapshot, err)
	}
	l.db = f.DB

	made := slices.Concat(missingDirs(o.FS, o.WALDir), missingDirs(o.FS, o.DataDir))
	r, err = o.write(ctx, &l)
	if err != nil {
		for _, path := range made {
			_ = o.FS.Remove(path) // It stays if it was never made, or now holds someone's files.
		}
	}
	return r, err
}

func (o RestoreOptions) founders() (c *member.Cluster, self uint64, err error) {
	c, err = member.Initial(o.ClusterToken, o.InitialCluster)
	if err != nil {
		return nil, 0, err
	}
	for _, m := range c.Members {
		if m.Name == o.Name {
			return c, m.ID, nil
		}
	}
	return nil, 0, fmt.Errorf("--initial-cluster has no member named %q", o.Name)
}

func (o RestoreOptions) checkEmpty() error {
	names, err := datadir.List(o.FS, o.DataDir)
	if err != nil {
		return err
	}
	interrupted := slices.Contains(names, datadir.RestoringName)
	for _, name := range names {
		path := o.FS.PathJoin(o.DataDir, name)
		leftover := slices.Contains([]string{datadir.RestoringName, datadir.MemberName, datadir.OwnName}, name) || path == o.FS.PathJoin(o.WALDir)
		harmless := name == lostAndFound ||
			name == datadir.MemberName && o.isEmptyVolume(path) ||
			name == datadir.OwnName && datadir.HasLink(o.FS, o.DataDir)
		if !harmless && (!interrupted || !leftover) {
			return o.notEmpty(name)
		}
	}
	return nil
}

// lostAndFound is in the root of a file system that its user would call empty.
const lostAndFound = "lost+found"

func (o RestoreOptions) isEmptyVolume(path string) bool {
	names, err := datadir.List(o.FS, path)
	return err == nil && !slices.ContainsFunc(names, func(name string) bool { return name != lostAndFound })
}

func (o RestoreOptions) notEmpty(name string) error {
	return fmt.Errorf("data-dir %q is not empty: it holds %q; restore into a new directory, or move this one away", o.DataDir, name)
}

func (o RestoreOptions) verify(ctx context.Context, f *snapshotFile) error {
	if o.SkipHashCheck {
		return nil
	}
	err := f.step(ctx, "verifying", o.Progress, f.Verify)
	if errors.Is(err, etcdfile.ErrNoChecksum) {
		return fmt.Errorf("%w: it is truncated, or else was copied from a data directory and needs --skip-hash-check", err)
	}
	return err
}

func (o RestoreOptions) write(ctx context.Context, l *load) (r Restored, err error) {
	mark := o.FS.PathJoin(o.DataDir, datadir.RestoringName)
	_, err = o.FS.Stat(mark)
	markedBefore := err == nil
	err = datadir.MakeDir(o.FS, o.DataDir)
	if err == nil {
		err = datadir.WriteFile(o.FS, mark, nil)
	}
	if err == nil {
		l.dir, err = datadir.Open(datadir.Options{FS: o.FS, Path: o.DataDir, WALDir: o.WALDir, Importing: true})
	}
	if err != nil {
		if !markedBefore { // Otherwise the mark may be that of a restore that is running.
			_ = o.FS.Remove(mark)
		}
		return r, err
	}
	if _, whole := l.dir.Identity(); whole {
		err = o.notEmpty(l.dir.OwnPath())
	} else if r.Revision, err = l.run(ctx); err != nil {
		err = fmt.Errorf("restore %s: %w", o.Snapshot, err)
	} else {
		err = RecordEtcdFiles(ctx, DataDirOptions{FS: o.FS, Path: o.DataDir, WALDir: o.WALDir}, l.dir)
	}
	r.Identity, _ = l.dir.Identity()
	if abandonErr := l.dir.Abandon(); abandonErr != nil {
		return r, errors.Join(err, abandonErr)
	}
	return r, errors.Join(err, o.FS.Remove(mark), datadir.SyncDir(o.FS, o.DataDir))
}

// missingDirs returns path and those of its parents that do not exist, deepest first.
func missingDirs(fsys vfs.FS, path string) (missing []string) {
	for ; path != "" && path != fsys.PathDir(path); path = fsys.PathDir(path) {
		if _, err := fsys.Stat(path); !errors.Is(err, fs.ErrNotExist) {
			break
		}
		missing = append(missing, path)
	}
	return missing
}
