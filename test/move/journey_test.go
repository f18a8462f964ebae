package move_test

import (
	"fmt"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func TestMoveInAndBackKeepsKeysLeasesUsersAndWatches(t *testing.T) {
	t.Parallel()
	journey(t, testbed.Etcd(t), testbed.Etcdutl(t))
}

// journey moves from an etcd with TLS and auth, and then back to a fresh one.
func journey(t *testing.T, server, restorer string) {
	ctx := testbed.Context(t)
	etcd := testbed.Start(t, testbed.Options{Program: server, TLS: true, Flags: []string{"--bcrypt-cost=4"}})
	enableAuth(t, etcd)
	direct := etcd.Client()
	leased := got(direct.Grant(ctx, 600))(t).ID
	keyless := got(direct.Grant(ctx, 700))(t).ID
	got(direct.Put(ctx, "app/leased", "1", clientv3.WithLease(leased)))(t)
	for i := range 20 {
		got(direct.Put(ctx, fmt.Sprint("old/", i%7), fmt.Sprint(i)))(t)
	}
	compacted := got(direct.Delete(ctx, "old/1"))(t).Header.Revision
	got(direct.Compact(ctx, compacted, clientv3.WithCompactPhysical()))(t)
	seen := got(direct.Put(ctx, "app/watched", "seen on etcd"))(t).Header.Revision

	tenure := etcd.StartFollower(3)
	root := tenure.Client()
	app := got(loginAs(tenure, "app"))(t)
	defer func() { _ = app.Close() }()
	events := app.Watch(ctx, "app/watched", clientv3.WithRev(seen+1))
	wantEvent := func(value string) {
		t.Helper()
		if r := <-events; len(r.Events) != 1 || string(r.Events[0].Kv.Value) != value {
			t.Fatalf("the watch got %+v, want %q", r, value)
		}
	}

	// Each side shows at once what the other acknowledged.
	put := got(app.Put(ctx, "app/watched", "passed"))(t)
	wantValue(t, direct, "app/watched", "passed")
	wantEvent("passed")
	if put.Header.Revision != seen+1 || put.Header.ClusterId != tenure.Members[0].Status().Header.ClusterId {
		t.Errorf("a passed write has the header %v", put.Header)
	}
	got(direct.Delete(ctx, "old/", clientv3.WithPrefix()))(t)
	if left := got(root.Get(ctx, "old/", clientv3.WithPrefix()))(t).Count; left != 0 {
		t.Errorf("a read after a deletion on etcd found %d keys", left)
	}
	_, err := app.Put(ctx, "forbidden", "")
	wantError(t, err, rpctypes.ErrPermissionDenied.Error())
	_, err = root.RoleAdd(ctx, "new")
	wantError(t, err, "users and roles cannot be changed here")
	granted := got(app.Grant(ctx, 800))(t).ID
	if renewed := got(app.KeepAliveOnce(ctx, granted))(t); renewed.TTL != 800 {
		t.Errorf("a passed renewal gave %d", renewed.TTL)
	}
	wantLeases := func(client *clientv3.Client) {
		t.Helper()
		for id, ttl := range map[clientv3.LeaseID]int64{leased: 600, keyless: 700, granted: 800} {
			if l := got(client.TimeToLive(ctx, id))(t); l.GrantedTTL != ttl || l.TTL < ttl-200 {
				t.Errorf("the lease of %d s is %+v", ttl, l)
			}
		}
		if listed := got(client.Leases(ctx))(t).Leases; len(listed) != 3 {
			t.Errorf("there are the leases %v", listed)
		}
	}
	wantLeases(root)
	got(root.Compact(ctx, seen))(t)
	wantText(t, tenure.MustMove("status"), "following", "agree at revision")

	// A user from just before the cutover comes along, even from an etcd that cannot tell of it.
	addUser(t, direct, "late")
	tenure.MustMove("cutover", "--ignore-stragglers")
	check(t, got(loginAs(tenure, "late"))(t).Close())
	_, err = direct.Put(ctx, "straggler", "")
	wantError(t, err, rpctypes.ErrCorrupt.Error())
	wantText(t, tenure.MustMove("status"), "guarding", "agree at revision")
	got(app.Put(ctx, "app/watched", "on Tenure"))(t)
	wantEvent("on Tenure")
	wantLeases(root)
	wantRefusal(t, tenure, "still answers", "finish")
	etcd.Kill()
	tenure.MustMove("finish")

	tenure.Kill()
	tenure.Start()
	wantText(t, tenure.MustMove("status"), "follows no other")
	var puts []clientv3.Op
	for i := range 100 {
		puts = append(puts, clientv3.OpPut(fmt.Sprint("wide/", i), "", clientv3.WithLease(granted)))
	}
	got(root.Txn(ctx).Then(puts...).Commit())(t)

	fresh := tenure.NewPeer(testbed.Options{Program: server})
	fresh.RestoreFrom(tenure, restorer)
	got(app.Put(ctx, "app/watched", "after the snapshot"))(t)
	wantEvent("after the snapshot")
	got(root.Delete(ctx, "wide/", clientv3.WithPrefix()))(t)
	ended := got(root.Grant(ctx, 600))(t).ID
	got(root.Put(ctx, "brief", "", clientv3.WithLease(ended)))(t)
	got(root.Revoke(ctx, ended))(t)
	fresh.Start()
	tenure.MustMove("back", "--to="+fresh.Members[0].ClientURL)
	wantValue(t, fresh.Client(), "app/watched", "after the snapshot")
	wantLeases(fresh.Client())
	got(app.Put(ctx, "app/watched", "passed back"))(t)
	wantValue(t, fresh.Client(), "app/watched", "passed back")
	wantEvent("passed back")
	wantText(t, tenure.MustMove("status"), "agree at revision", "point the clients at the source")
}
