package state

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	"github.com/tenure-db/tenure/internal/state/auth"
	"github.com/tenure-db/tenure/internal/state/lease"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/wire"
)

// A rig is one member's machine, fed by hand. Its commands have origin zero.
type rig struct {
	t rapid.TB
	*Machine
	quotaBytes int64
	// unixMillis, unless zero, is the time of day, which entries then carry.
	unixMillis int64
}

func must(t rapid.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

func newRig(t rapid.TB, s store.Store, cacheBytes int64) *rig {
	cluster, err := member.Initial("token", map[string][]string{"a": {"http://127.0.0.1:2380"}})
	must(t, err)
	must(t, Bootstrap(s, cluster))
	return openRig(t, s, cacheBytes)
}

func openRig(t rapid.TB, s store.Store, cacheBytes int64) *rig {
	m, err := Open(s, Options{CacheBytes: cacheBytes})
	must(t, err)
	return &rig{t: t, Machine: m}
}

func (r *rig) commit() Outcome {
	outcome, err := r.Commit()
	must(r.t, err)
	return outcome
}

func (r *rig) sweep() {
	for more := true; more; {
		var err error
		more, err = r.Sweep()
		must(r.t, err)
	}
}

// after applies one entry, some time after the last. It may expire two leases.
func (r *rig) after(elapsed time.Duration, commands ...wire.Command) Outcome {
	for i := range commands {
		commands[i].Member = r.View().Cluster.Members[0].ID
	}
	e := &wire.Entry{ElapsedMicros: elapsed.Microseconds(), ExpiryBudget: 2, QuotaBytes: r.quotaBytes, Commands: commands}
	if r.unixMillis != 0 {
		r.unixMillis += elapsed.Milliseconds()
		e.UnixMillis = r.unixMillis
	}
	must(r.t, r.Apply(r.View().Index+1, 1, e, 0))
	return r.commit()
}

// expect applies commands that must all get the same refusal, or none.
func (r *rig) expect(want error, commands ...wire.Command) {
	r.t.Helper()
	results := r.after(0, commands...).Results
	for i := range commands {
		if !errors.Is(results[i].Err, want) {
			r.t.Fatalf("command %d, of kind %d: got %v, want %v", i, commands[i].Kind, results[i].Err, want)
		}
	}
}

func encode(kind wire.Kind, request proto.Message) wire.Command {
	body, _ := proto.Marshal(request)
	return wire.Command{Kind: kind, Body: body}
}

func putRequest(key, value string, leaseID int64) *pb.PutRequest {
	return &pb.PutRequest{Key: []byte(key), Value: []byte(value), Lease: leaseID}
}

func put(key, value string, leaseID int64) wire.Command {
	return encode(wire.Put, putRequest(key, value, leaseID))
}

func putOp(key, value string, leaseID int64) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: putRequest(key, value, leaseID)}}
}

func rangeOp(key string, revision int64) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: &pb.RangeRequest{Key: []byte(key), Revision: revision}}}
}

func txn(ops ...*pb.RequestOp) wire.Command { return encode(wire.Txn, &pb.TxnRequest{Success: ops}) }

func remove(key, end string) wire.Command {
	return encode(wire.DeleteRange, &pb.DeleteRangeRequest{Key: []byte(key), RangeEnd: []byte(end)})
}

func compact(revision int64) wire.Command {
	return encode(wire.Compact, &pb.CompactionRequest{Revision: revision})
}

func grant(id, ttl int64) wire.Command {
	return encode(wire.LeaseGrant, &pb.LeaseGrantRequest{ID: id, TTL: ttl})
}

func revoke(id int64) wire.Command { return encode(wire.LeaseRevoke, &pb.LeaseRevokeRequest{ID: id}) }

func renew(ids ...int64) wire.Command { return wire.Renewal(ids) }

func (r *rig) alarm(action pb.AlarmRequest_AlarmAction, kind pb.AlarmType) wire.Command {
	return encode(wire.Alarm, &pb.AlarmRequest{Action: action, Alarm: kind, MemberID: r.View().Cluster.Members[0].ID})
}

func as(user string, c wire.Command) wire.Command {
	c.Caller.User = user
	return c
}

// deletions lists an outcome's deletions as key@revision.
func deletions(o Outcome) string {
	var all []string
	for _, e := range o.Events {
		if e.Deleted {
			all = append(all, fmt.Sprintf("%s@%d", e.Key, e.Revision))
		}
	}
	return strings.Join(all, " ")
}

