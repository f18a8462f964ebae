package serving_test

import (
	"bufio"
	"cmp"
	"crypto/tls"
	"flag"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/net/http2"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// heldBytes returns the heap and the stacks that a collection leaves in the server.
func heldBytes(w web) int {
	w.get("/debug/pprof/heap?gc=1") // Pools take two collections to empty.
	profile := w.get("/debug/pprof/heap?gc=1&debug=1").body
	total := 0
	for _, match := range regexp.MustCompile(`# (?:HeapAlloc|Stack) = (\d+)`).FindAllStringSubmatch(profile, -1) {
		total += must(strconv.Atoi(match[1]))
	}
	return total
}

var memoryLimitMiB = flag.Int("memory-limit", 64, "the memory limit, in MiB, under which connections are held open")

func TestConnectionsStayWithinTheirShareOfTheMemoryLimit(t *testing.T) {
	t.Parallel()
	limit := *memoryLimitMiB << 20
	for name, c := range map[string]struct {
		open    func(port) bool
		eighths int
	}{
		"idle gRPC":          {func(p port) bool { return openH2(p.dial("h2")).sync() }, 1},
		"gRPC, full buffers": {func(p port) bool { return openH2(p.dial("h2")).fillBuffers() }, 3},
		"HTTP/2":             {func(p port) bool { return openH2(p.dial("h2", "http/1.1")).fillBuffers() }, 3},
		"HTTP/1":             {func(p port) bool { return askHTTP1(p.dial("http/1.1"), 60<<10) }, 3},
	} {
		t.Run(name, func(t *testing.T) {
			p := startPort(t, fmt.Sprint(limit))
			w := webOf(t, p.ClientURL)
			before := heldBytes(w)
			most := limit / 8 / (64 << 10)
			served := 0
			for c.open(p) {
				served++
				if served > most {
					t.Fatalf("more than %d connections were served", most)
				}
			}
			grown := heldBytes(w) - before
			t.Logf("%d connections hold %d KiB each", served, grown/max(served, 1)>>10)
			if served < most-8 || grown > limit*c.eighths/8 {
				t.Errorf("%d connections of %d were served, and hold %d MiB", served, most, grown>>20)
			}
		})
	}
}

func TestUnreadAnswersOverHTTP2AreBounded(t *testing.T) {
	t.Parallel()
	metricsURL := testbed.URL(t)
	p := startPort(t, "64MiB", "--listen-metrics-urls="+metricsURL)
	w, monitor := webOf(t, p.ClientURL), webOf(t, metricsURL)
	before := heldBytes(w)
	// With no window, the server can send the headers of an answer but no body.
	c := openH2(p.dial("h2", "http/1.1"), http2.Setting{ID: http2.SettingInitialWindowSize})
	stream := uint32(1)
	flood := func(path string, requests int) (served int) {
		for range requests {
			c.request(stream, "GET", path, "accept-encoding", "gzip")
			stream += 2
			if c.nextStatus(t) == "200" {
				served++
			}
		}
		return served
	}
	if served := flood("/metrics", 40); served != 16 {
		t.Errorf("%d scrapes were served", served)
	}
	if served := flood("/version", 400); served != 128-16 {
		t.Errorf("%d other requests were served", served)
	}
	if grown := heldBytes(w) - before; grown > 24<<20 {
		t.Errorf("they hold %d MiB", grown>>20)
	}
	w.get("/health").want(t, 200, "true")
	monitor.get("/metrics").want(t, 200, `tenure_http_requests_refused_total{kind="scrape",listener="client"} 24`)
}

func TestHeaderLinesAreBoundedAndBodyLinesAreNot(t *testing.T) {
	t.Parallel()
	p := startPort(t, "off")
	for _, protocols := range [][]string{nil, {"http/1.1"}} {
		conn := p.dial(protocols...)
		answers := bufio.NewReader(conn)
		ask := func(headerLines, bodyLines int) int {
			body := strings.Repeat("\n", bodyLines) + `{"key":"aw=="}`
			_, _ = fmt.Fprintf(conn, "POST /v3/kv/range HTTP/1.1\r\nHost: x\r\n%sContent-Length: %d\r\n\r\n%s",
				strings.Repeat("a:\r\n", headerLines), len(body), body)
			response, err := http.ReadResponse(answers, nil)
			if err != nil || response.Body.Close() != nil {
				return 0 // Closing with input unread may cost the answer.
			}
			return response.StatusCode
		}
		for range 3 {
			if code := ask(200, 20_000); code != http.StatusOK {
				t.Fatalf("offering %v, 200 header lines got %d", protocols, code)
			}
		}
		if code := ask(5000, 0); code == http.StatusOK {
			t.Errorf("offering %v, 5,000 header lines were served", protocols)
		}
	}
}

func TestMetricsAndPeerURLsHaveLimitsOfTheirOwn(t *testing.T) {
	t.Parallel()
	metricsURL := testbed.URL(t)
	m := startOne(t, "--listen-metrics-urls="+metricsURL)
	began := time.Now()
	for address, limit := range map[string]int{metricsURL: 128, m.PeerURL: 256} {
		for range limit + 100 {
			dialRaw(t, address)
		}
	}
	// Sixteen over each limit stay open, to be told why once they speak.
	awaitMetric(t, m, "tenure_connections_refused_total", func(n float64) bool { return n == 200 })
	if open := m.Metric("tenure_connections_open"); open > 128+256+2*16+4 {
		t.Errorf("%v connections are open", open)
	}
	put(t, m.Client(), "k", "v")
	wantThrottled(t, m, "too many are open", 2, began)
}

func TestPingsAreLimitedAndMustBeAnswered(t *testing.T) {
	t.Parallel()
	p := startPort(t, "off", "--grpc-keepalive-interval=1s", "--grpc-keepalive-timeout=1s")
	deaf := openH2(p.dial())
	eager := openH2(p.dial())
	for range 5 {
		_ = eager.WritePing(false, [8]byte{})
	}
	if reason, _ := eager.awaitEnd(t); reason != "too_many_pings" {
		t.Errorf("a client that pings was told %q", reason)
	}
	if _, pinged := deaf.awaitEnd(t); !pinged {
		t.Error("an idle client was dropped without a ping")
	}
}

var slowLimits = flag.Bool("slow-limits", false, "wait for the time limits of connections that take minutes")

func TestSlowClientsAreClosedInTheirTime(t *testing.T) {
	if !*slowLimits {
		t.Skip("takes five minutes; run with -slow-limits")
	}
	t.Parallel()
	const post = "POST /v3/kv/put HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{"
	noWindow := http2.Setting{ID: http2.SettingInitialWindowSize}
	var waits sync.WaitGroup
	for name, c := range map[string]struct {
		stall func(port)
		limit time.Duration
		gauge string
	}{
		"a TLS handshake": {func(p port) { must(io.WriteString(p.dial(), "\x16\x03\x01\x02\x00")) }, 10 * time.Second, ""},
		"no preface":      {func(p port) { _ = p.dial("h2", "http/1.1").(*tls.Conn).Handshake() }, 10 * time.Second, ""},
		"no settings":     {func(p port) { must(io.WriteString(p.dial(), http2.ClientPreface)) }, 10 * time.Second, ""},
		"a body":          {func(p port) { must(io.WriteString(p.dial(), post)) }, time.Minute, ""},
		"idle HTTP/1":     {func(p port) { askHTTP1(p.dial(), 0) }, 5 * time.Minute, ""},
		"idle HTTP/2":     {func(p port) { openH2(p.dial("h2", "http/1.1")).sync() }, 5 * time.Minute, ""},
		"an HTTP/2 body": {
			func(p port) { openH2(p.dial("h2", "http/1.1")).request(1, "POST", "/v3/kv/put") },
			time.Minute, `tenure_http_requests_open{kind="http2",listener="client"}`,
		},
		"an unread scrape": {
			func(p port) { openH2(p.dial("h2", "http/1.1"), noWindow).request(1, "GET", "/metrics") },
			time.Minute, `tenure_http_requests_open{kind="scrape",listener="client"}`,
		},
		"an unread JSON answer": {
			func(p port) {
				client := p.Client()
				for i := range 20 {
					put(t, client, fmt.Sprint("k", i), strings.Repeat("v", 1<<20))
				}
				_ = client.Close()
				const all = `{"key":"aw==","range_end":"bA=="}`
				must(fmt.Fprintf(p.dial(), "POST /v3/kv/range HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s", len(all), all))
			},
			5 * time.Minute, "",
		},
	} {
		metricsURL := testbed.URL(t)
		p := startPort(t, "off", "--listen-metrics-urls="+metricsURL)
		monitor := webOf(t, metricsURL)
		released := cmp.Or(c.gauge, `tenure_connections_open{listener="client"}`) + " 0\n"
		c.stall(p)
		began := time.Now()
		waits.Go(func() {
			time.Sleep(c.limit - 5*time.Second)
			if strings.Contains(monitor.get("/metrics").body, released) {
				t.Errorf("%s: let go before %v", name, c.limit)
			}
			time.Sleep(time.Until(began.Add(c.limit + 20*time.Second)))
			if !strings.Contains(monitor.get("/metrics").body, released) {
				t.Errorf("%s: still held after %v", name, c.limit)
			}
		})
	}
	waits.Wait()
}
