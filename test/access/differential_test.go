package access_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

var (
	seeds = flag.Uint64("seeds", 2, "how many request sequences to compare with etcd")
	steps = flag.Int("steps", 1000, "how many requests each sequence has")
)

// script draws requests from few enough names and keys that they often collide.
type script struct{ *rand.Rand }

func pick[T any](s script, from ...T) T { return from[s.IntN(len(from))] }

func (s script) chance(percent int) bool { return s.IntN(100) < percent }
func (s script) user() string            { return pick(s, "root", "ann", "ann", "ann", "bob", "bob", "") }
func (s script) role() string            { return pick(s, "root", "dev", "dev", "dev", "ops", "ops", "ops", "") }
func (s script) password() string        { return pick(s, "one", "one", "one", "one", "two", "") }
func (s script) key() []byte             { return []byte(pick(s, "a", "a\x00", "b", "c", "d")) }
func (s script) end() []byte             { return []byte(pick(s, "", "", "", "b", "c", "e", "\x00")) }
func (s script) lease() int64            { return pick[int64](s, 1, 2) }

// span never ends before it starts. Whether etcd permits such an empty range
// depends on the shape of its interval tree.
func (s script) span() (key, end []byte) {
	key, end = s.key(), s.end()
	if string(end) != "\x00" && string(end) <= string(key) {
		end = nil
	}
	return key, end
}

func (s script) put() *pb.PutRequest {
	return &pb.PutRequest{Key: s.key(), PrevKv: s.chance(30), Lease: pick(s, 0, s.lease())}
}

func (s script) get() *pb.RangeRequest {
	key, end := s.span()
	return &pb.RangeRequest{Key: key, RangeEnd: end, Serializable: s.chance(30)}
}

func (s script) delete() *pb.DeleteRangeRequest {
	key, end := s.span()
	return &pb.DeleteRangeRequest{Key: key, RangeEnd: end, PrevKv: s.chance(30)}
}

// txn has one operation, so that it is valid and needs some permission.
func (s script) txn() *pb.TxnRequest {
	txn := new(pb.TxnRequest)
	if s.chance(40) {
		key, end := s.span()
		txn.Compare = []*pb.Compare{{Key: key, RangeEnd: end, TargetUnion: &pb.Compare_Version{}}}
	}
	op := pick(s, putOp(s.put()), rangeOp(s.get()), deleteOp(s.delete()))
	if s.chance(30) {
		op = txnOp(s.txn())
	}
	*pick(s, &txn.Success, &txn.Failure) = []*pb.RequestOp{op}
	return txn
}

func (s script) grant() proto.Message {
	perm := &authpb.Permission{PermType: authpb.Permission_Type(s.IntN(3)), Key: s.key(), RangeEnd: s.end()}
	return &pb.AuthRoleGrantPermissionRequest{Name: s.role(), Perm: pick(s, perm, perm, perm, perm, perm, nil)}
}

func (s script) administration() proto.Message {
	if s.chance(20) {
		return pick[proto.Message](s,
			&pb.AuthDisableRequest{},
			&pb.AuthUserDeleteRequest{Name: s.user()},
			&pb.AuthRoleDeleteRequest{Role: s.role()},
			&pb.AuthUserChangePasswordRequest{Name: pick(s, "ann", "bob", ""), Password: s.password()},
			&pb.AuthUserAddRequest{Name: pick(s, "bob", "robot"), Options: &authpb.UserAddOptions{NoPassword: true}})
	}
	return pick[proto.Message](s, s.grant(), s.grant(),
		&pb.AuthEnableRequest{},
		&pb.AuthUserAddRequest{Name: s.user(), Password: "one"},
		&pb.AuthRoleAddRequest{Name: s.role()},
		&pb.AuthUserGrantRoleRequest{User: s.user(), Role: s.role()},
		&pb.AuthUserGrantRoleRequest{User: "root", Role: "root"},
		&pb.AuthUserRevokeRoleRequest{Name: s.user(), Role: pick(s, "root", s.role())},
		&pb.AuthRoleRevokePermissionRequest{Role: s.role(), Key: s.key(), RangeEnd: s.end()})
}

