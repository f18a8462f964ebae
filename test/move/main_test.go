// Package move_test moves real clusters: in from etcd, back again, and to a standby.
package move_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func TestMain(m *testing.M) {
	// These tests mostly wait.
	if err := flag.Set("test.parallel", "6"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// got lets a call's result be used in place: got(client.Put(...))(t).
func got[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		check(t, err)
		return value
	}
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got the error %v, want one with %q", err, text)
	}
}

func wantText(t *testing.T, output string, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if !strings.Contains(output, text) {
			t.Fatalf("%q is missing from:\n%s", text, output)
		}
	}
}

func wantRefusal(t *testing.T, c *testbed.Cluster, text string, args ...string) {
	t.Helper()
	_, err := c.Move(args...)
	wantError(t, err, text)
}

func awaitStatus(t *testing.T, c *testbed.Cluster, text string) {
	t.Helper()
	testbed.Eventually(t, "the status to say "+text, func() error {
		output, err := c.Move("status", "--skip-hash")
		if err == nil && !strings.Contains(output, text) {
			return errors.New(output)
		}
		return err
	})
}

func startEtcd(t *testing.T, size int, flags ...string) *testbed.Cluster {
	return testbed.Start(t, testbed.Options{Program: testbed.Etcd(t), Size: size, Flags: append(flags, "--bcrypt-cost=4")})
}

func wantValue(t *testing.T, client *clientv3.Client, key, want string, options ...clientv3.OpOption) {
	t.Helper()
	found := got(client.Get(testbed.Context(t), key, options...))(t)
	if found.Count != 1 || string(found.Kvs[0].Value) != want {
		t.Fatalf("%s is %v, want %q", key, found.Kvs, want)
	}
}

func awaitValue(t *testing.T, client *clientv3.Client, key, want string) {
	t.Helper()
	testbed.Eventually(t, key+" to be "+want, func() error {
		found, err := client.Get(testbed.Context(t), key, clientv3.WithSerializable())
		if err == nil && (found.Count != 1 || string(found.Kvs[0].Value) != want) {
			return fmt.Errorf("it is %v", found.Kvs)
		}
		return err
	})
}

// addUser makes a user whose password is its name, and who may use its own prefix.
func addUser(t *testing.T, client *clientv3.Client, name string) {
	ctx := testbed.Context(t)
	got(client.RoleAdd(ctx, name))(t)
	got(client.RoleGrantPermission(ctx, name, name, clientv3.GetPrefixRangeEnd(name), clientv3.PermissionType(clientv3.PermReadWrite)))(t)
	got(client.UserAdd(ctx, name, name))(t)
	got(client.UserGrantRole(ctx, name, name))(t)
}

func enableAuth(t *testing.T, c *testbed.Cluster) {
	client := c.Client()
	addUser(t, client, "root")
	addUser(t, client, "app")
	got(client.AuthEnable(testbed.Context(t)))(t)
	c.Username = "root"
	c.Password = "root"
}

func loginAs(c *testbed.Cluster, name string) (*clientv3.Client, error) {
	config := c.ClientConfig(c.Endpoints()...)
	config.Username = name
	config.Password = name
	return clientv3.New(config)
}

// holder has a Go mutex, and renews its lease wherever its client is pointed.
type holder struct {
	client  *clientv3.Client
	session *concurrency.Session
	mutex   *concurrency.Mutex
}

func lock(t *testing.T, ctx context.Context, c *testbed.Cluster, ttl int) (*holder, error) {
	h := &holder{client: c.Client()}
	h.session = got(concurrency.NewSession(h.client, concurrency.WithTTL(ttl)))(t)
	h.mutex = concurrency.NewMutex(h.session, "lock")
	return h, h.mutex.Lock(ctx)
}

func (h *holder) wantStillHolding(t *testing.T) {
	t.Helper()
	select {
	case <-h.session.Done():
		t.Fatal("the holder's session has ended")
	default:
	}
	if !got(h.client.Txn(testbed.Context(t)).If(h.mutex.IsOwner()).Then(clientv3.OpPut("fenced", "")).Commit())(t).Succeeded {
		t.Fatal("the holder has lost its mutex")
	}
}
