// Package tenuretest runs a Tenure cluster inside a test.
//
// The members are the real server, with their data in the test's temporary
// directory, and they talk to clients and to each other over loopback. They
// differ in one way: they do not wait for the disk to sync. A cluster stops when
// its test ends. Tests that run in parallel, in one process or in several, never
// get each other's ports.
package tenuretest

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"github.com/tenure-db/tenure/internal/server"
	"github.com/tenure-db/tenure/internal/server/config"
)

// patience is there to end a hung test, so it allows for a loaded machine.
const patience = time.Minute

// A Cluster is a set of members, numbered from 0. Stop and Restart can fail the
// test, so call them only from the test's own goroutine.
type Cluster struct {
	t        testing.TB
	members  []*member
	client   *clientv3.Client
	logLevel slog.LevelVar
}

type member struct {
	name      string
	clientURL string
	peerURL   string
	settings  *config.Config
	server    *server.Server // Nil while the member is stopped.
}

// Start starts a cluster of so many members, and returns once all of them serve.
// Each gets the flags, which are those of the tenure command, as in
// "--max-txn-ops=1000". Its name, directory and URLs are the cluster's to choose.
//
// The members' warnings go to the test's log. A member that fails, fails the test.
func Start(t testing.TB, members int, flags ...string) *Cluster {
	t.Helper()
	if members < 1 {
		t.Fatalf("tenuretest: a cluster needs at least one member, not %d", members)
	}
	c := &Cluster{t: t}
	c.logLevel.Set(slog.LevelWarn)
	var peers []string
	for i := range members {
		m := &member{name: fmt.Sprintf("m%d", i), clientURL: reserveURL(t), peerURL: reserveURL(t)}
		c.members = append(c.members, m)
		peers = append(peers, m.name+"="+m.peerURL)
	}
	for _, m := range c.members {
		m.configure(t, strings.Join(peers, ","), flags)
	}

	// Cleanups run last first, so this precedes the removal of the directories.
	t.Cleanup(c.stopAll)
	for _, m := range c.members {
		c.launch(m)
	}
	c.awaitReady()
	c.connect()
	return c
}

// Client returns a client of all members, which is closed when the test ends. It
// is the same one at each call, and goes on working while members stop and restart.
func (c *Cluster) Client() *clientv3.Client { return c.client }

// Endpoints returns the client URL of each member, in order. A member keeps its
// URL across restarts. While it is stopped, connections to it are refused.
func (c *Cluster) Endpoints() []string {
	var urls []string
	for _, m := range c.members {
		urls = append(urls, m.clientURL)
	}
	return urls
}

// Stop stops member i as a signal would stop the command: a leader first hands
// over. It does nothing to a member that is stopped already.
func (c *Cluster) Stop(i int) {
	c.t.Helper()
	c.stop(c.member(i), (*server.Server).Close)
}

// Restart starts member i again on its data, after stopping it if it runs. If
// most of the members then run, Restart returns once all of those serve. If not,
// none can serve, and it returns at once.
func (c *Cluster) Restart(i int) {
	c.t.Helper()
	m := c.member(i)
	c.stop(m, (*server.Server).Close)
	c.launch(m)
	if len(c.running()) > len(c.members)/2 {
		c.awaitReady()
	}
}

func (c *Cluster) member(i int) *member {
	c.t.Helper()
	if i < 0 || i >= len(c.members) {
		c.t.Fatalf("tenuretest: there is no member %d in a cluster of %d", i, len(c.members))
	}
	return c.members[i]
}

func (m *member) configure(t testing.TB, initialCluster string, flags []string) {
	t.Helper()
	// Of two flags with one name, the later one counts.
	args := slices.Concat(flags, []string{
		"--name=" + m.name,
		"--listen-client-urls=" + m.clientURL,
		"--advertise-client-urls=" + m.clientURL,
		"--listen-peer-urls=" + m.peerURL,
		"--initial-cluster=" + initialCluster,
		"--socket-reuse-port", // See reserveURL.
	})
	settings, err := config.LoadEmbedded(t.TempDir(), args)
	if err != nil {
		t.Fatalf("tenuretest: %v", err)
	}
	if !slices.Equal(settings.AdvertiseClientURLs, []string{m.clientURL}) {
		t.Fatalf("tenuretest: --config-file would replace the settings of %s; give flags instead", m.name)
	}
	m.settings = settings
}

func (c *Cluster) launch(m *member) {
	c.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	handler := slog.NewTextHandler(c.t.Output(), &slog.HandlerOptions{Level: &c.logLevel})
	s, err := server.Start(ctx, m.settings, server.Options{
		Logger: slog.New(handler).With("name", m.name),
		FS:     unsyncedDisk{vfs.Default},
	})
	if err != nil {
		c.t.Fatalf("tenuretest: start %s: %v", m.name, err)
	}
	m.server = s
}

// running leaves out a member that has stopped by itself, as a removed one does.
func (c *Cluster) running() []*member {
	var running []*member
	for _, m := range c.members {
		if m.server == nil {
			continue
		}
		select {
		case <-m.server.Done():
		default:
			running = append(running, m)
		}
	}
	return running
}

func (c *Cluster) awaitReady() {
	c.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	for _, m := range c.running() {
		if err := m.server.AwaitReady(ctx); err != nil {
			c.t.Fatalf("tenuretest: start %s: %v", m.name, err)
		}
	}
}

func (c *Cluster) connect() {
	c.t.Helper()
	// By default gRPC would shun a restarted member for up to two minutes.
	redial := backoff.Config{BaseDelay: 10 * time.Millisecond, Multiplier: 2, MaxDelay: 100 * time.Millisecond}
	client, err := clientv3.New(clientv3.Config{
		Endpoints:   c.Endpoints(),
		DialOptions: []grpc.DialOption{grpc.WithConnectParams(grpc.ConnectParams{Backoff: redial, MinConnectTimeout: patience})},
		Logger:      zap.NewNop(),
	})
	if err != nil {
		c.t.Fatalf("tenuretest: %v", err)
	}
	c.client = client
	c.t.Cleanup(func() { _ = client.Close() })
}

func (c *Cluster) stop(m *member, how func(*server.Server) error) {
	c.t.Helper()
	if m.server == nil {
		return
	}
	// A removal is the test's own doing.
	if err := how(m.server); err != nil && !errors.Is(err, server.ErrRemoved) {
		c.t.Errorf("tenuretest: %s failed: %v", m.name, err)
	}
	m.server = nil
}

func (c *Cluster) stopAll() {
	c.logLevel.Set(slog.LevelError) // Each member would warn that the others have gone.
	for _, m := range c.members {
		c.stop(m, (*server.Server).CloseWithCluster)
	}
}
