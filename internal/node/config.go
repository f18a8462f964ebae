package node

import (
	"context"
	"log/slog"
	"net"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/tenure-db/tenure/internal/audit"
	"github.com/tenure-db/tenure/internal/node/peer"
	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/storage/datadir"
)

// Config describes a member.
type Config struct {
	// Dir stays the caller's to close, after Stop.
	Dir                  *datadir.Dir
	Name                 string
	PeerURLs, ClientURLs []string

	// InitialCluster, ClusterToken and Join are read only when Dir is fresh.
	InitialCluster map[string][]string
	ClusterToken   string
	Join           bool
	// Admitted, unless it is zero, is the place that a cluster has just given to
	// this member. InitialCluster then only says where the others are.
	Admitted datadir.Identity
	// CheckFounding, unless it is nil, may keep the member from founding InitialCluster.
	CheckFounding func(context.Context) error
	// ForceNewCluster makes this the only member. Any other that still runs
	// would go on with a history of its own.
	ForceNewCluster bool
	// HoldFormat keeps the cluster at its format, and so keeps open the way back
	// to an older release.
	HoldFormat bool

	Heartbeat, ElectionTimeout time.Duration
	// SnapshotCount is how many entries the durable state may trail by, and
	// CatchUpEntries how many more the log keeps for members that lag.
	SnapshotCount, CatchUpEntries uint64
	// QuotaBytes limits the logical size while this member leads.
	QuotaBytes int64
	// CacheBytes is shared by all of the member's caches.
	CacheBytes      int64
	MaxRequestBytes int
	// MemoryLimitBytes is the process's memory limit, to which the member fits
	// its queues. Zero means that there is none.
	MemoryLimitBytes int64

	// History older than CompactPeriod, or than the last CompactRevisions, is
	// compacted. Zero keeps it.
	CompactPeriod    time.Duration
	CompactRevisions int64

	// CorruptCheckInterval is how often the leader compares the members'
	// hashes. Zero is never.
	CorruptCheckInterval time.Duration
	// InitialCorruptCheck refuses to start on keys that differ from a peer's.
	InitialCorruptCheck bool

	// PeerListeners yield connections whose TLS is already set up.
	PeerListeners []net.Listener
	DialPeer      peer.Dialer

	// Audit may be nil.
	Audit   *audit.Log
	Logger  *slog.Logger
	Metrics prometheus.Registerer
}

// cacheShares is how CacheBytes is divided.
type cacheShares struct{ values, blocks, events, logTail int64 }

func (c *Config) caches() cacheShares {
	part := c.CacheBytes / 16
	return cacheShares{values: 10 * part, blocks: 3 * part, events: 2 * part, logTail: part}
}

// backlogBytes bounds the writes that wait on this member. It always leaves some to
// wait behind a full pipeline, since only those can be shared out between clients.
func (c *Config) backlogBytes() int {
	if c.MemoryLimitBytes == 0 {
		return replica.DefaultBacklogBytes
	}
	return int(min(max(c.MemoryLimitBytes/8, 8*replica.DefaultPipelineBytes), replica.DefaultBacklogBytes))
}

// requestTimeout allows for a slow disk and one election, as etcd's does.
func (c *Config) requestTimeout() time.Duration { return 5*time.Second + 2*c.ElectionTimeout }
