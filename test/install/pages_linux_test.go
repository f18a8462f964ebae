//go:build clients

package install_test

import (
	"crypto/x509"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

var shellBlock = regexp.MustCompile("(?ms)^ *```sh\n(.*?)^ *```$")

// Each page has a script in testdata/pages, which sets the scene, runs the page's
// blocks of commands as they are written, and checks the outcome. A block that the
// script neither runs nor skips fails the test. testdata/machines.sh explains how.
func TestTheCommandsInTheDocsWorkWithThePackage(t *testing.T) {
	t.Parallel()
	root := testbed.Root(t)
	kit := t.TempDir()
	run(t, kit, []string{"DIST=" + filepath.Join(kit, "dist"), "GOFLAGS=" + os.Getenv("GOFLAGS")},
		filepath.Join(root, "scripts/package"), "linux/"+runtime.GOARCH)
	ca := testbed.NewCA(t)
	cert := ca.Issue("root", func(c *x509.Certificate) { c.DNSNames = []string{"a", "b", "c"} })
	for name, file := range map[string]string{"ca.crt": ca.File, "client.crt": cert.CertFile, "client.key": cert.KeyFile} {
		run(t, kit, nil, "install", "-m644", file, name)
	}

	scripts, _ := filepath.Glob(filepath.Join(root, "test/install/testdata/pages/*.sh"))
	if len(scripts) < 3 {
		t.Fatalf("the scripts are %q", scripts)
	}
	for _, script := range scripts {
		page := strings.TrimSuffix(filepath.Base(script), ".sh") + ".md"
		t.Run(page, func(t *testing.T) {
			t.Parallel()
			line := []string{
				"unshare", "--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc",
				"bash", filepath.Join(root, "test/install/testdata/machines.sh"),
				script, splitIntoBlocks(t, filepath.Join(root, "docs", page)), kit, testbed.Etcd(t), testbed.Etcdctl(t), testbed.Etcdutl(t),
			}
			if os.Geteuid() != 0 {
				line = append([]string{"sudo"}, line...)
			}
			out, err := exec.CommandContext(testbed.Context(t), line[0], line[1:]...).CombinedOutput()
			if err != nil {
				t.Errorf("%v\n%s", err, out)
			}
		})
	}
}

// splitIntoBlocks returns a directory with a file for each block of commands on a page.
func splitIntoBlocks(t *testing.T, page string) string {
	t.Helper()
	text, err := os.ReadFile(page)
	if err != nil {
		t.Fatal(err)
	}
	dir := t.TempDir()
	for i, block := range shellBlock.FindAllSubmatch(text, -1) {
		if err := os.WriteFile(filepath.Join(dir, fmt.Sprintf("%02d", i)), block[1], 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}
