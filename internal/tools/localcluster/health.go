package localcluster

import (
	"context"
	"fmt"
	"net/http"
	"time"
)

const (
	healthPoll    = 25 * time.Millisecond
	healthTimeout = time.Second
	startTimeout  = 2 * time.Minute
)

// WaitHealthy returns once every member has answered /health with success. It
// fails at once, quoting the log, if a member is not running.
func (c *Cluster) WaitHealthy(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	for _, m := range c.Members {
		for !c.healthy(ctx, m) {
			if err := c.Exited(); err != nil {
				return err
			}
			select {
			case <-ctx.Done():
				return fmt.Errorf("waiting for member %s: %w; its log ends:\n%s", m.Name, ctx.Err(), m.logTail())
			case <-time.After(healthPoll):
			}
		}
	}
	return nil
}

// Exited describes the first member that is not running, or returns nil.
func (c *Cluster) Exited() error {
	for _, m := range c.Members {
		if p := m.process.Load(); !p.Running() {
			return fmt.Errorf("member %s exited (%s); its log ends:\n%s", m.Name, p.cmd.ProcessState, m.logTail())
		}
	}
	return nil
}

func (c *Cluster) healthy(ctx context.Context, m *Member) bool {
	ctx, cancel := context.WithTimeout(ctx, healthTimeout)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, m.ClientURL+"/health", nil)
	if err != nil {
		return false
	}
	resp, err := c.http.Do(req)
	if err != nil {
		return false
	}
	defer resp.Body.Close()
	return resp.StatusCode == http.StatusOK
}
