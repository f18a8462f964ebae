package peer

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/tenure-db/tenure/internal/wire"
)

const (
	// maxGreetedURLs bounds the addresses that are taken from a greeting.
	maxGreetedURLs = 16
	// setupRoundTrips is how many it takes to open a stream the longest way: with
	// TLS, and with a WebSocket after a plain connection has failed.
	setupRoundTrips = 8
)

// link is all that this member has to do with one other. It sends on two lanes,
// each a connection of its own, and is up while both are.
type link struct {
	t       *Transport
	to      uint64
	logger  *slog.Logger
	metrics linkMetrics
	ctx     context.Context
	cancel  context.CancelFunc
	retire  sync.Once

	urgent, bulk *lane
	up           atomic.Bool
	// forwardsInOrder is set for the first release, which discards a batch of
	// commands that a later one has overtaken.
	forwardsInOrder atomic.Bool
	// roundTrip is the shortest that the urgent lane's connection has seen.
	roundTrip   atomic.Int64
	callingBack *semaphore.Weighted
	complaints  rate.Sometimes
	// otherCluster is the ID of a cluster that has answered in the member's place, or zero.
	otherCluster atomic.Uint64

	// announcing keeps Up and Down in the order in which they happened.
	announcing sync.Mutex

	mu           sync.Mutex
	recordedURLs []string   // From this member's own record of the cluster.
	reportedURLs []string   // From another's.
	greeting     wire.Hello // The latest, in either direction.
	contacts     []*contact
	absence      *absence
	// lastRoute is the one by which the urgent lane last connected.
	lastRoute     string
	lastWasDirect bool
}

func newLink(t *Transport, to uint64) *link {
	l := &link{
		t: t, to: to, logger: t.cfg.Logger.With("member", hex(to)), metrics: t.metrics.forLink(t.cfg.Self.From, to),
		callingBack: semaphore.NewWeighted(maxCallBacks), complaints: rate.Sometimes{Interval: warningInterval},
	}
	l.ctx, l.cancel = context.WithCancel(t.ctx)
	l.urgent = newLane(l, maxUrgentBytes)
	l.bulk = newLane(l, maxBulkBytes)
	return l
}

// setURLs replaces one of the link's lists of URLs.
func (l *link) setURLs(list *[]string, urls []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !slices.Equal(*list, urls) {
		*list = urls
		l.urgent.redial.Raise()
	}
}

// urls returns the member's addresses: those on record, and then those in its
// greeting or another's report, which are newer if this member has been away. The
// one that last worked goes first.
func (l *link) urls() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	greeted := l.greeting.PeerURLs[:min(len(l.greeting.PeerURLs), maxGreetedURLs)]
	urls := distinct(l.recordedURLs, greeted, l.reportedURLs)
	if slices.Contains(urls, l.lastRoute) {
		return distinct([]string{l.lastRoute}, urls)
	}
	return urls
}

// routes returns the ways to reach the member, best first.
func (l *link) routes() []string {
	if l.newestIncoming() == nil {
		return l.urls()
	}
	return append(l.urls(), callBackRoute)
}

// openBy starts a stream by one route.
func (l *link) openBy(ctx context.Context, route string, p purpose) (*call, error) {
	if route != callBackRoute {
		return p.openAt(ctx, l.t.cfg.Dial, route)
	}
	carrier, err := l.askForCallBack(ctx)
	if err != nil {
		return nil, err
	}
	return p.openOn(ctx, carrier, route)
}

// noteRoute remembers how the urgent lane has connected.
func (l *link) noteRoute(c *call) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lastRoute = c.route
	l.lastWasDirect = c.hello.SocketPath == socketPath(c.conn.LocalAddr(), c.conn.RemoteAddr())
}

// setupTime returns the most that distance adds to the opening of a stream.
func (l *link) setupTime() time.Duration { return setupRoundTrips * time.Duration(l.roundTrip.Load()) }

func (l *link) send(m wire.Message) bool {
	lane := l.bulk
	if m.Urgent() && (m.Forward == nil || !l.forwardsInOrder.Load()) {
		lane = l.urgent
	}
	if l.up.Load() && lane.queue.push(m) {
		return true
	}
	l.metrics.dropped.Inc()
	return false
}

// laneOpened lets a lane take messages.
func (l *link) laneOpened(lane *lane, c *call) {
	l.announcing.Lock()
	defer l.announcing.Unlock()
	lane.queue.open()
	if !l.urgent.queue.isOpen() || !l.bulk.queue.isOpen() {
		return
	}
	_, isWebSocket := c.carrier.(webSocket)
	// Bitnami's start script waits for these words, to learn that it is still a member.
	l.logger.Info("established TCP streaming connection with remote peer", "route", c.route, "websocket", isWebSocket)
	l.t.hasLinked.Store(true)
	l.up.Store(true)
	l.metrics.active.Set(1)
	l.t.cfg.Link(l.to, Up)
}

// laneClosed drops what waits in a lane.
func (l *link) laneClosed(lane *lane, cause error) {
	l.announcing.Lock()
	defer l.announcing.Unlock()
	l.metrics.dropped.Add(float64(lane.queue.close()))
	if !l.up.Swap(false) {
		return
	}
	if l.ctx.Err() == nil {
		l.logger.Warn("lost the connection to a member", "error", cause)
	}
	l.metrics.active.Set(0)
	l.metrics.disconnects.Inc()
	l.t.cfg.Link(l.to, Down)
}
