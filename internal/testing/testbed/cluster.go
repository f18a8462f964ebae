package testbed

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"github.com/tenure-db/tenure/internal/tools/network"
)

// Options describes a cluster. The zero value is one Tenure member with default settings.
type Options struct {
	// Program is the server's path, such as Etcd(t). Empty means Tenure(t).
	Program string
	// Size is the number of members. Zero means one.
	Size int
	// Flags come last on each member's command line, so they override the testbed's own.
	Flags []string
	// TLS requires certificates signed by Cluster.CA of clients and of peers.
	TLS bool
	// Proxy sends peer traffic through proxies, so that Cut and Shape work. A
	// dead member's proxy still accepts connections, and then closes them.
	Proxy bool
}

// Cluster is a set of server processes.
type Cluster struct {
	Members []*Member
	// CA signs every certificate, and ClientCert is the one that clients present.
	// They are set with Options.TLS.
	CA         *CA
	ClientCert Cert
	// Username and Password are used by the clients and etcdctl commands that are
	// made afterwards, including those behind Leader and Status.
	Username, Password string

	t       testing.TB
	options Options
	network *network.Network
	named   int // members ever made, so that no name is reused
}

// Start starts a cluster and waits until every member serves.
func Start(t testing.TB, options Options) *Cluster {
	t.Helper()
	c := New(t, options)
	c.Start()
	return c
}

// New lays out a cluster without starting it, so that a test can first change
// its members or fill their data directories.
func New(t testing.TB, options Options) *Cluster {
	t.Helper()
	if options.Program == "" {
		options.Program = Tenure(t)
	}
	c := &Cluster{t: t, options: options}
	if options.TLS {
		c.CA = NewCA(t)
		c.ClientCert = c.CA.Issue("root")
	}
	if options.Proxy {
		c.network = network.New()
		t.Cleanup(c.network.Close)
	}
	for range max(1, options.Size) {
		c.NewMember().Join = false
	}
	return c
}

// NewMember appends a member that is set to join the cluster. The caller
// announces its PeerURL with MemberAdd, and then starts it.
func (c *Cluster) NewMember() *Member {
	c.t.Helper()
	scheme := "http://"
	if c.options.TLS {
		scheme = "https://"
	}
	peerAddr := Addr(c.t)
	m := &Member{
		Name:          fmt.Sprintf("m%d", c.named),
		Program:       c.options.Program,
		DataDir:       filepath.Join(c.t.TempDir(), "data"),
		ClientURL:     scheme + Addr(c.t),
		PeerURL:       scheme + peerAddr,
		Flags:         slices.Clone(c.options.Flags),
		Join:          true,
		cluster:       c,
		listenPeerURL: scheme + peerAddr,
	}
	if c.options.TLS {
		m.Cert = c.CA.Issue(m.Name)
	}
	if c.options.Proxy {
		proxyAddr := Addr(c.t)
		m.PeerURL = scheme + proxyAddr
		m.host = c.network.NewHost()
		must(c.t, m.host.Proxy(proxyAddr, peerAddr))
	}
	c.named++
	c.Members = append(c.Members, m)
	return m
}

// Forget drops a member that was removed from the cluster, and kills it.
func (c *Cluster) Forget(m *Member) {
	if m.Process != nil {
		m.Kill()
	}
	c.Members = c.Others(m)
}

// Start launches the members that are not running, and waits until all serve.
func (c *Cluster) Start() {
	c.t.Helper()
	for _, m := range c.Members {
		if !m.Running() {
			m.Launch()
		}
	}
	for _, m := range c.Members {
		m.WaitReady()
	}
}

// Kill sends SIGKILL to every running member.
func (c *Cluster) Kill() {
	for _, m := range c.Members {
		if m.Running() {
			m.Kill()
		}
	}
}

