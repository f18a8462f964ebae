package state

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/state/auth"
	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/wire"
)

func newMovingRig(t *testing.T) *rig {
	r := newRig(t, store.NewMemory(), 1<<20)
	r.after(0, wire.Raise(wire.Format2))
	return r
}

func newFollower(t *testing.T) *rig {
	r := newMovingRig(t)
	r.expect(nil, Ask{Action: AskFollow, Source: Source{URLs: []string{"old"}}, Random: 7}.Command())
	return r
}

// current aims a step at the rig's term and epoch.
func (r *rig) current(s Step) wire.Command {
	s.Term = 1
	s.Epoch = r.View().Move.Epoch
	return s.Command()
}

func (r *rig) take(actions ...string) {
	r.t.Helper()
	for _, action := range actions {
		r.expect(nil, r.current(Step{Action: action, Revision: r.View().KV.Revision()}))
	}
}

// rowsOf returns a command with the source's rows in the revisions (after, through].
func rowsOf(source *rig, after, through int64, loadEpoch uint64) wire.Command {
	contents, err := Export(source.store)
	must(source.t, err)
	var m Mirror
	must(source.t, contents.Rows(func(row mvcc.Row) error {
		if row.Revision > after && row.Revision <= through {
			m.Add(row)
		}
		return nil
	}))
	return m.Take(1, loadEpoch)
}

func (r *rig) mirrorAll(source *rig) wire.Command {
	return rowsOf(source, r.View().KV.Revision(), source.View().KV.Revision(), 0)
}

func (r *rig) load(source *rig) {
	r.t.Helper()
	compacted := source.View().KV.Compacted()
	if r.View().Move.Mode == Following {
		r.take(StepBehind)
	}
	r.expect(nil, r.current(Step{Action: StepLoad, Compacted: compacted, Auth: &auth.Backup{}}))
	r.expect(nil, rowsOf(source, 0, compacted, r.View().Move.Epoch))
	r.take(StepConsistent)
	r.expect(nil, r.mirrorAll(source))
	r.take(StepLevel)
}

func (r *rig) wantSameKeys(source *rig) {
	r.t.Helper()
	got, err := r.View().KV.HashKV(0)
	must(r.t, err)
	want, err := source.View().KV.HashKV(0)
	must(r.t, err)
	if got != want || r.View().KV.LogicalBytes() != source.View().KV.LogicalBytes() {
		r.t.Fatalf("the copy has %+v in %d bytes, and the source %+v in %d", got, r.View().KV.LogicalBytes(), want, source.View().KV.LogicalBytes())
	}
}

func (r *rig) restart() *rig { return openRig(r.t, r.store, 1<<20) }

func compactAt(revision int64) wire.Command {
	return encode(wire.Compact, &pb.CompactionRequest{Revision: revision})
}

func deleteOp(key string) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: &pb.DeleteRangeRequest{Key: []byte(key)}}}
}

func churn(source *rig, random *rand.Rand) {
	key := func() string { return fmt.Sprint("k", random.IntN(12)) }
	for range 30 {
		id := 1 + random.Int64N(3)
		twice := key()
		source.after(0, []wire.Command{
			put(key(), "v", 0), put(key(), "leased", id), grant(id, 100), revoke(id), remove(key(), key()),
			txn(putOp(twice, "1", 0), deleteOp(twice), putOp(twice, "2", 0), deleteOp(key())),
		}[random.IntN(6)])
	}
}

func TestCopyHasTheSourcesHashThroughCompactionsReloadsAndRestarts(t *testing.T) {
	for seed := range uint64(50) {
		random := rand.New(rand.NewPCG(seed, 0))
		source := newMovingRig(t)
		r := newFollower(t)
		for range 3 {
			churn(source, random)
			source.after(0, compactAt(source.View().KV.Revision()-random.Int64N(3)))
			r.load(source)
			r.wantSameKeys(source)

			churn(source, random)
			r = r.restart()
			again := r.mirrorAll(source)
			compacted := source.View().KV.Revision() - 1
			r.expect(nil, again, again, r.current(Step{Action: StepSync, Compacted: compacted}))
			source.after(0, compactAt(compacted))
			r.sweep()
			r.wantSameKeys(source)
			for l := range source.View().Leases.All() {
				if got, want := r.View().Leases.Keys(l.ID), source.View().Leases.Keys(l.ID); !bytes.Equal(bytes.Join(got, nil), bytes.Join(want, nil)) {
					t.Fatalf("lease %d has %q, and %q on the source", l.ID, got, want)
				}
			}
		}
	}
}

