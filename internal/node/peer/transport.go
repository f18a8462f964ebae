// Package peer owns the connections between members. It never blocks a sender,
// and lets in only members of the same cluster that can apply its format.
//
// Messages to a member go in two lanes, each with its own connection, so that the
// urgent never wait behind the large. Each lane delivers in order or not at all.
// Snapshots and reports get further connections. Any of these is made by the first
// route that works: one of the member's URLs, with a WebSocket if an HTTP proxy is
// in the way, or a call back from the member if only it can dial.
package peer

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.etcd.io/raft/v3/raftpb"
	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"
	"google.golang.org/grpc"

	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/wire"
)

// LinkEvent is news of the link to one member.
type LinkEvent int

const (
	// Up means that messages can be sent.
	Up LinkEvent = iota
	// Down means that they cannot, and that the last ones may be lost.
	Down
	// Gone means that the member's process has most likely ended or been replaced.
	Gone
)

// Dialer connects to a peer URL, with TLS if the URL asks for it.
type Dialer func(ctx context.Context, peerURL string) (net.Conn, error)

// Config describes a transport. Its functions are called from many goroutines,
// and may block to push back on a sender.
type Config struct {
	// Self is how this member introduces itself.
	Self wire.Hello
	// Port is closed when the transport stops.
	Port *Port
	Dial Dialer
	// MaxRequestBytes is the largest command that a message may carry.
	MaxRequestBytes int

	// Silence is how long a lane may carry no byte back before it is dialled anew.
	Silence time.Duration
	// Blip is how long a proxy may be away before the member behind it is Gone.
	Blip time.Duration
	// SnapshotStall is how long a transfer may stand still. The sender's store
	// cannot reclaim space while one is open, nor the receiver take another.
	SnapshotStall time.Duration

	Receive func(from uint64, messages []wire.Message)
	Link    func(id uint64, event LinkEvent)
	// Snapshot reads chunks from next until io.EOF.
	Snapshot func(from uint64, m *raftpb.Message, next func() ([]byte, error)) error
	Report   func(hashRevision int64) wire.Report
	// Refused is told ErrRemoved or ErrWiped.
	Refused func(error)

	Logger  *slog.Logger
	Metrics prometheus.Registerer
}

const (
	// maxGuests bounds the links to members that this one has not yet heard of.
	maxGuests = 16
	// farewell is how long a removed member's link stays open, so that it can
	// learn that its removal committed.
	farewell = time.Second
	// warningInterval spaces the log lines about trouble that lasts.
	warningInterval = 10 * time.Second
)

var errNoSuchMember = errors.New("no such member")

// Transport is safe for concurrent use.
type Transport struct {
	cfg     Config
	metrics *metrics
	server  *grpc.Server
	started time.Time
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup

	hashing         *semaphore.Weighted
	refusalWarnings rate.Sometimes
	// hasLinked is set once any link has been up, and outcastWarning given if none can be.
	hasLinked      atomic.Bool
	outcastWarning sync.Once

	mu      sync.RWMutex
	cluster *member.Cluster
	links   map[uint64]*link
}

// New returns a transport that knows no members. It neither dials nor answers
// until Serve.
func New(cfg Config) *Transport {
	cfg.Self.Protocol = wire.Protocol
	cfg.Self.Links = wire.LinksVersion
	t := &Transport{
		cfg: cfg, metrics: newMetrics(cfg.Metrics), started: time.Now(),
		hashing: semaphore.NewWeighted(1), refusalWarnings: rate.Sometimes{Interval: warningInterval},
		cluster: &member.Cluster{}, links: map[uint64]*link{},
	}
	t.ctx, t.cancel = context.WithCancel(context.Background())
	t.server = t.newServer()
	return t
}

// Serve starts to answer on the port, and to dial the other members.
func (t *Transport) Serve() {
	port := t.cfg.Port
	port.overflowed = t.metrics.overflowed
	t.running.Go(func() { _ = t.server.Serve(port.grpcConns) }) // Fails only when the transport stops.
	close(port.served)
}