// InitialCluster returns the value of --initial-cluster.
func (c *Cluster) InitialCluster() string {
	var pairs []string
	for _, m := range c.Members {
		pairs = append(pairs, m.Name+"="+m.PeerURL)
	}
	return strings.Join(pairs, ",")
}

// Endpoints returns every member's client URL.
func (c *Cluster) Endpoints() []string {
	var urls []string
	for _, m := range c.Members {
		urls = append(urls, m.ClientURL)
	}
	return urls
}

// Others returns all members but m.
func (c *Cluster) Others(m *Member) []*Member {
	return slices.DeleteFunc(slices.Clone(c.Members), func(other *Member) bool { return other == m })
}

// Leader waits until a member leads and proves it with a linearizable read. If
// members are given, it asks only those, which saves waiting on a paused one.
func (c *Cluster) Leader(among ...*Member) *Member {
	c.t.Helper()
	if len(among) == 0 {
		among = c.Members
	}
	var leader *Member
	Eventually(c.t, "a leader", func() error {
		var errs []error
		for _, m := range among {
			ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
			err := m.leads(ctx)
			cancel()
			if err == nil {
				leader = m
				return nil
			}
			errs = append(errs, fmt.Errorf("%s: %w", m.Name, err))
		}
		return errors.Join(errs...)
	})
	return leader
}

// Followers returns all members but the Leader.
func (c *Cluster) Followers() []*Member {
	c.t.Helper()
	return c.Others(c.Leader())
}

// Client returns a new client of all members, closed when the test ends.
func (c *Cluster) Client() *clientv3.Client {
	c.t.Helper()
	return Connect(c.t, c.ClientConfig(c.Endpoints()...))
}

// ClientConfig returns the settings that Client uses, for a test to vary.
func (c *Cluster) ClientConfig(endpoints ...string) clientv3.Config {
	config := ClientConfig(endpoints...)
	config.Username = c.Username
	config.Password = c.Password
	if c.CA != nil {
		config.TLS = c.CA.ClientTLS(c.ClientCert)
	}
	return config
}

// ClientConfig returns settings for a quiet client that notices a restarted server quickly.
func ClientConfig(endpoints ...string) clientv3.Config {
	redial := backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 1.5, MaxDelay: 200 * time.Millisecond}
	return clientv3.Config{
		Endpoints: endpoints,
		Logger:    zap.NewNop(),
		DialOptions: []grpc.DialOption{
			grpc.WithNoProxy(),
			grpc.WithConnectParams(grpc.ConnectParams{Backoff: redial, MinConnectTimeout: Patience}),
		},
	}
}

// Connect returns a new client, closed when the test ends.
func Connect(t testing.TB, config clientv3.Config) *clientv3.Client {
	t.Helper()
	client, err := clientv3.New(config)
	must(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// HTTP returns an HTTP client that holds the cluster's client certificate, if it has one.
func (c *Cluster) HTTP() *http.Client {
	transport := &http.Transport{TLSClientConfig: c.ClientConfig().TLS}
	c.t.Cleanup(transport.CloseIdleConnections)
	return &http.Client{Transport: transport, Timeout: Patience}
}

// Etcdctl runs etcdctl against all members. See Run for the results.
func (c *Cluster) Etcdctl(args ...string) (string, error) {
	c.t.Helper()
	return Run(c.t, Etcdctl(c.t), append(c.EtcdctlFlags(c.Endpoints()...), args...)...)
}

// EtcdctlFlags returns the flags with which etcdctl reaches the given endpoints.
func (c *Cluster) EtcdctlFlags(endpoints ...string) []string {
	flags := []string{"--endpoints=" + strings.Join(endpoints, ","), "--dial-timeout=30s", "--command-timeout=60s"}
	if c.CA != nil {
		flags = append(flags, "--cacert="+c.CA.File, "--cert="+c.ClientCert.CertFile, "--key="+c.ClientCert.KeyFile)
	}
	if c.Username != "" {
		flags = append(flags, "--user="+c.Username, "--password="+c.Password)
	}
	return flags
}