func TestLeaseLastsExactlyItsTTLFromTheLastRenewal(t *testing.T) {
	r := newRig(t, store.NewMemory(), 0)
	r.expect(nil, grant(1, 5), put("k", "v", 1))
	// The renewal arrives in the very entry that would have expired the lease.
	if o := r.after(5*time.Second, renew(1, 2)); !slices.Equal(o.Results[0].TTLs, []int64{5, 0}) || o.Expired != nil {
		t.Fatalf("renewal gave %+v", o)
	}
	r.after(3 * time.Second)
	r = openRig(t, r.store, 0) // A restart hands no time back.
	if o := r.after(2*time.Second - time.Microsecond); o.Expired != nil {
		t.Fatal("expired early")
	}
	if o := r.after(time.Microsecond, put("k", "v", 1)); deletions(o) != "k@3" || !errors.Is(o.Results[0].Err, rpctypes.ErrGRPCLeaseNotFound) {
		t.Errorf("at the deadline: %+v", o)
	}
}

func TestExpiryTakesOneRevisionALeaseAndKeepsWhatTheBudgetLeaves(t *testing.T) {
	r := newRig(t, store.NewMemory(), 0)
	r.expect(nil, grant(1, 3), grant(2, 2), grant(3, 1), grant(4, 60),
		put("b", "", 2), put("a", "", 2), put("c", "", 1), put("moved", "", 1), put("moved", "", 4), put("freed", "", 2), put("freed", "", 0))
	if o := r.after(3 * time.Second); deletions(o) != "a@9 b@9" || len(o.Expired) != 2 ||
		o.View.ClockMicros-o.Expired[0].DeadlineMicros != 2e6 || o.View.ClockMicros-o.Expired[1].DeadlineMicros != 1e6 {
		t.Errorf("first entry deleted %q, expired %v", deletions(o), o.Expired)
	}
	if o := r.after(0); deletions(o) != "c@10" {
		t.Errorf("second entry deleted %q", deletions(o))
	}
	if o := r.after(0, revoke(4)); deletions(o) != "moved@11" || o.View.KV.Len() != 1 || o.View.Leases.Len() != 0 {
		t.Errorf("revoking deleted %q", deletions(o))
	}
	r.expect(rpctypes.ErrGRPCLeaseNotFound, revoke(4))
}

func TestFailedTxnChangesNothing(t *testing.T) {
	r := newRig(t, store.NewMemory(), 0)
	r.expect(nil, grant(1, 5), put("a", "1", 0), put("a", "2", 0), compact(3))
	r.expect(rpctypes.ErrGRPCCompacted, txn(putOp("b", "", 1), rangeOp("a", 2)))
	r.expect(rpctypes.ErrGRPCFutureRev, txn(putOp("b", "", 1), rangeOp("a", 4)))
	r.expect(rpctypes.ErrGRPCLeaseNotFound, txn(putOp("b", "", 1), putOp("c", "", 2)))
	if v := r.View(); v.KV.Revision() != 3 || v.KV.Len() != 1 || v.Leases.Keys(1) != nil {
		t.Errorf("revision %d, %d keys, attached %q", v.KV.Revision(), v.KV.Len(), v.Leases.Keys(1))
	}
}

func TestFullStoreRefusesGrowthUntilEmptiedAndDisarmed(t *testing.T) {
	r := newRig(t, store.NewMemory(), 0)
	r.quotaBytes = 10_000
	big := strings.Repeat("v", 6000)
	r.expect(nil, put("big", big, 0), grant(1, 5), put("leased", "", 1))
	r.expect(rpctypes.ErrGRPCNoSpace, put("bigger", big, 0), put("small", "", 0), txn(putOp("small", "", 0)), grant(2, 5))
	r.expect(nil, renew(1), txn(rangeOp("big", 0)), remove("big", ""))
	if o := r.after(5 * time.Second); deletions(o) != "leased@5" {
		t.Errorf("expiry deleted %q", deletions(o))
	}
	// The space counts as free at once, with no sweep.
	r.expect(nil, compact(5), r.alarm(pb.AlarmRequest_DEACTIVATE, pb.AlarmType_NOSPACE), put("bigger", big, 0))
}

