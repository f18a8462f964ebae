package server

import (
	"context"
	"crypto/tls"
	"net"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/test/bufconn"

	"github.com/tenure-db/tenure/internal/server/config"
	"github.com/tenure-db/tenure/internal/share"
)

const (
	// streamWorkers keep their grown stacks from call to call, where a new
	// goroutine would grow one each time. A call that finds all of them busy
	// gets a goroutine of its own, so they bound nothing.
	streamWorkers = 256
	// loopbackWindowBytes is how much the gateway may have in flight from the API.
	loopbackWindowBytes = 8 << 20
	writeBufferBytes    = 64 << 10
)

// transportOptions tunes the server that speaks to clients' sockets.
func transportOptions(cfg *config.Config) []grpc.ServerOption {
	// gRPC reads zero as its own default, where the flags mean "off".
	policy := keepalive.EnforcementPolicy{MinTime: max(cfg.KeepAliveMinTime, time.Nanosecond), PermitWithoutStream: true}
	pings := keepalive.ServerParameters{Time: cfg.KeepAliveInterval, Timeout: cfg.KeepAliveTimeout}
	if pings.Time == 0 || pings.Timeout == 0 {
		pings = keepalive.ServerParameters{Time: time.Duration(1<<63 - 1)}
	}
	return []grpc.ServerOption{
		grpc.Creds(securedByGate{insecure.NewCredentials()}),
		grpc.KeepaliveEnforcementPolicy(policy),
		grpc.KeepaliveParams(pings),
		grpc.ConnectionTimeout(setupTimeout),
		grpc.MaxConcurrentStreams(cfg.MaxConcurrentStreams),
		grpc.MaxHeaderListSize(maxHeaderBytes),
		grpc.NumStreamWorkers(streamWorkers),
		grpc.WriteBufferSize(writeBufferBytes),
	}
}

// securedByGate tells gRPC about a TLS handshake that has already happened, so
// that the API sees the client's certificate.
type securedByGate struct {
	credentials.TransportCredentials
}

func (s securedByGate) ServerHandshake(c net.Conn) (net.Conn, credentials.AuthInfo, error) {
	secured, ok := c.(*tls.Conn)
	if !ok {
		return s.TransportCredentials.ServerHandshake(c)
	}
	return c, credentials.TLSInfo{
		State:          secured.ConnectionState(),
		CommonAuthInfo: credentials.CommonAuthInfo{SecurityLevel: credentials.PrivacyAndIntegrity},
	}, nil
}

func (s securedByGate) Clone() credentials.TransportCredentials { return s }

// newLoopback returns the two ends of a gRPC connection inside the process. It
// carries no certificate, so its callers have only the rights of their token.
func newLoopback(relay *share.Relay) (net.Listener, *grpc.ClientConn, error) {
	listener := bufconn.Listen(writeBufferBytes)
	client, err := grpc.NewClient("passthrough:///gateway",
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithStaticStreamWindowSize(64<<10), // what a stalled JSON client can leave unread
		grpc.WithStaticConnWindowSize(loopbackWindowBytes),
		grpc.WithIdleTimeout(0),
	)
	return relay.Listener(listener), client, err
}
