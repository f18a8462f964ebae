package server

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"runtime/debug"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"
	"github.com/coder/websocket"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/goleak"

	"github.com/tenure-db/tenure/internal/server/config"
	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func start(t *testing.T, flags ...string) (*Server, error) {
	t.Helper()
	cfg, err := config.LoadEmbedded(t.TempDir(), flags)
	must(t, err)
	return Start(testbed.Context(t), cfg, Options{Logger: slog.New(slog.NewTextHandler(t.Output(), nil))})
}

// None of these clients lets go, and the check runs while they are still open.
func TestCloseLeavesNoGoroutineWhateverClientsHold(t *testing.T) {
	address := testbed.Addr(t)
	ctx := testbed.Context(t)
	client := testbed.Connect(t, testbed.ClientConfig(address))
	s, err := start(t, "--listen-client-urls=http://"+address, "--listen-metrics-urls="+testbed.URL(t),
		"--enable-distributed-tracing", "--distributed-tracing-sampling-rate=1000000", "--distributed-tracing-address="+testbed.Addr(t))
	must(t, err)
	must(t, s.AwaitReady(ctx))

	_, err = pb.NewWatchClient(client.ActiveConnection()).Watch(ctx)
	must(t, err)
	socket, _, err := websocket.Dial(ctx, "ws://"+address+"/v3/watch", nil)
	must(t, err)
	defer func() { _ = socket.CloseNow() }()
	stream, err := http.Post("http://"+address+"/v3/watch", "", strings.NewReader(`{"create_request":{"key":"aw=="}}`))
	must(t, err)
	defer stream.Body.Close()
	for _, opening := range []string{"", "GET /health HTTP/1.1\r\nHost:", "POST /v3/kv/put HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{"} {
		conn, err := net.Dial("tcp", address)
		must(t, err)
		defer conn.Close()
		_, err = io.WriteString(conn, opening)
		must(t, err)
	}
	inProcess, err := s.Dial(ctx)
	must(t, err)
	defer inProcess.Close()

	must(t, s.Close())
	must(t, client.Close()) // Its goroutines would go on redialling.
	goleak.VerifyNone(t, goleak.IgnoreAnyFunction("net/http.(*persistConn).readLoop"), goleak.IgnoreAnyFunction("net/http.(*persistConn).writeLoop"))
}

func TestCloseDoesNotWaitForACallThatWaitsForAFullDisk(t *testing.T) {
	var full, refused atomic.Bool
	disk := errorfs.Wrap(vfs.Default, errorfs.InjectorFunc(func(op errorfs.Op) error {
		if full.Load() && op.Kind == errorfs.OpFileWrite && strings.HasSuffix(op.Path, ".sst") {
			refused.Store(true)
			return syscall.ENOSPC
		}
		return nil
	}))
	address := testbed.Addr(t)
	ctx := testbed.Context(t)
	cfg, err := config.LoadEmbedded(t.TempDir(), []string{"--listen-client-urls=http://" + address})
	must(t, err)
	s, err := Start(ctx, cfg, Options{Logger: slog.New(slog.NewTextHandler(t.Output(), nil)), FS: disk})
	must(t, err)
	must(t, s.AwaitReady(ctx))
	client := testbed.Connect(t, testbed.ClientConfig(address))
	_, err = client.Put(ctx, "k", "v")
	must(t, err)

	full.Store(true)
	go func() { _, _ = client.Defragment(t.Context(), address) }()
	testbed.Eventually(t, "the defragmenting to meet the full disk", func() error {
		if !refused.Load() {
			return errors.New("it has written nothing")
		}
		return nil
	})
	roomReturns := time.AfterFunc(20*time.Second, func() { full.Store(false) })
	must(t, s.Close())
	if !roomReturns.Stop() {
		t.Error("it stopped only once there was room")
	}
}

func TestMemberThatWasNeverReadyStopsCleanly(t *testing.T) {
	peer := testbed.URL(t)
	s, err := start(t, "--listen-peer-urls="+peer, "--initial-cluster=default="+peer+",absent="+testbed.URL(t))
	must(t, err)
	dialled := make(chan error)
	go func() {
		_, err := s.Dial(context.Background())
		dialled <- err
	}()
	must(t, s.Close())
	if err := s.AwaitReady(t.Context()); !errors.Is(err, errStarting) {
		t.Errorf("AwaitReady returned %v", err)
	}
	if <-dialled == nil {
		t.Error("it took a connection")
	}
}

func TestFailedStartFreesWhatItTook(t *testing.T) {
	address := testbed.Addr(t)
	// The member learns that it is not listed only after it has bound its sockets.
	_, err := start(t, "--listen-peer-urls=http://"+address, "--initial-cluster=other=http://"+address)
	if err == nil || !strings.Contains(err.Error(), "check --name") {
		t.Fatalf("got %v", err)
	}
	listener, err := net.Listen("tcp", address)
	must(t, err)
	must(t, listener.Close())
}

func TestCachesFitTheRuntimesMemoryLimitUnlessTheirSizeIsGiven(t *testing.T) {
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(-1))
	const mib, none = 1 << 20, 1<<63 - 1
	for _, c := range []struct{ limit, given, want int64 }{
		{none, 0, 256 * mib},
		{4096 * mib, 0, 256 * mib},
		{512 * mib, 0, 128 * mib},
		{512 * mib, 300 * mib, 300 * mib},
		{1 * mib, 0, 1 * mib},
	} {
		debug.SetMemoryLimit(c.limit)
		if got := cacheBytes(c.given, memoryLimit()); got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}
