// Package takeover turns a stopped etcd cluster into a Tenure cluster, in place,
// with the same IDs and every write that etcd acknowledged.
//
// Each member polls the others on the peer port, and goes through three stages.
// It enters one only when it has seen all members at the stage before.
//
//  1. Waiting. It reports how far its etcd data reaches, and writes nothing. etcd
//     may be put back, so a report is good only for the moment.
//  2. Fenced. All are there, and one of them has every write. The member writes a
//     file that keeps etcd from starting, so its report can no longer change.
//  3. Imported. From the fenced reports all choose the same newest member, and
//     import its database. The newest goes on offering it until all have.
//
// Only then does any member start raft. Each stage is on disk before it is
// reported, so a member that crashes carries on from where it was.
package takeover

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/tenure-db/tenure/internal/backup"
	"github.com/tenure-db/tenure/internal/backup/etcdfile"
	"github.com/tenure-db/tenure/internal/node/peer"
	"github.com/tenure-db/tenure/internal/storage/datadir"
)

const (
	// pendingFile holds the report of a member that has imported, until it knows
	// that all have.
	pendingFile = "takeover.pending"

	minPause    = 50 * time.Millisecond
	maxPause    = time.Second
	logInterval = 30 * time.Second
)

// Takeover is one member's part in the change.
type Takeover struct {
	dir    backup.DataDirOptions
	layout etcdfile.Layout
	// source keeps etcd off the directory. It is nil if an earlier run imported.
	source *etcdfile.Dir
	dial   peer.Dialer

	mu  sync.Mutex
	own report

	// clusterIndex is the entry as of which the newest membership seen so far holds.
	clusterIndex uint64
	lastObstacle string
	lastLogged   time.Time
}

// Find returns the takeover that a data directory needs before it is opened. It
// reports false for every other kind of directory, including those that
// backup.OpenDataDir refuses. The caller must close it.
func Find(o backup.DataDirOptions) (_ *Takeover, needed bool, err error) {
	t := &Takeover{dir: o.WithDefaults()}
	t.layout, err = etcdfile.Locate(t.dir.FS, o.Path, o.WALDir)
	if err != nil {
		return nil, false, fmt.Errorf("data directory %s: %w", o.Path, err)
	}
	if datadir.HasOwnData(t.dir.FS, o.Path) {
		needed, err = t.resume()
		return t, needed, err
	}
	etcds, err := datadir.HasEtcdData(t.dir.FS, o.Path)
	if err != nil {
		return nil, false, fmt.Errorf("data directory %s: %w", o.Path, err)
	}
	if !etcds || o.ForceNewCluster || t.dir.Place().HasGuard(datadir.GuardName) {
		return nil, false, nil
	}
	t.source, err = etcdfile.Survey(t.layout)
	if errors.Is(err, etcdfile.ErrRemoved) {
		return nil, false, t.removed()
	}
	if err != nil {
		return nil, false, t.dir.Refusal(t.layout, err)
	}
	others := slices.ContainsFunc(t.source.Members, func(m etcdfile.Member) bool { return m.ID != t.source.MemberID })
	if !others || t.source.Restored {
		return nil, false, t.source.Close()
	}
	t.own = report{Member: t.source.MemberID, Cluster: backup.ClusterOf(t.source), Position: t.source.Position, DatabaseBytes: t.source.Size()}
	if t.dir.Place().HasGuard(datadir.FenceName) {
		t.own.Stage = fenced
	}
	return t, true, nil
}

func (t *Takeover) removed() error {
	t.dir.Logger.Warn("this member was removed from its cluster, so its etcd data is not imported; " +
		"to bring it back, run `etcdctl member add`, and start it on an empty data directory with --initial-cluster-state=existing")
	return peer.ErrRemoved
}

func (t *Takeover) pendingPath() string {
	return t.dir.FS.PathJoin(datadir.Find(t.dir.FS, t.dir.Path), pendingFile)
}

// resume reports whether an earlier run imported and did not finish.
func (t *Takeover) resume() (bool, error) {
	text, err := datadir.ReadFile(t.dir.FS, t.pendingPath())
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return false, nil
	case err != nil:
		return false, err
	case t.dir.ForceNewCluster:
		return false, t.finish()
	case json.Unmarshal(text, &t.own) != nil || t.own.Cluster == nil:
		return false, fmt.Errorf("%s is %w", t.pendingPath(), datadir.ErrDamaged)
	}
	return true, nil
}

func (t *Takeover) finish() error {
	if err := t.dir.FS.Remove(t.pendingPath()); err != nil {
		return err
	}
	return datadir.SyncDir(t.dir.FS, t.dir.FS.PathDir(t.pendingPath()))
}

// Close lets etcd use the directory again, unless it was fenced.
func (t *Takeover) Close() {
	if t.source != nil {
		_ = t.source.Close() // It was only read.
	}
}

