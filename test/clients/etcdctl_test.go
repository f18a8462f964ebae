//go:build clients

package clients

import (
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// The other etcdctl commands are in test/e2e. This one always takes a minute.
func TestEtcdctlCheckPerfRunsWithoutErrors(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{})
	// Its verdict, and so its exit code, judges the machine as much as the server.
	out, _ := c.Etcdctl("check", "perf", "--load=s", "--auto-compact", "--auto-defrag")
	for _, want := range []string{"Compacted with revision", "Defragmented", "Throughput", "Stddev"} {
		if !strings.Contains(out, want) || strings.Contains(out, "too many errors") {
			t.Fatalf("want %q and no errors in:\n%s", want, out[max(0, len(out)-1000):])
		}
	}
	if left, err := c.Client().Get(testbed.Context(t), "", clientv3.WithPrefix(), clientv3.WithCountOnly()); err != nil || left.Count != 0 {
		t.Fatalf("afterwards the store has %v, %v", left, err)
	}
}
