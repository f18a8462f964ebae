package continuous_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/rewind"
	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func (r *rig) rewind(flags ...string) (string, error) {
	r.t.Helper()
	connection := r.cluster.EtcdctlFlags(r.cluster.Endpoints()...)
	return testbed.Run(r.t, testbed.Tenure(r.t), slices.Concat([]string{"rewind", "--prefix=/app/", "--identity", r.identityFile}, connection, flags)...)
}

func (r *rig) wantKeys(want string) {
	r.t.Helper()
	var pairs []string
	for _, kv := range must(r.client.Get(r.ctx, "", clientv3.WithPrefix())).Kvs {
		pairs = append(pairs, fmt.Sprintf("%s=%s", kv.Key, kv.Value))
	}
	if got := strings.Join(pairs, " "); got != want {
		r.t.Errorf("the keys are %q, and not %q", got, want)
	}
}

func TestRewindPutsOnePrefixBack(t *testing.T) {
	onBoth(t, 1, func(t *testing.T, r *rig) {
		backup := r.run()
		backup.awaitRevision(1)
		lease := must(r.client.Grant(r.ctx, 600)).ID
		ended := must(r.client.Grant(r.ctx, 600)).ID
		r.put("/app/lock", "old", clientv3.WithLease(lease))
		r.put("/app/session", "old", clientv3.WithLease(ended))
		var good int64
		for _, key := range []string{"/app/same", "/app/changed", "/app/deleted", "/apple"} {
			good = r.put(key, "old")
		}
		moment := r.awaitMark()
		makeMistakes := func() int64 {
			must(r.client.Delete(r.ctx, "/app/deleted"))
			r.put("/app/changed", "new")
			r.put("/app/lock", "new", clientv3.WithLease(lease))
			r.put("/apple", "new")
			return r.put("/app/added\x1b[2J", "new")
		}
		must(r.client.Revoke(r.ctx, ended))
		mistaken := makeMistakes()

		const plan = `delete "/app/added\x1b[2J"
update /app/changed
create /app/deleted
skip   /app/lock (leased)
skip   /app/session (leased)
`
		if out := must(r.rewind(atRevision(good))); !strings.HasPrefix(out, plan) || r.cluster.Members[0].Status().Header.Revision != mistaken {
			t.Errorf("without --apply, it wrote something, or printed\n%s", out)
		}
		if out := must(r.rewind(atRevision(good), "--prefix=/mistyped/")); !strings.Contains(out, "No key begins with") {
			t.Errorf("for a mistyped prefix it printed\n%s", out)
		}
		must(r.rewind(atRevision(good), "--apply"))
		r.wantKeys("/app/changed=old /app/deleted=old /app/lock=new /app/same=old /apple=new")
		if out := must(r.rewind(atRevision(good), "--apply")); !strings.Contains(out, "Put 0 keys back") {
			t.Errorf("the second time it printed\n%s", out)
		}

		mistaken = makeMistakes()
		backup.awaitRevision(mistaken)
		must(r.client.Compact(r.ctx, mistaken))
		out, err := r.rewind(atRevision(good))
		wantFailure(t, out, err, "compacted", "--from")
		out, err = r.rewind(atTime(moment))
		wantFailure(t, out, err, "--time needs --from")
		if out := must(r.rewind(atTime(moment), "--from", r.target, "--include-leased", "--apply")); !strings.Contains(out, "/app/session (lease ended)") {
			t.Errorf("with leased keys it printed\n%s", out)
		}
		r.wantKeys("/app/changed=old /app/deleted=old /app/lock=old /app/same=old /apple=new")
	})
}

func TestRewindSparesLaterWritesAndFinishesAfterAnInterruption(t *testing.T) {
	t.Parallel()
	r := newRig(t, testbed.Options{}, place{})
	// These take more than one page to read.
	const keys = 600
	var good int64
	for batch := range slices.Chunk(make([]clientv3.Op, keys), 100) {
		for i := range batch {
			batch[i] = clientv3.OpPut(fmt.Sprintf("/app/%d-%02d", good, i), "old")
		}
		good = must(r.client.Txn(r.ctx).Then(batch...).Commit()).Header.Revision
	}
	must(r.client.Delete(r.ctx, "/app/", clientv3.WithPrefix()))
	r.put("/app/0-01", "mistake")
	r.put("/app/!", "mistake")

	rewinder := rewind.Rewinder{KV: r.client, Prefix: "/app/", Timeout: testbed.Patience}
	changes := must(rewinder.Plan(r.ctx, rewinder.History(good)))
	// The plan begins with a deletion, a creation and an update.
	for _, change := range changes[:3] {
		r.put(string(change.Key), "written meanwhile")
	}
	check(t, rewinder.Apply(r.ctx, changes[:3], func(int) {}))
	r.wantKeys("/app/!=written meanwhile /app/0-00=written meanwhile /app/0-01=written meanwhile")
	if changes[0].Outcome != rewind.Conflict {
		t.Errorf("the outcome is %q", changes[0].Outcome)
	}

	ctx, interrupt := context.WithCancel(r.ctx)
	defer interrupt()
	if err := rewinder.Apply(ctx, changes, func(int) { interrupt() }); err == nil {
		t.Fatal("an interrupted rewind succeeded")
	}
	// Writes that were in flight may still land, and then look like someone else's.
	testbed.Eventually(t, "the rewind to finish", func() error {
		_, err := r.rewind(atRevision(good), "--apply")
		return err
	})
	now := must(r.client.Get(r.ctx, "/app/", clientv3.WithPrefix()))
	if out := must(r.rewind(atRevision(good))); now.Count != keys || !strings.Contains(out, "is as it was") {
		t.Errorf("there are %d keys, and it printed\n%s", now.Count, out)
	}
}

func TestRewindSaysWhyItCannotReachTheCluster(t *testing.T) {
	t.Parallel()
	out, err := testbed.Run(t, testbed.Tenure(t), "rewind", "--prefix=/app/", atRevision(1), "--endpoints", testbed.URL(t))
	wantFailure(t, out, err, "connection refused")
}

func TestRewindAppliesAnotherClustersBackupOnlyIfToldTo(t *testing.T) {
	t.Parallel()
	other := copyFixture(t)
	r := newRig(t, testbed.Options{}, place{})
	r.put("/app/ours", "kept")
	flags := []string{"--from", other.target, "--identity", other.identityFile, atRevision(fixtureRevision), "--apply"}
	out, err := r.rewind(flags...)
	wantFailure(t, out, err, "--other-cluster")
	r.wantKeys("/app/ours=kept")
	must(r.rewind(append(flags, "--other-cluster")...))
	r.wantKeys("")
}