func (s script) use() proto.Message {
	if s.chance(50) {
		return pick[proto.Message](s, s.put(), s.put(), s.get(), s.delete(), s.txn(), s.txn())
	}
	return pick[proto.Message](s,
		&pb.AuthStatusRequest{}, &pb.AuthUserListRequest{}, &pb.AuthRoleListRequest{},
		&pb.AuthUserGetRequest{Name: pick(s, "root", "ann", "bob")}, &pb.AuthRoleGetRequest{Role: s.role()},
		&pb.LeaseGrantRequest{ID: s.lease(), TTL: 3600}, &pb.LeaseRevokeRequest{ID: s.lease()},
		&pb.LeaseKeepAliveRequest{ID: s.lease()}, &pb.LeaseTimeToLiveRequest{ID: s.lease(), Keys: s.chance(70)},
		&pb.LeaseLeasesRequest{}, &pb.AlarmRequest{}, &pb.CompactionRequest{Revision: 1 << 40},
		&pb.MemberRemoveRequest{ID: 1}, &pb.MemberPromoteRequest{ID: 1})
}

// opening enables auth, so that a short sequence does not spend itself getting there.
var opening = []proto.Message{
	&pb.AuthEnableRequest{},
	&pb.AuthUserAddRequest{Name: "root", Password: strings.Repeat("x", 73)},
	&pb.AuthUserAddRequest{Name: "root", Password: "one"},
	&pb.AuthEnableRequest{},
	&pb.AuthUserGrantRoleRequest{User: "root", Role: "root"},
	&pb.AuthUserAddRequest{Name: "ann", Password: "one"},
	&pb.AuthRoleAddRequest{Name: "dev"},
	&pb.AuthUserGrantRoleRequest{User: "ann", Role: "dev"},
	&pb.AuthEnableRequest{},
	&pb.AuthenticateRequest{Name: "root", Password: "one"},
	&pb.AuthenticateRequest{Name: "ann", Password: "one"},
}

// next returns a request and whose token, if any, goes with it.
func (s script) next(step int) (user string, request proto.Message) {
	switch {
	case step < len(opening):
		return "", opening[step]
	case s.chance(15):
		return s.user(), &pb.AuthenticateRequest{Name: s.user(), Password: s.password()}
	case s.chance(35):
		return pick(s, "root", "root", "root", s.user()), s.administration()
	default:
		return s.user(), s.use()
	}
}

// subject is one of the servers compared, and the tokens that it has issued.
type subject struct {
	caller
	tokens map[string]string
}

// answer makes a call and describes its outcome, less what rightly differs.
func (s subject) answer(user string, request proto.Message) string {
	c := s.caller
	if token, ok := s.tokens[user]; ok {
		c = c.with(token)
	}
	var method string
	for path, m := range allMethods {
		if m.Input() == request.ProtoReflect().Descriptor() && m.Name() != "RangeStream" {
			method = path
		}
	}
	response, err := c.call(method, request)
	if err != nil {
		return fmt.Sprint(status.Code(err), ": ", status.Convert(err).Message())
	}
	if login, ok := request.(*pb.AuthenticateRequest); ok {
		m := response.ProtoReflect()
		s.tokens[login.Name] = m.Get(m.Descriptor().Fields().ByName("token")).String()
	}
	lines := slices.DeleteFunc(strings.Split(prototext.Format(response), "\n"), func(line string) bool {
		field, _, _ := strings.Cut(strings.TrimSpace(line), ":")
		return slices.Contains([]string{"cluster_id", "member_id", "raft_term", "token", "TTL"}, field)
	})
	switch request.(type) {
	case *pb.LeaseTimeToLiveRequest, *pb.LeaseLeasesRequest:
		slices.Sort(lines) // etcd lists these in no fixed order.
	}
	return strings.Join(lines, "\n")
}

func TestAuthRequestsGetEtcdsAnswers(t *testing.T) {
	t.Parallel()
	for seed := range *seeds {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			t.Parallel()
			start := func(program string) subject {
				c := testbed.Start(t, testbed.Options{Program: program, Flags: []string{cheapHashes}})
				return subject{anonymous(t, c.Members[0]), map[string]string{}}
			}
			tenure, etcd := start(testbed.Tenure(t)), start(testbed.Etcd(t))
			s := script{rand.New(rand.NewPCG(seed, 0))}
			var denials int
			for step := range *steps {
				user, request := s.next(step)
				got, want := tenure.answer(user, request), etcd.answer(user, request)
				if got != want {
					t.Fatalf("step %d, as %q: %T{%v}\nTenure: %s\netcd:   %s", step, user, request, request, got, want)
				}
				if strings.HasPrefix(got, "PermissionDenied") {
					denials++
				}
			}
			if denials == 0 {
				t.Error("the sequence never ran into a permission, so it shows little")
			}
		})
	}
}
