// Package tlsconf turns certificate files and policy into TLS configurations.
//
// Every handshake sees the files as they are at that moment, so certificates,
// the trusted CA and the revocation list all change without a restart. A file
// that is missing or half written never takes a port down: the last good
// content stays in use, and the failure is logged and counted. Sessions are
// never resumed, so each connection passes the current checks in full.
package tlsconf

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// Options describes one side of a member: its client ports or its peer ports.
type Options struct {
	// Side is "client" or "peer". It labels logs and metrics.
	Side string

	// CertFile and KeyFile are presented to those who connect to us. Without
	// them a Source can only dial.
	CertFile, KeyFile string
	// ClientCertFile and ClientKeyFile are presented when we dial. They
	// default to CertFile and KeyFile.
	ClientCertFile, ClientKeyFile string

	// TrustedCAFile verifies the other end. As in etcd, naming it makes a
	// client certificate mandatory. Empty means the system's roots.
	TrustedCAFile string
	// ClientCertAuth makes a client certificate mandatory.
	ClientCertAuth bool
	// CRLFile lists revoked certificates, in PEM or DER.
	CRLFile string
	// AllowedCNs and AllowedHostnames, when set, admit only a certificate
	// that carries one of the names.
	AllowedCNs, AllowedHostnames []string
	// SelfSigned dials without verifying the other end, because members with
	// generated certificates share no CA. It encrypts but does not authenticate.
	SelfSigned bool

	// CipherSuites applies to TLS 1.2. Empty means Go's choice.
	CipherSuites []uint16
	// MinVersion defaults to TLS 1.2, and MaxVersion to the newest.
	MinVersion, MaxVersion uint16

	Logger  *slog.Logger
	Metrics prometheus.Registerer
}

// Source hands out TLS configurations that follow the files. It is safe for
// concurrent use.
type Source struct {
	opts Options
	// Each is nil when its file is not configured.
	serving, dialing *watched[*tls.Certificate]
	trusted          *watched[*x509.CertPool]
	revoked          *watched[revocations]
	// unusable, if set, fails every handshake.
	unusable error
}

// Unusable returns a Source for settings that could not be loaded. It cannot
// serve, and whatever it dials fails with the cause rather than going unchecked.
func Unusable(cause error) *Source { return &Source{unusable: cause} }

// Load reads the files once, so that a mistake stops the start rather than
// the first handshake.
func Load(opts Options) (*Source, error) {
	s := &Source{opts: opts}
	if len(opts.AllowedCNs)+len(opts.AllowedHostnames) > 0 && !s.verifiesClients() {
		return nil, errors.New("allowed certificate names need a trusted CA file: without one no certificate is checked")
	}
	metrics := promauto.With(opts.Metrics)
	labels := prometheus.Labels{"side": opts.Side}
	failures := metrics.NewCounter(prometheus.CounterOpts{
		Name: "tenure_tls_reload_failures_total", ConstLabels: labels,
		Help: "Changes to a certificate, key, CA or CRL file that could not be loaded.",
	})
	r := reporter{log: opts.Logger.With("side", opts.Side), failures: failures}

	var errs [4]error
	s.serving, errs[0] = watch(r, "certificate and key", parseKeyPair, opts.CertFile, opts.KeyFile)
	s.dialing, errs[1] = watch(r, "client certificate and key", parseKeyPair, opts.ClientCertFile, opts.ClientKeyFile)
	s.trusted, errs[2] = watch(r, "trusted CA", parsePool, opts.TrustedCAFile)
	s.revoked, errs[3] = watch(r, "revocation list", parseCRL, opts.CRLFile)
	if err := errors.Join(errs[:]...); err != nil {
		return nil, err
	}
	if s.dialing == nil {
		s.dialing = s.serving
	}
	if s.serving != nil {
		metrics.NewGaugeFunc(prometheus.GaugeOpts{
			Name: "tenure_tls_certificate_expiry_timestamp_seconds", ConstLabels: labels,
			Help: "When the certificate being served expires, in Unix time.",
		}, func() float64 { return float64(s.serving.current().Leaf.NotAfter.Unix()) })
	}
	return s, nil
}

// Server returns the configuration for one incoming handshake, offering the
// given ALPN protocols. Options.CertFile must have been set.
func (s *Source) Server(protocols ...string) *tls.Config {
	c := s.base()
	c.NextProtos = protocols
	c.Certificates = []tls.Certificate{*s.serving.current()}
	if s.verifiesClients() {
		c.ClientAuth = tls.RequireAndVerifyClientCert
		c.ClientCAs = s.trusted.current()
	}
	return c
}

// Client returns the configuration for one outgoing handshake with host.
func (s *Source) Client(host string) *tls.Config {
	c := s.base()
	c.ServerName = host
	c.RootCAs = s.trusted.current()
	c.InsecureSkipVerify = s.opts.SelfSigned || s.unusable != nil // verify has the last word.
	if s.dialing != nil {
		// Offered even when the other end names different CAs, so that it
		// reports "unknown authority" instead of "no certificate".
		c.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			return s.dialing.current(), nil
		}
	}
	return c
}

func (s *Source) verifiesClients() bool {
	return s.opts.ClientCertAuth || s.opts.TrustedCAFile != ""
}

func (s *Source) base() *tls.Config {
	c := &tls.Config{
		MinVersion:             tls.VersionTLS12,
		MaxVersion:             s.opts.MaxVersion,
		SessionTicketsDisabled: true,
		VerifyConnection:       s.verify,
	}
	c.MinVersion = max(c.MinVersion, s.opts.MinVersion)
	if len(s.opts.CipherSuites) > 0 {
		c.CipherSuites = s.opts.CipherSuites
	}
	return c
}

// verify runs after crypto/tls has checked the chain.
func (s *Source) verify(state tls.ConnectionState) error {
	if s.unusable != nil {
		return s.unusable
	}
	if len(state.PeerCertificates) == 0 {
		return nil // none was required
	}
	revoked := s.revoked.current()
	// A verified chain may hold intermediates that the other end did not send.
	for _, cert := range slices.Concat(state.PeerCertificates, slices.Concat(state.VerifiedChains...)) {
		if revoked.has(cert) {
			return fmt.Errorf("certificate with serial %x is revoked", cert.SerialNumber)
		}
	}
	leaf := state.PeerCertificates[0]
	if names := s.opts.AllowedCNs; len(names) > 0 && !slices.Contains(names, leaf.Subject.CommonName) {
		return fmt.Errorf("certificate's common name %q is not among the allowed %q", leaf.Subject.CommonName, names)
	}
	covers := func(host string) bool { return leaf.VerifyHostname(host) == nil }
	if hosts := s.opts.AllowedHostnames; len(hosts) > 0 && !slices.ContainsFunc(hosts, covers) {
		return fmt.Errorf("certificate is valid for none of the allowed hosts %q", hosts)
	}
	return nil
}
