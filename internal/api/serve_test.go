package api

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/tenure-db/tenure/internal/api/lockpb"
	"github.com/tenure-db/tenure/internal/node"
	"github.com/tenure-db/tenure/internal/storage/datadir"
)

// served is one real member behind a gRPC server, with a client of it.
type served struct {
	pb.KVClient
	pb.LeaseClient
	pb.WatchClient
	lockpb.LockClient
	lockpb.ElectionClient

	t    *testing.T
	ctx  context.Context
	api  *API
	addr string
	conn *grpc.ClientConn
}

// must returns a call's result, and fails the test, by panicking, on its error.
func must[T any](result T, err error) T {
	if err != nil {
		panic(err)
	}
	return result
}

func noPeers(context.Context, string) (net.Conn, error) { return nil, net.ErrClosed }

func serve(t *testing.T, o Options) *served {
	t.Parallel()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	t.Cleanup(cancel)
	dir := must(datadir.Open(datadir.Options{Path: t.TempDir()}))
	peers, clients := must(net.Listen("tcp", "127.0.0.1:0")), must(net.Listen("tcp", "127.0.0.1:0"))
	peerURLs := []string{"http://" + peers.Addr().String()}
	n := must(node.Start(ctx, node.Config{
		Dir: dir, Name: "a", PeerURLs: peerURLs, InitialCluster: map[string][]string{"a": peerURLs}, PeerListeners: []net.Listener{peers},
		Heartbeat: 50 * time.Millisecond, ElectionTimeout: 500 * time.Millisecond, DialPeer: noPeers, CacheBytes: 64 << 20,
		MaxRequestBytes: 1 << 20, SnapshotCount: 10_000, CatchUpEntries: 5_000, Logger: slog.New(slog.DiscardHandler),
	}))
	s := &served{t: t, ctx: ctx, api: must(New(n, o)), addr: clients.Addr().String()}
	server := grpc.NewServer(append(s.api.ServerOptions(), grpc.WaitForHandlers(true))...)
	s.api.Register(server)
	stopped := make(chan error, 1)
	go func() { stopped <- server.Serve(clients) }()
	t.Cleanup(func() {
		server.Stop()
		if err := errors.Join(<-stopped, n.Stop(), dir.Close()); err != nil {
			t.Error(err)
		}
		if streams, watchers := s.api.streams.used.Load(), s.api.watchers.used.Load(); streams != 0 || watchers != 0 {
			t.Errorf("%d streams and %d watchers are still counted", streams, watchers)
		}
	})
	<-n.Ready()
	s.conn = s.dial()
	s.KVClient, s.LeaseClient, s.WatchClient = pb.NewKVClient(s.conn), pb.NewLeaseClient(s.conn), pb.NewWatchClient(s.conn)
	s.LockClient, s.ElectionClient = lockpb.NewLockClient(s.conn), lockpb.NewElectionClient(s.conn)
	return s
}

// dial connects with a small fixed window, so that not reading stalls a stream.
func (s *served) dial() *grpc.ClientConn {
	conn := must(grpc.NewClient(s.addr, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithStaticStreamWindowSize(64<<10)))
	s.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func (s *served) await(what string, done func() bool) {
	s.t.Helper()
	for !done() {
		if s.ctx.Err() != nil {
			s.t.Fatalf("gave up waiting until %s", what)
		}
		time.Sleep(2 * time.Millisecond)
	}
}

func (s *served) wantError(got, want error) {
	s.t.Helper()
	if !errors.Is(got, want) {
		s.t.Fatalf("got %v, want %v", got, want)
	}
}

// fill writes keys k000, k001 and so on, one revision each from 2.
func (s *served) fill(keys, valueBytes int) {
	for i := range keys {
		must(s.Put(s.ctx, &pb.PutRequest{Key: fmt.Appendf(nil, "k%03d", i), Value: make([]byte, valueBytes)}))
	}
}

func (s *served) lease() int64 { return must(s.LeaseGrant(s.ctx, &pb.LeaseGrantRequest{TTL: 600})).ID }

func allKeys() *pb.RangeRequest { return &pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}} }

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }
