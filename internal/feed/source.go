// Package feed copies a cluster of Tenure or of etcd 3.4 to 3.7 through its
// public API: a snapshot, and then every change that follows it.
//
// A Feed delivers revisions whole, in order and with none left out, or it ends
// with an error that says why it cannot. Between them it delivers marks, which
// carry what takes no revision: the time, leases, the compaction point and the
// state of auth. It rides out elections and dead members by itself, and keeps
// what its reader has yet to take on disk, up to a limit.
package feed

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// Reasons for which a feed ends. After the first two, only a new snapshot helps.
var (
	ErrCompacted = errors.New("the source has compacted revisions that were yet to be copied")
	ErrDiverged  = errors.New("the source's history is no longer the one that was copied")
	ErrDenied    = errors.New("the source refuses these credentials, which must be those of a user with the root role")
)

// The defaults of Options.
const (
	DefaultSpoolBytes = 1 << 30
	DefaultInterval   = time.Second
	DefaultTimeout    = 5 * time.Second
)

// Options describes a source. Only Client is required.
type Options struct {
	// Client holds the members' endpoints and the credentials.
	Client clientv3.Config
	// Dir holds snapshots and spools, in files that have no name, so that their
	// space returns even if the process is killed. Empty means os.TempDir.
	Dir string
	// SpoolBytes bounds what a feed holds for its reader. A full feed stops
	// reading, and then depends on the source to keep its history.
	SpoolBytes int64
	// Interval is the time between marks.
	Interval time.Duration
	// Timeout is how long a member may take over a small request before another is tried.
	Timeout time.Duration
	Logger  *slog.Logger
}

// Source is a cluster to copy. It holds no connection of its own, and is safe
// for concurrent use.
type Source struct{ options Options }

// NewSource fills in the defaults. It does not connect.
func NewSource(o Options) *Source {
	o.SpoolBytes = cmp.Or(o.SpoolBytes, DefaultSpoolBytes)
	o.Interval = cmp.Or(o.Interval, DefaultInterval)
	o.Timeout = cmp.Or(o.Timeout, DefaultTimeout)
	o.Logger = cmp.Or(o.Logger, slog.New(slog.DiscardHandler))
	return &Source{options: o}
}

// Head returns the source's cluster ID and revision, by a linearizable read.
func (s *Source) Head(ctx context.Context) (Position, error) {
	m, err := s.connect(ctx)
	if err != nil {
		return Position{}, err
	}
	defer m.close()
	return Position{ClusterID: m.greeting.GetClusterId(), Revision: m.greeting.GetRevision()}, nil
}

// Start takes a snapshot, and returns it with a feed of what follows it. The
// feed begins first, so a compaction during a long download does no harm. The
// caller closes both.
func (s *Source) Start(ctx context.Context) (*Snapshot, *Feed, error) {
	head, err := s.Head(ctx)
	if err != nil {
		return nil, nil, err
	}
	f, err := s.open(head)
	if err != nil {
		return nil, nil, err
	}
	snapshot, err := s.Snapshot(ctx)
	if err != nil {
		f.Close()
		return nil, nil, err
	}
	f.begin(snapshot.Position)
	return snapshot, f, nil
}

// Resume returns a feed of what follows a position. It does not wait for the source.
func (s *Source) Resume(from Position) (*Feed, error) {
	f, err := s.open(from)
	if err != nil {
		return nil, err
	}
	f.begin(from)
	return f, nil
}

// Hash is the answer to HashKV. Two are comparable if their revisions and
// compaction points are equal.
type Hash struct {
	Revision int64 `json:"revision"`
	// Compacted is zero if the source has never compacted.
	Compacted int64  `json:"compacted"`
	Sum       uint32 `json:"sum"`
}

// HashKV asks a member for the hash of its history up to a revision, or up to
// its newest if that is zero. The member reads its whole store, and etcd holds
// back writes meanwhile. Only ctx limits the wait.
func (s *Source) HashKV(ctx context.Context, revision int64) (Hash, error) {
	m, err := s.connect(ctx)
	if err != nil {
		return Hash{}, err
	}
	defer m.close()
	// Before 3.6, etcd does not say which revision it took for zero.
	revision = cmp.Or(revision, m.greeting.GetRevision())
	response, err := pb.NewMaintenanceClient(m.conn).HashKV(ctx, &pb.HashKVRequest{Revision: revision})
	if err != nil {
		return Hash{}, m.blame(err)
	}
	return Hash{Revision: revision, Compacted: max(response.CompactRevision, 0), Sum: response.Hash}, nil
}
