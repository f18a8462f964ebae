package access_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func (c caller) tryAdd(url string, learner bool) (*pb.MemberAddResponse, error) {
	return c.cluster.MemberAdd(c.ctx, &pb.MemberAddRequest{PeerURLs: []string{url}, IsLearner: learner})
}

func (c caller) tryRemove(id uint64) error {
	return errOf(c.cluster.MemberRemove(c.ctx, &pb.MemberRemoveRequest{ID: id}))
}

func (c caller) tryPromote(id uint64) error {
	return errOf(c.cluster.MemberPromote(c.ctx, &pb.MemberPromoteRequest{ID: id}))
}

// addMember retries, because links between members come up in their own time.
func (c caller) addMember(m *testbed.Member, learner bool) (id uint64) {
	c.t.Helper()
	testbed.Eventually(c.t, "adding "+m.Name, func() error {
		r, err := c.tryAdd(m.PeerURL, learner)
		id = r.GetMember().GetID()
		return err
	})
	return id
}

func (c caller) removeMember(id uint64) {
	c.t.Helper()
	testbed.Eventually(c.t, "removing a member", func() error { return c.tryRemove(id) })
}

func (c caller) awaitPut(key string) {
	c.t.Helper()
	testbed.Eventually(c.t, "a put", func() error { return c.put(key, 0) })
}

// expectVoters checks that the cluster is exactly these members, all voting.
func (c caller) expectVoters(members ...*testbed.Member) {
	c.t.Helper()
	var want []string
	for _, m := range members {
		want = append(want, fmt.Sprint(m.Name, []string{m.PeerURL}, []string{m.ClientURL}, false))
	}
	slices.Sort(want)
	testbed.Eventually(c.t, "the member list", func() error {
		r, err := c.cluster.MemberList(c.ctx, &pb.MemberListRequest{Linearizable: true})
		var got []string
		for _, m := range r.GetMembers() {
			got = append(got, fmt.Sprint(m.Name, m.PeerURLs, m.ClientURLs, m.IsLearner))
		}
		if slices.Sort(got); err == nil && !slices.Equal(got, want) {
			return fmt.Errorf("got %q, want %q", got, want)
		}
		return err
	})
}

func TestPromotionSurvivesRestarts(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Flags: []string{"--snapshot-count=5"}})
	first := anonymous(t, c.Members[0])
	first.fill("early/", 20)
	learner := c.NewMember()
	id := first.addMember(learner, true)
	expect(t, "promotion before it starts", first.tryPromote(id), rpctypes.ErrGRPCLearnerNotReady)
	expect(t, "a second learner", errOf(first.tryAdd(testbed.URL(t), true)), rpctypes.ErrGRPCTooManyLearners)

	learner.Start()
	learner.Restart()
	second := anonymous(t, learner)
	expect(t, "serializable read on a learner", second.peek("k"), nil)
	expect(t, "write on a learner", second.put("k", 0), rpctypes.ErrGRPCNotSupportedForLearner)
	testbed.Eventually(t, "promotion", func() error { return first.tryPromote(id) })
	expect(t, "a second promotion", first.tryPromote(id), rpctypes.ErrGRPCMemberNotLearner)

	first.fill("late/", 30)
	c.Kill()
	c.Start()
	second.expectVoters(c.Members...)
	second.awaitPut("k")
	if early, late := second.count("early/"), second.count("late/"); early != 20 || late != 30 {
		t.Errorf("the promoted member has %d and %d keys", early, late)
	}
}

func TestForceNewClusterForgetsALearnerThatNeverStarted(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Flags: []string{"--snapshot-count=2"}})
	m := c.Members[0]
	survivor := anonymous(t, m)
	survivor.ok(survivor.tryAdd(testbed.URL(t), true))
	survivor.fill("k/", 10)
	m.Stop()
	m.Flags = append(m.Flags, "--force-new-cluster")
	m.Start()
	survivor.expectVoters(m)
	survivor.awaitPut("k/new")
	survivor.awaitCount("k/", 11)
}

func TestForceNewClusterRecoversFromALostQuorumAndGrowsAgain(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Size: 3})
	m := c.Leader()
	survivor := anonymous(t, m)
	survivor.fill("k/", 10)
	c.Kill()
	for _, lost := range c.Others(m) {
		c.Forget(lost)
	}
	ordinary := m.Flags
	m.Flags = append(slices.Clone(ordinary), "--force-new-cluster")
	m.Start()
	survivor.expectVoters(m)
	m.Flags = ordinary
	m.Restart()

	joiner := c.NewMember()
	survivor.addMember(joiner, false)
	joiner.Start()
	joined := anonymous(t, joiner)
	joined.expectVoters(m, joiner)
	joined.awaitPut("k/new")
	joined.awaitCount("k/", 11)
}

