package server

import (
	"context"
	"crypto/tls"
	"fmt"

	"github.com/tenure-db/tenure/internal/move/mover"
	"github.com/tenure-db/tenure/internal/server/config"
	"github.com/tenure-db/tenure/internal/server/tlsconf"
)

// moverOptions reads the files that the --follow settings name.
func (s *Server) moverOptions() (mover.Options, error) {
	f := s.cfg.Following
	o := mover.Options{
		URLs: f.URLs, Standby: f.Standby, User: f.User, Password: f.Password,
		QuotaBytes: s.cfg.QuotaBytes, Logger: s.log, Metrics: s.metrics,
	}
	certificates, err := tlsconf.Load(tlsconf.Options{
		Side: "follow", TrustedCAFile: f.CAFile, ClientCertFile: f.CertFile, ClientKeyFile: f.KeyFile,
		CipherSuites: s.cfg.CipherSuites, MinVersion: s.cfg.TLSMinVersion, MaxVersion: s.cfg.TLSMaxVersion, Logger: s.log,
	})
	if err != nil {
		return o, fmt.Errorf("TLS for --follow: %w", err)
	}
	// gRPC fills in the name of each host that it dials.
	o.TLS = func() *tls.Config { return certificates.Client("") }
	if f.PasswordFile == "" {
		return o, nil
	}
	o.Password, err = config.ReadPassword(f.PasswordFile)
	if err != nil {
		return o, fmt.Errorf("--follow-password-file: %w", err)
	}
	return o, nil
}

// awaitCopy keeps the API closed until a cluster that starts out by following has
// caught up. It reports false if the member has to stop first.
func (s *Server) awaitCopy(life context.Context) bool {
	err := s.mover.AwaitReady(life)
	if life.Err() == nil && s.node.Err() == nil {
		s.cannotFollow = err
	}
	return err == nil
}
