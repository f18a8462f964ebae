// Package backup_test moves data between real Tenure and etcd processes, by
// snapshot and by data directory, as operators do.
package backup_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// done takes a call's results and keeps the error.
func done[T any](_ T, err error) error { return err }

func put(t *testing.T, client *clientv3.Client, key, value string, options ...clientv3.OpOption) (revision int64) {
	t.Helper()
	r, err := client.Put(testbed.Context(t), key, value, options...)
	check(t, err)
	return r.Header.Revision
}

func wantValue(t *testing.T, client *clientv3.Client, key, want string) {
	t.Helper()
	r, err := client.Get(testbed.Context(t), key)
	check(t, err)
	got := ""
	if len(r.Kvs) > 0 {
		got = string(r.Kvs[0].Value)
	}
	if got != want {
		t.Errorf("%s = %q, want %q", key, got, want)
	}
}

// populate gives a cluster some of everything that a backup must carry, and
// ends by enabling auth.
func populate(t *testing.T, c *testbed.Cluster) {
	t.Helper()
	ctx, client := testbed.Context(t), c.Client()
	for i := range 40 {
		put(t, client, fmt.Sprint("/app/", i%15), strings.Repeat("v", i*i*10))
	}
	deleted, err := client.Delete(ctx, "/app/1", clientv3.WithPrefix())
	check(t, err)
	put(t, client, "/app/1", "again")
	check(t, done(client.Compact(ctx, deleted.Header.Revision, clientv3.WithCompactPhysical())))

	put(t, client, "\x00\xff binary", "\x00")
	put(t, client, "/app/2", strings.Repeat("large", 200_000))
	check(t, done(client.Txn(ctx).Then(clientv3.OpPut("/z", ""), clientv3.OpDelete("/app/3"), clientv3.OpPut("/a", "1")).Commit()))
	for i := range 4 {
		lease, err := client.Grant(ctx, int64(3600+i))
		check(t, err)
		for k := range i {
			put(t, client, fmt.Sprint("/leased/", i, k), "x", clientv3.WithLease(lease.ID))
		}
		if i == 2 {
			check(t, done(client.Revoke(ctx, lease.ID)))
		}
	}
	check(t, errors.Join(
		done(client.Grant(ctx, 7200)),
		done(client.RoleAdd(ctx, "root")),
		done(client.RoleAdd(ctx, "app")),
		done(client.RoleGrantPermission(ctx, "app", "/app/", "/app0", clientv3.PermissionType(clientv3.PermReadWrite))),
		done(client.RoleGrantPermission(ctx, "app", "/a", "", clientv3.PermissionType(clientv3.PermRead))),
		done(client.UserAdd(ctx, "root", "root's secret")),
		done(client.UserAdd(ctx, "app", "app's secret")),
		done(client.UserAddWithOptions(ctx, "certified", "", &clientv3.UserAddOptions{NoPassword: true})),
		done(client.UserGrantRole(ctx, "root", "root")),
		done(client.UserGrantRole(ctx, "app", "app")),
		done(client.AuthEnable(ctx)),
	))
	logIn(c)
}

func logIn(c *testbed.Cluster) { c.Username, c.Password = "root", "root's secret" }

// portrait lists all that clients can see of a populated member, a fact a line.
type portrait []string

func (p *portrait) add(format string, args ...any) { *p = append(*p, fmt.Sprintf(format, args...)) }

func describe(kv *mvccpb.KeyValue) string {
	return fmt.Sprintf("%q=%.20q (%d bytes) created %d modified %d version %d lease %x",
		kv.GetKey(), kv.GetValue(), len(kv.GetValue()), kv.GetCreateRevision(), kv.GetModRevision(), kv.GetVersion(), kv.GetLease())
}

