package move_test

import (
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func TestDirectoryWithDataRefusesToFollow(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{})
	got(c.Client().Put(testbed.Context(t), "k", "mine"))(t)
	m := c.Members[0]
	m.Stop()
	m.Flags = []string{"--follow=" + testbed.URL(t)}
	m.Launch()
	if m.Wait() == 0 {
		t.Error("it exited without an error")
	}
	wantText(t, m.Log(), "--follow would destroy this cluster's own data")
	m.Flags = nil
	m.Start()
	wantValue(t, c.Client(), "k", "mine")
}

func TestFollowerIsNotReadyAndSaysWhy(t *testing.T) {
	t.Parallel()
	etcd := testbed.Start(t, testbed.Options{Program: testbed.Etcd(t), TLS: true, Flags: []string{"--bcrypt-cost=4"}})
	enableAuth(t, etcd)
	unused := testbed.URL(t)
	for why, flag := range map[string]string{
		unused + ": connection refused":      "--follow=" + unused,
		"refuses these credentials":          "--follow-user=root:s3cret-but-wrong",
		"those of a user with the root role": "--follow-user=app:app",
		"signed by unknown authority":        "--follow-cacert=" + testbed.NewCA(t).File,
	} {
		t.Run(strings.TrimPrefix(why, unused+": "), func(t *testing.T) {
			t.Parallel()
			tenure := etcd.NewFollower(1, flag)
			m := tenure.Members[0]
			m.Launch()
			m.WaitLog("the move has a problem")
			testbed.Eventually(t, "the cause", func() error {
				if code, page := m.Get("/readyz"); code != http.StatusServiceUnavailable || !strings.Contains(page, why) {
					return fmt.Errorf("%d: %s", code, page)
				}
				return nil
			})
			status := slices.Concat([]string{"move", "status"}, tenure.EtcdctlFlags(m.ClientURL), []string{"--dial-timeout=1s"})
			output, _ := testbed.Run(t, testbed.Tenure(t), status...)
			wantText(t, output, "it is loading the source")
			if strings.Contains(m.Log(), "s3cret") {
				t.Error("the log has the password")
			}
		})
	}
}

func TestCutoverLeavesASourceWithAnAlarmOrLittleRoomAlone(t *testing.T) {
	t.Parallel()
	ctx := testbed.Context(t)
	etcd := startEtcd(t, 1)
	tenure := etcd.StartFollower(1)
	maintenance := pb.NewMaintenanceClient(etcd.Members[0].Conn())
	alarm := &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, Alarm: pb.AlarmType_CORRUPT, MemberID: 0xabc}
	got(maintenance.Alarm(ctx, alarm))(t)
	wantRefusal(t, tenure, "CORRUPT on member abc", "cutover")
	_, err := tenure.Client().Put(ctx, "k", "")
	wantError(t, err, "corrupt cluster")
	if lifted := got(maintenance.Alarm(ctx, &pb.AlarmRequest{}))(t).Alarms; len(lifted) != 1 {
		t.Fatalf("the source has the alarms %v", lifted)
	}
	alarm.Action = pb.AlarmRequest_DEACTIVATE
	got(maintenance.Alarm(ctx, alarm))(t)

	got(tenure.Client().Put(ctx, "large", strings.Repeat("x", 1<<20)))(t)
	m := etcd.Members[0]
	m.Stop()
	m.Start()
	quota := m.Status().DbSize + 20_000
	m.Stop()
	m.Flags = append(m.Flags, fmt.Sprint("--quota-backend-bytes=", quota))
	m.Start()
	wantRefusal(t, tenure, "of its quota", "cutover")
}

