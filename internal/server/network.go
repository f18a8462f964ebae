package server

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/tenure-db/tenure/internal/connqueue"
	"github.com/tenure-db/tenure/internal/server/config"
	"github.com/tenure-db/tenure/internal/server/tlsconf"
)

// network is a member's sockets, and the certificates that secure them.
type network struct {
	cfg     *config.Config
	log     *slog.Logger
	metrics prometheus.Registerer

	clientTLS, peerTLS *tlsconf.Source // nil until generateCertificates, if automatic

	clients, httpClients, monitors, peers []*socket
	// Each kind of caller has a gate of its own, so that a flood of clients
	// shuts out neither the peers nor the probes.
	clientGate, monitorGate, peerGate *gate
}

// openNetwork loads the certificates and binds every socket. Connections wait
// in the kernel until a gate is told to accept them.
func openNetwork(ctx context.Context, cfg *config.Config, clientLimit int64, log *slog.Logger, metrics prometheus.Registerer) (*network, error) {
	n := &network{
		cfg: cfg, log: log, metrics: metrics,
		clientGate:  newGate("client", clientLimit, log, metrics),
		monitorGate: newGate("metrics", maxMonitorConnections, log, metrics),
		peerGate:    newGate("peer", maxPeerConnections, log, metrics),
	}
	err := n.loadCertificates()
	bind := func(flag string, urls []url.URL) (sockets []*socket) {
		if err == nil {
			sockets, err = listen(ctx, urls, cfg)
			if err != nil {
				err = fmt.Errorf("--%s: %w", flag, err)
			}
		}
		return sockets
	}
	n.peers = bind("listen-peer-urls", cfg.ListenPeerURLs)
	n.clients = bind("listen-client-urls", cfg.ListenClientURLs)
	n.httpClients = bind("listen-client-http-urls", cfg.ListenClientHTTPURLs)
	n.monitors = bind("listen-metrics-urls", cfg.ListenMetricsURLs)
	if err != nil {
		n.close()
		return nil, err
	}
	return n, nil
}

func (n *network) close() {
	closeSockets(slices.Concat(n.clients, n.httpClients, n.monitors, n.peers))
	n.clientGate.close()
	n.monitorGate.close()
	n.peerGate.close()
}

// side is the client or the peer half of the TLS settings.
type side struct {
	name, flagPrefix string
	config.TLS
	urls   []url.URL
	source **tlsconf.Source
}

func (s side) automatic() bool { return s.Auto && s.CertFile == "" }

func (s side) isUsed() bool { return slices.ContainsFunc(s.urls, isSecure) }

func (n *network) sides() []side {
	cfg := n.cfg
	return []side{
		{"client", "--", cfg.ClientTLS, slices.Concat(cfg.ListenClientURLs, cfg.ListenClientHTTPURLs, cfg.ListenMetricsURLs), &n.clientTLS},
		{"peer", "--peer-", cfg.PeerTLS, cfg.ListenPeerURLs, &n.peerTLS},
	}
}

// loadCertificates lets a mistake pass if no URL depends on it. Installers name
// certificate files whether or not TLS is turned on.
func (n *network) loadCertificates() error {
	for _, s := range n.sides() {
		err := n.loadGiven(s)
		if err == nil {
			continue
		}
		if s.isUsed() {
			return err
		}
		n.log.Warn("ignoring TLS settings that no URL needs", "error", err)
		*s.source = tlsconf.Unusable(err)
	}
	return nil
}

func (n *network) loadGiven(s side) error {
	if s.automatic() {
		if s.name == "peer" && (s.ClientCertAuth || s.TrustedCAFile != "") {
			return errors.New("--peer-auto-tls makes certificates that no CA has signed, " +
				"so it cannot be combined with --peer-client-cert-auth or --peer-trusted-ca-file")
		}
		return nil
	}
	if i := slices.IndexFunc(s.urls, isSecure); i >= 0 && s.CertFile == "" {
		return fmt.Errorf("%s needs %[2]scert-file and %[2]skey-file, or %[2]sauto-tls", &s.urls[i], s.flagPrefix)
	}
	return n.loadSide(s, false)
}

