//go:build linux

// Package bench_test runs the benchmark briefly, so that it keeps working. It
// judges no speed.
package bench_test

import (
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/tenure-db/tenure/internal/testing/testbed"
	"github.com/tenure-db/tenure/internal/tools/bench"
)

func TestScenariosGiveFiguresAndLeaveOnlyProfiles(t *testing.T) {
	for name, want := range map[string]string{
		"put-tls":      `\| put-tls \| 1 \| [1-9]`,
		"put-ttl":      `\| put-ttl \| 1 \| [1-9]`,
		"txn":          `\| txn \| 1 \| [1-9]`,
		"list-writes":  `\| list-writes \| 1 \| [1-9]`,
		"watch":        `\| watch \| 1 \| [1-9]`,
		"lock":         `\| lock \| 1 \| [1-9]`,
		"keepalive":    `\| keepalive \| 1 \| [1-9]`,
		"million":      `restart after SIGKILL, s \| [0-9]`,
		"large":        `page-hot: ops/s \| [1-9]`,
		"leases":       `leases lost \| 0 \|`,
		"expiry-rest":  `least lateness, ms \| [0-9]`,
		"rtt-50ms":     `\| rtt-50ms \| 3 \| [1-9][0-9,.]* \| ([5-9][0-9]|[1-9][0-9,]{2})`, // No read beats the round trip.
		"unread-lists": `list p99 alone, ms \| [0-9]`,
		"failover":     `\| failover \| 3 \| writes succeed again, ms \| [0-9]`,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			scenarios, err := bench.Select([]string{name})
			if err != nil {
				t.Fatal(err)
			}
			o := bench.Options{
				Servers: []bench.Server{{Name: "tenure", Binary: testbed.Tenure(t)}},
				Members: []int{1}, Rounds: 1, Duration: time.Second, Scale: 0.01,
				Dir: t.TempDir(), ProfileDir: t.TempDir(), Progress: io.Discard,
			}
			report, err := bench.Run(t.Context(), scenarios, o)
			if err != nil {
				t.Fatal(err)
			}
			if table := report.Markdown(); !regexp.MustCompile(want).MatchString(table) {
				t.Errorf("want %s in:\n%s", want, table)
			}
			if left, _ := os.ReadDir(o.Dir); len(left) > 0 {
				t.Errorf("left behind: %v", left)
			}
			profiles, _ := filepath.Glob(filepath.Join(o.ProfileDir, "*-leader.prof"))
			if scenarios[0].Group == bench.Workloads && len(profiles) != 1 {
				t.Errorf("got profiles %v, want the leader's", profiles)
			}
		})
	}
}

func TestSlowDiskWithoutStraceSaysWhatIsMissing(t *testing.T) {
	servers := []bench.Server{{Name: "tenure", Binary: testbed.Tenure(t)}}
	t.Setenv("PATH", "")
	scenarios, err := bench.Select([]string{"overload"})
	if err != nil {
		t.Fatal(err)
	}
	_, err = bench.Run(t.Context(), scenarios, bench.Options{Servers: servers, Dir: t.TempDir(), Progress: io.Discard})
	if err == nil || !strings.Contains(err.Error(), "needs strace") {
		t.Errorf("got %v", err)
	}
}
