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

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/tenure-db/tenure/internal/tools/localcluster"
)

const (
	connections = 6
	pprofFlag   = "--enable-pprof"
	// patience bounds each wait for a server that should be about to answer.
	patience = 2 * time.Minute
)

// A run is one scenario on one new cluster.
type run struct {
	cluster *localcluster.Cluster
	// conns[i] leads to member i modulo the size of the cluster.
	conns      []*grpc.ClientConn
	tls        *tls.Config
	duration   time.Duration
	scale      float64
	label      string
	profileDir string
}

func runOnce(ctx context.Context, s Scenario, o Options, server Server, members int, label string) (figures []figure, err error) {
	r := &run{duration: cmp.Or(o.Duration, s.duration), scale: cmp.Or(o.Scale, 1), label: label, profileDir: o.ProfileDir}
	dir, err := os.MkdirTemp(o.Dir, "tenure-bench-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)

	flags := slices.Concat(s.flags, o.Flags)
	if o.ProfileDir != "" {
		flags = append(flags, pprofFlag)
	}
	if s.tls {
		var tlsFlags []string
		if r.tls, tlsFlags, err = mutualTLS(dir); err != nil {
			return nil, err
		}
		flags = append(flags, tlsFlags...)
	}
	r.cluster, err = localcluster.Start(ctx, localcluster.Options{Binary: server.Binary, Members: members, Dir: dir, Flags: flags, ClientTLS: r.tls})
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
		r.conns = append(r.conns, conn)
	}
	return s.measure(r, ctx)
}

// conn spreads clients over the connections.
func (r *run) conn(client int) *grpc.ClientConn { return r.conns[client%len(r.conns)] }

// scaled applies Options.Scale to a count.
func (r *run) scaled(n int) int { return int(math.Ceil(float64(n) * r.scale)) }

// leader waits for a member to say that it leads, and returns its index, which
// is also that of a connection to it.
func (r *run) leader(ctx context.Context) (int, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for {
		for i := range r.cluster.Members {
			if s, err := r.status(ctx, i); err == nil && s.Leader == s.Header.GetMemberId() {
				return i, nil
			}
		}
		if err := sleep(ctx, 10*time.Millisecond); err != nil {
			return 0, errors.Join(errors.New("no member leads"), err)
		}
	}
}

func (r *run) status(ctx context.Context, member int) (*pb.StatusResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	return pb.NewMaintenanceClient(r.conns[member]).Status(ctx, &pb.StatusRequest{})
}

// next returns the member after the given one.
func (r *run) next(member int) int { return (member + 1) % len(r.cluster.Members) }

// restart kills every member, and returns the time until all serve again.
func (r *run) restart(ctx context.Context) (time.Duration, error) {
	began := time.Now()
	for _, m := range r.cluster.Members {
		m.Kill()
	}
	for _, m := range r.cluster.Members {
		if err := m.Start(); err != nil {
			return 0, err
		}
	}
	err := r.cluster.WaitHealthy(ctx)
	return time.Since(began), err
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(d):
		return nil
	}
}