// generateCertificates is a separate step because it writes to the data
// directory, which must have been opened, and so found to be ours.
func (n *network) generateCertificates() error {
	for _, s := range n.sides() {
		if !s.automatic() || *s.source != nil {
			continue
		}
		var hosts []string
		for _, u := range s.urls {
			hosts = append(hosts, u.Hostname())
		}
		validity := time.Duration(min(n.cfg.SelfSignedCertYears, 200)) * 365 * 24 * time.Hour // a Duration ends at 292 years
		var err error
		s.CertFile, s.KeyFile, err = tlsconf.SelfSigned(filepath.Join(n.cfg.DataDir, "fixtures", s.name), hosts, validity)
		if err != nil {
			return fmt.Errorf("%sauto-tls: %w", s.flagPrefix, err)
		}
		if err := n.loadSide(s, true); err != nil {
			return err
		}
	}
	return nil
}

func (n *network) loadSide(s side, selfSigned bool) (err error) {
	*s.source, err = tlsconf.Load(tlsconf.Options{
		Side:     s.name,
		CertFile: s.CertFile, KeyFile: s.KeyFile,
		ClientCertFile: s.ClientCertFile, ClientKeyFile: s.ClientKeyFile,
		TrustedCAFile: s.TrustedCAFile, ClientCertAuth: s.ClientCertAuth, CRLFile: s.CRLFile,
		AllowedCNs: s.AllowedCNs, AllowedHostnames: s.AllowedHostnames,
		SelfSigned:   selfSigned,
		CipherSuites: n.cfg.CipherSuites,
		MinVersion:   n.cfg.TLSMinVersion, MaxVersion: n.cfg.TLSMaxVersion,
		Logger: n.log, Metrics: n.metrics,
	})
	if err != nil {
		return fmt.Errorf("%s TLS: %w", s.name, err)
	}
	return nil
}

// logServing names each client socket in etcd's words, which scripts wait for.
func (n *network) logServing() {
	announce := func(sockets []*socket, traffic string) {
		for _, s := range sockets {
			log := n.log.With("traffic", traffic, "address", s.Addr().String())
			if s.secure {
				log.Info("serving client traffic securely")
			}
			if s.plain {
				log.Info("serving client traffic insecurely; this is strongly discouraged!")
			}
		}
	}
	if len(n.httpClients) == 0 {
		announce(n.clients, "grpc+http")
		return
	}
	announce(n.clients, "grpc")
	announce(n.httpClients, "http")
}

// acceptPeers returns listeners that yield the connections of all peer
// sockets, secured and checked.
func (n *network) acceptPeers() []net.Listener {
	to := routes{tls: n.peerTLS, grpc: connqueue.New(), http: connqueue.New(), preferHTTP1: true}
	if !n.cfg.PeerTLS.SkipClientSANVerification {
		to.check = tlsconf.CheckAddress
	}
	n.peerGate.accept(n.peers, to)
	return []net.Listener{to.grpc, to.http}
}

func (n *network) dialPeer(ctx context.Context, peerURL string) (net.Conn, error) {
	dialer := new(net.Dialer)
	if n.cfg.DialFromPeerURL && strings.HasPrefix(peerURL, "http") {
		dialer.LocalAddr = firstIP(n.cfg.AdvertisePeerURLs)
	}
	return dialURL(ctx, dialer, peerURL, n.peerTLS.Client)
}

// dialURL asks secure for the TLS settings, if the URL needs any.
func dialURL(ctx context.Context, dialer *net.Dialer, rawURL string, secure func(host string) *tls.Config) (net.Conn, error) {
	u, err := url.Parse(rawURL)
	if err != nil {
		return nil, err
	}
	kind, address := socketAddress(*u)
	if !isSecure(*u) {
		return dialer.DialContext(ctx, kind, address)
	}
	host := u.Hostname()
	if host == "" {
		host = "localhost" // a Unix socket named by its path
	}
	return (&tls.Dialer{NetDialer: dialer, Config: secure(host)}).DialContext(ctx, kind, address)
}
