package backup_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/storage/datadir"
	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func TestEtcdRefusesTenuresDirectoryAndTenureThenCarriesOn(t *testing.T) {
	t.Parallel()
	rollBackByMistake(t, testbed.Etcd(t))
}

func rollBackByMistake(t *testing.T, etcd string) {
	t.Helper()
	for _, imported := range []bool{false, true} {
		for _, flags := range [][]string{nil, {"--wal-dir=" + filepath.Join(t.TempDir(), "wal")}} {
			c := lay(t, etcd, 1, append(flags, quickElections...)...)
			m := c.Members[0]
			if imported {
				m.Start()
				m.Stop()
			}
			m.Program = testbed.Tenure(t)
			m.Start()
			put(t, c.Client(), "k", "v")
			wantEtcdToRefuse(t, etcd, m)
			m.Start()
			wantValue(t, c.Client(), "k", "v")
			m.Kill()
		}
	}
}

func TestEtcdIsStillRefusedAfterMemberWasDeletedUnderARunningImport(t *testing.T) {
	t.Parallel()
	c := startRestored(t, testbed.Tenure(t), 1, testbed.Etcdutl(t), snapshotWith(t, "v"))
	m := c.Members[0]
	check(t, os.RemoveAll(m.DataDir+"/member"))
	wantEtcdToRefuse(t, testbed.Etcd(t), m)
	m.Start()
	wantValue(t, c.Client(), "k", "v")
}

func TestAGuardedDirectoryOfFormat1StillGoesBackToTheRelease(t *testing.T) {
	t.Parallel()
	release := testbed.Format1Tenure(t)
	for name, first := range map[string][]string{
		"the release's":        {release},
		"the release's import": {testbed.Etcd(t), release},
		"an import":            {testbed.Etcd(t)},
		"a new one":            nil,
	} {
		t.Run(name, func(t *testing.T) {
			c := lay(t, release, 1, quickElections...)
			m := c.Members[0]
			for _, program := range first {
				m.Program = program
				m.Start()
				m.Stop()
			}
			m.Program = testbed.Tenure(t)
			m.Flags = []string{"--hold-format"}
			m.Start()
			put(t, c.Client(), "k", "v")
			wantEtcdToRefuse(t, testbed.Etcd(t), m)
			m.Start()
			m.Stop()

			copied := filepath.Join(t.TempDir(), "copy")
			check(t, os.CopyFS(copied, os.DirFS(m.DataDir)))
			m.Flags = nil
			for _, dir := range []string{m.DataDir, copied} {
				m.DataDir = dir
				for _, program := range []string{release, testbed.Tenure(t)} {
					m.Program = program
					m.Start()
					wantValue(t, c.Client(), "k", "v")
					m.Stop()
				}
			}
		})
	}
}

func TestStaleEtcdDataIsNotImportedAgainUnasked(t *testing.T) {
	t.Parallel()
	c := startRestored(t, testbed.Tenure(t), 1, testbed.Etcdutl(t), snapshotWith(t, "stale"))
	m := c.Members[0]
	put(t, c.Client(), "k", "new")
	m.Stop()
	guard := filepath.Join(m.DataDir, "member/wal", datadir.GuardName)
	check(t, os.Remove(guard))
	m.Start()
	wantValue(t, c.Client(), "k", "new")
	m.Stop()

	check(t, os.RemoveAll(m.DataDir+"/tenure"))
	wantTenureToRefuse(t, m, "out of date", guard)
}

