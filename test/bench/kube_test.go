//go:build linux && clients

package bench_test

import (
	"io"
	"regexp"
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
	"github.com/tenure-db/tenure/internal/tools/bench"
)

func TestKubeScenarioHearsAndListsEveryObject(t *testing.T) {
	scenarios, err := bench.Select([]string{"kube"})
	if err != nil {
		t.Fatal(err)
	}
	report, err := bench.Run(t.Context(), scenarios, bench.Options{
		Servers:       []bench.Server{{Name: "tenure", Binary: testbed.Tenure(t)}},
		KubeAPIServer: testbed.KubeAPIServer(t),
		Scale:         0.011, // Two pages.
		Dir:           t.TempDir(),
		Progress:      io.Discard,
	})
	if err != nil {
		t.Fatal(err)
	}
	want := `(?s)create: ops/s \| [1-9].*update: ops/s \| [1-9].*watch: p99, ms \| [0-9].*restart: time, s \| [0-9]`
	if table := report.Markdown(); !regexp.MustCompile(want).MatchString(table) {
		t.Errorf("want %s in:\n%s", want, table)
	}
}
