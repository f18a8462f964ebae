package move

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/backup/etcdfile"
	"github.com/tenure-db/tenure/internal/feed"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/wire"
)

// Member is a member of this cluster, with its clock and its way to the source.
type Member interface {
	// View, Read and Do are those of package node.
	View() *state.View
	Read(ctx context.Context) (*state.View, error)
	Do(ctx context.Context, c wire.Command) (state.Result, error)
	// Await returns the first view that is good enough.
	Await(ctx context.Context, good func(*state.View) bool) (*state.View, error)

	Now() time.Time
	Sleep(ctx context.Context, d time.Duration) error
	WithTimeout(ctx context.Context, d time.Duration) (context.Context, context.CancelFunc)

	// Source returns the other cluster of a move. It does not connect.
	Source(*state.Move) Source
}

// Source is the other cluster. A call fails, and sends nothing, if the cluster has
// another ID than the move names.
type Source interface {
	// Head makes a linearizable read. It and Renew end early once this cluster has
	// taken over, since the source may then never answer.
	Head(ctx context.Context) (*pb.ResponseHeader, error)
	// Renew returns a TTL for each lease, or zero if it is gone.
	Renew(ctx context.Context, ids []int64) ([]int64, error)
	// Call makes one of etcd's unary calls, and never repeats it.
	Call(ctx context.Context, request proto.Message) (proto.Message, error)
	// TimesToLive returns the seconds that each lease has left, which are negative
	// if it has run out or is gone. All come from the one leader of the returned term.
	TimesToLive(ctx context.Context, ids []int64) (seconds []int64, term uint64, err error)
	Inspect(ctx context.Context) (Condition, error)
	// QuotaBytes returns the size at which the source raises NOSPACE.
	QuotaBytes(ctx context.Context) (int64, error)
	// Hash hashes the history up to the current revision.
	Hash(ctx context.Context) (mvcc.Hash, error)
	// Ask makes a standby's request of a Tenure source.
	Ask(ctx context.Context, ask state.Ask) error

	// These three are those of package feed.
	Snapshot(ctx context.Context) (*Snapshot, error)
	Start(ctx context.Context) (*Snapshot, Feed, error)
	Resume(from feed.Position) (Feed, error)
}

// AskCheck has a Tenure source make sure that it could follow the standby.
const AskCheck = "check"

// Server is the program that a source runs.
type Server int

// A release of Tenure from before moves cannot be fenced: its leases go on
// expiring under the CORRUPT alarm, and it cannot freeze.
const (
	Etcd Server = iota
	Tenure
	EarlyTenure
)

// Condition is what one member of the source says after a linearizable read.
type Condition struct {
	Header  *pb.ResponseHeader
	Server  Server
	Version string
	// Index is the commit index, which only a restore takes back.
	Index  uint64
	Bytes  int64
	Alarms []*pb.AlarmMember
	// FrozenBy is the fence that has frozen a Tenure source, or zero.
	FrozenBy uint64
}

// Snapshot is the parts of a feed.Snapshot that a load needs.
type Snapshot struct {
	etcdfile.Contents
	Position feed.Position
	Auth     feed.Auth
	History  func(visit func(etcdfile.Change) error) (revision int64, err error)
	Close    func() error
}

// Feed is a *feed.Feed.
type Feed interface {
	Next(ctx context.Context) (feed.Update, error)
	Backlog() int64
	RequestMark() uint64
	Close()
}
