package backup_test

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func TestABadFileIsNamedAndLeavesNoDirectory(t *testing.T) {
	t.Parallel()
	good, err := os.ReadFile(snapshotWith(t, "the value"))
	check(t, err)
	for phrase, file := range map[string]string{
		"truncated":            testbed.WriteFile(t, "db", good[:len(good)/2]),
		"checksum":             testbed.WriteFile(t, "db", good[:len(good)-1]),
		"corrupt":              testbed.WriteFile(t, "db", bytes.Replace(good, []byte("the value"), []byte("THE VALUE"), 1)),
		"not an etcd snapshot": testbed.WriteFile(t, "db", []byte("<html>404</html>")),
		"not a regular file":   t.TempDir(),
		"no such file":         filepath.Join(t.TempDir(), "missing"),
	} {
		parent := t.TempDir()
		before := fingerprint(t, parent)
		for _, args := range [][]string{{"snapshot", "status", file}, {"snapshot", "restore", file, "--data-dir", parent + "/a/b"}} {
			out, err := testbed.Run(t, testbed.Tenure(t), args...)
			wantRefusal(t, out, err, file, phrase)
		}
		wantUntouched(t, parent, before)
	}
}

func TestRestoreRefusesBadFlagsAndATargetInUse(t *testing.T) {
	t.Parallel()
	file, target := snapshotWith(t, "v"), t.TempDir()
	run(t, testbed.Tenure(t), "snapshot", "restore", file, "--data-dir", target)
	before := fingerprint(t, target)
	for phrase, flags := range map[string][]string{
		"is not empty":                     nil,
		"give both or neither":             {"--bump-revision=5"},
		"--mark-compacted":                 {"--mark-compacted"},
		"cannot be negative":               {"--bump-revision=-5", "--mark-compacted"},
		`no member named "default"`:        {"--initial-cluster=a=http://127.0.0.1:1"},
		"--initial-cluster:":               {"--initial-cluster=nonsense"},
		"--initial-advertise-peer-urls is": {"--initial-cluster=default=http://127.0.0.1:1", "--initial-advertise-peer-urls=http://127.0.0.1:2"},
		"takes one argument":               {"another.db"},
	} {
		out, err := testbed.Run(t, testbed.Tenure(t), append([]string{"snapshot", "restore", file, "--data-dir", target}, flags...)...)
		wantRefusal(t, out, err, phrase)
	}
	wantUntouched(t, target, before)
}

func TestAMistypedVerbOrAnAbsentServerFailsTheJob(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	out, err := testbed.Run(t, testbed.Tenure(t), "snapshot", "svae", dir+"/db")
	wantRefusal(t, out, err, "svae")
	nobody := testbed.Addr(t)
	out, err = testbed.Run(t, testbed.Tenure(t), "snapshot", "save", dir+"/db", "--endpoints", nobody, "--dial-timeout=1s")
	wantRefusal(t, out, err, nobody)
	if files, err := os.ReadDir(dir); err != nil || len(files) > 0 {
		t.Errorf("left %v, %v", files, err)
	}
}

func TestEtcdsBareDatabaseRestoresOnlyWithoutTheHashCheck(t *testing.T) {
	t.Parallel()
	tenure := testbed.Tenure(t)
	etcd := start(t, testbed.Etcd(t), 1)
	put(t, etcd.Client(), "k", "v")
	etcd.Members[0].Stop()
	db := filepath.Join(etcd.Members[0].DataDir, "member", "snap", "db")
	out, err := testbed.Run(t, tenure, "snapshot", "restore", db, "--data-dir", t.TempDir())
	wantRefusal(t, out, err, "--skip-hash-check")
	wantValue(t, startRestored(t, tenure, 1, tenure, db, "--skip-hash-check").Client(), "k", "v")
}
