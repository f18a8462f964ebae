package backup_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/storage/datadir"
	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func TestTenureTakesOverAStoppedEtcdsDirectoryOnce(t *testing.T) {
	t.Parallel()
	takeOver(t, testbed.Etcd(t))
}

func takeOver(t *testing.T, etcd string, flags ...string) {
	t.Helper()
	c := start(t, etcd, 1, flags...)
	m := c.Members[0]
	populate(t, c)
	want, was := portray(t, c, m), m.Status().Header
	m.Stop()
	etcdsFiles := filepath.Join(m.DataDir, "member")
	before := fingerprint(t, etcdsFiles)

	m.Program = testbed.Tenure(t)
	m.Start()
	want.wantIn(t, c)
	if now := m.Status().Header; now.ClusterId != was.ClusterId || now.MemberId != was.MemberId {
		t.Errorf("was %v, is %v", was, now)
	}
	put(t, c.Client(), "k", "written to Tenure")
	m.Restart()
	wantValue(t, c.Client(), "k", "written to Tenure")
	after := fingerprint(t, etcdsFiles)
	for path := range before {
		if info, err := os.Stat(path); err != nil || !info.IsDir() && after[path] != before[path] {
			t.Errorf("%s changed: %v", path, err)
		}
	}

	m.Stop()
	check(t, os.RemoveAll(etcdsFiles))
	m.Start()
	wantValue(t, c.Client(), "k", "written to Tenure")
}

func TestTakingOverHonoursASeparateLogDirectory(t *testing.T) {
	t.Parallel()
	takeOver(t, testbed.Etcd(t), "--wal-dir="+filepath.Join(t.TempDir(), "wal"))
}

func TestAClusterThatShrankToOneMemberCanBeTakenOver(t *testing.T) {
	t.Parallel()
	shrinkAndTakeOver(t, testbed.Etcd(t))
}

func shrinkAndTakeOver(t *testing.T, etcd string) {
	t.Helper()
	c := start(t, etcd, 1)
	ctx, client, m := testbed.Context(t), c.Client(), c.Members[0]
	added, err := client.MemberAddAsLearner(ctx, []string{testbed.URL(t)})
	check(t, err)
	check(t, done(client.MemberRemove(ctx, added.Member.ID)))
	put(t, client, "k", "v")
	m.Stop()
	m.Program = testbed.Tenure(t)
	m.Start()
	wantValue(t, client, "k", "v")
	if list, err := client.MemberList(ctx); err != nil || len(list.Members) != 1 {
		t.Errorf("members: %v, %v", list, err)
	}
}

func TestAClusterStartsOnWhatEtcdutlRestored(t *testing.T) {
	t.Parallel()
	source := start(t, testbed.Etcd(t), 1)
	populate(t, source)
	want, file := portray(t, source, source.Members[0]), save(t, testbed.Etcdctl(t), source)

	c := lay(t, testbed.Tenure(t), 3)
	for i, tool := range []string{testbed.Etcdutl(t), testbed.Etcdutl(t), testbed.Tenure(t)} {
		restoreInto(t, tool, file, c, c.Members[i], c.Members[i].DataDir)
	}
	c.Start()
	want.wantIn(t, c)
	put(t, c.Client(), "k", "after")
	c.Kill()
	c.Start()
	wantValue(t, c.Client(), "k", "after")
}

// Kubernetes' own instructions restore with no flag but --data-dir.
func TestAMemberRestoredWithDefaultsRunsUnderItsOwnName(t *testing.T) {
	t.Parallel()
	file := snapshotWith(t, "v")
	for _, tool := range []string{testbed.Etcdutl(t), testbed.Tenure(t)} {
		c := lay(t, testbed.Tenure(t), 1)
		m := c.Members[0]
		run(t, tool, "snapshot", "restore", file, "--data-dir", m.DataDir)
		m.Start()
		wantValue(t, c.Client(), "k", "v")
		list, err := c.Client().MemberList(testbed.Context(t))
		check(t, err)
		if got := list.Members[0]; got.Name != m.Name || got.ID != 0x8e9e05c52164694d {
			t.Errorf("%s: the member is %v", tool, got)
		}
	}
}

