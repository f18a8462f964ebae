package auth

import (
	"encoding/base64"
	"errors"
	"fmt"
	"slices"
	"testing"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/wire"
)

var (
	asRoot  = wire.Caller{User: "root"}
	asAlice = wire.Caller{User: "alice"}
)

// replica is a state and the rows behind it.
type replica struct {
	*State
	t    *testing.T
	rows *store.Memory
}

// newReplica has auth enabled. alice may read and write [a, b), read r and write w.
func newReplica(t *testing.T) *replica {
	r := &replica{State: newState(), t: t, rows: store.NewMemory()}
	r.must(
		&pb.AuthUserAddRequest{Name: "root"},
		&pb.AuthUserGrantRoleRequest{User: "root", Role: "root"},
		&pb.AuthUserAddRequest{Name: "alice"},
		&pb.AuthRoleAddRequest{Name: "app"},
		&pb.AuthUserGrantRoleRequest{User: "alice", Role: "app"},
		grant(authpb.Permission_READWRITE, "a", "b"),
		grant(authpb.Permission_READ, "r", ""),
		grant(authpb.Permission_WRITE, "w", ""),
		&pb.AuthEnableRequest{})
	return r
}

func grant(access authpb.Permission_Type, key, end string) proto.Message {
	return &pb.AuthRoleGrantPermissionRequest{Name: "app", Perm: &authpb.Permission{PermType: access, Key: []byte(key), RangeEnd: []byte(end)}}
}

func describe(s *State) string {
	text := fmt.Sprint(s.settings)
	for _, name := range s.Users() {
		text += fmt.Sprintf("\n%s %v", name, *s.users[name])
	}
	for _, name := range s.Roles() {
		text += fmt.Sprintf("\n%s %v", name, s.roles[name])
	}
	return text
}

// apply also checks that the old state is untouched and that the rows load as the new one.
func (r *replica) apply(cmd wire.Command) error {
	r.t.Helper()
	before := describe(r.State)
	b := r.rows.NewBatch()
	next, _, refusal := r.Apply(b, &cmd)
	if describe(r.State) != before || (refusal != nil && next != r.State) {
		r.t.Fatal("the old state was modified or replaced")
	}
	r.State = next
	if got := describe(commitAndLoad(r.t, r.rows, b)); got != describe(next) {
		r.t.Fatalf("rows hold\n%s\nwant\n%s", got, describe(next))
	}
	return refusal
}

func commitAndLoad(t *testing.T, rows store.Store, b store.Batch) *State {
	t.Helper()
	if err := b.Commit(); err != nil {
		t.Fatal(err)
	}
	loaded, err := Load(rows)
	if err != nil {
		t.Fatal(err)
	}
	return loaded
}

func (r *replica) try(c wire.Caller, req proto.Message) error {
	r.t.Helper()
	cmd, err := Command(c, req)
	if err != nil {
		r.t.Fatal(err)
	}
	return r.apply(cmd)
}

func (r *replica) must(reqs ...proto.Message) {
	r.t.Helper()
	for _, req := range reqs {
		if err := r.try(asRoot, req); err != nil {
			r.t.Fatalf("%v: %v", req, err)
		}
	}
}

