package serving_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func TestOversizedRequestsAreRefusedByName(t *testing.T) {
	t.Parallel()
	m := startOne(t, "--max-request-bytes=4096", "--max-txn-ops=2")
	w := webOf(t, m.ClientURL)
	putOf := func(size int) string { return fmt.Sprintf(`{"key":"aw==","value":%q}`, b64(strings.Repeat("v", size))) }
	w.post("/v3/kv/put", putOf(4000)).want(t, 200, "")
	w.post("/v3/kv/put", putOf(5000)).want(t, 400, "request is too large")
	w.post("/v3/kv/put", putOf(800<<10)).want(t, 429, "JSON request is larger than")
	w.post("/v3/watch", putOf(800<<10)).want(t, 429, "JSON request is larger than")
	socket := dialSocket(t, w, "/v3/watch", nil)
	socket.send(putOf(800 << 10))
	socket.want("JSON request is larger than")

	const read = `{"request_range":{"key":"aw=="}}`
	w.post("/v3/kv/txn", `{"success":[`+read+`,`+read+`,`+read+`]}`).want(t, 400, "too many operations")
	for _, depth := range []int{100, 20_000} {
		nested := strings.Repeat(`{"success":[{"request_txn":`, depth) + "{}" + strings.Repeat("}]}", depth)
		w.post("/v3/kv/txn", nested).want(t, 400, "")
	}

	padding := strings.Repeat("x", 80<<10)
	w.get("/health", "X-Padding", padding).want(t, 431, "")
	ctx := metadata.AppendToOutgoingContext(testbed.Context(t), "padding", padding)
	if _, err := pb.NewKVClient(m.Conn()).Range(ctx, &pb.RangeRequest{Key: []byte("k")}); err == nil {
		t.Error("a call with 80 KiB of metadata was served")
	}
	put(t, m.Client(), "k", "still serving")
}

func TestStreamLimitIsPerConnectionAndSparesTheGateway(t *testing.T) {
	t.Parallel()
	m := startOne(t, "--max-concurrent-streams=2")
	w, conn := webOf(t, m.ClientURL), m.Conn()
	for range 2 {
		must(pb.NewWatchClient(conn).Watch(testbed.Context(t)))
	}
	ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	if _, err := pb.NewKVClient(conn).Range(ctx, &pb.RangeRequest{Key: []byte("k")}); status.Code(err) != codes.DeadlineExceeded {
		t.Errorf("a third call on the connection: %v", err)
	}
	for range 5 {
		socket := dialSocket(t, w, "/v3/watch", nil)
		socket.send(watchKey)
		socket.want(`"created":true`)
	}
}

func TestConnectionFloodSparesOpenClientsAndProbes(t *testing.T) {
	t.Parallel()
	metricsURL := testbed.URL(t)
	c := testbed.New(t, testbed.Options{Flags: []string{"--listen-metrics-urls=" + metricsURL}})
	m := c.Members[0]
	const files = 256 // which leaves room for half as many clients
	limited := append([]string{"-c", fmt.Sprintf(`ulimit -n %d && exec "$@"`, files), "sh", m.Program}, m.Args()...)
	m.Process = testbed.Launch(t, testbed.Command("/bin/sh", limited...))
	m.WaitReady()
	client, w := m.Client(), webOf(t, m.ClientURL)
	put(t, client, "k", "before")

	var flood []net.Conn
	for refused := false; !refused; {
		if len(flood) > files/2 {
			t.Fatalf("%d connections were served", len(flood))
		}
		conn := dialRaw(t, m.ClientURL)
		flood = append(flood, conn)
		must(io.WriteString(conn, "GET /livez HTTP/1.1\r\nHost: x\r\n\r\n"))
		reply := make([]byte, 1024)
		refused = strings.Contains(string(reply[:must(conn.Read(reply))]), "too many connections")
	}
	for range files {
		flood = append(flood, dialRaw(t, m.ClientURL))
	}
	put(t, client, "k", "during")
	webOf(t, metricsURL).get("/readyz").want(t, 200, "ok")

	for _, conn := range flood {
		_ = conn.Close()
	}
	testbed.Eventually(t, "room for a new client", func() error {
		response, err := w.client.Get(m.ClientURL + "/health")
		if err != nil {
			return err
		}
		defer response.Body.Close()
		return answer{code: response.StatusCode}.is(200, "")
	})
}

func TestConnectionsThatNeverFinishARequestAreClosed(t *testing.T) {
	t.Parallel()
	m := startOne(t)
	stalled := map[string]net.Conn{"the peer port, silent": dialRaw(t, m.PeerURL)}
	for _, opening := range []string{"", "PRI * HTTP", "GET /health HTTP/1.1\r\nHost:"} {
		stalled[opening] = dialRaw(t, m.ClientURL)
		must(io.WriteString(stalled[opening], opening))
	}
	for opening, conn := range stalled {
		if _, err := io.Copy(io.Discard, conn); os.IsTimeout(err) {
			t.Errorf("%q: still open", opening)
		}
	}
}

func TestSmallRequestsThatAskTooMuchAreRefusedAndChangeNothing(t *testing.T) {
	t.Parallel()
	client, ctx := startOne(t).Client(), testbed.Context(t)
	for i := range 9 {
		put(t, client, fmt.Sprint("large/", i), strings.Repeat("v", 1<<20))
	}
	before := must(client.Get(ctx, "small")).Header.Revision
	refused := func(text string, err error) {
		t.Helper()
		if err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("got %v, want %q", err, text)
		}
	}

	const longestTTL = 9_000_000_000
	must(client.Grant(ctx, longestTTL))
	_, err := client.Grant(ctx, longestTTL+1)
	refused("too large lease TTL", err)

	must(client.UserAdd(ctx, "fits", strings.Repeat("p", 72)))
	_, err = client.UserAdd(ctx, "long", strings.Repeat("p", 73))
	refused("72 bytes", err)

	reads := slices.Repeat([]clientv3.Op{clientv3.OpGet("large/", clientv3.WithPrefix())}, 127)
	_, err = client.Txn(ctx).Then(append(reads, clientv3.OpPut("small", ""))...).Commit()
	refused("too much data at once", err)

	revision := must(client.Get(ctx, "small")).Header.Revision
	leases, users := must(client.Leases(ctx)).Leases, must(client.UserList(ctx)).Users
	if revision != before || len(leases) != 1 || len(users) != 1 {
		t.Errorf("the revision went from %d to %d, with leases %v and users %v", before, revision, leases, users)
	}
}
