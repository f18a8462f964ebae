// Package localcluster runs a throwaway cluster on loopback from any server
// binary that takes etcd's flags, for the soak test and the benchmark. The
// tests' own clusters are built from its Process and Place.
//
// It owns the processes and their directory: Close leaves neither behind, and
// no process but its own is ever signalled.
package localcluster

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tenure-db/tenure/internal/tools/network"
)

// Options says what to start.
type Options struct {
	// Binary is the server program: a path, or a name on PATH.
	Binary string
	// Members is the size of the cluster.
	Members int
	// Dir is where the cluster's own directory is made. Empty means the
	// system's temporary directory.
	Dir string
	// Flags go to every member, after its name, directory and URLs.
	Flags []string
	// Env is added to every member's environment, as NAME=value.
	Env []string
	// ClientTLS makes the client URLs https, and is used to check health.
	// The server's own certificate flags belong in Flags.
	ClientTLS *tls.Config
	// Proxy sends peer traffic through proxies in this process, so that ShapeLinks works.
	Proxy bool
}

// Cluster is a set of running members.
type Cluster struct {
	Members []*Member

	dir     string
	http    *http.Client
	network *network.Network
}

// Start launches the members and returns once all of them are healthy. The
// context bounds only the start; the members run until Close.
func Start(ctx context.Context, o Options) (*Cluster, error) {
	c, err := plan(o)
	if err != nil {
		return nil, err
	}
	for _, m := range c.Members {
		if err := m.Start(); err != nil {
			return nil, errors.Join(err, c.Close())
		}
	}
	if err := c.WaitHealthy(ctx); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

// plan gives each member its ports, directory and command line.
func plan(o Options) (*Cluster, error) {
	if o.Members < 1 {
		return nil, fmt.Errorf("a cluster needs at least one member, not %d", o.Members)
	}
	binary, err := exec.LookPath(o.Binary)
	if err != nil {
		return nil, fmt.Errorf("server binary: %w", err)
	}
	addrs, err := FreeAddresses(3 * o.Members)
	if err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp(o.Dir, "tenure-cluster-")
	if err != nil {
		return nil, fmt.Errorf("making the cluster's directory: %w", err)
	}
	scheme := "http://"
	if o.ClientTLS != nil {
		scheme = "https://"
	}
	c := &Cluster{dir: dir, network: network.New(), http: &http.Client{
		Transport: &http.Transport{TLSClientConfig: o.ClientTLS.Clone(), DisableKeepAlives: true},
	}}
	var peers []string
	for i := range o.Members {
		name := fmt.Sprintf("m%d", i+1)
		clientAddr := addrs[3*i]
		peerAddr := addrs[3*i+1]
		proxyAddr := addrs[3*i+2]
		m := &Member{
			Place: Place{
				Name:          name,
				DataDir:       filepath.Join(dir, name),
				ClientURL:     scheme + clientAddr,
				PeerURL:       "http://" + peerAddr,
				ListenPeerURL: "http://" + peerAddr,
			},
			LogPath: filepath.Join(dir, name+".log"),
			env:     o.Env,
		}
		if o.Proxy {
			m.PeerURL = "http://" + proxyAddr
			m.host = c.network.NewHost()
			if err := m.host.Proxy(proxyAddr, peerAddr); err != nil {
				return nil, errors.Join(err, c.Close())
			}
		}
		c.Members = append(c.Members, m)
		peers = append(peers, name+"="+m.PeerURL)
	}
	for _, m := range c.Members {
		m.InitialCluster = strings.Join(peers, ",")
		m.command = slices.Concat([]string{binary, "--initial-cluster-token=" + filepath.Base(dir)}, m.Flags(), o.Flags)
	}
	return c, nil
}

// FreeAddresses returns n distinct loopback addresses that nothing listens on.
// They lie below the kernel's range for outgoing connections, so a killed
// member's port is still free when it restarts.
func FreeAddresses(n int) ([]string, error) {
	const low, high = 12000, 20000
	var addrs []string
	var lastErr error
	for try := 0; len(addrs) < n; try++ {
		if try == 100*n {
			return nil, fmt.Errorf("finding a free loopback port: %w", lastErr)
		}
		l, err := net.Listen("tcp", fmt.Sprintf("127.0.0.1:%d", low+rand.IntN(high-low)))
		if err != nil {
			lastErr = err
			continue
		}
		defer l.Close() // held until all are chosen, which keeps them distinct
		addrs = append(addrs, l.Addr().String())
	}
	return addrs, nil
}

// Endpoints returns the members' client URLs, in order.
func (c *Cluster) Endpoints() []string {
	urls := make([]string, len(c.Members))
	for i, m := range c.Members {
		urls[i] = m.ClientURL
	}
	return urls
}

// ShapeLinks gives each direction of each link between members a shape. It needs Options.Proxy.
func (c *Cluster) ShapeLinks(shape network.Shape) {
	for _, from := range c.Members {
		for _, to := range c.Members {
			c.network.Shape(from.host, to.host, shape)
		}
	}
}

// Close kills the members and deletes their data and logs.
func (c *Cluster) Close() error {
	for _, m := range c.Members {
		m.Kill()
	}
	c.network.Close()
	return os.RemoveAll(c.dir)
}