func expect(t *testing.T, what string, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func TestRangeIsCoveredExactlyWhenEachOfItsKeysIs(t *testing.T) {
	// Bounds have up to two bytes, so keys of up to three tell any two ranges apart.
	alphabet := []byte{0, 'a', 'b'}
	universe := []string{""}
	for i := 0; len(universe[i]) < 3; i++ {
		for _, b := range alphabet {
			universe = append(universe, universe[i]+string(b))
		}
	}
	bound := rapid.SliceOfN(rapid.SampledFrom(alphabet), 0, 2)
	ranges := rapid.SliceOfN(bound, 2, 2).Filter(func(r [][]byte) bool { return validRange(r[0], r[1]) })
	holds := func(r [][]byte, key string) bool {
		from, to := string(r[0]), string(r[1])
		return key == from || (to != "" && key > from && (to == openEnd || key < to))
	}
	rapid.Check(t, func(t *rapid.T) {
		granted := rapid.SliceOfN(ranges, 0, 5).Draw(t, "granted")
		var all []span
		for _, r := range granted {
			all = append(all, newSpan(r[0], r[1]))
		}
		merged := merge(all)
		for _, asked := range rapid.SliceOfN(ranges, 20, 20).Draw(t, "asked") {
			want := !slices.ContainsFunc(universe, func(key string) bool {
				return holds(asked, key) && !slices.ContainsFunc(granted, func(r [][]byte) bool { return holds(r, key) })
			})
			if got := merged.cover(asked[0], asked[1]); got != want {
				t.Fatalf("cover(%q) = %v", asked, got)
			}
		}
	})
}

func TestOperationNeedsTheSameRightsAtAnyDepth(t *testing.T) {
	s := newReplica(t)
	leases := func(id int64) [][]byte {
		return map[int64][][]byte{1: {[]byte("a1")}, 2: {[]byte("a1"), []byte("r")}}[id]
	}
	put := func(r *pb.PutRequest) *pb.RequestOp {
		return &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: r}}
	}
	txn := func(r *pb.TxnRequest) *pb.RequestOp {
		return &pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: r}}
	}
	get := func(key, end string) *pb.RequestOp {
		return &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: &pb.RangeRequest{Key: []byte(key), RangeEnd: []byte(end)}}}
	}
	del := func(key string, prev bool) *pb.RequestOp {
		return &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: &pb.DeleteRangeRequest{Key: []byte(key), PrevKv: prev}}}
	}
	denied := rpctypes.ErrGRPCPermissionDenied
	for name, test := range map[string]struct {
		op   *pb.RequestOp
		want error
	}{
		"read the range":         {get("a", "b"), nil},
		"read past it":           {get("a", "b\x00"), denied},
		"read to the end":        {get("a", openEnd), denied},
		"read write-only":        {get("w", ""), denied},
		"compare write-only":     {txn(&pb.TxnRequest{Compare: []*pb.Compare{{Key: []byte("w")}}}), denied},
		"compare past the range": {txn(&pb.TxnRequest{Compare: []*pb.Compare{{Key: []byte("a"), RangeEnd: []byte("c")}}}), denied},
		"put write-only":         {put(&pb.PutRequest{Key: []byte("w")}), nil},
		"put it with prev_kv":    {put(&pb.PutRequest{Key: []byte("w"), PrevKv: true}), denied},
		"put read-only":          {put(&pb.PutRequest{Key: []byte("r")}), denied},
		"put on own lease":       {put(&pb.PutRequest{Key: []byte("a"), Lease: 1}), nil},
		"put on another's lease": {put(&pb.PutRequest{Key: []byte("a"), Lease: 2}), denied},
		"delete write-only":      {del("w", false), nil},
		"delete it with prev_kv": {del("w", true), denied},
		"delete read-only":       {del("r", false), denied},
	} {
		inner := &pb.TxnRequest{Failure: []*pb.RequestOp{test.op}}
		outer := &pb.TxnRequest{Success: []*pb.RequestOp{txn(inner)}}
		expect(t, name, s.CheckTxn(asAlice, inner, leases), test.want)
		expect(t, name+", nested", s.CheckTxn(asAlice, outer, leases), test.want)
		expect(t, name+", as root", s.CheckTxn(asRoot, outer, nil), nil)
	}
	expect(t, "list a lease's keys", s.CheckKeys(asAlice, Read, 2, leases), nil)
	expect(t, "revoke that lease", s.CheckKeys(asAlice, Write, 2, leases), denied)
}