func portray(t *testing.T, c *testbed.Cluster, m *testbed.Member) (p portrait) {
	t.Helper()
	client := m.Client()
	p.addKeys(t, client, m.ClientURL)
	p.addLeases(t, client)
	p.addAuth(t, client)

	config := c.ClientConfig(m.ClientURL)
	config.Username, config.Password = "app", "app's secret"
	limited := testbed.Connect(t, config)
	for _, key := range []string{"/app/1", "/z"} {
		p.add("app reads %s: %v", key, done(limited.Get(testbed.Context(t), key)))
	}
	return p
}

func (p *portrait) addKeys(t *testing.T, client *clientv3.Client, endpoint string) {
	t.Helper()
	ctx := testbed.Context(t)
	all, err := client.Get(ctx, "", clientv3.WithPrefix())
	check(t, err)
	hash, err := client.HashKV(ctx, endpoint, 0)
	check(t, err)
	p.add("revision %d, compacted at %d", all.Header.Revision, hash.CompactRevision)
	p.add("hash %x", hash.Hash)
	p.add("before the compaction: %v", done(client.Get(ctx, "/z", clientv3.WithRev(hash.CompactRevision-1))))
	oldest, err := client.Get(ctx, "", clientv3.WithPrefix(), clientv3.WithRev(hash.CompactRevision))
	check(t, err)
	for _, kv := range slices.Concat(oldest.Kvs, all.Kvs) {
		p.add("key %s", describe(kv))
	}
	watch := client.Watch(ctx, "", clientv3.WithPrefix(), clientv3.WithRev(hash.CompactRevision+1), clientv3.WithPrevKV())
	for seen := int64(0); seen < all.Header.Revision; {
		r, open := <-watch
		if !open || r.Err() != nil {
			t.Fatalf("the history ends at revision %d: %v", seen, r.Err())
		}
		for _, e := range r.Events {
			p.add("%s %s, was %s", e.Type, describe(e.Kv), describe(e.PrevKv))
			seen = e.Kv.ModRevision
		}
	}
}

func (p *portrait) addLeases(t *testing.T, client *clientv3.Client) {
	t.Helper()
	ctx := testbed.Context(t)
	list, err := client.Leases(ctx)
	check(t, err)
	var leases portrait
	for _, l := range list.Leases {
		r, err := client.TimeToLive(ctx, l.ID, clientv3.WithAttachedKeys())
		check(t, err)
		renewed, err := client.KeepAliveOnce(ctx, l.ID)
		check(t, err)
		slices.SortFunc(r.Keys, slices.Compare)
		leases.add("lease %x of %d s, renewed for %d s, holds %q", l.ID, r.GrantedTTL, renewed.TTL, r.Keys)
	}
	slices.Sort(leases)
	*p = append(*p, leases...)
}

func (p *portrait) addAuth(t *testing.T, client *clientv3.Client) {
	t.Helper()
	ctx := testbed.Context(t)
	users, err := client.UserList(ctx)
	check(t, err)
	for _, name := range users.Users {
		user, err := client.UserGet(ctx, name)
		check(t, err)
		p.add("user %s has %v", name, user.Roles)
	}
	roles, err := client.RoleList(ctx)
	check(t, err)
	for _, name := range roles.Roles {
		p.add("role %s", name)
	}
	role, err := client.RoleGet(ctx, "app")
	check(t, err)
	for _, perm := range role.Perm {
		p.add("app may %s %q to %q", perm.PermType, perm.Key, perm.RangeEnd)
	}
}

// wantIn checks that every member of a cluster matches the portrait.
func (p portrait) wantIn(t *testing.T, c *testbed.Cluster) {
	t.Helper()
	logIn(c)
	for _, m := range c.Members {
		got := portray(t, c, m)
		for i := range min(len(got), len(p)) {
			if got[i] != p[i] {
				t.Fatalf("%s, run by %s, differs:\n got %s\nwant %s", m.Name, m.Program, got[i], p[i])
			}
		}
		if len(got) != len(p) {
			t.Fatalf("%s, run by %s, shows %d facts, not %d", m.Name, m.Program, len(got), len(p))
		}
	}
}
