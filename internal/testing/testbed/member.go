package testbed

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/tenure-db/tenure/internal/tools/localcluster"
	"github.com/tenure-db/tenure/internal/tools/network"
)

// Member is one server of a Cluster. Changes to its fields take effect at the next Launch.
type Member struct {
	// Process is the latest run, and nil before the first.
	*Process

	Name, Program, DataDir string
	ClientURL, PeerURL     string
	// Cert serves both clients and peers. It is set with Options.TLS.
	Cert Cert
	// Flags come last on the command line. Env holds extra "NAME=value" pairs.
	Flags, Env []string
	// Wrapper is a command line that runs the server, such as localcluster.SlowSyncs returns.
	Wrapper []string
	// Join selects --initial-cluster-state=existing.
	Join bool

	cluster       *Cluster
	listenPeerURL string
	host          *network.Host // set with Options.Proxy
}

// Args returns the member's command line, without the program.
func (m *Member) Args() []string {
	args := localcluster.Place{
		Name:           m.Name,
		DataDir:        m.DataDir,
		ClientURL:      m.ClientURL,
		PeerURL:        m.PeerURL,
		ListenPeerURL:  m.listenPeerURL,
		InitialCluster: m.cluster.InitialCluster(),
	}.Flags()
	if m.Join {
		args = append(args, "--initial-cluster-state=existing")
	}
	if ca := m.cluster.CA; ca != nil {
		for _, side := range []string{"--", "--peer-"} {
			args = append(args, side+"cert-file="+m.Cert.CertFile, side+"key-file="+m.Cert.KeyFile,
				side+"trusted-ca-file="+ca.File, side+"client-cert-auth=true")
		}
	}
	return append(args, m.Flags...)
}

// Launch starts the server and does not wait for it to serve.
func (m *Member) Launch() {
	c := m.cluster
	c.t.Helper()
	line := slices.Concat(m.Wrapper, []string{m.Program}, m.Args())
	cmd := Command(line[0], line[1:]...)
	cmd.Env = append(cmd.Env, m.Env...)
	m.Process = Launch(c.t, cmd)
	if m.host != nil {
		m.host.SetPID(m.PID())
	}
}

// Start is Launch and then WaitReady, so the rest of a quorum must be running.
func (m *Member) Start() {
	m.cluster.t.Helper()
	m.Launch()
	m.WaitReady()
}

// Restart is Kill and then Start.
func (m *Member) Restart() {
	m.cluster.t.Helper()
	m.Kill()
	m.Start()
}

// Running reports whether the member was launched and has yet to exit.
func (m *Member) Running() bool { return m.Process != nil && m.Process.Running() }

// WaitReady waits until the member answers a linearizable read, or refuses it
// only because it is a learner or wants credentials.
func (m *Member) WaitReady() {
	m.t.Helper()
	conn := m.Conn()
	defer func() { _ = conn.Close() }()
	m.await(m.Name+" to serve", func(ctx context.Context) error {
		_, err := pb.NewKVClient(conn).Range(ctx, &pb.RangeRequest{Key: []byte("health")})
		for _, refusal := range []error{rpctypes.ErrGRPCUserEmpty, rpctypes.ErrGRPCPermissionDenied, rpctypes.ErrGRPCNotSupportedForLearner} {
			if errors.Is(err, refusal) {
				return nil
			}
		}
		return err
	})
}

// Client returns a new client of this member alone, closed when the test ends.
func (m *Member) Client() *clientv3.Client {
	m.cluster.t.Helper()
	return Connect(m.cluster.t, m.cluster.ClientConfig(m.ClientURL))
}

// Conn returns a new bare gRPC connection, closed when the test ends. Unlike a
// Client it sends no token, never retries, and leaves errors as the server sent them.
func (m *Member) Conn(options ...grpc.DialOption) *grpc.ClientConn {
	t := m.cluster.t
	t.Helper()
	config := m.cluster.ClientConfig()
	security := insecure.NewCredentials()
	if config.TLS != nil {
		security = credentials.NewTLS(config.TLS)
	}
	defaults := append(config.DialOptions, grpc.WithTransportCredentials(security),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(1<<30)))
	_, addr, _ := strings.Cut(m.ClientURL, "://")
	conn, err := grpc.NewClient("passthrough:///"+addr, append(defaults, options...)...)
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// Status waits for the member's answer to a Status call.
func (m *Member) Status() *pb.StatusResponse {
	m.t.Helper()
	var status *pb.StatusResponse
	m.await(m.Name+"'s status", func(ctx context.Context) error {
		return m.call(ctx, func(conn *grpc.ClientConn) (err error) {
			status, err = pb.NewMaintenanceClient(conn).Status(ctx, &pb.StatusRequest{})
			return err
		})
	})
	return status
}

// ID returns the ID of a running member.
func (m *Member) ID() uint64 {
	m.t.Helper()
	return m.Status().Header.MemberId
}

func (m *Member) leads(ctx context.Context) error {
	if !m.Running() {
		return errors.New("not running")
	}
	return m.call(ctx, func(conn *grpc.ClientConn) error {
		status, err := pb.NewMaintenanceClient(conn).Status(ctx, &pb.StatusRequest{})
		if err != nil {
			return err
		}
		if status.Leader != status.Header.MemberId {
			return fmt.Errorf("follows %x", status.Leader)
		}
		_, err = pb.NewKVClient(conn).Range(ctx, &pb.RangeRequest{Key: []byte("health")})
		return err
	})
}

// call runs f on a short-lived connection that carries the cluster's credentials.
func (m *Member) call(ctx context.Context, f func(*grpc.ClientConn) error) error {
	config := m.cluster.ClientConfig(m.ClientURL)
	config.Context = ctx
	client, err := clientv3.New(config)
	if err != nil {
		return err
	}
	defer func() { _ = client.Close() }()
	return f(client.ActiveConnection())
}

// Etcdctl runs etcdctl against this member. See Run for the results.
func (m *Member) Etcdctl(args ...string) (string, error) {
	t := m.cluster.t
	t.Helper()
	return Run(t, Etcdctl(t), append(m.cluster.EtcdctlFlags(m.ClientURL), args...)...)
}

// Get fetches a path from the client URL and returns the status code and body.
func (m *Member) Get(path string) (int, string) {
	m.t.Helper()
	response, err := m.cluster.HTTP().Get(m.ClientURL + path)
	must(m.t, err)
	body, err := io.ReadAll(response.Body)
	must(m.t, errors.Join(err, response.Body.Close()))
	return response.StatusCode, string(body)
}

// Metric returns the sum of a metric over its labels, and fails if there is no such metric.
func (m *Member) Metric(name string) float64 {
	m.t.Helper()
	_, page := m.Get("/metrics")
	var sum float64
	found := false
	for line := range strings.Lines(page) {
		if strings.HasPrefix(line, name+" ") || strings.HasPrefix(line, name+"{") {
			fields := strings.Fields(line)
			value, err := strconv.ParseFloat(fields[len(fields)-1], 64)
			must(m.t, err)
			sum += value
			found = true
		}
	}
	if !found {
		m.t.Fatalf("%s exports no metric %s", m.Name, name)
	}
	return sum
}