func TestWipedMemberExplainsItselfAndCanBeReplaced(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Size: 3})
	wiped := c.Followers()[0]
	id, other := wiped.ID(), anonymous(t, c.Followers()[1])
	other.fill("k/", 10)
	wiped.Kill()
	for _, wiped.Join = range []bool{true, false} { // Unit files often still say "new".
		other.ok(nil, os.RemoveAll(wiped.DataDir))
		wiped.Launch()
		if log, err := wiped.Output(); err == nil || !strings.Contains(log, "member remove") || !strings.Contains(log, "member add") {
			t.Fatalf("joining %v: exit %v, and the log does not say what to do:\n%s", wiped.Join, err, log)
		}
		other.awaitPut("k/0")
	}

	other.removeMember(id)
	other.addMember(wiped, false)
	wiped.Join = true
	wiped.Start()
	replacement := anonymous(t, wiped)
	replacement.expectVoters(c.Members...)
	replacement.awaitCount("k/", 10)
	if wiped.ID() == id {
		t.Error("the replacement has the old ID")
	}
}

func TestRemovedMembersExitAndTheRestCarryOn(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Size: 3})
	follower := c.Followers()[0]
	anonymous(t, c.Followers()[1]).removeMember(follower.ID())
	follower.Wait()
	follower.Launch()
	if log, _ := follower.Output(); !strings.Contains(log, "removed") {
		t.Errorf("a removed member that is restarted does not say why it exits:\n%s", log)
	}
	c.Forget(follower)

	leader := c.Leader()
	anonymous(t, leader).removeMember(leader.ID())
	leader.Wait()
	c.Forget(leader)

	last := anonymous(t, c.Members[0])
	last.awaitPut("k")
	last.expectVoters(c.Members[0])
	expect(t, "removing the last", last.tryRemove(c.Members[0].ID()), rpctypes.ErrGRPCMemberNotEnoughStarted)
}

func TestMemberRemovedWhileDownExitsWhenItReturns(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Size: 3})
	absent := c.Followers()[0]
	id, leader := absent.ID(), anonymous(t, c.Leader())
	absent.Kill()
	leader.removeMember(id)
	absent.Launch()
	if log, err := absent.Output(); err != nil || !strings.Contains(log, "removed") {
		t.Errorf("want success, so that no supervisor restarts it, and the reason; got %v:\n%s", err, log)
	}
	leader.awaitPut("k")
}

func TestMemberMovesToANewPeerURL(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Size: 3})
	followers := c.Followers()
	moved, admin := followers[0], anonymous(t, c.Leader())
	id := moved.ID()
	update := func(url string) error {
		return errOf(admin.cluster.MemberUpdate(admin.ctx, &pb.MemberUpdateRequest{ID: id, PeerURLs: []string{url}}))
	}
	expect(t, "a malformed URL", update("nowhere"), rpctypes.ErrGRPCMemberBadURLs)
	expect(t, "another member's URL", update(followers[1].PeerURL), rpctypes.ErrGRPCPeerURLExist)

	moved.Kill()
	moved.PeerURL = testbed.URL(t)
	moved.Flags = append(moved.Flags, "--listen-peer-urls="+moved.PeerURL)
	admin.ok(nil, update(moved.PeerURL))
	moved.Start()
	admin.expectVoters(c.Members...)
	followers[1].Kill() // The quorum now needs the member that moved.
	admin.awaitPut("k")
}

func TestChangesThatWouldCostTheQuorumAreRefused(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Size: 3})
	followers, leader := c.Followers(), c.Leader()
	down, up := followers[0].ID(), followers[1].ID()
	admin := anonymous(t, leader)
	followers[0].Kill()
	// While the dead member's link still looks up, the used URL stops the add.
	testbed.Eventually(t, "the refusal of an add", func() error {
		return same(errOf(admin.tryAdd(leader.PeerURL, false)), rpctypes.ErrGRPCUnhealthy)
	})
	expect(t, "removing a live member", admin.tryRemove(up), rpctypes.ErrGRPCUnhealthy)
	expect(t, "removing the dead one", admin.tryRemove(down), nil)
	admin.ok(admin.tryAdd(testbed.URL(t), false))
	expect(t, "adding before the last has started", errOf(admin.tryAdd(testbed.URL(t), false)), rpctypes.ErrGRPCMemberNotEnoughStarted)
	admin.awaitPut("k")
}

func TestQuorumChecksCanBeSwitchedOff(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Size: 2, Flags: []string{"--strict-reconfig-check=false"}})
	admin := anonymous(t, c.Leader())
	admin.ok(admin.tryAdd(testbed.URL(t), false))
	admin.ok(admin.tryAdd(testbed.URL(t), true))
}
