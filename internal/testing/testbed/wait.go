package testbed

import (
	"context"
	"fmt"
	"testing"
	"time"
)

// Patience bounds every wait. It is there to end a hung test, not to measure
// speed, so it allows for a heavily loaded machine.
const Patience = 90 * time.Second

// Context returns a context that ends with the test, or after twice Patience.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 2*Patience)
	t.Cleanup(cancel)
	return ctx
}

// Eventually calls check until it returns nil. After Patience it fails the test
// with what was awaited and the last error.
func Eventually(t testing.TB, what string, check func() error) {
	t.Helper()
	deadline := time.Now().Add(Patience)
	for pause := 5 * time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s: %v", what, err)
		}
		time.Sleep(pause)
	}
}

// LogsWithin is a check for Eventually: that no member's raft log holds more
// than so many entries.
func LogsWithin(members []*Member, entries float64) error {
	for _, m := range members {
		if kept := m.Metric("tenure_raft_log_entries"); kept > entries {
			return fmt.Errorf("%s keeps %v entries", m.Name, kept)
		}
	}
	return nil
}
