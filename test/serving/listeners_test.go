package serving_test

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// socketDir is short, where t.TempDir can exceed the length of a socket's path.
func socketDir(t *testing.T) string {
	dir := must(os.MkdirTemp("", "s"))
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

func TestClusterRunsOnUnixSocketsAndSurvivesAKill(t *testing.T) {
	t.Parallel()
	dir := socketDir(t)
	c := testbed.New(t, testbed.Options{Size: 2})
	for _, m := range c.Members {
		m.PeerURL = "unix://" + filepath.Join(dir, m.Name+".peer")
		m.Flags = []string{"--listen-peer-urls=" + m.PeerURL, "--listen-client-urls=" + m.ClientURL + ",unix://" + filepath.Join(dir, m.Name)}
	}
	c.Start()
	m := c.Members[0]
	m.Restart()
	put(t, testbed.Connect(t, testbed.ClientConfig("unix://"+filepath.Join(dir, m.Name))), "k", "v")
}

func TestSeparatePortsServeOnlyTheirOwnTraffic(t *testing.T) {
	t.Parallel()
	httpURL, metricsURL := testbed.URL(t), testbed.URL(t)
	m := startOne(t, "--listen-client-http-urls="+httpURL, "--listen-metrics-urls="+metricsURL, "--enable-pprof")
	put(t, m.Client(), "k", "v")
	webOf(t, m.ClientURL).get("/health").want(t, 400, "only gRPC")

	json, metrics := webOf(t, httpURL), webOf(t, metricsURL)
	json.post("/v3/kv/range", `{"key":"aw=="}`).want(t, 200, `"value"`)
	json.get("/debug/pprof/heap?debug=1").want(t, 200, "heap profile")
	for _, path := range []string{"/metrics", "/health", "/livez", "/readyz"} {
		metrics.get(path).want(t, 200, "")
	}
	metrics.post("/v3/kv/range", `{"key":"aw=="}`).want(t, 404, "")
	metrics.get("/debug/pprof/heap").want(t, 404, "")
	for _, address := range []string{httpURL, metricsURL} {
		conn := must(grpc.NewClient(hostOf(address), grpc.WithTransportCredentials(insecure.NewCredentials())))
		if _, err := pb.NewKVClient(conn).Range(testbed.Context(t), &pb.RangeRequest{Key: []byte("k")}); err == nil {
			t.Errorf("%s serves gRPC", address)
		}
		_ = conn.Close()
	}
}

func TestGatewayAndProfilesCanBeOff(t *testing.T) {
	t.Parallel()
	w := webOf(t, startOne(t, "--enable-grpc-gateway=false").ClientURL)
	w.post("/v3/kv/range", `{"key":"aw=="}`).want(t, 404, "")
	w.get("/debug/pprof/heap").want(t, 404, "")
}

func TestPortInUseIsNamed(t *testing.T) {
	t.Parallel()
	m := testbed.New(t, testbed.Options{}).Members[0]
	taken := must(net.Listen("tcp", hostOf(m.ClientURL)))
	defer taken.Close()
	m.Launch()
	if output, err := m.Output(); err == nil || !strings.Contains(output, "--listen-client-urls") || !strings.Contains(output, "in use") {
		t.Errorf("exit %v:\n%s", err, output)
	}
}

// underSystemd makes m's next run report to a socket, as it would to systemd.
func underSystemd(t *testing.T, m *testbed.Member) (hear func(wait time.Duration) string) {
	path := filepath.Join(socketDir(t), "notify")
	systemd := must(net.ListenPacket("unixgram", path))
	t.Cleanup(func() { _ = systemd.Close() })
	m.Env = []string{"NOTIFY_SOCKET=" + path}
	return func(wait time.Duration) string {
		_ = systemd.SetReadDeadline(time.Now().Add(wait))
		message := make([]byte, 64)
		n, _, _ := systemd.ReadFrom(message)
		return string(message[:max(n, 0)])
	}
}

// systemd restarts a service that exits before it was ready, whatever its status.
func TestSystemdHearsOfReadinessFromAMemberRemovedWhileDown(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Size: 3})
	absent := c.Followers()[0]
	id := absent.ID()
	absent.Stop()
	must(c.Leader().Client().MemberRemove(testbed.Context(t), id))
	hear := underSystemd(t, absent)
	absent.Launch()
	status := absent.Wait()
	if got := hear(time.Second); status != 0 || got != "READY=1" {
		t.Errorf("it exited with %d, and systemd heard %q", status, got)
	}
}

func TestSystemdHearsOfReadinessOnlyWithAQuorum(t *testing.T) {
	t.Parallel()
	c := testbed.New(t, testbed.Options{Size: 2})
	m := c.Members[0]
	hear := underSystemd(t, m)
	m.Launch()
	m.WaitLog(`"listener":"client"`)
	w := webOf(t, m.ClientURL)
	w.get("/livez").want(t, 200, "ok")
	w.get("/readyz").want(t, 503, "not yet joined")
	if got := hear(100 * time.Millisecond); got != "" {
		t.Fatalf("without a quorum, systemd heard %q", got)
	}

	c.Members[1].Launch()
	if got := hear(testbed.Patience); got != "READY=1" {
		t.Fatalf("systemd heard %q", got)
	}
	w.get("/readyz").want(t, 200, "ok")
	m.WaitLog("ready to serve client requests")
	m.Stop()
	if got := hear(testbed.Patience); got != "STOPPING=1" {
		t.Errorf("systemd heard %q", got)
	}
}

// None of these clients ever lets go, so the exit cannot be waiting for them.
func TestSIGTERMExitsWithStreamsOpen(t *testing.T) {
	t.Parallel()
	m := startOne(t)
	w := webOf(t, m.ClientURL)

	stalled := must(pb.NewWatchClient(m.Conn(grpc.WithStaticStreamWindowSize(64 << 10))).Watch(testbed.Context(t)))
	if err := stalled.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{
		CreateRequest: &pb.WatchCreateRequest{Key: []byte("big"), StartRevision: 1},
	}}); err != nil {
		t.Fatal(err)
	}
	client := m.Client()
	for range 3 {
		put(t, client, "big", strings.Repeat("v", 1<<20))
	}
	watch := w.open("POST", "/v3/watch", strings.NewReader(watchKey))
	defer watch.Body.Close()
	lines := bufio.NewReader(watch.Body)
	wantLine(t, lines, `"created":true`)
	socket := dialSocket(t, w, "/v3/watch", nil)
	socket.send(watchKey)
	socket.want(`"created":true`)
	for _, opening := range []string{"", "PRI ", "POST /v3/kv/put HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{"} {
		must(io.WriteString(dialRaw(t, m.ClientURL), opening))
	}

	if code := m.Stop(); code != 0 {
		t.Errorf("exit code %d", code)
	}
	wantLine(t, lines, `"code":14`)
	socket.want(`"code":14`)
}

func TestSIGTERMHandsOverLeadership(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Size: 3})
	// Only a handover lets a stopping leader learn of its successor. On a starved
	// machine one can run out of time, or the lead can have moved already.
	testbed.Eventually(t, "a handover", func() error {
		leader := c.Leader()
		if code := leader.Stop(); code != 0 {
			t.Fatalf("exit code %d", code)
		}
		if _, farewell, _ := strings.Cut(leader.Log(), `"stopping"`); !strings.Contains(farewell, "elected leader") {
			leader.Start()
			return fmt.Errorf("the leader's last words were %s", farewell)
		}
		return nil
	})
}