func TestOnlyAChangeToItsOwnUserVoidsAToken(t *testing.T) {
	void := rpctypes.ErrGRPCInvalidAuthToken
	for name, test := range map[string]struct {
		changes []proto.Message
		want    error
	}{
		"another user added": {[]proto.Message{&pb.AuthUserAddRequest{Name: "bob"}}, nil},
		"another's password": {[]proto.Message{&pb.AuthUserChangePasswordRequest{Name: "root"}}, nil},
		"rights widened":     {[]proto.Message{grant(authpb.Permission_READ, "x", "")}, nil},
		"role revoked":       {[]proto.Message{&pb.AuthUserRevokeRoleRequest{Name: "alice", Role: "app"}}, rpctypes.ErrGRPCPermissionDenied},
		"role made anew":     {[]proto.Message{&pb.AuthRoleDeleteRequest{Role: "app"}, &pb.AuthRoleAddRequest{Name: "app"}, grant(authpb.Permission_READ, "a", "")}, rpctypes.ErrGRPCPermissionDenied},
		"own password":       {[]proto.Message{&pb.AuthUserChangePasswordRequest{Name: "alice"}}, void},
		"user deleted":       {[]proto.Message{&pb.AuthUserDeleteRequest{Name: "alice"}}, void},
		"user made anew":     {[]proto.Message{&pb.AuthUserDeleteRequest{Name: "alice"}, &pb.AuthUserAddRequest{Name: "alice"}}, void},
		"auth off and on":    {[]proto.Message{&pb.AuthDisableRequest{}, &pb.AuthEnableRequest{}}, void},
	} {
		r := newReplica(t)
		holder := wire.Caller{User: "alice", Stamp: r.Revision()}
		r.must(test.changes...)
		expect(t, name, r.CheckRange(holder, []byte("a"), nil), test.want)
	}
}

func TestApplyRefusesWhatItsCallerMayNotDo(t *testing.T) {
	r := newReplica(t)
	promote := &pb.AuthUserGrantRoleRequest{User: "alice", Role: "root"}
	expect(t, "anonymous", r.try(wire.Caller{}, promote), rpctypes.ErrGRPCUserEmpty)
	expect(t, "limited user", r.try(asAlice, promote), rpctypes.ErrGRPCPermissionDenied)
	expect(t, "unknown certificate", r.try(wire.Caller{User: "eve"}, promote), rpctypes.ErrGRPCUserNotFound)
	for _, lockout := range []proto.Message{
		&pb.AuthUserDeleteRequest{Name: "root"},
		&pb.AuthUserRevokeRoleRequest{Name: "root", Role: "root"},
		&pb.AuthRoleDeleteRequest{Role: "root"},
	} {
		expect(t, fmt.Sprintf("%T", lockout), r.try(asRoot, lockout), rpctypes.ErrGRPCInvalidAuthMgmt)
	}
	if r.try(asRoot, &pb.PutRequest{}) == nil || r.apply(wire.Command{Caller: asRoot, Body: []byte{0xff}}) == nil {
		t.Error("a malformed command was accepted")
	}
}

func TestBackupCarriesEverythingButOldTokens(t *testing.T) {
	r := newReplica(t)
	earlier := wire.Caller{User: "alice", Stamp: r.Revision()}
	r.must(&pb.AuthUserChangePasswordRequest{Name: "alice", HashedPassword: base64.StdEncoding.EncodeToString([]byte("hash"))})

	rows := store.NewMemory()
	b := rows.NewBatch()
	Import(b, r.Export())
	restored := commitAndLoad(t, rows, b)
	if got, want := fmt.Sprint(restored.Export()), fmt.Sprint(r.Export()); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	expect(t, "granted key", restored.CheckRange(asAlice, []byte("a"), nil), nil)
	expect(t, "other key", restored.CheckRange(asAlice, []byte("z"), nil), rpctypes.ErrGRPCPermissionDenied)
	expect(t, "token from the old password", restored.Admit(earlier), rpctypes.ErrGRPCInvalidAuthToken)
}

func TestDamagedRowFailsTheLoad(t *testing.T) {
	for _, kind := range []byte{roleRow, settingsRow, userRow, 'x'} {
		rows := store.NewMemory()
		b := rows.NewBatch()
		b.Set(rowKey(kind, "name"), []byte{0xff})
		if err := b.Commit(); err != nil {
			t.Fatal(err)
		}
		if _, err := Load(rows); err == nil {
			t.Errorf("a damaged %c row was accepted", kind)
		}
	}
}
