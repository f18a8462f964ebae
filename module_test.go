package tenure_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// The module borrows the requirements of tools/go.mod, so nearly all of it is
// compiled already, for Tenure or for the etcd that other tests run. Under its
// own name it cannot import Tenure's internal packages.
func TestModuleOutsideTheCheckoutEmbedsItBesideEtcd(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	for _, path := range []string{"tools/go.mod", "tools/go.sum", "tools/embedding/embedding_test.go"} {
		content, err := os.ReadFile(path)
		if err == nil {
			err = os.WriteFile(filepath.Join(dir, filepath.Base(path)), content, 0o600)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	run := func(args ...string) string {
		// With cold caches, a build may take longer than the testbed waits.
		out, err := exec.CommandContext(t.Context(), "go", append([]string{"-C", dir}, args...)...).CombinedOutput()
		if err != nil {
			t.Fatalf("go %s: %v\n%s", args[0], err, out)
		}
		return string(out)
	}
	run("mod", "edit", "-module=example.com/app", "-replace=github.com/tenure-db/tenure="+testbed.Root(t))
	if out := run("test", "-vet=off", "-v", "."); !strings.Contains(out, "--- PASS") {
		t.Errorf("no test ran:\n%s", out)
	}
}
