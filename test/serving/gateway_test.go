package serving_test

import (
	"bufio"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

const watchKey = `{"create_request":{"key":"aw=="}}` // the key "k"

// enableAuth makes root, with the password "secret", and returns its token.
func enableAuth(t *testing.T, w web) string {
	t.Helper()
	w.post("/v3/auth/user/add", `{"name":"root","password":"secret"}`).want(t, 200, "header")
	w.post("/v3/auth/role/add", `{"name":"root"}`).want(t, 200, "header")
	w.post("/v3/auth/user/grant", `{"user":"root","role":"root"}`).want(t, 200, "header")
	w.post("/v3/auth/enable", "").want(t, 200, "header")
	return w.post("/v3/auth/authenticate", `{"name":"root","password":"secret"}`).want(t, 200, "token").field("token")
}

func wantLine(t *testing.T, lines *bufio.Reader, text string) {
	t.Helper()
	if line, err := lines.ReadString('\n'); err != nil || !strings.Contains(line, text) {
		t.Fatalf("got line %.300q, %v; want %q", line, err, text)
	}
}

func TestUserMadeThroughTheGatewayWorksEverywhere(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Flags: []string{"--bcrypt-cost=4"}})
	w := webOf(t, c.Members[0].ClientURL)
	token := enableAuth(t, w)

	const request = `{"key":"aw==","value":"dg=="}`
	w.post("/v3/kv/put", request).want(t, 400, `"error":"etcdserver: user name is empty"`)
	w.post("/v3/kv/put", request, "Authorization", "wrong").want(t, 401, "invalid auth token")
	w.post("/v3/kv/put", request, "Authorization", token).want(t, 200, `"revision":"2"`)
	w.post("/v3/kv/put", request, "Authorization", "Bearer "+token).want(t, 200, `"revision":"3"`)

	refused := w.open("POST", "/v3/watch", strings.NewReader(watchKey))
	defer refused.Body.Close()
	if refused.StatusCode != http.StatusOK {
		t.Errorf("a refused watch has status %d", refused.StatusCode)
	}
	wantLine(t, bufio.NewReader(refused.Body), `"created":true,"canceled":true`)

	socket := dialSocket(t, w, "/v3/kv/range", &websocket.DialOptions{Subprotocols: []string{"Bearer", token}})
	socket.send(`{"key":"aw=="}`)
	socket.want(`"count":"1"`)

	c.Username, c.Password = "root", "secret"
	put(t, c.Client(), "k", "over gRPC")
}

func TestGatewayNeverBorrowsACertificatesName(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{TLS: true, Flags: []string{"--bcrypt-cost=4"}})
	as := func(name string) web {
		cert := c.CA.Issue(name, func(x *x509.Certificate) { x.Subject.Organization = []string{"test"} })
		return web{t, &http.Client{Transport: &http.Transport{TLSClientConfig: c.CA.ClientTLS(cert)}}, c.Members[0].ClientURL}
	}
	token := enableAuth(t, as(""))
	for _, prefix := range []string{"/v3", "/v3beta", "/v3alpha"} {
		as("root").post(prefix+"/kv/range", `{"key":"aw=="}`).want(t, 400, "CommonName")
	}
	as("").post("/v3/kv/range", `{"key":"aw=="}`).want(t, 400, "user name is empty")
	as("").post("/v3/kv/range", `{"key":"aw=="}`, "Authorization", token).want(t, 200, "header")
}

func TestGatewayReturnsARangeOfAnySize(t *testing.T) {
	t.Parallel()
	m := startOne(t)
	client := m.Client()
	for i := range 100 {
		put(t, client, fmt.Sprintf("big/%d", i), strings.Repeat("v", 64<<10))
	}
	got := webOf(t, m.ClientURL).post("/v3/kv/range", fmt.Sprintf(`{"key":%q,"range_end":%q}`, b64("big/"), b64("big0")))
	got.want(t, 200, `"count":"100"`)
	if values := strings.Count(got.body, `"value"`); values != 100 || !json.Valid([]byte(got.body)) {
		t.Errorf("%d values came back, in %.100s", values, got.body)
	}
	awaitMetric(t, m, "tenure_gateway_range_bytes", func(n float64) bool { return n == 0 })
}

func TestEachStreamedMessageIsOneChunk(t *testing.T) {
	t.Parallel()
	m := startOne(t)
	conn := dialRaw(t, m.ClientURL)
	fmt.Fprintf(conn, "POST /v3alpha/watch HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s", len(watchKey), watchKey)
	in := bufio.NewReader(conn)
	for must(in.ReadString('\n')) != "\r\n" {
		continue // the header
	}
	nextChunk := func(text string) {
		t.Helper()
		size := must(strconv.ParseInt(strings.TrimSpace(must(in.ReadString('\n'))), 16, 64))
		chunk := make([]byte, size+2)
		must(io.ReadFull(in, chunk))
		if !json.Valid(chunk) || !strings.HasSuffix(string(chunk), "}\n\r\n") || !strings.Contains(string(chunk), text) {
			t.Fatalf("chunk of %d bytes is not one document with %.40q: %.200q", size, text, chunk)
		}
	}
	nextChunk(`"created":true`)
	client := m.Client()
	for _, size := range []int{1, 3000, 200_000} {
		value := strings.Repeat("v", size)
		put(t, client, "k", value)
		nextChunk(b64(value))
	}
}

