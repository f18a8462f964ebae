// Package installers starts Tenure as the programs that install etcd do, with
// their settings, and reads what they read.
package installers

import (
	"strings"
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func put(t *testing.T, m *testbed.Member, key, value string) {
	t.Helper()
	_, err := m.Client().Put(testbed.Context(t), key, value)
	check(t, err)
}

func wantValue(t *testing.T, m *testbed.Member, key, want string) {
	t.Helper()
	got, err := m.Client().Get(testbed.Context(t), key)
	check(t, err)
	if len(got.Kvs) != 1 || string(got.Kvs[0].Value) != want {
		t.Errorf("%s has %v at %s, want %q", m.Name, got.Kvs, key, want)
	}
}

// launch starts a member with these arguments and variables alone.
func launch(t *testing.T, m *testbed.Member, args, env []string) {
	t.Helper()
	cmd := testbed.Command(m.Program, args...)
	cmd.Env = append(cmd.Env, env...)
	m.Process = testbed.Launch(t, cmd)
}

// addMember returns the variables that `etcdctl member add` prints.
func addMember(t *testing.T, through *testbed.Member, name, peerURL string, flags ...string) []string {
	t.Helper()
	var printed string
	testbed.Eventually(t, "the member to be added", func() (err error) {
		printed, err = through.Etcdctl(append([]string{"member", "add", name, "--peer-urls=" + peerURL}, flags...)...)
		return err
	})
	var env []string
	for line := range strings.Lines(printed) {
		if strings.HasPrefix(line, "ETCD_") {
			env = append(env, strings.ReplaceAll(strings.TrimSpace(line), `"`, ""))
		}
	}
	return env
}
