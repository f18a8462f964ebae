// Package tenure runs a member of a Tenure cluster inside a Go program.
//
// [Start] returns a ready [Member], whose client is etcd's own and reaches it
// without a socket. By default the member is a cluster of one and opens no
// port. With [Config.Flags] it can do all that the tenure command can, such as
// serve other programs or be one member of several.
//
// A member leaves the process as it found it. It handles no signal, tunes no
// collector, reads no ETCD_* variable and registers nothing globally, so a
// program may run several. For tests, see package
// [github.com/tenure-db/tenure/tenuretest].
package tenure

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"os"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/tenure-db/tenure/internal/server"
	"github.com/tenure-db/tenure/internal/server/config"
	"github.com/tenure-db/tenure/internal/server/logging"
)

// ErrRemoved is why a member stops once it has been removed from its cluster.
// Its data directory cannot be used again.
var ErrRemoved = server.ErrRemoved

// Config describes a member.
type Config struct {
	// DataDir is the directory of the member's data, which is created if it is
	// missing. Only one member can have it open. It is required, unless Flags
	// name the directory.
	DataDir string

	// Flags are the other settings, written as for the tenure command, as in
	// "--name=a" or "--config-file=member.yaml". Each has the command's default,
	// except that the member listens only on the URLs that are given, and that
	// the log level is warn. See "tenure --help".
	Flags []string

	// Logger receives the member's log. If it is set, the flags that choose the
	// log's level, format and outputs have no effect.
	Logger *slog.Logger
}

// A Member is a running server. It is safe for concurrent use.
type Member struct {
	server *server.Server
	client *clientv3.Client
	done   chan struct{}
	logErr error // Set before done is closed.
}

// Start starts a member, and returns once it has a quorum, has caught up with
// its cluster and serves. So the members of one cluster must be started
// concurrently.
//
// The context covers only the start. If it ends first, or on any other error,
// nothing is left running. Otherwise the caller must call [Member.Close].
func Start(ctx context.Context, cfg Config) (*Member, error) {
	settings, err := config.LoadEmbedded(cfg.DataDir, cfg.Flags)
	if err != nil {
		return nil, err
	}
	logger := cfg.Logger
	closeLog := func() error { return nil }
	if logger == nil {
		logger, closeLog, err = logging.Open(settings.Log, os.Stdout, os.Stderr)
		if err != nil {
			return nil, err
		}
	}
	s, err := server.Start(ctx, settings, server.Options{Logger: logger})
	if err != nil {
		return nil, errors.Join(err, closeLog())
	}

	m := &Member{server: s, done: make(chan struct{})}
	err = s.AwaitReady(ctx)
	if err == nil {
		m.client, err = clientv3.New(m.ClientConfig())
	}
	if err != nil {
		// The cause of the failed start is the one worth reading.
		_ = s.Close()
		_ = closeLog()
		return nil, err
	}
	go func() {
		defer close(m.done)
		<-s.Done()
		// An open client would wait for ever for the member to come back.
		_ = m.client.Close() // It fails only if the caller has closed it already.
		m.logErr = closeLog()
	}()
	return m, nil
}

// Client returns the member's client, which is closed when the member stops. It
// is the same one at each call. Its connection stays inside the process, but is
// otherwise like any other: the same limits and access rules apply.
func (m *Member) Client() *clientv3.Client { return m.client }

// ClientConfig returns the settings of [Member.Client], from which to make
// another client: one with a user name and a password, for example. Such a
// client reaches this member whatever endpoint it is given, and is the caller's
// to close.
func (m *Member) ClientConfig() clientv3.Config {
	dial := func(ctx context.Context, _ string) (net.Conn, error) { return m.server.Dial(ctx) }
	return clientv3.Config{
		Endpoints:   []string{"in-process"},
		DialOptions: []grpc.DialOption{grpc.WithContextDialer(dial)},
		Logger:      zap.NewNop(),
	}
}

// Done returns a channel that is closed once the member has stopped. A member
// stops by itself if its disk fails, or if it is removed from its cluster.
// [Member.Close] then says why.
func (m *Member) Done() <-chan struct{} { return m.done }

// Close stops the member, and frees its ports and its data directory. A leader
// first hands over to another member. If the member had already stopped by
// itself, Close returns why. Further calls return the same.
func (m *Member) Close() error {
	err := m.server.Close()
	<-m.done
	return errors.Join(err, m.logErr)
}
