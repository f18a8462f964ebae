package api

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	"github.com/tenure-db/tenure/internal/api/lockpb"
	"github.com/tenure-db/tenure/internal/node"
	"github.com/tenure-db/tenure/internal/share"
	"github.com/tenure-db/tenure/internal/storage/datadir"
)

// served is one real member behind a gRPC server, with a client of it.
type served struct {
	pb.KVClient
	pb.LeaseClient
	pb.WatchClient
	lockpb.LockClient
	lockpb.ElectionClient

	t    testing.TB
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
	return start(t, o)
}

func start(t testing.TB, o Options) *served {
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
	go func() { stopped <- server.Serve(share.Listener(clients)) }()
	t.Cleanup(func() {
		server.Stop()
		if err := errors.Join(<-stopped, n.Stop(), dir.Close()); err != nil {
			t.Error(err)
		}
		if b := s.api.budgets; b.streams.Used() != 0 || b.watchers.Used() != 0 {
			t.Errorf("%d streams and %d watchers are still counted", b.streams.Used(), b.watchers.Used())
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

// held returns the bytes that are charged to clients.
func (s *served) held() int64 {
	b := s.api.budgets
	return b.calls.Used() + b.reads.Used() + b.events.Used()
}

// enableAuth adds the users root and reader, who may read the keys of fill.
func (s *served) enableAuth() pb.AuthClient {
	users := pb.NewAuthClient(s.conn)
	for _, name := range []string{"root", "reader"} {
		must(users.UserAdd(s.ctx, &pb.AuthUserAddRequest{Name: name, Password: "secret"}))
		must(users.RoleAdd(s.ctx, &pb.AuthRoleAddRequest{Name: name}))
		must(users.UserGrantRole(s.ctx, &pb.AuthUserGrantRoleRequest{User: name, Role: name}))
	}
	must(users.RoleGrantPermission(s.ctx, &pb.AuthRoleGrantPermissionRequest{Name: "reader", Perm: &authpb.Permission{Key: []byte("k"), RangeEnd: []byte("l")}}))
	must(users.AuthEnable(s.ctx, &pb.AuthEnableRequest{}))
	return users
}

// as returns a context with a new token for a user.
func (s *served) as(name string) context.Context {
	login := must(pb.NewAuthClient(s.conn).Authenticate(s.ctx, &pb.AuthenticateRequest{Name: name, Password: "secret"}))
	return metadata.AppendToOutgoingContext(s.ctx, "token", login.Token)
}

func allKeys() *pb.RangeRequest { return &pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}} }

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }
