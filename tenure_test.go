package tenure_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.uber.org/goleak"

	"github.com/tenure-db/tenure"
	"github.com/tenure-db/tenure/internal/testing/testbed"
	"github.com/tenure-db/tenure/tenuretest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func start(t *testing.T, dir string, flags ...string) *tenure.Member {
	t.Helper()
	logger := slog.New(slog.NewTextHandler(t.Output(), nil))
	m, err := tenure.Start(testbed.Context(t), tenure.Config{DataDir: dir, Flags: flags, Logger: logger})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = m.Close() })
	return m
}

func stop(t *testing.T, m *tenure.Member) {
	t.Helper()
	if err := m.Close(); err != nil {
		t.Fatal(err)
	}
}

func put(t *testing.T, client *clientv3.Client, key string) {
	t.Helper()
	if _, err := client.Put(testbed.Context(t), key, "value"); err != nil {
		t.Fatal(err)
	}
}

func wantKey(t *testing.T, client *clientv3.Client, key string) {
	t.Helper()
	got, err := client.Get(testbed.Context(t), key)
	if err != nil || got.Count != 1 {
		t.Fatalf("get %s: %v, %v", key, got, err)
	}
}

func wantFree(t *testing.T, address string) {
	t.Helper()
	listener, err := net.Listen("tcp", strings.TrimPrefix(address, "http://"))
	if err != nil {
		t.Fatal(err)
	}
	_ = listener.Close()
}

func TestCloseFreesTheDirectoryAndThePortsAndKeepsTheData(t *testing.T) {
	dir := t.TempDir()
	address := testbed.URL(t)
	first := start(t, dir, "--listen-client-urls="+address)
	put(t, first.Client(), "kept")
	if _, err := tenure.Start(t.Context(), tenure.Config{DataDir: dir}); err == nil {
		t.Fatal("a second member opened the directory of one that runs")
	}
	stop(t, first)
	stop(t, first)
	if _, err := first.Client().Put(testbed.Context(t), "late", ""); !clientv3.IsConnCanceled(err) {
		t.Errorf("the client of a closed member got %v", err)
	}
	wantFree(t, address)
	wantKey(t, start(t, dir).Client(), "kept")
}

func TestCommandServesTheDirectoryOfAnEmbeddedMember(t *testing.T) {
	c := testbed.New(t, testbed.Options{})
	m := start(t, c.Members[0].DataDir)
	put(t, m.Client(), "kept")
	stop(t, m)
	c.Start()
	wantKey(t, c.Client(), "kept")
}

func TestMemberOutlivesTheContextOfItsStart(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	m, err := tenure.Start(ctx, tenure.Config{DataDir: t.TempDir()})
	cancel()
	if err != nil {
		t.Fatal(err)
	}
	put(t, m.Client(), "key")
	stop(t, m)
}

// TestMain finds whatever this leaves running.
func TestCloseEndsWhatClientsHaveOpen(t *testing.T) {
	m := start(t, t.TempDir())
	ctx := testbed.Context(t)
	client := m.Client()
	events := client.Watch(ctx, "lock/", clientv3.WithPrefix(), clientv3.WithCreatedNotify())
	<-events
	session, err := concurrency.NewSession(client)
	if err != nil {
		t.Fatal(err)
	}
	if err := concurrency.NewMutex(session, "lock").Lock(ctx); err != nil {
		t.Fatal(err)
	}
	if got := <-events; len(got.Events) != 1 {
		t.Fatalf("the watch got %+v", got)
	}
	// Maintenance calls dial a connection of their own.
	if _, err := client.Status(ctx, client.Endpoints()[0]); err != nil {
		t.Fatal(err)
	}

	stop(t, m)
	<-session.Done()
	for got := range events {
		if len(got.Events) > 0 {
			t.Errorf("a closed member sent %+v", got)
		}
	}
	if ctx.Err() != nil {
		t.Error("the watch outlived its member")
	}
}

func TestSettingsComeFromFlagsOrTheirFileAndNeverFromVariables(t *testing.T) {
	t.Setenv("ETCD_MAX_TXN_OPS", "1")
	t.Setenv("ETCD_CONFIG_FILE", "/no/such/file")
	file := testbed.WriteFile(t, "member.yaml", []byte("max-txn-ops: 2\n"))
	for flag, most := range map[string]int{"--name=plain": 128, "--max-txn-ops=3": 3, "--config-file=" + file: 2} {
		client := start(t, t.TempDir(), flag).Client()
		var ops []clientv3.Op
		for range most + 1 {
			ops = append(ops, clientv3.OpGet("key"))
		}
		if _, err := client.Txn(t.Context()).Then(ops[:most]...).Commit(); err != nil {
			t.Errorf("%s: %d operations: %v", flag, most, err)
		}
		if _, err := client.Txn(t.Context()).Then(ops...).Commit(); !errors.Is(err, rpctypes.ErrTooManyOps) {
			t.Errorf("%s: %d operations: %v", flag, most+1, err)
		}
	}
}

func TestLogFlagsApplyWithoutALogger(t *testing.T) {
	file := filepath.Join(t.TempDir(), "log")
	m, err := tenure.Start(t.Context(), tenure.Config{DataDir: t.TempDir(), Flags: []string{"--log-level=info", "--log-outputs=" + file}})
	if err != nil {
		t.Fatal(err)
	}
	stop(t, m)
	if log, err := os.ReadFile(file); !strings.Contains(string(log), `"msg":"stopped"`) {
		t.Errorf("the log holds %q, %v", log, err)
	}
}

func TestMistakesAreNamedAndLeaveNoDirectory(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "data")
	const two = "--initial-cluster=default=http://127.0.0.1:1,b=http://127.0.0.1:2"
	for want, cfg := range map[string]tenure.Config{
		"no data directory":        {},
		"did you mean --name?":     {DataDir: dir, Flags: []string{"--nam=a"}},
		"make them agree":          {DataDir: dir, Flags: []string{"--data-dir=" + dir + "2"}},
		"needs --listen-peer-urls": {DataDir: dir, Flags: []string{two}},
		"import net/http/pprof":    {DataDir: dir, Flags: []string{"--enable-pprof"}},
	} {
		if _, err := tenure.Start(t.Context(), cfg); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want %q", cfg, err, want)
		}
	}
	if _, err := os.Stat(dir); err == nil {
		t.Error("a start that was refused made the directory")
	}
}

func TestStartWithoutAQuorumEndsWithItsContext(t *testing.T) {
	dir := t.TempDir()
	peer := testbed.URL(t)
	cfg := tenure.Config{DataDir: dir, Logger: slog.New(slog.DiscardHandler), Flags: []string{
		"--listen-peer-urls=" + peer,
		fmt.Sprintf("--initial-cluster=default=%s,absent=%s", peer, testbed.URL(t)),
	}}
	// The second start finds the directory and the port free again.
	for range 2 {
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		_, err := tenure.Start(ctx, cfg)
		cancel()
		if !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("got %v", err)
		}
	}
}

func TestMemberJoinsAClusterAndStopsWhenItIsRemoved(t *testing.T) {
	ctx := testbed.Context(t)
	admin := tenuretest.Start(t, 1).Client()
	put(t, admin, "before")
	peer := testbed.URL(t)
	founders, err := admin.MemberList(ctx)
	if err != nil {
		t.Fatal(err)
	}
	added, err := admin.MemberAdd(ctx, []string{peer})
	if err != nil {
		t.Fatal(err)
	}
	m := start(t, t.TempDir(), "--name=guest", "--listen-peer-urls="+peer, "--initial-cluster-state=existing",
		fmt.Sprintf("--initial-cluster=m0=%s,guest=%s", founders.Members[0].PeerURLs[0], peer))
	wantKey(t, m.Client(), "before")
	put(t, m.Client(), "after")
	wantKey(t, admin, "after")

	if _, err := admin.MemberRemove(ctx, added.Member.ID); err != nil {
		t.Fatal(err)
	}
	select {
	case <-m.Done():
	case <-ctx.Done():
		t.Fatal("the removed member still runs")
	}
	if _, err := m.Client().Put(ctx, "late", ""); !clientv3.IsConnCanceled(err) {
		t.Errorf("its client got %v", err)
	}
	if err := m.Close(); !errors.Is(err, tenure.ErrRemoved) {
		t.Errorf("Close returned %v", err)
	}
}

func TestProfilesStayOffTheDefaultMux(t *testing.T) {
	request := &http.Request{Method: http.MethodGet, URL: &url.URL{Path: "/debug/pprof/"}}
	if _, pattern := http.DefaultServeMux.Handler(request); pattern != "" {
		t.Errorf("importing the package registered %q", pattern)
	}
}
