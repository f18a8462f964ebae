// Package probe observes a Tenure or etcd member from outside, through the
// public API, /metrics and pprof, and holds the verdicts that soak and doctor
// share.
//
// It promises that what a server does not expose comes back as an error or as
// absent, never as zero.
package probe

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
)

// maxPageBytes bounds what is read from /metrics or pprof.
const maxPageBytes = 64 << 20

// Access says how to reach members.
type Access struct {
	// Client holds TLS settings, credentials and the dial timeout. Its
	// endpoints are ignored.
	Client clientv3.Config
	// Timeout bounds each request.
	Timeout time.Duration
}

// Target is one member's address.
type Target struct {
	// Endpoint is a client URL, or host:port, as etcdctl takes it.
	Endpoint string
	// HTTP is the base URL of /metrics and pprof. Empty means Endpoint.
	HTTP string
}

// Member is a connection to exactly one member: nothing fails over, so every
// answer is that member's own.
type Member struct {
	*clientv3.Client
	Endpoint string
	Timeout  time.Duration

	base  string
	http  *http.Client
	chain atomic.Pointer[[]*x509.Certificate]
}

// Dial connects to a member and returns it with its first status.
func Dial(ctx context.Context, t Target, a Access) (*Member, *clientv3.StatusResponse, error) {
	m := &Member{Endpoint: t.Endpoint, Timeout: a.Timeout}
	m.base, m.http = httpClient(t, a.Client.TLS)

	cfg := a.Client
	cfg.Endpoints = []string{t.Endpoint}
	cfg.Logger = zap.NewNop()
	if cfg.TLS == nil && (strings.HasPrefix(t.Endpoint, "https:") || strings.HasPrefix(t.Endpoint, "unixs:")) {
		cfg.TLS = &tls.Config{}
	}
	if cfg.TLS != nil {
		cfg.TLS = cfg.TLS.Clone()
		cfg.TLS.VerifyConnection = func(s tls.ConnectionState) error {
			m.chain.Store(&s.PeerCertificates)
			return nil
		}
	}
	// A member that restarts should be heard from at once, not after gRPC's
	// default backoff of up to two minutes.
	cfg.DialOptions = []grpc.DialOption{grpc.WithConnectParams(grpc.ConnectParams{
		Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.5, MaxDelay: time.Second},
		MinConnectTimeout: a.Timeout,
	})}
	// This keeps the tools apart from a host's other clients in the accounts.
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithUserAgent("tenure"))
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(explainLogin))
	var err error
	m.Client, err = clientv3.New(cfg)
	if err != nil {
		return nil, nil, fmt.Errorf("connecting to %s: %w", t.Endpoint, err)
	}
	st, err := m.Status(ctx)
	if err != nil {
		m.Close()
		return nil, nil, fmt.Errorf("connecting to %s: %w", t.Endpoint, err)
	}
	return m, st, nil
}

func httpClient(t Target, tlsConfig *tls.Config) (base string, c *http.Client) {
	transport := &http.Transport{TLSClientConfig: tlsConfig.Clone(), DisableCompression: true}
	base = t.HTTP
	if base == "" {
		base = t.Endpoint
	}
	switch scheme, rest, _ := strings.Cut(base, ":"); {
	case scheme == "unix" || scheme == "unixs":
		transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", strings.TrimPrefix(rest, "//"))
		}
		base = strings.Replace(scheme, "unix", "http", 1) + "://localhost"
	case strings.HasPrefix(rest, "//"):
	case tlsConfig != nil:
		base = "https://" + base
	default:
		base = "http://" + base
	}
	return strings.TrimSuffix(base, "/"), &http.Client{
		Transport:     transport,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
}

// Close drops the connections.
func (m *Member) Close() {
	m.http.CloseIdleConnections()
	_ = m.Client.Close() // nothing is buffered
}

// Status asks for the member's status. It fails at once, with the transport's
// reason, when there is no connection.
func (m *Member) Status(ctx context.Context) (*clientv3.StatusResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, m.Timeout)
	defer cancel()
	resp, err := pb.NewMaintenanceClient(m.ActiveConnection()).Status(ctx, &pb.StatusRequest{})
	if err != nil {
		return nil, errors.New(Cause(err))
	}
	return (*clientv3.StatusResponse)(resp), nil
}

// Certificates returns the chain that the member last presented, or nil on a
// connection without TLS.
func (m *Member) Certificates() []*x509.Certificate {
	if chain := m.chain.Load(); chain != nil {
		return *chain
	}
	return nil
}

// fetch gets a page and hands its body to parse.
func fetch[T any](ctx context.Context, m *Member, path string, parse func(io.Reader) (T, error)) (T, error) {
	var none T
	ctx, cancel := context.WithTimeout(ctx, m.Timeout)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, m.base+path, nil)
	if err != nil {
		return none, err
	}
	resp, err := m.http.Do(req)
	if err != nil {
		return none, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return none, fmt.Errorf("%s answered %s", req.URL.Redacted(), resp.Status)
	}
	return parse(http.MaxBytesReader(nil, resp.Body, maxPageBytes))
}