func TestFollowerThatACompactionPassesLoadsAgain(t *testing.T) {
	t.Parallel()
	ctx := testbed.Context(t)
	etcd := startEtcd(t, 1)
	direct := etcd.Client()
	got(direct.Put(ctx, "gone", ""))(t)
	tenure := etcd.StartFollower(1)
	tenure.Kill()
	got(direct.Delete(ctx, "gone"))(t)
	got(direct.Put(ctx, "k", "1"))(t)
	got(direct.Compact(ctx, got(direct.Put(ctx, "k", "2"))(t).Header.Revision))(t)
	got(direct.Put(ctx, "k", "3"))(t)
	tenure.Start()

	client := tenure.Client()
	wantValue(t, client, "k", "3")
	awaitStatus(t, tenure, "following")
	if r := <-client.Watch(ctx, "gone", clientv3.WithRev(3)); r.CompactRevision != 5 {
		t.Errorf("a watch of the revisions that were missed got %+v", r)
	}
	wantText(t, tenure.MustMove("status"), "agree at revision 6")
	wantText(t, tenure.Members[0].Log(), "loading a new snapshot, because", "has compacted revisions")
}

func TestFollowerOfARestoredSourceKeepsItsCopy(t *testing.T) {
	t.Parallel()
	for name, flags := range map[string][]string{"plain": nil, "bumped": {"--bump-revision=1000", "--mark-compacted"}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx := testbed.Context(t)
			etcd := startEtcd(t, 1)
			m := etcd.Members[0]
			got(etcd.Client().Put(ctx, "k", "old"))(t)
			file := t.TempDir() + "/snapshot.db"
			got(m.Etcdctl("snapshot", "save", file))(t)
			direct := etcd.Client()
			for range 50 {
				got(direct.Put(ctx, "k", "new"))(t)
			}
			tenure := etcd.StartFollower(1)
			awaitStatus(t, tenure, "at revision 52 as of")
			etcd.Kill()
			check(t, os.RemoveAll(m.DataDir))
			restore := []string{"snapshot", "restore", file, "--data-dir=" + m.DataDir, "--name=" + m.Name,
				"--initial-cluster=" + etcd.InitialCluster(), "--initial-advertise-peer-urls=" + m.PeerURL}
			got(testbed.Run(t, testbed.Etcdutl(t), append(restore, flags...)...))(t)
			etcd.Start()

			awaitStatus(t, tenure, "the source was restored or replaced")
			_, err := tenure.Client().Put(ctx, "k", "refused")
			wantError(t, err, "no longer follows")
			wantValue(t, tenure.Client(), "k", "new", clientv3.WithSerializable())
			wantRefusal(t, tenure, "no longer follows", "cutover")
			wantValue(t, etcd.Client(), "k", "old")
		})
	}
}

func TestWayBackThatCannotWorkChangesNothingAndSaysWhatToDo(t *testing.T) {
	t.Parallel()
	ctx := testbed.Context(t)
	tenure := testbed.Start(t, testbed.Options{})
	client := tenure.Client()
	got(client.Put(ctx, "k", "mine"))(t)

	other := startEtcd(t, 1)
	got(other.Client().Put(ctx, "other", "data"))(t)
	wantRefusal(t, tenure, "holds other data", "back", "--to="+other.Members[0].ClientURL)
	if revision := other.Members[0].Status().Header.Revision; revision != 2 {
		t.Errorf("somebody else's etcd has gone to revision %d", revision)
	}

	fresh := tenure.NewPeer(testbed.Options{Program: testbed.Etcd(t), Flags: []string{"--max-request-bytes=1000"}})
	to := "--to=" + fresh.Members[0].ClientURL
	wantRefusal(t, tenure, "did not answer in time", "back", to, "--pause", "--timeout=1ms")
	fresh.RestoreFrom(tenure, testbed.Etcdutl(t))
	fresh.Start()
	got(client.Put(ctx, "large", strings.Repeat("x", 2000)))(t)
	wantRefusal(t, tenure, "tenure move back --pause", "back", to)
	got(client.Put(ctx, "k", "still mine"))(t)
}

