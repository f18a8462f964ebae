package server

import (
	"bufio"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/http2"

	"github.com/tenure-db/tenure/internal/connqueue"
	"github.com/tenure-db/tenure/internal/server/config"
	"github.com/tenure-db/tenure/internal/server/tlsconf"
	"github.com/tenure-db/tenure/internal/testing/testbed"
)

const httpOpening = "GET / HTTP/1.1\r\nHost: x\r\n\r\n"

// port is a gate before one socket that takes both clear text and TLS.
type port struct {
	*gate
	routes
	t       *testing.T
	address string
	ca      *testbed.CA

	grpcConns, httpConns <-chan net.Conn
}

func openPort(t *testing.T, limit int64) *port {
	log := slog.New(slog.DiscardHandler)
	p := &port{gate: newGate("client", limit, log, nil), t: t, address: testbed.Addr(t), ca: testbed.NewCA(t)}
	cert := p.ca.Issue("server")
	source, err := tlsconf.Load(tlsconf.Options{CertFile: cert.CertFile, KeyFile: cert.KeyFile, Logger: log})
	if err != nil {
		t.Fatal(err)
	}
	sockets, err := listen(t.Context(), []url.URL{{Scheme: "http", Host: p.address}, {Scheme: "https", Host: p.address}}, &config.Config{})
	if err != nil {
		t.Fatal(err)
	}
	p.routes = routes{grpc: connqueue.New(), http: connqueue.New(), tls: source}
	p.grpcConns = acceptAll(t, p.grpc)
	p.httpConns = acceptAll(t, p.http)
	p.accept(sockets, p.routes)
	t.Cleanup(func() {
		closeSockets(sockets)
		p.close()
	})
	return p
}

// acceptAll yields a listener's connections until the test ends.
func acceptAll(t *testing.T, l net.Listener) <-chan net.Conn {
	t.Cleanup(func() { _ = l.Close() })
	conns := make(chan net.Conn)
	go func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			select {
			case conns <- c:
			case <-t.Context().Done():
			}
		}
	}()
	return conns
}

// dial sends opening, under TLS if any protocols are offered.
func (p *port) dial(opening string, protocols ...string) net.Conn {
	c, err := net.Dial("tcp", p.address)
	if err != nil {
		p.t.Fatal(err)
	}
	if len(protocols) > 0 {
		settings := p.ca.ClientTLS()
		settings.ServerName, settings.NextProtos = "127.0.0.1", protocols
		c = tls.Client(c, settings)
	}
	p.t.Cleanup(func() { _ = c.Close() })
	_ = c.SetDeadline(time.Now().Add(testbed.Patience))
	if _, err := io.WriteString(c, opening); err != nil {
		p.t.Fatal(err)
	}
	return c
}

func (p *port) next() (server string, c net.Conn) {
	select {
	case c = <-p.grpcConns:
		return "grpc", c
	case c = <-p.httpConns:
		return "http", c
	case <-time.After(testbed.Patience):
		p.t.Fatal("no connection was routed")
		return "", nil
	}
}

func TestConnectionsReachTheServerOfTheirProtocolIntact(t *testing.T) {
	p := openPort(t, 100)
	p.dial("") // a silent one holds nobody up
	for _, c := range []struct {
		opening   string
		protocols []string
		want      string
	}{
		{http2.ClientPreface, nil, "grpc"},
		{httpOpening, nil, "http"},
		{"PUT / HTTP/1.1\r\n", nil, "http"},
		{http2.ClientPreface, []string{"h2"}, "grpc"},
		{http2.ClientPreface, []string{"grpc-exp", "h2"}, "grpc"},
		{http2.ClientPreface, []string{"h2", "http/1.1"}, "http"},
		{httpOpening, []string{"http/1.1"}, "http"},
	} {
		p.dial(c.opening, c.protocols...)
		server, accepted := p.next()
		got := make([]byte, len(c.opening))
		if _, err := io.ReadFull(accepted, got); err != nil || server != c.want || string(got) != c.opening {
			t.Errorf("%q offering %v: %s read %q, %v; want %s", c.opening, c.protocols, server, got, err, c.want)
		}
	}
}

func TestConnectionsPastTheLimitAreToldWhy(t *testing.T) {
	p := openPort(t, 1)
	p.dial(httpOpening)
	_, first := p.next()

	answer, err := http.ReadResponse(bufio.NewReader(p.dial(httpOpening)), nil)
	if err != nil {
		t.Fatal(err)
	}
	defer answer.Body.Close()
	if body, _ := io.ReadAll(answer.Body); answer.StatusCode != http.StatusServiceUnavailable || string(body) != "too many connections\n" {
		t.Errorf("HTTP got %d %q", answer.StatusCode, body)
	}
	for _, protocols := range [][]string{nil, {"h2"}, {"h2", "http/1.1"}} {
		frames := http2.NewFramer(nil, p.dial(http2.ClientPreface, protocols...))
		_, _ = frames.ReadFrame() // settings
		frame, err := frames.ReadFrame()
		if away, ok := frame.(*http2.GoAwayFrame); !ok || string(away.DebugData()) != "too many connections" {
			t.Errorf("HTTP/2 offering %v got %v, %v", protocols, frame, err)
		}
	}

	_ = first.Close()
	testbed.Eventually(t, "the refused connections to close", func() error {
		if open := p.open.Load(); open != 0 {
			return fmt.Errorf("%d are open", open)
		}
		return nil
	})
	p.dial(httpOpening)
	p.next()
}

func TestOnlyADeadSocketFileIsReplaced(t *testing.T) {
	t.Chdir(t.TempDir()) // a socket's path must be short
	first, err := bind(t.Context(), "unix", "socket", false)
	if err != nil {
		t.Fatal(err)
	}
	if _, err := bind(t.Context(), "unix", "socket", false); err == nil || !strings.Contains(err.Error(), "in use") {
		t.Errorf("binding a live socket: %v", err)
	}
	first.(*net.UnixListener).SetUnlinkOnClose(false)
	_ = first.Close()
	second, err := bind(t.Context(), "unix", "socket", false)
	if err != nil {
		t.Fatalf("binding a dead socket: %v", err)
	}
	_ = second.Close()

	const file = "notes"
	if err := os.WriteFile(file, []byte("keep"), 0o600); err != nil {
		t.Fatal(err)
	}
	_, bindErr := bind(t.Context(), "unix", file, false)
	if content, err := os.ReadFile(file); bindErr == nil || string(content) != "keep" {
		t.Errorf("binding over a file left %q: %v", content, errors.Join(bindErr, err))
	}
}
