package access_test

import (
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/api/lockpb"
	"github.com/tenure-db/tenure/internal/testing/testbed"
)

type watchStream struct {
	caller
	stream pb.Watch_WatchClient
}

func (c caller) openWatch() watchStream {
	c.t.Helper()
	stream, err := pb.NewWatchClient(c.conn).Watch(c.ctx)
	c.ok(stream, err)
	return watchStream{c, stream}
}

// add watches a prefix and returns the answer.
func (w watchStream) add(prefix string) *pb.WatchResponse {
	w.t.Helper()
	create := &pb.WatchCreateRequest{Key: []byte(prefix), RangeEnd: prefixEnd(prefix)}
	w.ok(nil, w.stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}))
	return w.next()
}

func (w watchStream) next() *pb.WatchResponse {
	w.t.Helper()
	r, err := w.stream.Recv()
	w.ok(r, err)
	return r
}

func expectCanceled(t *testing.T, r *pb.WatchResponse, why error) {
	t.Helper()
	if !r.Canceled || len(r.Events) > 0 || !strings.Contains(r.CancelReason, rpctypes.ErrorDesc(why)) {
		t.Fatalf("got %v, want a cancellation: %v", r, why)
	}
}

func expectEvent(t *testing.T, r *pb.WatchResponse, key string) {
	t.Helper()
	if len(r.Events) != 1 || string(r.Events[0].Kv.Key) != key {
		t.Fatalf("got %v, want an event for %s", r, key)
	}
}

func TestRevocationEndsTheWatchersItConcernsAndNoOthers(t *testing.T) {
	t.Parallel()
	c, root, alice := secured(t, testbed.Options{Size: 3})
	w := alice.at(c.Followers()[0]).openWatch()
	expectCanceled(t, w.add("news/"), errDenied)
	root.permit("alice", authpb.Permission_READ, "news/")
	w.add("alice/")
	news := w.add("news/")

	root.addUser("bob")
	root.ok(nil, root.put("news/1", 0))
	expectEvent(t, w.next(), "news/1")

	root.forbid("alice", "news/")
	root.ok(nil, root.put("news/2", 0))
	ended := w.next()
	if expectCanceled(t, ended, errDenied); ended.WatchId != news.WatchId {
		t.Fatalf("watcher %d ended, want %d", ended.WatchId, news.WatchId)
	}
	root.ok(nil, root.put("alice/1", 0))
	expectEvent(t, w.next(), "alice/1")

	// No write follows, so nothing but the change itself can wake the stream.
	root.ok(root.auth.UserDelete(root.ctx, &pb.AuthUserDeleteRequest{Name: "alice"}))
	expectCanceled(t, w.next(), errBadToken)
}

func TestEnablingAuthEndsAnonymousWatchers(t *testing.T) {
	t.Parallel()
	nobody := anonymous(t, testbed.Start(t, testbed.Options{Flags: []string{cheapHashes}}).Members[0])
	w := nobody.openWatch()
	w.add("k")
	nobody.addUser("root")
	nobody.ok(nobody.auth.AuthEnable(nobody.ctx, &pb.AuthEnableRequest{}))
	nobody.ok(nil, nobody.as("root").put("k", 0))
	expectCanceled(t, w.next(), errAnonymous)
	expectCanceled(t, w.add("k"), errAnonymous)
}

func TestRevocationReachesCallsThatAreAlreadyOpen(t *testing.T) {
	t.Parallel()
	_, root, alice := secured(t, testbed.Options{})
	name, lease := []byte("alice/lock"), alice.grantLease(600)
	won, err := root.election.Campaign(root.ctx, &lockpb.CampaignRequest{Name: name, Lease: root.grantLease(600)})
	root.ok(won, err)

	locked := make(chan error, 1)
	go func() { locked <- errOf(alice.lock.Lock(alice.ctx, &lockpb.LockRequest{Name: name, Lease: lease})) }()
	root.awaitCount(string(name), 2)
	observed, err := alice.election.Observe(alice.ctx, &lockpb.LeaderRequest{Name: name})
	alice.ok(observed, err)
	alice.ok(observed.Recv())
	renewals, err := alice.lease.LeaseKeepAlive(alice.ctx)
	alice.ok(renewals, err)
	renew := func() error {
		alice.ok(nil, renewals.Send(&pb.LeaseKeepAliveRequest{ID: lease}))
		return errOf(renewals.Recv())
	}
	expect(t, "renewal before", renew(), nil)

	root.forbid("alice", "alice/")
	root.ok(root.election.Proclaim(root.ctx, &lockpb.ProclaimRequest{Leader: won.Leader, Value: []byte("news")}))
	root.ok(root.election.Resign(root.ctx, &lockpb.ResignRequest{Leader: won.Leader}))
	expect(t, "renewal", renew(), errDenied)
	expect(t, "observer", errOf(observed.Recv()), errDenied)
	expect(t, "waiting lock", <-locked, errDenied)
}

func TestMemberThatLaggedLosesRevokedPermissions(t *testing.T) {
	t.Parallel()
	c, root, alice := secured(t, testbed.Options{Size: 3, Proxy: true, Flags: []string{"--snapshot-count=5", "--snapshot-catchup-entries=5"}})
	lagging := c.Followers()[0]
	alice = alice.at(lagging)
	w := alice.openWatch()
	w.add("alice/")

	c.Isolate(lagging)
	root.forbid("alice", "alice/")
	var written float64 // One at a time, so that each takes an entry.
	testbed.Eventually(t, "the revocation to leave the others' logs", func() error {
		for range 10 {
			root.awaitPut("alice/secret")
			written++
		}
		return testbed.LogsWithin(c.Others(lagging), written/2)
	})
	expect(t, "while cut off", alice.peek("alice/secret"), nil)
	c.Heal()

	expectCanceled(t, w.next(), errDenied)
	lagging.WaitReady()
	lagging.WaitLog("installed a snapshot")
	expect(t, "serializable read", alice.peek("alice/secret"), errDenied)
	expect(t, "write", alice.put("alice/secret", 0), errDenied)
}

func TestMemberThatJoinsBySnapshotHasUsersAndExpiresLeases(t *testing.T) {
	t.Parallel()
	c, root, alice := secured(t, testbed.Options{Flags: []string{"--snapshot-count=20"}})
	root.fill("fill/", 5500)
	joiner := c.NewMember()
	id := root.addMember(joiner, false)
	joiner.Start()
	joiner.WaitLog("installed a snapshot")
	testbed.Eventually(t, "the joiner to lead", func() error {
		return errOf(root.call(pb.Maintenance_MoveLeader_FullMethodName, &pb.MoveLeaderRequest{TargetID: id}))
	})

	fresh := anonymous(t, joiner).as("alice")
	expect(t, "anonymous", anonymous(t, joiner).get("alice/k"), errAnonymous)
	expect(t, "a token from before the join", alice.at(joiner).get("alice/k"), nil)
	expect(t, "outside the prefix", fresh.put("k", 0), errDenied)
	testbed.Eventually(t, "a put to beat its short lease", func() error { return fresh.put("alice/k", fresh.grantLease(2)) })
	fresh.awaitCount("alice/", 0)
	if n := root.at(joiner).count("fill/"); n != 5500 {
		t.Errorf("the joiner has %d keys", n)
	}
}
