package server

import (
	"context"
	"net"
	"net/http"
	"slices"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/tenure-db/tenure/internal/backup"
	"github.com/tenure-db/tenure/internal/backup/takeover"
	"github.com/tenure-db/tenure/internal/connqueue"
)

// takeOver does nothing unless the data directory is that of one of several etcd
// members. It then returns once they all have the same data, and leaves the
// sockets free for the rest of the start.
func (s *Server) takeOver(ctx context.Context, options backup.DataDirOptions) error {
	t, needed, err := takeover.Find(options)
	if err != nil || !needed {
		return err
	}
	defer t.Close()
	// Binding every socket shows a mistake in the settings while etcd can still be
	// put back. Clients are then refused, and so turn to the members that serve.
	network, err := openNetwork(ctx, s.cfg, minClientConnections, s.log, prometheus.NewRegistry())
	if err != nil {
		return err
	}
	defer network.close()
	closeSockets(slices.Concat(network.clients, network.httpClients))
	if err := network.generateCertificates(); err != nil {
		return err
	}

	probes := connqueue.New()
	network.monitorGate.accept(network.monitors, routes{tls: network.clientTLS, http: probes})
	defer takeover.ServeHTTP([]net.Listener{probes}, http.HandlerFunc(answerProbeWhileWaiting), s.log)()
	return t.Run(ctx, network.acceptPeers(), network.dialPeer)
}

func answerProbeWhileWaiting(w http.ResponseWriter, r *http.Request) {
	if r.URL.Path == "/livez" {
		_, _ = w.Write([]byte("ok\n"))
		return
	}
	http.Error(w, "waiting for the other members to change from etcd to Tenure", http.StatusServiceUnavailable)
}