func TestARemovedMemberJoinsAfreshOnceMemberIsDeleted(t *testing.T) {
	t.Parallel()
	for name, want := range map[string]struct {
		tool string
		kept int
	}{"inside member": {testbed.Tenure(t), 0}, "beside member": {testbed.Etcdutl(t), 1}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := lay(t, testbed.Tenure(t), 3, "--strict-reconfig-check=false")
			restore(t, want.tool, snapshotWith(t, "v"), c)
			c.Start()
			m := c.Followers()[0]
			ctx := testbed.Context(t)
			client := c.Leader().Client()
			oldID := m.ID()
			m.Stop()
			check(t, done(client.MemberRemove(ctx, oldID)))
			check(t, os.RemoveAll(m.DataDir+"/member"))
			added, err := client.MemberAdd(ctx, []string{m.PeerURL})
			check(t, err)
			m.Join = true
			m.Start()
			m.Restart()
			wantValue(t, m.Client(), "k", "v")
			kept, _ := filepath.Glob(m.DataDir + "/tenure.replaced-*/state")
			if m.ID() != added.Member.ID || len(kept) != want.kept {
				t.Errorf("its ID is %x, was %x, and it kept %q", m.ID(), oldID, kept)
			}
		})
	}
}

func TestJoinTakesARemovedMemberBackOnlyOnceMemberIsGone(t *testing.T) {
	t.Parallel()
	for name, tool := range map[string]string{"inside member": testbed.Tenure(t), "beside member": testbed.Etcdutl(t)} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := lay(t, testbed.Tenure(t), 2, append([]string{"--strict-reconfig-check=false"}, quickElections...)...)
			restore(t, tool, snapshotWith(t, "v"), c)
			c.Start()
			stays, m := c.Leader(), c.Followers()[0]
			oldID := m.ID()
			check(t, done(stays.Client().MemberRemove(testbed.Context(t), oldID)))
			m.Stop()
			testbed.Eventually(t, "format 2", func() error {
				if format := stays.Metric("tenure_cluster_format"); format < 2 {
					return fmt.Errorf("it is %v", format)
				}
				return nil
			})

			m.Flags = []string{"--join=" + stays.ClientURL}
			m.Launch()
			if out, err := m.Output(); err != nil || !strings.Contains(out, "permanently removed") {
				t.Fatalf("with its data: got %v:\n%s", err, out)
			}
			check(t, os.Rename(m.DataDir+"/member", m.DataDir+"/member.bak"))
			m.Start()
			if m.ID() == oldID {
				t.Errorf("its ID is still %x", oldID)
			}
		})
	}
}

// `cp -r` fails only if a name that it has listed is gone when it gets there.
func TestNoNameVanishesFromARunningMembersDirectory(t *testing.T) {
	t.Parallel()
	c := start(t, testbed.Tenure(t), 1, "--snapshot-count=4", "--snapshot-catchup-entries=1")
	m := c.Members[0]
	ctx := testbed.Context(t)
	client := c.Client()
	seen := map[string]bool{}
	value := strings.Repeat("v", 1<<20)
	testbed.Eventually(t, "files of each kind to be removed", func() error {
		for range 5 {
			check(t, done(client.Compact(ctx, put(t, client, "k", value), clientv3.WithCompactPhysical())))
		}
		check(t, done(client.Defragment(ctx, m.ClientURL)))
		paths, _ := filepath.Glob(m.DataDir + "/member/tenure/*/*.*")
		for _, path := range paths {
			seen[path] = true
		}
		emptied := map[string]bool{}
		for path := range seen {
			info, err := os.Stat(path)
			if err != nil { // It may be in the moment between its two files.
				time.Sleep(time.Second)
				info, err = os.Stat(path)
			}
			check(t, err)
			if info.Size() == 0 {
				emptied[filepath.Ext(path)] = true
			}
		}
		if !emptied[".sst"] || !emptied[".raft"] || !emptied[".spare"] {
			return fmt.Errorf("only %v", emptied)
		}
		return nil
	})

	m.Restart()
	wantValue(t, client, "k", value)
	m.Stop()
	for path := range seen {
		if info, err := os.Stat(path); err == nil && info.Size() == 0 && !strings.Contains(path, "marker") {
			t.Errorf("%s outlasted a crash and a stop", path)
		}
	}
}