func TestALaterRestoreIsImportedButACopyIsNot(t *testing.T) {
	t.Parallel()
	first, second := snapshotWith(t, "first"), snapshotWith(t, "later")
	c := startRestored(t, testbed.Tenure(t), 1, testbed.Etcdutl(t), first)
	m := c.Members[0]
	for _, step := range []struct{ file, want string }{{first, "first"}, {second, "later"}} {
		put(t, c.Client(), "k", "to be rolled back")
		m.Stop()
		staging := filepath.Join(t.TempDir(), "staging")
		restoreInto(t, testbed.Etcdutl(t), step.file, c, m, staging)
		check(t, os.RemoveAll(m.DataDir+"/member"))
		check(t, os.Rename(staging+"/member", m.DataDir+"/member"))
		m.Start()
		wantValue(t, c.Client(), "k", step.want)
	}
	if kept, _ := filepath.Glob(m.DataDir + "/tenure.replaced-*/state"); len(kept) != 2 {
		t.Errorf("the replaced data is in %q", kept)
	}

	put(t, c.Client(), "k", "to be kept")
	m.Stop()
	copied := filepath.Join(t.TempDir(), "copy")
	check(t, os.CopyFS(copied, os.DirFS(m.DataDir)))
	m.DataDir = copied
	m.Start()
	m.Restart()
	wantValue(t, c.Client(), "k", "to be kept")
}

func TestAnOlderRestoreDoesNotReplaceTenuresOwnData(t *testing.T) {
	t.Parallel()
	c := lay(t, testbed.Tenure(t), 1)
	m, staging := c.Members[0], filepath.Join(t.TempDir(), "staging")
	restoreInto(t, testbed.Etcdutl(t), snapshotWith(t, "old"), c, m, staging)
	m.Start()
	m.Stop()
	check(t, os.RemoveAll(m.DataDir+"/member/snap"))
	check(t, os.RemoveAll(m.DataDir+"/member/wal"))
	check(t, os.Rename(staging+"/member/snap", m.DataDir+"/member/snap"))
	check(t, os.Rename(staging+"/member/wal", m.DataDir+"/member/wal"))
	wantTenureToRefuse(t, m, "To keep Tenure's", "To import etcd's")
}

func TestADirectoryThatBothHaveWrittenToIsRefused(t *testing.T) {
	t.Parallel()
	c := lay(t, testbed.Etcd(t), 1)
	m := c.Members[0]
	for i, program := range []string{testbed.Etcd(t), testbed.Tenure(t), testbed.Etcd(t)} {
		check(t, os.RemoveAll(filepath.Join(m.DataDir, "member/wal", datadir.GuardName)))
		m.Program = program
		m.Start()
		put(t, c.Client(), "k", fmt.Sprint(i))
		m.Stop()
	}
	wantTenureToRefuse(t, m, "To keep Tenure's", "To import etcd's")

	check(t, os.Rename(m.DataDir+"/tenure", m.DataDir+"/tenure.old"))
	m.Start()
	wantValue(t, c.Client(), "k", "2")
}

func TestARunningEtcdsDirectoryIsRefused(t *testing.T) {
	t.Parallel()
	etcd := start(t, testbed.Etcd(t), 1)
	m := lay(t, testbed.Tenure(t), 1).Members[0]
	m.DataDir = etcd.Members[0].DataDir
	wantTenureToRefuse(t, m, "etcd is still running")
	put(t, etcd.Client(), "k", "v")
}

func TestOneOfSeveralEtcdMembersIsImportedAloneOnlyByForce(t *testing.T) {
	t.Parallel()
	c := start(t, testbed.Etcd(t), 2)
	m := c.Members[0]
	put(t, m.Client(), "k", "v")
	c.Members[1].Stop()
	m.Stop()
	before := fingerprint(t, m.DataDir)
	change(t, m)
	m.WaitLog("--force-new-cluster")
	m.Stop()
	wantUntouched(t, m.DataDir, before)

	m.Flags = append(m.Flags, "--force-new-cluster")
	m.Start()
	wantValue(t, m.Client(), "k", "v")
	put(t, m.Client(), "k", "alone")
}

