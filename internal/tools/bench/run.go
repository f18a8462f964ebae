package bench

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"math"
	"os"
	"slices"
	"time"

	"google.golang.org/grpc"

	"github.com/tenure-db/tenure/internal/tools/load"
	"github.com/tenure-db/tenure/internal/tools/localcluster"
)

const (
	connections    = 6
	pprofFlag      = "--enable-pprof"
	largeQuotaFlag = "--quota-backend-bytes=68719476736"
	// patience bounds each wait for a server that should be about to answer.
	patience = 2 * time.Minute
)

// A run is one scenario on one new cluster.
type run struct {
	// cluster.Conns goes on past the members: i leads to member i modulo their number.
	cluster    load.Cluster
	tls        *tls.Config
	duration   time.Duration
	scale      float64
	label      string
	profileDir string
	// dir is removed when the run ends.
	dir           string
	kubeAPIServer string
}

func runOnce(ctx context.Context, s Scenario, o Options, server Server, members int, label string) (figures []figure, err error) {
	dir, err := os.MkdirTemp(o.Dir, "tenure-bench-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	r := &run{
		duration: cmp.Or(o.Duration, s.duration), scale: cmp.Or(o.Scale, 1),
		label: label, profileDir: o.ProfileDir, dir: dir, kubeAPIServer: o.KubeAPIServer,
	}

	flags := slices.Concat(s.flags, o.Flags)
	if o.ProfileDir != "" {
		flags = append(flags, pprofFlag)
	}
	if s.tls {
		var tlsFlags []string
		r.tls, tlsFlags, err = mutualTLS(dir)
		if err != nil {
			return nil, err
		}
		flags = append(flags, tlsFlags...)
	}
	r.cluster.Cluster, err = localcluster.Start(ctx, localcluster.Options{
		Binary: server.Binary, Members: members, Dir: dir, Flags: flags, Env: s.env, ClientTLS: r.tls, Proxy: s.proxy,
	})
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, r.cluster.Exited(), r.cluster.Close()) }()

	for i := range max(connections, members) {
		conn, err := dial(r.cluster.Members[i%members].ClientURL, r.tls)
		if err != nil {
			return nil, err
		}
		defer conn.Close()
		r.cluster.Conns = append(r.cluster.Conns, conn)
	}
	return s.measure(r, ctx)
}

// conn spreads clients over the connections.
func (r *run) conn(client int) *grpc.ClientConn { return r.cluster.Conns[client%len(r.cluster.Conns)] }

// scaled applies Options.Scale to a count.
func (r *run) scaled(n int) int { return int(math.Ceil(float64(n) * r.scale)) }

// restart kills the given members, and returns the time until all serve again.
func (r *run) restart(ctx context.Context, members ...*localcluster.Member) (time.Duration, error) {
	began := time.Now()
	for _, m := range members {
		m.Kill()
	}
	for _, m := range members {
		if err := m.Start(); err != nil {
			return 0, err
		}
	}
	err := r.cluster.WaitHealthy(ctx)
	return time.Since(began), err
}
