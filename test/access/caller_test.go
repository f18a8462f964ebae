// Package access_test checks, on real processes, who may do what and who
// belongs to the cluster.
package access_test

import (
	"context"
	"fmt"
	"sync"
	"testing"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/tenure-db/tenure/internal/api/lockpb"
	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// cheapHashes keeps logins from dominating the tests' time.
const cheapHashes = "--bcrypt-cost=4"

var (
	errDenied    = rpctypes.ErrGRPCPermissionDenied
	errAnonymous = rpctypes.ErrGRPCUserEmpty
	errBadToken  = rpctypes.ErrGRPCInvalidAuthToken
)

// caller makes bare calls to one member with one token. The Go client would
// hide a refused token by logging in again.
type caller struct {
	t     *testing.T
	ctx   context.Context
	conn  *grpc.ClientConn
	token string

	kv       pb.KVClient
	auth     pb.AuthClient
	lease    pb.LeaseClient
	cluster  pb.ClusterClient
	lock     lockpb.LockClient
	election lockpb.ElectionClient
}

func anonymous(t *testing.T, m *testbed.Member, options ...grpc.DialOption) caller {
	conn := m.Conn(append(options, grpc.WithDefaultCallOptions(grpc.WaitForReady(true)))...)
	return caller{
		t: t, ctx: testbed.Context(t), conn: conn,
		kv: pb.NewKVClient(conn), auth: pb.NewAuthClient(conn), lease: pb.NewLeaseClient(conn),
		cluster: pb.NewClusterClient(conn), lock: lockpb.NewLockClient(conn), election: lockpb.NewElectionClient(conn),
	}
}

func (c caller) with(token string) caller {
	c.token = token
	c.ctx = metadata.NewOutgoingContext(c.ctx, metadata.Pairs(rpctypes.TokenFieldNameGRPC, token))
	return c
}

// at returns a caller with the same token on another member.
func (c caller) at(m *testbed.Member) caller { return anonymous(c.t, m).with(c.token) }

func password(user string) string { return user + "'s password" }

func (c caller) as(user string) caller {
	c.t.Helper()
	r, err := c.auth.Authenticate(c.ctx, &pb.AuthenticateRequest{Name: user, Password: password(user)})
	c.ok(r, err)
	return c.with(r.Token)
}

// ok takes the results of a call that must succeed.
func (c caller) ok(_ any, err error) {
	c.t.Helper()
	if err != nil {
		c.t.Fatal(err)
	}
}

// expect compares texts, which is how clients recognise etcd's errors.
func expect(t *testing.T, what string, got, want error) {
	t.Helper()
	if err := same(got, want); err != nil {
		t.Errorf("%s: %v", what, err)
	}
}

func same(got, want error) error {
	if (got == nil) != (want == nil) || (got != nil && rpctypes.ErrorDesc(got) != rpctypes.ErrorDesc(want)) {
		return fmt.Errorf("got %v, want %v", got, want) //nolint:errorlint // Either may be nil.
	}
	return nil
}

// errOf takes the results of a call and returns the error.
func errOf(_ any, err error) error { return err }

func (c caller) put(key string, lease int64) error {
	return errOf(c.kv.Put(c.ctx, &pb.PutRequest{Key: []byte(key), Value: []byte("value"), Lease: lease}))
}

func (c caller) get(key string) error {
	return errOf(c.kv.Range(c.ctx, &pb.RangeRequest{Key: []byte(key)}))
}

// peek is a serializable get.
func (c caller) peek(key string) error {
	return errOf(c.kv.Range(c.ctx, &pb.RangeRequest{Key: []byte(key), Serializable: true}))
}

func (c caller) count(prefix string) int64 {
	c.t.Helper()
	r, err := c.kv.Range(c.ctx, &pb.RangeRequest{Key: []byte(prefix), RangeEnd: prefixEnd(prefix), CountOnly: true})
	c.ok(r, err)
	return r.Count
}

func (c caller) awaitCount(prefix string, want int64) {
	c.t.Helper()
	testbed.Eventually(c.t, fmt.Sprintf("%d keys under %s", want, prefix), func() error {
		if got := c.count(prefix); got != want {
			return fmt.Errorf("there are %d", got)
		}
		return nil
	})
}

// fill puts n keys under a prefix, each in a request of its own.
func (c caller) fill(prefix string, n int) {
	const writers = 50
	var wg sync.WaitGroup
	for w := range writers {
		wg.Go(func() {
			for i := w; i < n && !c.t.Failed(); i += writers {
				expect(c.t, "fill", c.put(fmt.Sprint(prefix, i), 0), nil)
			}
		})
	}
	wg.Wait()
}

func (c caller) grantLease(ttl int64) int64 {
	c.t.Helper()
	r, err := c.lease.LeaseGrant(c.ctx, &pb.LeaseGrantRequest{TTL: ttl})
	c.ok(r, err)
	return r.ID
}

func prefixEnd(prefix string) []byte { return []byte(clientv3.GetPrefixRangeEnd(prefix)) }

// addUser adds a user who may read and write under "name/", by a role of the same name.
func (c caller) addUser(name string) {
	c.t.Helper()
	c.ok(c.auth.UserAdd(c.ctx, &pb.AuthUserAddRequest{Name: name, Password: password(name)}))
	c.ok(c.auth.RoleAdd(c.ctx, &pb.AuthRoleAddRequest{Name: name}))
	c.ok(c.auth.UserGrantRole(c.ctx, &pb.AuthUserGrantRoleRequest{User: name, Role: name}))
	c.permit(name, authpb.Permission_READWRITE, name+"/")
}

func (c caller) permit(role string, access authpb.Permission_Type, prefix string) {
	c.t.Helper()
	perm := &authpb.Permission{PermType: access, Key: []byte(prefix), RangeEnd: prefixEnd(prefix)}
	c.ok(c.auth.RoleGrantPermission(c.ctx, &pb.AuthRoleGrantPermissionRequest{Name: role, Perm: perm}))
}

func (c caller) forbid(role, prefix string) {
	c.t.Helper()
	c.ok(c.auth.RoleRevokePermission(c.ctx, &pb.AuthRoleRevokePermissionRequest{Role: role, Key: []byte(prefix), RangeEnd: prefixEnd(prefix)}))
}

// secured starts a cluster with auth enabled, and returns it with callers for
// root and alice on its leader.
func secured(t *testing.T, options testbed.Options) (c *testbed.Cluster, root, alice caller) {
	t.Helper()
	options.Flags = append(options.Flags, cheapHashes)
	c = testbed.Start(t, options)
	setup := anonymous(t, c.Leader())
	setup.addUser("root")
	setup.addUser("alice")
	setup.ok(setup.auth.AuthEnable(setup.ctx, &pb.AuthEnableRequest{}))
	c.Username, c.Password = "root", password("root")
	return c, setup.as("root"), setup.as("alice")
}
