package backup_test

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// lay lays out a cluster with cheap password hashes. It does not start it.
func lay(t testing.TB, program string, size int, flags ...string) *testbed.Cluster {
	t.Helper()
	return testbed.New(t, testbed.Options{Program: program, Size: size, Flags: append([]string{"--bcrypt-cost=4"}, flags...)})
}

func start(t testing.TB, program string, size int, flags ...string) *testbed.Cluster {
	t.Helper()
	c := lay(t, program, size, flags...)
	c.Start()
	return c
}

func run(t testing.TB, program string, args ...string) string {
	t.Helper()
	out, err := testbed.Run(t, program, args...)
	if err != nil {
		t.Fatalf("%s %q: %v\n%s", program, args, err, out)
	}
	return out
}

// save runs `snapshot save`, of etcdctl or of Tenure, and returns the file.
func save(t testing.TB, tool string, c *testbed.Cluster) string {
	t.Helper()
	file := filepath.Join(t.TempDir(), "backup.db")
	run(t, tool, slices.Concat([]string{"snapshot", "save", file}, c.EtcdctlFlags(c.Members[0].ClientURL))...)
	return file
}

// restore runs `snapshot restore`, of etcdutl or of Tenure, for each member.
func restore(t testing.TB, tool, file string, c *testbed.Cluster, flags ...string) {
	t.Helper()
	for _, m := range c.Members {
		restoreInto(t, tool, file, c, m, m.DataDir, flags...)
	}
}

func restoreInto(t testing.TB, tool, file string, c *testbed.Cluster, m *testbed.Member, dir string, flags ...string) {
	t.Helper()
	run(t, tool, append([]string{
		"snapshot", "restore", file, "--name", m.Name, "--data-dir", dir,
		"--initial-cluster", c.InitialCluster(), "--initial-advertise-peer-urls", m.PeerURL,
	}, flags...)...)
}

// startRestored starts a new cluster of program on what tool restores from a file.
func startRestored(t testing.TB, program string, size int, tool, file string, flags ...string) *testbed.Cluster {
	t.Helper()
	c := lay(t, program, size)
	restore(t, tool, file, c, flags...)
	c.Start()
	return c
}

// snapshotWith returns a snapshot in which the key "k" has the given value.
func snapshotWith(t *testing.T, value string) string {
	t.Helper()
	c := start(t, testbed.Tenure(t), 1)
	defer c.Kill()
	put(t, c.Client(), "k", value)
	return save(t, testbed.Tenure(t), c)
}

// fingerprint describes every file under a directory, and when it last changed.
func fingerprint(t *testing.T, dir string) map[string]string {
	t.Helper()
	files := map[string]string{}
	check(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		var start [256 << 10]byte // Log segments are mostly preallocated zeros.
		if f, err := os.Open(path); err == nil {
			_, _ = f.Read(start[:]) // A directory has no content.
			check(t, f.Close())
		}
		files[path] = fmt.Sprint(info.Size(), info.ModTime(), sha256.Sum256(start[:]))
		return nil
	}))
	return files
}

func wantUntouched(t *testing.T, dir string, before map[string]string) {
	t.Helper()
	if after := fingerprint(t, dir); !maps.Equal(before, after) {
		t.Errorf("%s changed; it holds %q", dir, slices.Sorted(maps.Keys(after)))
	}
}

// wantRefusal checks that a program failed, with a message and no stack trace.
func wantRefusal(t *testing.T, out string, err error, phrases ...string) {
	t.Helper()
	if err == nil || strings.Contains(out, "goroutine ") {
		t.Fatalf("want a plain refusal, got %v:\n%s", err, out)
	}
	for _, phrase := range phrases {
		if !strings.Contains(out, phrase) {
			t.Errorf("the refusal does not say %q:\n%s", phrase, out)
		}
	}
}

func wantTenureToRefuse(t *testing.T, m *testbed.Member, phrases ...string) {
	t.Helper()
	m.Program = testbed.Tenure(t)
	m.Launch()
	out, err := m.Output()
	wantRefusal(t, out, err, phrases...)
}
