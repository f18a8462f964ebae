// Package upgrade_test runs this release beside, before and after the real
// binary of format 1.
package upgrade_test

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/storage/datadir"
	"github.com/tenure-db/tenure/internal/storage/journal"
	"github.com/tenure-db/tenure/internal/storage/raftlog"
	"github.com/tenure-db/tenure/internal/testing/testbed"
	"github.com/tenure-db/tenure/internal/version"
	"github.com/tenure-db/tenure/internal/wire"
	"github.com/tenure-db/tenure/test/workload"
)

func TestMain(m *testing.M) {
	// These tests mostly wait for members to start.
	if err := flag.Set("test.parallel", "5"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A release is a way to run a member.
type release struct {
	program func(testing.TB) string
	flags   []string
}

var (
	old     = release{program: testbed.Format1Tenure}
	current = release{program: testbed.Tenure}
	holding = release{program: testbed.Tenure, flags: []string{"--hold-format"}}
)

// shortLog makes a member that was away for a moment need a snapshot.
var shortLog = []string{"--snapshot-count=20", "--snapshot-catchup-entries=5"}

// install makes this the release of the member's next start.
func (r release) install(t *testing.T, m *testbed.Member) {
	m.Program = r.program(t)
	m.Flags = slices.Concat(shortLog, r.flags)
}

// replace stops a member and starts it again with this release.
func (r release) replace(t *testing.T, m *testbed.Member) {
	t.Helper()
	m.Stop()
	r.install(t, m)
	m.Start()
}

// found begins a parallel test with a cluster of one member for each release.
func found(t *testing.T, releases ...release) *testbed.Cluster {
	t.Helper()
	t.Parallel()
	c := testbed.New(t, testbed.Options{Size: len(releases)})
	for i, r := range releases {
		r.install(t, c.Members[i])
	}
	c.Start()
	return c
}

func putWithTTL(t *testing.T, m *testbed.Member) error {
	_, err := m.Client().Put(metadata.AppendToOutgoingContext(testbed.Context(t), "tenure-ttl", "300ms"), "timed", "v")
	return err
}

// wantRefusal waits until a member refuses a TTL for exactly the given reasons,
// which are by the name of the member in the way.
func wantRefusal(t *testing.T, m *testbed.Member, reasons map[string]string) {
	t.Helper()
	testbed.Eventually(t, "a refusal that names the members in the way", func() error {
		err := putWithTTL(t, m)
		if err == nil {
			t.Fatal("a TTL was accepted")
		}
		_, list, _ := strings.Cut(err.Error(), "needs format 2, and the cluster is at format 1: ")
		given := map[string]string{}
		for reason := range strings.SplitSeq(list, "; ") {
			var name string
			_, _ = fmt.Sscanf(reason, "member %q", &name)
			_, given[name], _ = strings.Cut(reason, ") ")
		}
		if status.Code(err) != codes.FailedPrecondition || fmt.Sprint(given) != fmt.Sprint(reasons) {
			return err
		}
		return nil
	})
}

func checkDirectoryFormat(m *testbed.Member, want int) error {
	identity, err := os.ReadFile(filepath.Join(datadir.Find(vfs.Default, m.DataDir), "identity"))
	if err == nil && !strings.HasPrefix(string(identity), fmt.Sprintf("tenure format %d\n", want)) {
		return fmt.Errorf("the identity of %s is not at format %d:\n%s", m.Name, want, identity)
	}
	return err
}

func awaitRaise(t *testing.T, members ...*testbed.Member) {
	t.Helper()
	for _, m := range members {
		testbed.Eventually(t, "the raise", func() error { return checkDirectoryFormat(m, 2) })
		testbed.Eventually(t, "a TTL to be accepted", func() error { return putWithTTL(t, m) })
	}
}

func wantFailedStart(t *testing.T, m *testbed.Member, cause string) {
	t.Helper()
	m.Launch()
	if output, err := m.Output(); err == nil || !strings.Contains(output, cause) {
		t.Errorf("%s ended with %v, and did not say %q:\n%s", m.Name, err, cause, output)
	}
}

func TestUpgradeRollbackAndRaiseUnderLoadLoseNothing(t *testing.T) {
	c := found(t, old, old, old)
	w := workload.Start(t, c)
	w.AwaitService(t)
	for _, m := range c.Members {
		holding.replace(t, m)
		w.AwaitService(t)
	}

	// The way back is open after a crash too, with a log still to replay.
	for _, m := range c.Members {
		check(t, checkDirectoryFormat(m, 1))
		m.Kill()
		old.replace(t, m)
		w.AwaitService(t)
	}

	for _, m := range c.Members {
		check(t, checkDirectoryFormat(m, 1))
		current.replace(t, m)
		w.AwaitService(t)
	}
	awaitRaise(t, c.Members...)
	w.AwaitService(t)
	w.Check(t, c)
}

func TestMembersInTheWayAreNamedUntilTheLastGivesWay(t *testing.T) {
	c := found(t, current, holding, old)
	first, second, third := c.Members[0], c.Members[1], c.Members[2]
	wantRefusal(t, first, map[string]string{"m1": "runs with --hold-format", "m2": "runs an older release"})

	table, _ := testbed.Run(t, testbed.Tenure(t), append([]string{"doctor", "--skip-hash"}, c.EtcdctlFlags(c.Endpoints()...)...)...)
	for m, want := range map[*testbed.Member]string{
		first: version.Tenure + " 1, can take 2", second: version.Tenure + " 1, can take 2, held", third: "0.1.0 1",
	} {
		if row := m.ClientURL + " " + version.Etcd + " Tenure " + want + " "; !strings.Contains(strings.Join(strings.Fields(table), " "), row) {
			t.Errorf("doctor has no row %q:\n%s", row, table)
		}
	}

	current.replace(t, second)
	third.Stop()
	wantRefusal(t, first, map[string]string{"m2": "is unreachable"})

	// A learner counts as much as a voter.
	third.Start()
	learner, id := addLearner(t, c)
	old.install(t, learner)
	learner.Start()
	current.replace(t, third)
	wantRefusal(t, first, map[string]string{"m3": "runs an older release"})
	_, err := c.Leader(first, second, third).Client().MemberRemove(testbed.Context(t), id)
	check(t, err)
	awaitRaise(t, first, second, third)
}

func addLearner(t *testing.T, c *testbed.Cluster) (*testbed.Member, uint64) {
	t.Helper()
	client := c.Client()
	learner := c.NewMember()
	var added *clientv3.MemberAddResponse
	testbed.Eventually(t, "a learner to be added", func() (err error) {
		added, err = client.MemberAddAsLearner(testbed.Context(t), []string{learner.PeerURL})
		return err
	})
	return learner, added.Member.ID
}

func TestAfterTheRaiseTheOldReleaseCanNeitherOpenNorJoin(t *testing.T) {
	c := found(t, old)
	m := c.Members[0]
	current.replace(t, m)
	awaitRaise(t, m)

	learner, _ := addLearner(t, c)
	old.install(t, learner)
	wantFailedStart(t, learner, "the cluster uses format 2")

	// The raise reaches a new member in a snapshot, and shuts its directory too.
	current.install(t, learner)
	learner.Start()
	testbed.Eventually(t, "the learner's raise", func() error { return checkDirectoryFormat(learner, 2) })
	// The old release does not look inside member/, where a new directory has its
	// files. It finds the guard there, and takes that for etcd's log.
	for m, refusal := range map[*testbed.Member]string{m: "written by a newer version of Tenure", learner: "which Tenure will not import"} {
		m.Kill()
		old.install(t, m)
		wantFailedStart(t, m, refusal)
		current.install(t, m)
	}
	c.Start()
	awaitRaise(t, m)
	check(t, checkDirectoryFormat(learner, 2))
}

func TestOldReleaseStopsAtARaiseInItsLogAndTheNewOneGoesOn(t *testing.T) {
	c := found(t, old)
	m := c.Members[0]
	m.Stop()

	// This is the log of a member that was rolled back before it applied the raise.
	log, err := raftlog.Open(journal.Options{FS: vfs.Default, Dir: filepath.Join(datadir.Find(vfs.Default, m.DataDir), "log")}, 0)
	check(t, err)
	_, last := log.Span()
	raise := wire.Entry{Commands: []wire.Command{wire.Raise(wire.Format2)}}
	entry := &raftpb.Entry{Index: new(last + 1), Term: new(log.HardState().Term), Data: raise.Marshal()}
	check(t, errors.Join(log.Append(log.HardState(), []*raftpb.Entry{entry}), log.Close()))

	wantFailedStart(t, m, "entry layout 2 is unknown")
	holding.replace(t, m)
	awaitRaise(t, m)
}

func TestSnapshotsPassBetweenTheReleasesInBothDirections(t *testing.T) {
	for name, releases := range map[string][]release{
		"old to new": {old, old, current},
		"new to old": {current, current, old},
	} {
		t.Run(name, func(t *testing.T) {
			c := found(t, releases...)
			w := workload.Start(t, c)
			behind := c.Members[2]
			behind.Stop()
			// Members keep their logs for one that was lately in touch.
			missed := float64(c.Members[0].Status().RaftIndex + 10)
			testbed.Eventually(t, "the logs to pass the stopped member", func() error {
				for _, m := range c.Others(behind) {
					applied := m.Metric("etcd_server_proposals_applied_total")
					if base := applied - m.Metric("tenure_raft_log_entries"); base <= missed {
						return fmt.Errorf("the log of %s starts at %v", m.Name, base)
					}
				}
				return nil
			})
			behind.Start()
			w.Check(t, c)
			if behind.Metric("etcd_network_snapshot_receive_success") == 0 {
				t.Error("the member caught up without a snapshot")
			}
		})
	}
}

func TestLoneFounderStartsAtTheNewestFormatUnlessItHolds(t *testing.T) {
	c := found(t, holding)
	m := c.Members[0]
	wantRefusal(t, m, map[string]string{"m0": "runs with --hold-format"})
	old.replace(t, m)

	m.Stop()
	m.DataDir = t.TempDir()
	current.replace(t, m)
	if log := m.Log(); checkDirectoryFormat(m, 2) != nil || strings.Contains(log, "format was raised") {
		t.Errorf("the founder did not start at format 2:\n%s", log)
	}
	// Holding keeps a cluster where it is, and takes nothing back.
	holding.replace(t, m)
	check(t, putWithTTL(t, m))
}

func TestBackupOfARaisedClusterIsAWayBackToTheOldRelease(t *testing.T) {
	c := found(t, current)
	m, ctx := c.Members[0], testbed.Context(t)
	_, err := m.Client().Put(metadata.AppendToOutgoingContext(ctx, "tenure-ttl", "600.5"), "k", "v")
	check(t, err)
	file, dir := filepath.Join(t.TempDir(), "snapshot"), filepath.Join(t.TempDir(), "data")
	for _, args := range [][]string{
		{"snapshot", "save", file, "--endpoints=" + m.ClientURL},
		{"snapshot", "restore", file, "--data-dir=" + dir, "--name=" + m.Name, "--initial-cluster=" + c.InitialCluster(), "--initial-advertise-peer-urls=" + m.PeerURL},
	} {
		if output, err := testbed.Run(t, testbed.Tenure(t), args...); err != nil {
			t.Fatalf("%v: %s", err, output)
		}
	}
	m.DataDir = dir
	old.replace(t, m)
	client := m.Client()
	key, err := client.Get(ctx, "k")
	check(t, err)
	lease, err := client.TimeToLive(ctx, clientv3.LeaseID(key.Kvs[0].Lease))
	check(t, err)
	if lease.GrantedTTL != 601 {
		t.Errorf("the lease came back with %d s", lease.GrantedTTL)
	}
}

func TestSurvivorOfAMixedClusterIsRaisedOnceItIsForcedToStandAlone(t *testing.T) {
	c := found(t, current, old)
	c.Kill()
	survivor := c.Members[0]
	release{program: testbed.Tenure, flags: []string{"--force-new-cluster"}}.replace(t, survivor)
	awaitRaise(t, survivor)
}
