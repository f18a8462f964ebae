package continuous_test

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/archive"
	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func leasesOf(t *testing.T, client *clientv3.Client) map[clientv3.LeaseID]int64 {
	ctx := testbed.Context(t)
	leases := map[clientv3.LeaseID]int64{}
	for _, lease := range must(client.Leases(ctx)).Leases {
		leases[lease.ID] = must(client.TimeToLive(ctx, lease.ID)).GrantedTTL
	}
	return leases
}

// awaitMark waits until the backup has a mark that began after now, and returns its time.
func (r *rig) awaitMark() (marked time.Time) {
	r.t.Helper()
	marked = time.Now()
	// The first may have begun already.
	for range 2 {
		testbed.Eventually(r.t, "a mark", func() error {
			spans := r.list().Spans
			if len(spans) == 0 || !spans[len(spans)-1].To.Time.After(marked.Add(time.Millisecond)) {
				return fmt.Errorf("the spans are %+v", spans)
			}
			marked = spans[len(spans)-1].To.Time
			return nil
		})
	}
	return marked
}

// awaitBases waits until the last span has so many.
func (r *rig) awaitBases(least int) {
	r.t.Helper()
	testbed.Eventually(r.t, "a base", func() error {
		if spans := r.list().Spans; len(spans) == 0 || len(spans[len(spans)-1].Bases) < least {
			return fmt.Errorf("the spans are %+v", spans)
		}
		return nil
	})
}

func atTime(t time.Time) string { return "--time=" + t.Format(archive.TimeLayout) }

// keepsEverything checks history, compaction, leases and auth, by time and at the newest point.
func keepsEverything(t *testing.T, r *rig) {
	must(r.client.UserAdd(r.ctx, "root", "secret"))
	must(r.client.UserGrantRole(r.ctx, "root", "root"))
	r.put("/old", "superseded")
	r.put("/old", "in the base")
	ended := must(r.client.Grant(r.ctx, 500)).ID
	r.put("/leased", "", clientv3.WithLease(ended))
	backup := r.run("--hash-interval=100ms")
	backup.awaitRevision(1)

	r.put("/secret", "plain text")
	r.put("/kept", "", clientv3.WithLease(must(r.client.Grant(r.ctx, 600)).ID))
	must(r.client.Grant(r.ctx, 700))
	before := portrait(t, r.cluster, 0)
	leasesBefore := leasesOf(t, r.client)
	moment := r.awaitMark()

	must(r.client.Revoke(r.ctx, ended))
	r.put("/old", "compacted away")
	r.put("/old", "kept by the compaction")
	must(r.client.Compact(r.ctx, must(r.client.Delete(r.ctx, "/secret")).Header.Revision, clientv3.WithCompactPhysical()))
	backup.awaitRevision(r.put("/old", "newest"))
	r.awaitHashes(r.verify() + 2)
	after := portrait(t, r.cluster, 0)
	leasesAfter := leasesOf(t, r.client)
	backup.stop()

	restored, _ := r.restore(atTime(moment))
	if got := portrait(t, restored, 0); got != before || !maps.Equal(leasesOf(t, restored.Client()), leasesBefore) {
		t.Errorf("by time it has\n%s%v\nand not\n%s%v", got, leasesOf(t, restored.Client()), before, leasesBefore)
	}

	// The file is an ordinary snapshot, so etcd can take it.
	file := filepath.Join(t.TempDir(), "newest.db")
	decode[archive.Rebuilt](t, r.arguments("restore", "--output", file)...)
	etcd := testbed.New(t, testbed.Options{Program: testbed.Etcd(t), Flags: quickMember})
	m := etcd.Members[0]
	must(testbed.Run(t, testbed.Etcdutl(t), "snapshot", "restore", file, "--data-dir", m.DataDir, "--name", m.Name,
		"--initial-cluster", etcd.InitialCluster(), "--initial-advertise-peer-urls", m.PeerURL))
	etcd.Start()
	if got := portrait(t, etcd, 0); got != after || !maps.Equal(leasesOf(t, etcd.Client()), leasesAfter) {
		t.Errorf("at the end it has\n%s%v\nand not\n%s%v", got, leasesOf(t, etcd.Client()), after, leasesAfter)
	}
	must(etcd.Client().UserGet(r.ctx, "root"))
	if content := string(must(os.ReadFile(file))); strings.Contains(content, "compacted away") || !strings.Contains(content, "kept by the compaction") {
		t.Error("the file is not compacted as the source was")
	}
	for _, name := range must(filepath.Glob(r.target + "/*/*")) {
		if content := string(must(os.ReadFile(name))); strings.Contains(content, "plain text") || strings.Contains(content, "/secret") {
			t.Errorf("%s is not encrypted", name)
		}
	}
}

func TestBackupKeepsHistoryLeasesAndUsers(t *testing.T) { onBoth(t, 1, keepsEverything) }