func TestAWriteThatIsOnlyInEtcdsLogStopsTheImport(t *testing.T) {
	t.Parallel()
	refuseUnapplied(t, testbed.Etcd(t))
}

func refuseUnapplied(t *testing.T, etcd string) {
	t.Helper()
	c := start(t, etcd, 1, "--backend-batch-interval=1h")
	m := c.Members[0]
	put(t, c.Client(), "k", "acknowledged")
	m.Kill()
	before := fingerprint(t, m.DataDir)
	wantTenureToRefuse(t, m, "writes that its database lacks", "Start etcd on it again", "tenure snapshot restore")
	wantUntouched(t, m.DataDir, before)

	m.Program = etcd
	m.Start()
	m.Stop()
	m.Program = testbed.Tenure(t)
	m.Start()
	wantValue(t, c.Client(), "k", "acknowledged")
}

func TestPartOfAnEtcdDirectoryIsRefusedRatherThanIgnored(t *testing.T) {
	t.Parallel()
	file := snapshotWith(t, "v")
	for _, missing := range []string{"member/wal", "member/snap/db"} {
		c := lay(t, testbed.Tenure(t), 1)
		m := c.Members[0]
		restore(t, testbed.Etcdutl(t), file, c)
		check(t, os.RemoveAll(filepath.Join(m.DataDir, missing)))
		before := fingerprint(t, m.DataDir)
		wantTenureToRefuse(t, m, "will not import")
		wantUntouched(t, m.DataDir, before)
	}
}

func TestMembersRestoredFromDifferentSnapshotsDoNotFormACluster(t *testing.T) {
	t.Parallel()
	same, other := snapshotWith(t, "same"), snapshotWith(t, "else")
	c := lay(t, testbed.Tenure(t), 3)
	for i, file := range []string{same, same, other} {
		restoreInto(t, testbed.Etcdutl(t), file, c, c.Members[i], c.Members[i].DataDir)
		c.Members[i].Launch()
	}
	c.Members[0].WaitReady()
	wantValue(t, c.Members[0].Client(), "k", "same")
	c.Members[2].WaitLog("cluster ID mismatch")
}

func TestAnEtcdThatHasPurgedTheStartOfItsLogCanBeTakenOver(t *testing.T) {
	t.Parallel()
	purgeAndTakeOver(t, testbed.Etcd(t))
}

func purgeAndTakeOver(t *testing.T, etcd string) {
	t.Helper()
	c := start(t, etcd, 1, "--snapshot-count=10")
	m := c.Members[0]
	stopAndPurgeLog(t, m)
	m.Program = testbed.Tenure(t)
	m.Start()
	wantValue(t, c.Client(), "k", "v")
}

func stopAndPurgeLog(t *testing.T, m *testbed.Member) {
	t.Helper()
	ctx, client := testbed.Context(t), m.Client()
	// These fill a 64 MB segment of the log, but not the database.
	never := clientv3.Compare(clientv3.Version("k"), ">", 0)
	for range 75 {
		check(t, done(client.Txn(ctx).If(never).Then(clientv3.OpPut("k", strings.Repeat("v", 1<<20))).Commit()))
	}
	put(t, client, "k", "v")
	m.Stop()
	segments, _ := filepath.Glob(m.DataDir + "/member/wal/*.wal")
	if len(segments) < 2 {
		t.Fatalf("the log is %q", segments)
	}
	check(t, os.Remove(segments[0]))
}

func TestAnEtcdThatWasItselfRecoveredCanBeTakenOver(t *testing.T) {
	t.Parallel()
	c := lay(t, testbed.Etcd(t), 2)
	restore(t, testbed.Etcdutl(t), snapshotWith(t, "v"), c)
	c.Forget(c.Members[1])
	m := c.Members[0]
	m.Flags = []string{"--force-new-cluster"}
	m.Start()
	put(t, c.Client(), "since", "v")
	m.Stop()
	m.Program, m.Flags = testbed.Tenure(t), nil
	m.Start()
	wantValue(t, c.Client(), "k", "v")
	wantValue(t, c.Client(), "since", "v")
}