func TestMoveWorksFromAnEtcdThatWasOnceRestoredWithABump(t *testing.T) {
	t.Parallel()
	ctx := testbed.Context(t)
	origin := testbed.Start(t, testbed.Options{})
	got(origin.Client().Put(ctx, "before", ""))(t)
	etcd := origin.NewPeer(testbed.Options{Program: testbed.Etcd(t)})
	etcd.RestoreFrom(origin, testbed.Etcdutl(t), "--bump-revision=1000", "--mark-compacted")
	etcd.Start()
	tenure := etcd.StartFollower(1)
	wantText(t, tenure.MustMove("status"), "agree at revision 1002")

	client := tenure.Client()
	got(client.Compact(ctx, got(client.Put(ctx, "after", ""))(t).Header.Revision))(t)
	wantText(t, tenure.MustMove("status"), "agree at revision 1003")
	got(client.Delete(ctx, "", clientv3.WithPrefix()))(t)
	wantText(t, tenure.MustMove("cutover"), "at revision 1004")
}

func TestSourceWithAQuorumNeverCountsAsStopped(t *testing.T) {
	t.Parallel()
	etcd := startEtcd(t, 3)
	// The standby can only have connected to the first member.
	used := etcd.Members[0]
	spare := etcd.Members[1]
	spare.Stop()
	standby := etcd.StartFollower(1, "--standby", "--follow="+used.ClientURL+","+spare.ClientURL)
	spare.Start()
	used.Pause()
	wantRefusal(t, standby, "still answers", "cutover", "--force")
	used.Resume()

	enableAuth(t, etcd)
	wantRefusal(t, standby, "still answers", "cutover", "--force")
}

func TestMemberWithoutFollowLetsNobodyThroughBeforeTheUsersArrive(t *testing.T) {
	t.Parallel()
	ctx := testbed.Context(t)
	etcd := startEtcd(t, 1)
	enableAuth(t, etcd)
	etcd.Kill()
	tenure := testbed.Start(t, testbed.Options{Size: 3, Flags: []string{"--follow-user=root:root"}})
	m := tenure.Members[0]
	m.Stop()
	m.Flags = append(m.Flags, "--follow="+etcd.Members[0].ClientURL)
	m.Launch()
	other := tenure.Members[1]
	other.WaitLog("the mode of the move has changed")
	anonymous := pb.NewKVClient(other.Conn())
	_, err := anonymous.Put(ctx, &pb.PutRequest{Key: []byte("k")})
	wantError(t, err, "serves nothing until")
	_, err = anonymous.Range(ctx, &pb.RangeRequest{Key: []byte("k"), Serializable: true})
	wantError(t, err, "serves nothing until")
}

func TestAnotherClustersFenceIsNamedAndSoAreWritesPastALiftedOne(t *testing.T) {
	t.Parallel()
	ctx := testbed.Context(t)
	etcd := startEtcd(t, 1)
	first := etcd.StartFollower(1, "--standby")
	second := etcd.StartFollower(1, "--standby")
	first.MustMove("cutover")
	wantRefusal(t, second, "another Tenure cluster has fenced the source", "cutover")

	got(etcd.Client().AlarmDisarm(ctx, &clientv3.AlarmMember{}))(t)
	got(etcd.Client().Put(ctx, "k", "left behind"))(t)
	awaitStatus(t, first, "writes that this cluster lacks")
	wantText(t, first.MustMove("finish", "--force"), "from revision 1 to 2")
}

func TestLeaseThatIsGrantedAgainUnseenGetsItsNewTTL(t *testing.T) {
	t.Parallel()
	ctx := testbed.Context(t)
	etcd := startEtcd(t, 1)
	leases := pb.NewLeaseClient(etcd.Members[0].Conn())
	got(leases.LeaseGrant(ctx, &pb.LeaseGrantRequest{ID: 7, TTL: 100}))(t)
	tenure := etcd.StartFollower(1, "--standby")
	tenure.Kill()
	got(leases.LeaseRevoke(ctx, &pb.LeaseRevokeRequest{ID: 7}))(t)
	got(leases.LeaseGrant(ctx, &pb.LeaseGrantRequest{ID: 7, TTL: 900}))(t)
	tenure.Start()
	tenure.MustMove("cutover")
	if l := got(tenure.Client().TimeToLive(ctx, 7))(t); l.GrantedTTL != 900 {
		t.Errorf("the lease has a TTL of %d s", l.GrantedTTL)
	}
}
