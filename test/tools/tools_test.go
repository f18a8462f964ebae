// Package tools tests `tenure doctor` and `tenure soak` as an operator runs
// them. How evidence becomes a verdict is tested in their own packages; here
// the evidence is real.
package tools

import (
	"encoding/json"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func launch(t *testing.T, env []string, args ...string) *testbed.Process {
	t.Helper()
	cmd := testbed.Command(testbed.Tenure(t), args...)
	cmd.Env = append(cmd.Env, env...)
	return testbed.Launch(t, cmd)
}

// outcome waits for a tool that was given "-w json", and decodes its last line.
func outcome[Report any](t *testing.T, p *testbed.Process) (r Report, exit int) {
	t.Helper()
	exit = p.Wait()
	out := strings.TrimSpace(p.Log())
	if err := json.Unmarshal([]byte(out[strings.LastIndexByte(out, '\n')+1:]), &r); err != nil {
		t.Fatalf("exit %d and no JSON: %v\n%s", exit, err, out)
	}
	return r, exit
}

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func TestMistakesExitTwoAndNameTheCause(t *testing.T) {
	t.Parallel()
	nobody := "--endpoints=" + testbed.URL(t)
	missing := filepath.Join(t.TempDir(), "missing", "file")
	for cause, args := range map[string][]string{
		"connecting to":         {"doctor", nobody, "--dial-timeout=100ms"},
		"unknown flag":          {"doctor", nobody, "--nonsense"},
		"needs a password":      {"doctor", nobody, "--user=root"},
		"TLS settings":          {"doctor", nobody, "--cacert=" + missing},
		"unknown output format": {"doctor", nobody, "-w", "xml"},
		"choose from leases":    {"soak", "lease"},
		"cannot be negative":    {"soak", "--rate=-1"},
		"not a count":           {"soak", "expiry", "--count=5"},
		"cannot go with":        {"soak", nobody, "--server=etcd"},
		"--report":              {"soak", "--report=" + missing},
		"no such file":          {"soak", "leases", "--server=" + missing},
	} {
		if p := launch(t, nil, args...); p.Wait() != 2 || !strings.Contains(p.Log(), cause) {
			t.Errorf("%q exited %d, want 2 and %q:\n%s", args, p.Wait(), cause, p.Log())
		}
	}
}
