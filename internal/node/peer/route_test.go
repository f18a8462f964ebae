package peer

import (
	"context"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

// webServer returns the URL of a server that speaks HTTP/1.1 and clear-text HTTP/2.
func webServer(t *testing.T, handler http.Handler) string {
	server := httptest.NewUnstartedServer(handler)
	server.Config.Protocols = new(http.Protocols)
	server.Config.Protocols.SetHTTP1(true)
	server.Config.Protocols.SetUnencryptedHTTP2(true)
	server.Start()
	t.Cleanup(server.Close)
	return server.URL
}

// webProxy returns the URL of an HTTP/1.1 reverse proxy.
func webProxy(t *testing.T, target string) string {
	u, err := url.Parse(target)
	must(t, err)
	reverse := httputil.NewSingleHostReverseProxy(u)
	reverse.ErrorLog = log.New(io.Discard, "", 0)
	server := httptest.NewServer(reverse)
	t.Cleanup(server.Close)
	return server.URL
}

func TestAnyFailureBeforeTheGreetingMovesOnToTheNextURL(t *testing.T) {
	t.Parallel()
	for name, badURL := range map[string]func(*testing.T) string{
		"refused": func(t *testing.T) string { return "unix://" + t.TempDir() + "/nothing" },
		"silent":  func(t *testing.T) string { return blackHole(t) },
		"hangs up": func(t *testing.T) string {
			p := newProxy(t, blackHole(t), nil)
			p.stop()
			return p.url
		},
		"a web server":   func(t *testing.T) string { return webServer(t, http.NotFoundHandler()) },
		"another member": func(t *testing.T) string { return newEnd(t, 3).url },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a, b := newEnd(t, 1), newEnd(t, 2, func(c *Config) { c.Dial = noDial })
			b.at(badURL(t), b.url)
			join(t, a, b)
			checkEveryStream(t, a, b)
			if name != "another member" {
				_, err := Ask(t.Context(), dial, b.member.PeerURLs, 0)
				must(t, err)
			}
		})
	}
}

func noDial(context.Context, string) (net.Conn, error) { return nil, errors.New("no route") }

func TestLinkWorksIfOnlyOneEndCanDial(t *testing.T) {
	t.Parallel()
	for name, unreachable := range map[string]func(*testing.T) string{
		"refused": func(t *testing.T) string { return "unix://" + t.TempDir() + "/nothing" },
		"silent":  func(t *testing.T) string { return blackHole(t) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a, hidden := newEnd(t, 1), newEnd(t, 2).at(unreachable(t))
			join(t, a, hidden)
			// More often than there may be calls back at once.
			for range maxCallBacks / 2 {
				checkEveryStream(t, a, hidden)
			}
			checkEveryStream(t, hidden, a)
		})
	}
}

func TestGreetingBringsAMembersNewAddress(t *testing.T) {
	away, moved := newEnd(t, 1), newEnd(t, 2)
	newURL := newProxy(t, moved.url, nil)
	away.SetCluster(clusterOf(away, moved.at("unix://"+t.TempDir()+"/old")))
	moved.SetCluster(clusterOf(away, moved.at(newURL.url)))
	away.expect(t, Up)
	before := newURL.accepted.Load()
	checkEveryStream(t, away, moved)
	if newURL.accepted.Load() == before {
		t.Error("the new address was not dialled")
	}
}

func TestMemberAnswersOneThatItHasNotHeardOf(t *testing.T) {
	joined, lagging := newEnd(t, 1), newEnd(t, 2)
	joined.SetCluster(clusterOf(joined, lagging))
	lagging.expect(t, Up)
	checkEveryStream(t, lagging, joined)
}

func TestEveryStreamPassesAWebProxy(t *testing.T) {
	a, b := newEnd(t, 1), newEnd(t, 2)
	join(t, a.at(webProxy(t, a.url)), b.at(webProxy(t, b.url)))
	checkEveryStream(t, a, b)
	_, err := Ask(t.Context(), dial, b.member.PeerURLs, 1)
	must(t, err)
}

func TestCallBackPassesAWebProxy(t *testing.T) {
	a, hidden := newEnd(t, 1, func(c *Config) { c.Dial = noDial }), newEnd(t, 2)
	join(t, a.at(webProxy(t, a.url)), hidden)
	checkEveryStream(t, a, hidden)
}

// hangUpOn returns a dialer whose connections are closed at once if the test,
// given their number from 1, says so.
func hangUpOn(t *testing.T, test func(number int64) bool) Dialer {
	dead := newProxy(t, blackHole(t), nil)
	dead.stop()
	var dials atomic.Int64
	return func(ctx context.Context, url string) (net.Conn, error) {
		if test(dials.Add(1)) {
			url = dead.url
		}
		return dial(ctx, url)
	}
}

func TestWebSocketIsUsedOnlyWhereNothingElseWorks(t *testing.T) {
	e := newEnd(t, 1)
	for _, test := range []struct {
		name          string
		hangsUp       func(number int64) bool
		wantWebSocket bool
	}{
		{"the member was starting", func(number int64) bool { return number == 1 }, false},
		{"a proxy hangs up on gRPC", func(number int64) bool { return number%2 == 1 }, true},
	} {
		c, err := asking(1, 0).openAt(t.Context(), hangUpOn(t, test.hangsUp), e.url)
		must(t, err)
		if _, got := c.carrier.(webSocket); got != test.wantWebSocket {
			t.Errorf("%s: WebSocket %v", test.name, got)
		}
		must(t, c.Close())
	}
}

func TestBrokenSnapshotIsNeverTakenForAWholeOne(t *testing.T) {
	for _, viaWebSocket := range []bool{false, true} {
		a, b := newEnd(t, 1), newEnd(t, 2)
		if viaWebSocket {
			b.at(webProxy(t, b.url))
		}
		join(t, a, b)
		unreadable := errors.New("unreadable")
		if err := a.sendSnapshot(b, unreadable, make([]byte, 1<<20)); !errors.Is(err, unreadable) {
			t.Errorf("got %v", err)
		}
		b.Stop()
		if len(b.snapshots) > 0 {
			t.Errorf("a snapshot of %d bytes was taken", <-b.snapshots)
		}
	}
}

func TestPortHangsUpUntilItIsServed(t *testing.T) {
	listener := listen(t)
	defer Listen([]net.Listener{listener}, http.NotFoundHandler(), discard).Close()
	began := time.Now()
	if _, err := Ask(t.Context(), dial, []string{urlOf(listener)}, 0); err == nil || time.Since(began) >= setupTimeout {
		t.Errorf("got %v after %v", err, time.Since(began))
	}
}

func TestPortServesOtherHTTPAndKeepsBrowsersOut(t *testing.T) {
	e := newEnd(t, 1)
	for _, test := range []struct {
		path   string
		header http.Header
		want   string
	}{
		{"/members", nil, "404 page not found"},
		{webSocketPath, http.Header{"Origin": {e.url}}, "only members"},
		{webSocketPath + "?ticket=1", nil, "nobody waits"},
		{webSocketPath + "?ticket=x", nil, "nobody waits"},
		{webSocketPath, http.Header{"Large": {strings.Repeat("x", 2*maxHeaderBytes)}}, "Too Large"},
	} {
		request, err := http.NewRequest(http.MethodGet, e.url+test.path, nil)
		must(t, err)
		request.Header = test.header
		response, err := new(http.Client).Do(request)
		must(t, err)
		body, _ := io.ReadAll(response.Body)
		must(t, response.Body.Close())
		if !strings.Contains(string(body), test.want) {
			t.Errorf("%s: got %q, want %q", test.path, body, test.want)
		}
	}
}
