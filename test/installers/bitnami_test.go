package installers

import (
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// Bitnami's start script runs a member that has data until its log shows one of
// these. It keeps the data after the first, and deletes it after any other.
const (
	stillMember  = "established TCP streaming connection with remote peer"
	removed      = "the member has been permanently removed from the cluster"
	otherMember  = "ignored streaming request; ID mismatch"
	otherCluster = `"error":"cluster ID mismatch"`
	fatal        = `"level":"fatal"`
)

func deadlyTextIn(log string) string {
	for _, text := range []string{removed, otherMember, otherCluster, fatal} {
		if strings.Contains(log, text) {
			return text
		}
	}
	return ""
}

func wantDataKept(t *testing.T, m *testbed.Member, after string) {
	t.Helper()
	if text := deadlyTextIn(m.Log()); text != "" {
		t.Errorf("after %s, %s logged %s:\n%s", after, m.Name, text, m.Log())
	}
}

// trial runs a member as the script does, and returns its log.
func trial(t *testing.T, m *testbed.Member) string {
	t.Helper()
	m.Launch()
	testbed.Eventually(t, "a text that the script waits for", func() error {
		if log := m.Log(); !strings.Contains(log, stillMember) && deadlyTextIn(log) == "" {
			return errors.New("none yet")
		}
		return nil
	})
	m.Stop()
	return m.Log()
}

func wantText(t *testing.T, log, text string) {
	t.Helper()
	if !strings.Contains(log, text) {
		t.Errorf("the log lacks %s:\n%s", text, log)
	}
}

func TestBitnamiKeepsAMemberAndReplacesOneThatIsRefused(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Size: 3})
	m, other := c.Members[0], c.Members[1]
	id := m.ID()
	put(t, m, "k", "v")
	m.Stop()
	wantText(t, trial(t, m), stillMember)
	wantDataKept(t, m, "a plain restart")

	// The script takes any file for data, so it also tries a directory that has lost it.
	kept := m.DataDir
	m.DataDir = t.TempDir()
	log := trial(t, m)
	wantText(t, log, otherMember)
	wantText(t, log, fatal)
	m.DataDir = kept

	c.Leader(c.Others(m)...)
	_, err := other.Client().MemberRemove(testbed.Context(t), id)
	check(t, err)
	for _, remaining := range c.Others(m) {
		remaining.WaitLog(`"member removed"`)
	}
	wantText(t, trial(t, m), removed)

	check(t, os.RemoveAll(m.DataDir))
	printed := addMember(t, other, m.Name, m.PeerURL)
	launch(t, m, nil, append(printed, "ETCD_DATA_DIR="+m.DataDir, "ETCD_LISTEN_PEER_URLS="+m.PeerURL, "ETCD_LISTEN_CLIENT_URLS="+m.ClientURL,
		"ETCD_ON_K8S=yes", "ETCD_DISASTER_RECOVERY=no", "ETCD_CERT_FILE=", "ETCD_AUTO_TLS=false", "ETCD_CONF_FILE=/absent/etcd.yaml"))
	m.WaitReady()
	wantValue(t, m, "k", "v")
	for _, remaining := range c.Others(m) {
		wantDataKept(t, remaining, "refusing another")
	}
}

// The first pod of a change in place finds the others healthy, so the script tries it.
func TestBitnamiKeepsTheDataThroughAChangeInPlace(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Program: testbed.Etcd(t), Size: 3})
	first := c.Members[0]
	put(t, first, "k", "v")
	for _, m := range c.Members {
		m.Stop()
		m.Program = testbed.Tenure(t)
		m.Launch()
		if m == first {
			m.WaitLog("waiting for member")
		}
	}
	first.WaitLog(stillMember)
	first.Stop()
	wantDataKept(t, first, "its trial")

	first.Start()
	for _, m := range c.Members {
		m.WaitReady()
		wantValue(t, m, "k", "v")
		wantDataKept(t, m, "the change")
	}
}

func TestClusterMismatchIsLoggedOnlyOnceTheClusterIsReplaced(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Size: 3})
	c.Kill()
	old := c.Members[0]
	refound := func(m *testbed.Member) {
		m.DataDir = t.TempDir()
		m.Flags = []string{"--initial-cluster-token=another"}
		m.Launch()
	}

	refound(c.Members[1])
	old.Launch()
	old.WaitLog("cluster ID mismatch: this is")
	old.WaitLog("cannot reach a member")
	wantDataKept(t, old, "one stranger")
	old.Stop()

	refound(c.Members[2])
	c.Members[2].WaitReady()
	wantText(t, trial(t, old), otherCluster)
	for _, m := range c.Others(old) {
		wantDataKept(t, m, "a call from the old cluster")
	}
}

func TestNoOtherFailureToStartCostsTheData(t *testing.T) {
	t.Parallel()
	m := testbed.Start(t, testbed.Options{}).Members[0]
	put(t, m, "k", "v")
	fails := func(cause string, flags ...string) {
		t.Helper()
		attempt := *m
		attempt.Flags = flags
		attempt.Launch()
		if attempt.Wait() == 0 {
			t.Errorf("%s: it exited with 0", cause)
		}
		wantText(t, attempt.Log(), `"msg":"member stopped"`)
		wantDataKept(t, &attempt, cause)
	}
	fails("a locked directory", "--listen-client-urls="+testbed.URL(t), "--listen-peer-urls="+testbed.URL(t))
	m.Kill()

	busy, err := net.Listen("tcp", testbed.Addr(t))
	check(t, err)
	defer func() { _ = busy.Close() }()
	fails("a port in use", "--listen-client-urls=http://"+busy.Addr().String(), "--log-level=fatal")
	fails("a missing certificate", "--listen-client-urls=https://"+testbed.Addr(t), "--cert-file=/absent", "--key-file=/absent")

	check(t, filepath.WalkDir(m.DataDir, func(path string, _ fs.DirEntry, err error) error {
		if err == nil && filepath.Ext(path) == ".raft" {
			return os.Remove(path)
		}
		return err
	}))
	fails("damage")

	etcd := testbed.Start(t, testbed.Options{Program: testbed.Etcd(t)}).Members[0]
	put(t, etcd, "k", "v")
	etcd.Stop()
	check(t, os.Truncate(filepath.Join(etcd.DataDir, "member", "snap", "db"), 100))
	fails("a refused import", "--data-dir="+etcd.DataDir)
}
