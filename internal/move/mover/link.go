package mover

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/feed"
	"github.com/tenure-db/tenure/internal/move"
	"github.com/tenure-db/tenure/internal/state"
)

const (
	connectTimeout = 2500 * time.Millisecond
	// A member of the source that leaves a call unanswered for silentTime is given up.
	silentTime = 2 * time.Second
	// The source is not connected to more often than this because it refuses calls
	// or logins, since each login costs it a hash.
	reconnectInterval = time.Second
)

// link implements move.Source. It uses one member of the source at a time, so that
// what it asks after a linearizable read is as new as that read.
type link struct {
	// number is the move's count of sources.
	number uint64
	config clientv3.Config
	feed   *feed.Source
	// clusterID is zero until the cluster has recorded it.
	clusterID atomic.Uint64
	metrics   metrics

	// following ends when takeOver is called.
	following context.Context
	takeOver  context.CancelFunc
	heads     heads

	// connecting is held while the next connection is made.
	connecting chan struct{}
	mu         sync.Mutex
	current    *conn
	closed     bool
	denied     error
	deniedAt   time.Time
}

// conn is closed once it has been given up and its last call has ended. To close it
// sooner would leave the outcome of writes unknown.
type conn struct {
	*feed.Conn
	openedAt time.Time
	// users belongs to the link's lock.
	users int
	// streams holds maxStreams places for keep-alive streams, which start out nil.
	streams chan *renewalStream
	server  atomic.Pointer[move.Server]
}

func (m *Mover) newLink(current *state.Move) *link {
	urls := current.Source.URLs
	startedOut := current.Sources == 1 && current.FenceBase != 0
	if startedOut && len(m.options.URLs) > 0 {
		urls = m.options.URLs
	}
	// An etcd on the way back must be reached before its shortest lease runs out.
	redial := backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.5, MaxDelay: 250 * time.Millisecond}
	config := clientv3.Config{
		Endpoints: urls, TLS: m.options.TLS(), Username: m.options.User, Password: m.options.Password,
		DialTimeout: connectTimeout, DialKeepAliveTime: 10 * time.Second, DialKeepAliveTimeout: 5 * time.Second,
		DialOptions: []grpc.DialOption{
			grpc.WithConnectParams(grpc.ConnectParams{Backoff: redial, MinConnectTimeout: connectTimeout}),
			grpc.WithPerRPCCredentials(follower(current.FenceBase)),
		},
	}
	l := &link{
		number: current.Sources, config: config, metrics: m.metrics, connecting: make(chan struct{}, 1),
		feed:  feed.NewSource(feed.Options{Client: config, Dir: m.options.Dir}),
		heads: heads{turn: make(chan struct{}, 1)},
	}
	l.following, l.takeOver = context.WithCancel(context.Background())
	return l
}

// follower puts a cluster's FenceBase on each of its calls.
type follower uint64

func (f follower) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{move.StandbyMetadata: move.FormatFenceBase(uint64(f))}, nil
}

func (follower) RequireTransportSecurity() bool { return false }

func (l *link) close() {
	l.takeOver()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	l.giveUp()
}

// giveUp needs mu.
func (l *link) giveUp() {
	if l.current != nil && l.current.users == 0 {
		l.current.Close()
	}
	l.current = nil
}

// use makes calls on one member, and returns their error as a client should see it.
func (l *link) use(ctx context.Context, calls func(*conn) error) error {
	c, err := l.acquire(ctx)
	if err != nil {
		return &unreachable{err}
	}
	began := time.Now()
	if want := l.clusterID.Load(); want != 0 && want != c.ClusterID {
		err = status.Errorf(codes.Unavailable, "it is the cluster %x, and the source was %x; correct --follow, or wipe this cluster to follow that one", c.ClusterID, want)
	} else {
		err = calls(c)
	}
	code := status.Code(err)
	silent := code == codes.DeadlineExceeded && time.Since(began) >= silentTime
	l.release(c, silent || code == codes.Unavailable && time.Since(c.openedAt) >= reconnectInterval)

	message := status.Convert(err).Message()
	switch {
	case err == nil:
		return nil
	case errors.Is(c.Blame(err), feed.ErrDenied) || errors.Is(err, rpctypes.ErrGRPCInvalidAuthToken):
		return &unreachable{c.Blame(err)}
	case strings.HasPrefix(message, "etcdserver: ") || strings.HasPrefix(message, "tenure: ") || code != codes.Unavailable && code != codes.DeadlineExceeded:
		return err
	}
	return &unreachable{c.Blame(errors.New(message))}
}