func TestRevisionOfAnotherHistoryIsRefusedWhole(t *testing.T) {
	source, other := newMovingRig(t), newMovingRig(t)
	source.expect(nil, put("a", "1", 0))
	other.expect(nil, put("b", "1", 0), txn(putOp("c", "1", 0), putOp("b", "2", 0)))
	r := newFollower(t)
	r.load(source)
	r.expect(mvcc.ErrMismatch, r.mirrorAll(other))
	r.take(StepBehind)
	r.expect(mvcc.ErrMismatch, r.current(Step{Action: StepLoad, Compacted: 1, Auth: &auth.Backup{}}))
	r.wantSameKeys(source)
}

func TestHugeDeletionIsMirroredInASmallCommand(t *testing.T) {
	source := newMovingRig(t)
	var puts []wire.Command
	for i := range 5000 {
		puts = append(puts, put(fmt.Sprintf("%01000d", i), "", 0))
	}
	source.after(0, puts...)
	r := newFollower(t)
	r.load(source)
	source.expect(nil, remove("0", "1"))
	deletion := r.mirrorAll(source)
	if len(deletion.Body) > 1<<20 {
		t.Errorf("the command has %d bytes", len(deletion.Body))
	}
	r.expect(nil, deletion)
	r.wantSameKeys(source)
}

// followingWithLease returns a follower whose source has a key on lease 1, of 10 s.
func followingWithLease(t *testing.T) *rig {
	source := newMovingRig(t)
	source.expect(nil, grant(1, 10), put("lock", "", 1))
	r := newFollower(t)
	r.load(source)
	r.expect(nil, r.current(Step{Action: StepSync, Granted: [][2]int64{{1, 10}}}))
	return r
}

func (r *rig) wantKeys(want int) {
	r.t.Helper()
	if got := r.View().KV.Len(); got != want {
		r.t.Fatalf("in mode %s there are %d keys, want %d", r.View().Move.Mode, got, want)
	}
}

func TestFollowerMakesNoRevisionOfItsOwn(t *testing.T) {
	r := followingWithLease(t)
	r.expect(ErrNotOwn, put("k", "v", 0), remove("lock", ""), txn(putOp("k", "v", 0)), compactAt(2), grant(2, 5), revoke(1), renew(1))
	addRole, err := auth.Command(wire.Caller{}, &pb.AuthRoleAddRequest{Name: "r"})
	must(t, err)
	r.expect(errAuthFixed, addRole)
	r.expect(nil, r.current(Step{Action: StepSync, Ended: []int64{1}}))
	r.after(time.Hour)
	if l, _ := r.View().Leases.Get(1); l.Remaining(r.View().ClockMicros) != 10 || r.View().KV.Revision() != 2 {
		t.Errorf("the lease is %+v at revision %d", l, r.View().KV.Revision())
	}
}

func TestInheritedLeaseOutlivesItsDeadlineUntilItIsReleased(t *testing.T) {
	for _, end := range []string{StepRelease, StepFinish} {
		r := followingWithLease(t)
		r.take(StepFence, StepSwitch)
		r.expect(nil, renew(1), grant(2, 5), put("own", "", 2))
		r = r.restart()
		r.after(time.Hour)
		r.wantKeys(1)
		r.expect(nil, r.current(Step{Action: end, Ended: []int64{1}}))
		r = r.restart()
		if end == StepFinish {
			r.after(9 * time.Second)
			r.wantKeys(1)
		}
		r.after(time.Second)
		r.wantKeys(0)
	}
}

func TestSwitchAndAbortExcludeEachOther(t *testing.T) {
	for _, switchFirst := range []bool{true, false} {
		r := followingWithLease(t)
		r.expect(nil, Ask{Action: AskCutover}.Command())
		r.take(StepFence)
		fence := r.View().Move.Fence()
		r.expect(ErrOvertaken, Step{Action: StepSwitch, Revision: 2, Term: 2, Epoch: r.View().Move.Epoch}.Command())
		first, second := r.current(Step{Action: StepSwitch, Revision: 2}), r.current(Step{Action: StepRefuse, Reason: "too slow"})
		if !switchFirst {
			first, second = second, first
		}
		if r.View().Move.Abandoned(fence) {
			t.Fatal("the fence may be lifted while the attempt is undecided")
		}
		r.expect(nil, first)
		r.expect(ErrOvertaken, second)
		if move := r.View().Move; move.Mode.Writes() != switchFirst || move.Abandoned(fence) == switchFirst || move.Pending() {
			t.Errorf("after the switch came first (%t): %+v", switchFirst, move)
		}
	}
}

