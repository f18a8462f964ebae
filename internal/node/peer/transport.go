// Package peer owns the connections between members. It delivers messages in
// order or not at all, never blocks a sender, and lets in only members of the
// same cluster that speak the same protocol.
package peer

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.etcd.io/raft/v3/raftpb"
	"golang.org/x/time/rate"
	"google.golang.org/grpc"

	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/wire"
)

// The two refusals after which a member must stop.
var (
	ErrRemoved = errors.New("this member has been removed from the cluster")
	ErrWiped   = errors.New("the cluster knows this member with a different data directory")
)

// LinkEvent is news of the link to one member.
type LinkEvent int

const (
	// Up means that messages can be sent.
	Up LinkEvent = iota
	// Down means that they cannot, and that the last ones may be lost.
	Down
	// Gone means that the member's process has ended or been replaced.
	Gone
)

// Dialer connects to a peer URL, with TLS if the URL asks for it.
type Dialer func(ctx context.Context, peerURL string) (net.Conn, error)

// Config describes a transport. Its functions are called from many goroutines,
// and may block to push back on a sender.
type Config struct {
	// Self is how this member introduces itself.
	Self wire.Hello
	Dial Dialer
	// MaxRequestBytes is the largest command that a message may carry.
	MaxRequestBytes int
	// Silence is how long a link may go unanswered before it is dialled anew.
	Silence time.Duration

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
)

// Transport is safe for concurrent use.
type Transport struct {
	cfg     Config
	metrics *metrics
	server  *grpc.Server
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup

	mu      sync.RWMutex
	cluster *member.Cluster
	links   map[uint64]*link

	formatWarnings rate.Sometimes
}

// New returns a transport that knows no members and is not yet listening.
func New(cfg Config) *Transport {
	t := &Transport{cfg: cfg, metrics: newMetrics(cfg.Metrics), cluster: &member.Cluster{}, links: map[uint64]*link{}}
	t.cfg.Self.Protocol = wire.Protocol
	t.formatWarnings.Interval = 10 * time.Second
	t.ctx, t.cancel = context.WithCancel(context.Background())
	t.server = t.newServer()
	return t
}

// Serve accepts members on the listeners, and closes them when it stops.
func (t *Transport) Serve(listeners []net.Listener) {
	for _, l := range listeners {
		t.running.Go(func() {
			if err := t.server.Serve(l); err != nil && t.ctx.Err() == nil {
				t.cfg.Logger.Error("stopped listening for members", "address", l.Addr().String(), "error", err)
			}
		})
	}
}

// Stop closes every connection, and waits until no callback is running.
func (t *Transport) Stop() {
	t.mu.Lock()
	t.cancel()
	t.mu.Unlock()
	t.server.Stop()
	t.running.Wait()
}

// SetCluster keeps a link open to each of the other members.
func (t *Transport) SetCluster(c *member.Cluster) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.cluster = c
	for _, m := range c.Members {
		if m.ID != t.cfg.Self.From {
			t.linkTo(m.ID, m.PeerURLs)
		}
	}
	for id, l := range t.links {
		if c.IsRemoved(id) {
			l.retire.Do(func() { t.running.Go(func() { t.closeLater(l) }) })
		}
	}
}

// linkTo needs t.mu.
func (t *Transport) linkTo(id uint64, urls []string) {
	if l := t.links[id]; l != nil {
		l.setURLs(urls)
	} else if t.ctx.Err() == nil {
		l = newLink(t, id, slices.Clone(urls))
		t.links[id] = l
		t.running.Go(l.run)
	}
}

func (t *Transport) closeLater(l *link) {
	select {
	case <-time.After(farewell):
	case <-t.ctx.Done():
	}
	l.cancel()
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.links, l.to)
}

func (t *Transport) link(id uint64) *link {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.links[id]
}

// Send queues a message. It returns false if it had to drop it.
func (t *Transport) Send(to uint64, m wire.Message) bool {
	l := t.link(to)
	return l != nil && l.enqueue(m)
}

// Connected reports whether the link to a member is up.
func (t *Transport) Connected(id uint64) bool {
	l := t.link(id)
	return l != nil && l.isUp()
}

// Greeting returns how a member introduced itself, if it is connected now.
func (t *Transport) Greeting(id uint64) (wire.Hello, bool) {
	l := t.link(id)
	if l == nil {
		return wire.Hello{}, false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.up {
		return wire.Hello{}, false
	}
	return l.greeting, true
}

// checkFormat refuses a member that could not apply the cluster's log. It needs t.mu.
func (t *Transport) checkFormat(h wire.Hello) error {
	if h.Format >= t.cluster.Format {
		return nil
	}
	err := fmt.Errorf("the cluster uses format %d, and member %x runs a release that knows only format %d: upgrade it",
		t.cluster.Format, h.From, h.Format)
	t.formatWarnings.Do(func() { t.cfg.Logger.Warn("refused a member", "member", hex(h.From), "error", err) })
	return err
}
