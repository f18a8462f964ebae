package server

import (
	"fmt"

	"github.com/tenure-db/tenure/internal/audit"
	"github.com/tenure-db/tenure/internal/server/logging"
)

// startAudit opens the audit log, if the member has one.
func (s *Server) startAudit() error {
	cfg := s.cfg.Audit
	if cfg.Path == "" {
		return nil
	}
	file, err := logging.OpenAuditFile(cfg.Path, cfg.Rotation)
	if err != nil {
		return fmt.Errorf("--audit-log: %w", err)
	}
	s.audit = audit.Start(file, audit.Options{Member: s.cfg.Name, Puts: cfg.Puts, Logger: s.log, Metrics: s.metrics})
	s.atStop(s.audit.Close)
	return nil
}