func TestCorruptAlarmRefusesEveryWriteButRenewal(t *testing.T) {
	r := newRig(t, store.NewMemory(), 0)
	r.expect(nil, grant(1, 5), r.alarm(pb.AlarmRequest_ACTIVATE, pb.AlarmType_CORRUPT))
	r.expect(rpctypes.ErrGRPCCorrupt, put("k", "", 0), remove("k", ""), txn(), compact(1), grant(2, 5), revoke(1))
	r.expect(nil, renew(1), r.alarm(pb.AlarmRequest_DEACTIVATE, pb.AlarmType_CORRUPT), put("k", "", 0))
}

// enableAuth adds root, and a guest who may write only the key "own".
func (r *rig) enableAuth() {
	for _, request := range []proto.Message{
		&pb.AuthUserAddRequest{Name: "root", HashedPassword: "eA=="},
		&pb.AuthUserAddRequest{Name: "guest", HashedPassword: "eA=="},
		&pb.AuthUserGrantRoleRequest{User: "root", Role: "root"},
		&pb.AuthRoleAddRequest{Name: "owner"},
		&pb.AuthRoleGrantPermissionRequest{Name: "owner", Perm: &authpb.Permission{PermType: authpb.Permission_WRITE, Key: []byte("own")}},
		&pb.AuthUserGrantRoleRequest{User: "guest", Role: "owner"},
		&pb.AuthEnableRequest{},
	} {
		c, err := auth.Command(wire.Caller{}, request)
		must(r.t, err)
		r.expect(nil, c)
	}
}

func TestPermissionsAreCheckedAtApplyButNeverForExpiry(t *testing.T) {
	r := newRig(t, store.NewMemory(), 0)
	r.enableAuth()
	r.expect(nil, as("guest", grant(1, 5)), as("root", put("k", "", 1)))
	r = openRig(t, r.store, 0)
	r.expect(rpctypes.ErrGRPCUserEmpty, grant(2, 5))
	for _, c := range []wire.Command{
		put("k", "", 0), remove("k", ""), txn(rangeOp("k", 0)), compact(1), revoke(1), r.alarm(pb.AlarmRequest_ACTIVATE, pb.AlarmType_CORRUPT),
	} {
		r.expect(rpctypes.ErrGRPCPermissionDenied, as("guest", c))
	}
	if o := r.after(5 * time.Second); deletions(o) != "k@3" {
		t.Errorf("expiry deleted %q", deletions(o))
	}
}

func TestLargeBatchIsStoredInPartsButReportedWhole(t *testing.T) {
	r := newRig(t, store.NewMemory(), 0)
	for i, c := range []wire.Command{grant(1, 5), put("big", strings.Repeat("v", spillBytes), 1), revoke(1)} {
		must(t, r.Apply(uint64(firstIndex+i), 1, &wire.Entry{Commands: []wire.Command{c}}, 0))
	}
	if stored, _, err := Position(r.store); stored != 3 || r.View().Index != 1 {
		t.Errorf("before Commit, entry %d is stored (%v) and %d shows", stored, err, r.View().Index)
	}
	if o := r.commit(); len(o.Results) != 3 || len(o.Events) != 2 || deletions(o) != "big@3" {
		t.Errorf("%d results, %d events, deletions %q", len(o.Results), len(o.Events), deletions(o))
	}
}

func TestImportKeepsARaisedRevisionAndRefillsLeases(t *testing.T) {
	r := newRig(t, store.NewMemory(), 0)
	r.expect(nil, grant(1, 5), put("k", "old", 0), put("k", "new", 1))
	r.after(4 * time.Second)
	contents, err := Export(r.store)
	must(t, err)
	restored := store.NewMemory()
	importer, err := NewImporter(restored)
	must(t, err)
	must(t, errors.Join(
		contents.Rows(importer.Row),
		importer.Row(mvcc.Row{Revision: 1000}),
		contents.Leases(func(l lease.Lease) error { return importer.Lease(l.ID, l.TTL()) }),
		importer.Finish(1000, 1000),
	))
	r = newRig(t, restored, 0)
	r.sweep()
	r.expect(rpctypes.ErrGRPCCompacted, txn(rangeOp("k", 999)))
	if o := r.after(4 * time.Second); o.Expired != nil {
		t.Error("expired early")
	}
	if o := r.after(time.Second, compact(1001)); deletions(o) != "k@1001" || o.View.LogicalBytes() != 0 {
		t.Errorf("expiry deleted %q, leaving %d bytes", deletions(o), o.View.LogicalBytes())
	}
}