func TestForcedPromotionSkipsRevisionsAndSendsNoEventsAcrossTheGap(t *testing.T) {
	r := followingWithLease(t)
	r.expect(nil, Ask{Action: AskCutover, Force: true, BumpRevision: 1000}.Command())
	outcome := r.after(0, r.current(Step{Action: StepForce}), put("a", "1", 0), put("a", "2", 0), compactAt(1003))
	if kv := outcome.View.KV; kv.Revision() != 1004 || kv.Compacted() != 1003 || outcome.Events != nil {
		t.Errorf("revision %d, compacted at %d, with %d events", kv.Revision(), kv.Compacted(), len(outcome.Events))
	}
	r.after(10 * time.Second)
	r.wantKeys(1)
}

func TestAfterACutoverOnlyTheURLsThatWereFollowedAreAccepted(t *testing.T) {
	follow := func(urls ...string) wire.Command { return Ask{Action: AskFollow, Source: Source{URLs: urls}}.Command() }
	r := followingWithLease(t)
	r.expect(nil, follow("moved"))
	if urls := r.View().Move.Source.URLs; len(urls) != 1 || urls[0] != "moved" {
		t.Errorf("the source is at %q", urls)
	}
	r.expect(nil, Ask{Action: AskCutover, Force: true, BumpRevision: 1}.Command())
	r.expect(nil, r.current(Step{Action: StepForce}), follow("old"), follow("added", "moved"), put("b", "", 0))
	r.expect(ErrOwnData, follow("successor"))
}

func TestFrozenClusterPromisesNothingUntilItsStandbyDecides(t *testing.T) {
	r := newMovingRig(t)
	r.expect(nil, grant(1, 10), put("lock", "", 1))
	r.expect(ErrOwnData, Ask{Action: AskFollow}.Command())
	r.expect(nil, Ask{Action: AskFreeze, Fence: 5}.Command(), Ask{Action: AskThaw, Fence: 4}.Command(), Ask{Action: AskHandOver, Fence: 4}.Command())
	if err := r.after(time.Hour, Ask{Action: AskFreeze, Fence: 6}.Command()).Results[0].Err; status.Code(err) != codes.FailedPrecondition {
		t.Errorf("a second standby got %v", err)
	}
	r.expect(ErrNotOwn, put("k", "v", 0), renew(1))
	r.wantKeys(1)
	r.expect(nil, Ask{Action: AskThaw, Fence: 5}.Command(), put("k", "v", 0))
	r.expect(nil, Ask{Action: AskFreeze, Fence: 6}.Command(), Ask{Action: AskHandOver, Fence: 6}.Command())
	if view := r.View(); view.Move.Mode != Following || !view.Leases.IsGuarded(1) || view.RefusesToFollow([]string{"any"}) {
		t.Errorf("after the hand-over: %+v", view.Move)
	}
}

func TestMirroredUsersKeepTheirTokensUnlessThePasswordChanged(t *testing.T) {
	r := followingWithLease(t)
	users := func(revision uint64, password string) wire.Command {
		return r.current(Step{Action: StepSync, Auth: &auth.Backup{Enabled: true, Revision: revision, Users: []*authpb.User{
			{Name: []byte("same"), Password: []byte("1")}, {Name: []byte("changed"), Password: []byte(password)},
		}}})
	}
	r.expect(nil, users(3, "1"))
	r.expect(nil, users(4, "2"))
	for _, a := range []*auth.State{r.View().Auth, r.restart().View().Auth} {
		must(t, a.Admit(wire.Caller{User: "same", Stamp: 3}))
		if err := a.Admit(wire.Caller{User: "changed", Stamp: 3}); !errors.Is(err, rpctypes.ErrGRPCInvalidAuthToken) {
			t.Errorf("the old password's token got %v", err)
		}
	}
}