func TestStreamAnswersWhileItsBodyIsStillOpen(t *testing.T) {
	t.Parallel()
	w := webOf(t, startOne(t).ClientURL)
	w.post("/v3/lease/grant", `{"ID":7,"TTL":600}`).want(t, 200, `"ID":"7"`)
	body, requests := io.Pipe()
	defer requests.Close()
	response := w.open("POST", "/v3/lease/keepalive", struct {
		io.Reader
		io.Closer
	}{io.MultiReader(strings.NewReader(`{"ID":7}`), body), body})
	defer response.Body.Close()
	lines := bufio.NewReader(response.Body)
	wantLine(t, lines, `"TTL":"600"`)
	fmt.Fprint(requests, `{"ID":"8"}`)
	wantLine(t, lines, `"ID":"8"}}`)
	fmt.Fprint(requests, `nonsense`)
	wantLine(t, lines, `"grpc_code":3,"http_code":400`)
}

func TestAbandonedLockRequestLeavesTheQueue(t *testing.T) {
	t.Parallel()
	m := startOne(t)
	w, client := webOf(t, m.ClientURL), m.Client()
	awaitQueue := func(length int64) {
		testbed.Eventually(t, "the lock's queue", func() error {
			if n := must(client.Get(t.Context(), "l/", clientv3.WithPrefix())).Count; n != length {
				return fmt.Errorf("it holds %d, want %d", n, length)
			}
			return nil
		})
	}
	w.post("/v3/lease/grant", `{"ID":1,"TTL":600}`).want(t, 200, "")
	w.post("/v3/lease/grant", `{"ID":2,"TTL":600}`).want(t, 200, "")
	w.post("/v3/lock/lock", `{"name":"bA==","lease":1}`).want(t, 200, `"key"`)
	const request = `{"name":"bA==","lease":2}`
	conn := dialRaw(t, m.ClientURL)
	fmt.Fprintf(conn, "POST /v3/lock/lock HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s", len(request), request)
	awaitQueue(2)
	_ = conn.Close()
	awaitQueue(1)
}

func TestWebSocketCarriesAWatchAndEndsItOnClose(t *testing.T) {
	t.Parallel()
	m := startOne(t)
	socket := dialSocket(t, webOf(t, m.ClientURL), "/v3/watch", nil)
	socket.send(watchKey)
	socket.want(`"created":true`)
	put(t, m.Client(), "k", "v")
	socket.want(`"value":"dg=="`)
	socket.send(`{"progress_request":{}}`)
	socket.want(`"watch_id":"-1"`)
	_ = socket.conn.CloseNow()
	awaitMetric(t, m, "etcd_debugging_mvcc_watcher_total", func(n float64) bool { return n == 0 })
}

func TestBrowserRules(t *testing.T) {
	t.Parallel()
	const allowed, other = "http://app.test", "http://other.test"
	w := webOf(t, startOne(t, "--cors="+allowed, "--host-whitelist=127.0.0.1,db.test").ClientURL)
	for origin, want := range map[string]string{allowed: allowed, other: ""} {
		preflight := w.do("OPTIONS", "/v3/kv/put", "", "Origin", origin).want(t, 200, "")
		if got := preflight.header.Get("Access-Control-Allow-Origin"); got != want {
			t.Errorf("origin %s is answered with %q", origin, got)
		}
	}
	// A page may send plain text anywhere without asking first.
	const key, plain = `{"key":"aw=="}`, "text/plain"
	w.post("/v3/kv/put", key, "Origin", allowed).want(t, 200, "")
	for _, origin := range []string{other, "null"} {
		w.post("/v3/kv/deleterange", key, "Origin", origin, "Content-Type", plain).want(t, 403, "--cors")
	}
	w.post("/v3/kv/range", key).want(t, 200, `"count":"1"`)
	w.get("/health", "Origin", other).want(t, 200, "")
	w.get("/v3/watch", "Origin", other, "Upgrade", "websocket").want(t, 403, "--cors")
	dialSocket(t, w, "/v3/watch", &websocket.DialOptions{HTTPHeader: http.Header{"Origin": {allowed}}})

	w.post("/v3/maintenance/status", "", "Host", "db.test:2379").want(t, 200, "version")
	w.post("/v3/maintenance/status", "", "Host", "rebound.test").want(t, 421, "--host-whitelist")
}

func dialRaw(t *testing.T, address string) net.Conn {
	t.Helper()
	conn, err := net.Dial("tcp", hostOf(address))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(testbed.Patience))
	return conn
}

type socket struct {
	t    *testing.T
	conn *websocket.Conn
}

func dialSocket(t *testing.T, w web, path string, options *websocket.DialOptions) socket {
	t.Helper()
	conn, _, err := websocket.Dial(testbed.Context(t), w.base+path, options)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.CloseNow() })
	return socket{t, conn}
}

func (s socket) send(message string) {
	s.t.Helper()
	if err := s.conn.Write(testbed.Context(s.t), websocket.MessageText, []byte(message)); err != nil {
		s.t.Fatal(err)
	}
}

func (s socket) want(text string) {
	s.t.Helper()
	_, message, err := s.conn.Read(testbed.Context(s.t))
	if err != nil || !json.Valid(message) || !strings.Contains(string(message), text) {
		s.t.Fatalf("got message %q, %v; want %q", message, err, text)
	}
}
