package tenure_test

import (
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"runtime/metrics"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"go.opentelemetry.io/otel"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// descriptors returns what the process has open, for each target with the prefix.
func descriptors(t *testing.T, prefix string) []string {
	links, err := filepath.Glob("/proc/self/fd/*")
	if err != nil {
		t.Fatal(err)
	}
	var targets []string
	for _, link := range links {
		if target, err := os.Readlink(link); err == nil && strings.HasPrefix(target, prefix) {
			targets = append(targets, target)
		}
	}
	return targets
}

func TestMemberOpensNoSocketAndClosesEveryFile(t *testing.T) {
	before := descriptors(t, "socket:")
	dir := t.TempDir()
	m := start(t, dir)
	put(t, m.Client(), "key")
	for _, socket := range descriptors(t, "socket:") {
		if !slices.Contains(before, socket) {
			t.Errorf("it opened %s", socket)
		}
	}
	if len(descriptors(t, dir)) == 0 {
		t.Error("the test cannot see the member's files")
	}
	stop(t, m)
	if left := descriptors(t, dir); len(left) > 0 {
		t.Errorf("it left open %q", left)
	}
}

// globals describes what a server is tempted to change in its process.
func globals(t *testing.T) map[string]string {
	collector := []metrics.Sample{{Name: "/gc/gogc:percent"}, {Name: "/gc/gomemlimit:bytes"}, {Name: "/gc/cycles/forced:gc-cycles"}}
	metrics.Read(collector)
	families, err := prometheus.DefaultGatherer.Gather()
	if err != nil {
		t.Fatal(err)
	}
	limits, err := os.ReadFile("/proc/self/limits")
	if err != nil {
		t.Fatal(err)
	}
	found := map[string]string{
		"default logger":  fmt.Sprintf("%p", slog.Default()),
		"tracer provider": fmt.Sprintf("%p", otel.GetTracerProvider()),
		"propagator":      fmt.Sprintf("%T", otel.GetTextMapPropagator()),
		"resource limits": string(limits),
	}
	for _, sample := range collector {
		found[sample.Name] = fmt.Sprint(sample.Value.Uint64())
	}
	for _, family := range families {
		found[family.GetName()] = "registered"
	}
	return found
}

func TestMemberChangesNothingGlobal(t *testing.T) {
	before := globals(t)
	m := start(t, t.TempDir(), "--enable-distributed-tracing", "--distributed-tracing-address="+testbed.Addr(t))
	put(t, m.Client(), "key")
	if during := globals(t); !maps.Equal(before, during) {
		t.Errorf("before: %q\nduring: %q", before, during)
	}
	// Earlier tests may have registered these, which the comparison would miss.
	for name := range before {
		if strings.HasPrefix(name, "tenure_") || strings.HasPrefix(name, "etcd_") {
			t.Errorf("%s is in the default registry", name)
		}
	}
}