// Stop closes every connection, and waits until no callback is running.
func (t *Transport) Stop() {
	t.mu.Lock()
	t.cancel()
	t.mu.Unlock()
	t.cfg.Port.Close()
	t.server.Stop()
	t.running.Wait()
}

// SetCluster keeps a link open to each of the other members.
func (t *Transport) SetCluster(c *member.Cluster) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.ctx.Err() != nil {
		return
	}
	t.cluster = c
	for _, m := range c.Members {
		if m.ID != t.cfg.Self.From {
			l := t.linkTo(m.ID)
			l.setURLs(&l.recordedURLs, m.PeerURLs)
		}
	}
	for id, l := range t.links {
		l.dropOutdated(c.Format)
		if c.IsRemoved(id) {
			l.retire.Do(func() { t.running.Go(func() { t.closeLater(l) }) })
		}
	}
}

// Introduce takes another member's word for who is in the cluster and where, and
// tries to reach them there too.
func (t *Transport) Introduce(members []member.Member) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, m := range members {
		if t.ctx.Err() == nil && m.ID != t.cfg.Self.From && !t.cluster.IsRemoved(m.ID) && t.hasRoomFor(m.ID) {
			l := t.linkTo(m.ID)
			l.setURLs(&l.reportedURLs, m.PeerURLs)
		}
	}
}

func (t *Transport) currentCluster() *member.Cluster {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.cluster
}

// linkTo returns the link to a member, and starts one if need be. It needs t.mu.
func (t *Transport) linkTo(id uint64) *link {
	l := t.links[id]
	if l == nil {
		l = newLink(t, id)
		t.links[id] = l
		t.running.Go(l.urgent.run)
		t.running.Go(l.bulk.run)
	}
	return l
}

// closeLink needs t.mu.
func (t *Transport) closeLink(l *link) {
	l.cancel()
	if t.links[l.to] == l {
		delete(t.links, l.to)
		t.metrics.forget(l.to)
	}
}

func (t *Transport) closeLater(l *link) {
	select {
	case <-time.After(farewell + l.setupTime()):
	case <-t.ctx.Done():
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.closeLink(l)
}

// isGuest needs t.mu.
func (t *Transport) isGuest(id uint64) bool {
	_, known := t.cluster.Get(id)
	return !known && !t.cluster.IsRemoved(id)
}

// hasRoomFor reports whether a link to a member would keep within maxGuests. It needs t.mu.
func (t *Transport) hasRoomFor(id uint64) bool {
	guests := 0
	for other := range t.links {
		if other != id && t.isGuest(other) {
			guests++
		}
	}
	return guests < maxGuests || !t.isGuest(id)
}

// dismissGuest closes the link to a member that is gone, unless the cluster lists
// it. Callers that have left would otherwise keep out a member that has joined.
func (t *Transport) dismissGuest(l *link) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.isGuest(l.to) {
		t.closeLink(l)
	}
}

func (t *Transport) link(id uint64) *link {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.links[id]
}

// clock returns the value for a ping, which is never zero.
func (t *Transport) clock() uint64 { return uint64(time.Since(t.started)) + 1 }

func (t *Transport) pingInterval() time.Duration { return min(time.Second, t.cfg.Silence/5) }

// Send queues a message. It returns false if it had to drop it.
func (t *Transport) Send(to uint64, m wire.Message) bool {
	l := t.link(to)
	return l != nil && l.send(m)
}

// Connected reports whether the link to a member is up.
func (t *Transport) Connected(id uint64) bool {
	l := t.link(id)
	return l != nil && l.up.Load()
}

// Greeting returns how a member introduced itself, if it is connected now.
func (t *Transport) Greeting(id uint64) (wire.Hello, bool) {
	l := t.link(id)
	if l == nil || !l.up.Load() {
		return wire.Hello{}, false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.greeting, true
}