// Run returns nil once every member has imported the newest data. It waits for
// that as long as ctx lasts, and logs what is in the way. It closes the listeners,
// whose TLS must be set up already.
func (t *Takeover) Run(ctx context.Context, listeners []net.Listener, dial peer.Dialer) error {
	t.dial = dial
	if t.own.Stage == imported {
		// The stored report holds only if etcd has not run since.
		dir, err := backup.OpenDataDir(ctx, t.dir)
		if err != nil {
			return err
		}
		if err := dir.Close(); err != nil {
			return err
		}
	}
	defer t.serve(listeners)()
	t.dir.Logger.Info("changing this member of an etcd cluster to Tenure", "member", fmt.Sprintf("%x", t.own.Member),
		"applied-index", t.own.Applied, "stopped-cleanly", t.own.Clean)

	cluster := t.own.Cluster
	for pause := minPause; ; pause = min(2*pause, maxPause) {
		before := t.own.Stage
		v := t.look(ctx, cluster)
		cluster = v.cluster
		done, err := t.step(ctx, v)
		if done || err != nil {
			return err
		}
		if t.own.Stage != before {
			pause = minPause
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// step moves on by one stage, if the view allows that.
func (t *Takeover) step(ctx context.Context, v view) (done bool, err error) {
	switch {
	case ctx.Err() != nil:
		return false, ctx.Err()
	case slices.Contains(v.cluster.Removed, t.own.Member):
		return false, t.removed()
	case v.serving && t.own.Stage == imported:
		return true, t.finish() // The member that serves saw that all had imported.
	case v.serving:
		return false, fmt.Errorf("data directory %s holds etcd's data, but its cluster already runs Tenure. "+
			"If that serves your latest writes, start this member on an empty directory, with --join. If not, keep this directory, and stop the members that run Tenure: "+
			"they were started on empty directories, or kept tenure/ and the guard when etcd was put back", t.dir.Path)
	}
	if o, found := v.obstacle(); found {
		t.logObstacle(o, v)
		return false, nil
	}
	switch {
	case !v.allReached(t.own.Stage):
		return false, nil
	case t.own.Stage == waiting:
		return false, t.fence()
	case t.own.Stage == fenced:
		return false, t.importNewest(ctx, v)
	}
	t.dir.Logger.Info("every member has imported etcd's data")
	return true, t.finish()
}

func (t *Takeover) fence() error {
	if err := t.dir.Place().Fence(); err != nil {
		return fmt.Errorf("data directory %s: %w", t.dir.Path, err)
	}
	t.dir.Logger.Info("every member is here; from now on etcd cannot start on this directory")
	next := t.own
	next.Stage = fenced
	t.announce(next)
	return nil
}

func (t *Takeover) announce(r report) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.own = r
}

func (t *Takeover) importNewest(ctx context.Context, v view) error {
	newest := v.newest()
	from, _ := v.cluster.Get(newest.Member)
	t.dir.Logger.Info("taking the data of the newest member", "from", from.Name, "applied-index", newest.Applied)
	next := t.own
	next.Stage = imported
	next.ImportedIndex = newest.Applied

	closeDownload := func() {}
	dir, err := t.dir.Import(ctx, backup.Import{
		Layout: t.layout, Cluster: newest.clusterWithDisks(), Self: t.own.Member, Agreed: true,
		Source: func(dir *datadir.Dir) (db *etcdfile.DB, err error) {
			if err := t.savePending(dir, next); err != nil {
				return nil, err
			}
			if newest.Member == t.own.Member {
				return t.source.DB, nil
			}
			file, err := dir.FS().Create(dir.FS().PathJoin(dir.TempPath(), "newest.db"), "")
			if err != nil {
				return nil, err
			}
			closeDownload = func() { _ = file.Close() } // The next Open deletes it.
			return t.download(ctx, newest, file)
		},
	})
	closeDownload()
	if errors.Is(err, errDownload) {
		t.dir.Logger.Warn("will try again to take the data of the newest member", "from", from.Name, "error", err)
		return nil
	}
	if err != nil {
		return fmt.Errorf("%w. Mend that and start Tenure again, or go back to etcd: %s", err, t.wayBack(fenced))
	}
	t.announce(next)
	return dir.Close()
}

// savePending comes before the import, so that no whole directory is without it.
func (t *Takeover) savePending(dir *datadir.Dir, r report) error {
	text, err := json.Marshal(r)
	if err != nil {
		return err
	}
	path := dir.FS().PathJoin(dir.OwnPath(), pendingFile)
	if err := dir.FS().RemoveAll(path); err != nil {
		return err
	}
	return datadir.WriteFile(dir.FS(), path, text)
}

// logObstacle logs a new obstacle at once, and the same one now and then.
func (t *Takeover) logObstacle(o obstacle, v view) {
	if o.problem == t.lastObstacle && time.Since(t.lastLogged) < logInterval {
		return
	}
	t.lastObstacle = o.problem
	t.lastLogged = time.Now()
	t.dir.Logger.Warn(o.problem, "what-to-do", o.advice, "to-put-etcd-back", t.wayBack(v.furthestStage()), "causes", o.causes)
}

// wayBack says how to put etcd back, when some member has reached the given stage.
func (t *Takeover) wayBack(furthest stage) string {
	if furthest == waiting {
		return "stop Tenure and start etcd; nothing has been changed"
	}
	return fmt.Sprintf("unless some member has served as Tenure, stop Tenure on every member, delete %s and %s on each, and start etcd",
		t.dir.FS.PathJoin(t.dir.Path, datadir.OwnName), t.dir.Place().GuardPath(datadir.GuardPattern))
}
