package probe

import (
	"bytes"
	"crypto/tls"
	"net/http"
	"net/http/httptest"
	"net/http/pprof"
	"runtime"
	"strings"
	"testing"
	"time"
)

func memberAt(t *testing.T, h http.Handler) *Member {
	server := httptest.NewServer(h)
	t.Cleanup(server.Close)
	m := &Member{Timeout: time.Minute}
	m.base, m.http = httpClient(Target{Endpoint: server.URL}, nil)
	return m
}

// hoard allocates through the standard library, which must not get the blame.
//
//go:noinline
func hoard(n int) (kept [][]byte) {
	for range n / (64 << 10) {
		kept = append(kept, bytes.Repeat([]byte{1}, 64<<10))
	}
	return kept
}

func TestHeapMeasuresLiveBytesAndNamesWhoHoldsThem(t *testing.T) {
	const size, function = 64 << 20, "github.com/tenure-db/tenure/internal/tools/probe.hoard"
	m := memberAt(t, pprof.Handler("heap"))
	kept := hoard(size)
	holding, err := m.Heap(t.Context(), func() {})
	if err != nil {
		t.Fatal(err)
	}
	runtime.KeepAlive(kept)
	freed, err := m.Heap(t.Context(), func() {})
	if err != nil {
		t.Fatal(err)
	}
	if d := holding.LiveBytes - freed.LiveBytes; d < size*0.9 || d > size*1.1 {
		t.Errorf("the live heap fell by %s, want 64 MiB", Bytes(d))
	}
	// About 120 samples: half is over five standard deviations.
	if got := holding.ByFunction[function]; got < size*0.5 || got > size*1.5 || freed.ByFunction[function] > size*0.1 {
		t.Errorf("hoard holds %s and then %s, want 64 MiB and then none", Bytes(got), Bytes(freed.ByFunction[function]))
	}
}

func TestWhatAServerDoesNotServeIsAnError(t *testing.T) {
	page := func(body string) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write([]byte(body)) })
	}
	for name, h := range map[string]http.Handler{
		"missing":    http.NotFoundHandler(),
		"redirected": http.RedirectHandler("/login", http.StatusFound),
		"other page": page("<html>log in</html>\n"),
		"cut short":  page("heap profile: 1: 8 [1: 8] @ heap/1048576\n1: 8 [1: 8] @ 0x1\n#\t0x1\n"),
	} {
		m := memberAt(t, h)
		if _, err := m.Heap(t.Context(), func() {}); err == nil {
			t.Errorf("%s: Heap succeeded", name)
		}
		if _, err := m.Metrics(t.Context()); err == nil {
			t.Errorf("%s: Metrics succeeded", name)
		}
	}
}

func TestMetricsTellAbsentFromZero(t *testing.T) {
	m, err := ParseMetrics(strings.NewReader("calls{method=\"Put\"} 3\ncalls{method=\"Range\"} 4\n"))
	if err != nil {
		t.Fatal(err)
	}
	if v, ok := m.Value("calls"); v != 7 || !ok {
		t.Errorf("all calls = %v, %v", v, ok)
	}
	if v, ok := m.Where("calls", "method", "Snapshot"); v != 0 || !ok {
		t.Errorf("calls never made = %v, %v", v, ok)
	}
	if _, ok := m.Value("other"); ok {
		t.Error("an absent family was found")
	}
}

func TestEndpointsMapToHTTPURLs(t *testing.T) {
	for _, c := range []struct {
		target Target
		tls    *tls.Config
		want   string
	}{
		{Target{Endpoint: "a:2379"}, nil, "http://a:2379"},
		{Target{Endpoint: "[::1]:2379"}, &tls.Config{}, "https://[::1]:2379"},
		{Target{Endpoint: "https://a:2379/"}, nil, "https://a:2379"},
		{Target{Endpoint: "unix:///run/a.sock"}, nil, "http://localhost"},
		{Target{Endpoint: "https://a:2379", HTTP: "http://a:2381"}, &tls.Config{}, "http://a:2381"},
	} {
		if got, _ := httpClient(c.target, c.tls); got != c.want {
			t.Errorf("%v: got %s, want %s", c.target, got, c.want)
		}
	}
}

func TestOnlyAFullMeasurementExitsZero(t *testing.T) {
	for v, want := range map[Verdict]int{Skipped: 0, OK: 0, NotMeasured: 2, Inconclusive: 2, Finding: 1} {
		if got := Worse(OK, v).ExitCode(); got != want {
			t.Errorf("ok and %s exit %d, want %d", v, got, want)
		}
	}
}
