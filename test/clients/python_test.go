//go:build clients

package clients

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// debianPython is the interpreter that sees Debian's python3-* packages.
const debianPython = "/usr/bin/python3"

func TestPythonLibraries(t *testing.T) {
	t.Parallel()
	for _, library := range []string{"etcd3", "etcd3gw"} {
		t.Run(library, func(t *testing.T) {
			m := testbed.Start(t, testbed.Options{}).Members[0]
			script, err := filepath.Abs(filepath.Join("testdata", "use_"+library+".py"))
			check(t, err)
			port := m.ClientURL[strings.LastIndex(m.ClientURL, ":")+1:]
			if out, err := testbed.Run(t, debianPython, script, port); err != nil || !strings.HasSuffix(out, "passed\n") {
				t.Fatalf("%v:\n%s", err, out)
			}
		})
	}
}