// unreachable is a failure between this member and the source. Whatever its cause,
// it must not look to a client like a refusal of that client.
type unreachable struct{ cause error }

func (e *unreachable) Error() string { return "cannot use the source: " + e.cause.Error() }
func (e *unreachable) Is(target error) bool {
	return target == feed.ErrDenied && errors.Is(e.cause, target)
}

func (e *unreachable) GRPCStatus() *status.Status {
	return status.New(codes.Unavailable, "tenure: "+e.Error())
}

func (l *link) acquire(ctx context.Context) (*conn, error) {
	if c, err := l.takeCurrent(); c != nil || err != nil {
		return c, err
	}
	select {
	case l.connecting <- struct{}{}:
		defer func() { <-l.connecting }()
	case <-ctx.Done():
		return nil, fmt.Errorf("%s does not answer", strings.Join(l.config.Endpoints, ","))
	}
	if c, err := l.takeCurrent(); c != nil || err != nil {
		return c, err
	}
	connected, err := l.feed.Connect(ctx)

	l.mu.Lock()
	defer l.mu.Unlock()
	if errors.Is(err, feed.ErrDenied) {
		l.denied = err
		l.deniedAt = time.Now()
	}
	if err != nil {
		return nil, err
	}
	c := &conn{Conn: connected, openedAt: time.Now(), users: 1, streams: make(chan *renewalStream, maxStreams)}
	for range maxStreams {
		c.streams <- nil
	}
	if !l.closed {
		l.current = c
	}
	return c, nil
}

var errClosed = errors.New("this cluster no longer follows it")

// takeCurrent returns nil and no error if a connection has to be made. It passes
// over one that has broken, so that no write is sent where it is sure to fail.
func (l *link) takeCurrent() (*conn, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.closed:
		return nil, errClosed
	case l.current != nil && l.current.GetState() == connectivity.Ready:
		l.current.users++
		return l.current, nil
	case time.Since(l.deniedAt) < reconnectInterval:
		return nil, l.denied
	}
	l.giveUp()
	return nil, nil
}

func (l *link) release(c *conn, failed bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if failed && l.current == c {
		l.current = nil
	}
	c.users--
	if c.users == 0 && l.current != c {
		c.Close()
	}
}

// whileFollowing returns a context that also ends when this cluster takes over.
func (l *link) whileFollowing(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	forget := context.AfterFunc(l.following, cancel)
	return ctx, func() {
		forget()
		cancel()
	}
}

// heads lets the reads that wait together share one question to the source.
type heads struct {
	begun atomic.Uint64
	// turn is held by whoever asks, or looks at the last answer.
	turn     chan struct{}
	answered uint64
	answer   *pb.ResponseHeader
}

func (l *link) Head(ctx context.Context) (*pb.ResponseHeader, error) {
	ctx, cancel := l.whileFollowing(ctx)
	defer cancel()
	h := &l.heads
	earlier := h.begun.Load()
	select {
	case h.turn <- struct{}{}:
		defer func() { <-h.turn }()
	case <-ctx.Done():
		return nil, &unreachable{errors.New("it does not answer")}
	}
	if h.answered > earlier {
		return h.answer, nil
	}
	number := h.begun.Add(1)
	err := l.use(ctx, func(c *conn) error {
		header, err := c.read(ctx)
		if err == nil {
			h.answered = number
			h.answer = header
		}
		return err
	})
	return h.answer, err
}

// read makes a linearizable read of next to nothing.
func (c *conn) read(ctx context.Context) (*pb.ResponseHeader, error) {
	response, err := pb.NewKVClient(c).Range(ctx, &pb.RangeRequest{Key: []byte{0}, CountOnly: true})
	return response.GetHeader(), err
}