func TestAChangeToAuthIsBackedUp(t *testing.T) {
	onBoth(t, 1, func(t *testing.T, r *rig) {
		must(r.client.UserAdd(r.ctx, "root", "secret"))
		must(r.client.UserGrantRole(r.ctx, "root", "root"))
		must(r.client.AuthEnable(r.ctx))
		out, err := r.run().Output()
		wantFailure(t, out, err, "root role")

		r.cluster.Username = "root"
		r.cluster.Password = "secret"
		backup := r.run()
		backup.awaitRevision(1)
		must(r.cluster.Client().UserAdd(r.ctx, "later", "password"))
		r.awaitBases(2)
		backup.stop()
		restored, _ := r.restore()
		restored.Username = "later"
		restored.Password = "password"
		if _, err := restored.Client().Put(r.ctx, "key", ""); err == nil || !strings.Contains(err.Error(), "permission denied") {
			t.Errorf("a user with no role logged in, and a put gave %v", err)
		}
	})
}

func (r *rig) wantOneSpanUpToNow() {
	r.t.Helper()
	if catalog := r.list(); len(catalog.Spans) != 1 || len(catalog.Spans[0].Bases) != 1 || len(catalog.Problems) > 0 {
		r.t.Errorf("the catalog is %+v", catalog)
	}
	r.wantRestored(portrait(r.t, r.cluster, 0))
}

func TestAnElectionAndAKilledRunnerLeaveNoGap(t *testing.T) {
	t.Parallel()
	r := newRig(t, testbed.Options{Size: 3}, directory(t))
	backup := r.run()
	backup.awaitRevision(r.put("a", "1"))
	leader := r.cluster.Leader()
	leader.Kill()
	backup.awaitRevision(r.put("a", "after the election"))
	backup.Kill()
	r.put("b", "while no runner ran")
	backup = r.run()
	backup.await("tenure_archive_writing", 1)
	r.put("c", "just before SIGTERM")
	backup.stop()
	r.wantOneSpanUpToNow()
}

func twoRunners(t *testing.T, r *rig) {
	first := r.run()
	first.awaitRevision(r.put("a", "1"))
	// The second takes over while the first is frozen, which then wakes believing that it writes.
	first.Pause()
	second := r.run()
	second.awaitRevision(r.put("a", "2"))
	first.Resume()
	first.WaitLog("standing by")
	revision := r.put("a", "3")
	first.awaitRevision(revision)
	second.Kill()
	first.awaitRevision(r.put("a", "4"))
	first.stop()
	r.wantOneSpanUpToNow()
}

func TestASecondRunnerStandsByAndTakesOver(t *testing.T) {
	t.Parallel()
	twoRunners(t, newRig(t, testbed.Options{}, directory(t)))
}

// outage writes several times what the spool holds while the target is away.
func outage(t *testing.T, r *rig, begin, end func()) {
	const spoolBytes = 100_000
	backup := r.run(fmt.Sprint("--spool-bytes=", spoolBytes))
	backup.awaitRevision(1)
	begin()
	var revision int64
	testbed.Eventually(t, "the spool to fill", func() error {
		revision = r.put(fmt.Sprint("key", revision%5), strings.Repeat("v", 10_000))
		if spooled := must(backup.metric("tenure_archive_spool_bytes")); spooled < spoolBytes*8/10 {
			return fmt.Errorf("it holds %v bytes", spooled)
		}
		return nil
	})
	for range 40 {
		revision = r.put("more", strings.Repeat("v", 10_000))
	}
	// The runner's own read buffer counts too, and holds at most a spoolful.
	if spooled := must(backup.metric("tenure_archive_spool_bytes")); spooled > 2*spoolBytes {
		t.Errorf("the spool holds %v bytes", spooled)
	}
	if age := must(backup.metric("tenure_archive_newest_point_age_seconds")); age <= 0 || age > 3600 {
		t.Errorf("the newest point's age is %v", age)
	}
	end()
	backup.awaitRevision(revision)
	backup.stop()
	r.wantOneSpanUpToNow()
}

func TestAnUnwritableTargetIsWaitedOutWithABoundedSpool(t *testing.T) {
	t.Parallel()
	r := newRig(t, testbed.Options{}, directory(t))
	// A link to nowhere is like a share that is not mounted.
	disk := t.TempDir()
	check(t, os.Symlink(disk, r.target))
	outage(t, r, func() { check(t, os.Rename(disk, disk+".away")) }, func() { check(t, os.Rename(disk+".away", disk)) })
}

func TestACompactionThatPassesTheRunnerIsShownAsAGap(t *testing.T) {
	onBoth(t, 1, func(t *testing.T, r *rig) {
		backup := r.run()
		last := r.put("a", "before the gap")
		backup.awaitRevision(last)
		before := portrait(t, r.cluster, 0)
		backup.stop()
		inGap := r.put("a", "in the gap")
		must(r.client.Compact(r.ctx, r.put("a", "at the compaction")))
		backup = r.run()
		backup.await("tenure_archive_gaps_total", 1)
		backup.awaitRevision(r.put("a", "after the gap"))
		backup.stop()

		if out := must(r.backup("list")); !strings.Contains(out, "\ngap: ") || !strings.Contains(out, "compacted") {
			t.Errorf("the list is\n%s", out)
		}
		if out := must(r.backup("verify")); !strings.Contains(out, "there is a gap") {
			t.Errorf("verify printed\n%s", out)
		}
		out, err := r.backup("restore", atRevision(inGap), "--output", filepath.Join(t.TempDir(), "out.db"))
		wantFailure(t, out, err, "in a gap", "compacted", fmt.Sprintf("nearest good points are revision %d ", last))
		r.wantRestored(before, atRevision(last))
		r.wantRestored(portrait(t, r.cluster, 0))
	})
}

