package move_test

import (
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func TestPromotedStandbyAndItsTenureSourceChangePlaces(t *testing.T) {
	t.Parallel()
	ctx := testbed.Context(t)
	primary := testbed.Start(t, testbed.Options{})
	id := got(primary.Client().Grant(ctx, 600))(t).ID
	standby := primary.StartFollower(1, "--standby")
	for _, value := range []string{"first", "second", "third"} {
		got(primary.Client().Put(ctx, "k", value, clientv3.WithLease(id)))(t)
		wantValue(t, standby.Client(), "k", value)
		_, err := standby.Client().Put(ctx, "k", "refused")
		wantError(t, err, "is a standby")
		wantText(t, standby.MustMove("status"), "as a standby", "agree at revision")
		if value == "third" {
			break
		}
		standby.MustMove("cutover")
		awaitStatus(t, standby, "follows no other")
		primary, standby = standby, primary
		primary.Members[0].Restart()
		if renewed := got(primary.Client().KeepAliveOnce(ctx, id))(t); renewed.TTL != 600 {
			t.Errorf("the lease was renewed for %d s", renewed.TTL)
		}
	}
}

func TestCutoverIsRefusedIfATenureSourceCouldNotFollow(t *testing.T) {
	t.Parallel()
	primary := testbed.Start(t, testbed.Options{Flags: []string{"--bcrypt-cost=4"}})
	enableAuth(t, primary)
	standby := primary.StartFollower(1, "--standby")
	wantRefusal(t, standby, "give its members --follow-user", "cutover")
	got(primary.Client().Put(testbed.Context(t), "k", "still the primary"))(t)
}

func TestStandbyOutlivesItsSourceAndIsPromotedByForce(t *testing.T) {
	t.Parallel()
	ctx := testbed.Context(t)
	etcd := startEtcd(t, 1)
	id := got(etcd.Client().Grant(ctx, 600))(t).ID
	last := got(etcd.Client().Put(ctx, "k", "copied", clientv3.WithLease(id)))(t).Header.Revision
	standby := etcd.StartFollower(1, "--standby")
	wantRefusal(t, standby, "still answers", "cutover", "--force")
	etcd.Kill()

	standby.Members[0].Kill()
	standby.Members[0].Launch()
	client := standby.Client()
	awaitValue(t, client, "k", "copied")
	events := client.Watch(ctx, "k", clientv3.WithRev(last))
	if r := <-events; len(r.Events) != 1 {
		t.Fatalf("a watch without the source got %+v", r)
	}
	awaitStatus(t, standby, "cannot use the source")
	wantText(t, standby.MustMove("cutover", "--force"), "up to revision 2", "Lost: any write or lease that the source acknowledged after 20")
	if r := <-events; r.Err() == nil || r.Err().Error() != rpctypes.ErrCompacted.Error() {
		t.Errorf("after the promotion the watch got %+v", r)
	}
	if revision := got(client.Put(ctx, "new", ""))(t).Header.Revision; revision != last+1_000_000_001 {
		t.Errorf("the first write has the revision %d", revision)
	}
	if l := got(client.TimeToLive(ctx, id))(t); l.TTL < 500 {
		t.Errorf("the lease has %d s left", l.TTL)
	}
}

func TestOldSourceThatOnceFollowedRefusesToBecomeAStandbyWithItsData(t *testing.T) {
	t.Parallel()
	origin := testbed.Start(t, testbed.Options{})
	primary := origin.StartFollower(1, "--standby")
	wantRefusal(t, origin, "names a Tenure cluster", "back", "--to="+primary.Members[0].ClientURL)
	primary.MustMove("cutover")
	m := primary.Members[0]
	m.Stop()
	m.Flags = append(m.Flags, "--follow="+testbed.URL(t))
	m.Launch()
	m.WaitLog("--follow would destroy this cluster's own data")
}