func TestARestoredSourceBeginsANewTimeline(t *testing.T) {
	t.Parallel()
	r := newRig(t, testbed.Options{}, directory(t))
	early := r.put("a", "shared")
	backup := r.run()
	backup.awaitRevision(early)
	twice := r.put("a", "first history")
	first := portrait(t, r.cluster, 0)
	backup.awaitRevision(r.put("b", "first history"))

	m := r.cluster.Members[0]
	m.Kill()
	check(t, os.RemoveAll(m.DataDir))
	must(r.backup("restore", atRevision(early), "--data-dir", m.DataDir, "--name", m.Name, "--initial-cluster", r.cluster.InitialCluster()))
	m.Start()
	backup.await("tenure_archive_gaps_total", 1)
	r.put("a", "second history")
	testbed.Eventually(t, "a second span", func() error {
		if spans := r.list().Spans; len(spans) != 2 || spans[1].Timeline != 2 || spans[1].To.Revision != twice {
			return fmt.Errorf("the spans are %+v", spans)
		}
		return nil
	})
	backup.stop()

	out, err := r.backup("restore", atRevision(twice), "--output", filepath.Join(t.TempDir(), "out.db"))
	wantFailure(t, out, err, "timelines 1 and 2", "--timeline")
	if out := must(r.tryRestore()); !strings.Contains(out, "give --timeline 1") {
		t.Errorf("the newest point came with no word of the history before it:\n%s", out)
	}
	// The cluster's own revision of that number holds something else.
	if out := must(r.rewind(atRevision(twice), "--timeline=1", "--from", r.target)); !strings.Contains(out, fmt.Sprintf("--revision %d --timeline 1", twice)) {
		t.Errorf("a rewind printed\n%s", out)
	}
	out, err = r.rewind(atRevision(twice), "--timeline=1")
	wantFailure(t, out, err, "--timeline needs --from")
	r.wantRestored(first, atRevision(twice), "--timeline=1")
	r.wantRestored(portrait(t, r.cluster, 0))
}

func retention(t *testing.T, r *rig) {
	backup := r.run()
	verified := r.put("a", "verified")
	backup.awaitRevision(verified)
	want := portrait(t, r.cluster, 0)
	backup.stop()
	r.verify()

	backup = r.run("--base-interval=200ms", "--retention=300ms")
	r.awaitBases(2)
	expired := r.put("a", "to expire")
	testbed.Eventually(t, "a gap", func() error {
		r.put("a", "later")
		if spans := r.list().Spans; len(spans) != 2 || spans[1].From.Revision <= expired || !strings.Contains(spans[1].Gap, "retention") {
			return fmt.Errorf("the spans are %+v", spans)
		}
		return nil
	})
	backup.stop()
	oldest := r.list().Spans[1].From
	if age := time.Since(oldest.Time); age < 300*time.Millisecond {
		t.Errorf("the oldest point is only %s old", age)
	}
	r.wantRestored(want, atRevision(verified))
	r.wantRestored(portrait(t, r.cluster, oldest.Revision), atRevision(oldest.Revision))
	r.verify()
}

func TestRetentionKeepsWhatItPromisesAndTheLastVerifiedBase(t *testing.T) {
	t.Parallel()
	retention(t, newRig(t, testbed.Options{}, directory(t)))
}

func TestARunnerDoesNotStandByForAnotherCluster(t *testing.T) {
	t.Parallel()
	r := newRig(t, testbed.Options{}, directory(t))
	// With the default interval, a pause of this runner does not pass for its end.
	r.run("--interval=1s").await("tenure_archive_writing", 1)
	out, err := newRig(t, testbed.Options{}, r.place).run().Output()
	wantFailure(t, out, err, "a target of its own")
}

func TestANewKeyAloneRestoresTheNewestPoint(t *testing.T) {
	t.Parallel()
	old := newRig(t, testbed.Options{}, directory(t))
	backup := old.run()
	revision := old.put("a", "under the old key")
	backup.awaitRevision(revision)
	backup.stop()

	r := newRigOn(t, old.cluster, old.place)
	r.put("a", "under the new key")
	backup = r.run()
	r.awaitBases(2)
	backup.stop()
	r.wantRestored(portrait(t, r.cluster, 0))
	out, err := r.tryRestore(atRevision(revision))
	wantFailure(t, out, err, "another key", "with the right key")
	r.wantRestored(portrait(t, r.cluster, revision), atRevision(revision), "--identity", old.identityFile)
}
