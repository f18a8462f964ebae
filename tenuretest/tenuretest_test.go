package tenuretest_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"

	"github.com/tenure-db/tenure/internal/testing/testbed"
	"github.com/tenure-db/tenure/tenuretest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// exampleT stands in for a test where there is none. A failure is a panic.
type exampleT struct {
	testing.TB
	cleanups []func()
}

func (t *exampleT) Helper()                           {}
func (t *exampleT) Output() io.Writer                 { return io.Discard }
func (t *exampleT) Cleanup(f func())                  { t.cleanups = append(t.cleanups, f) }
func (t *exampleT) Fatalf(format string, args ...any) { panic(fmt.Sprintf(format, args...)) }
func (t *exampleT) Errorf(format string, args ...any) { t.Fatalf(format, args...) }

func (t *exampleT) TempDir() string {
	dir, err := os.MkdirTemp("", "tenuretest")
	if err != nil {
		panic(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

func (t *exampleT) end() {
	for _, cleanup := range slices.Backward(t.cleanups) {
		cleanup()
	}
}

func put(t *testing.T, c *tenuretest.Cluster, key string) {
	t.Helper()
	if _, err := c.Client().Put(testbed.Context(t), key, "value"); err != nil {
		t.Fatalf("put %s: %v", key, err)
	}
}

// wantKeys asks the member at the endpoint for what it holds itself.
func wantKeys(t *testing.T, endpoint string, want int) {
	t.Helper()
	client := testbed.Connect(t, testbed.ClientConfig(endpoint))
	got, err := client.Get(testbed.Context(t), "", clientv3.WithPrefix(), clientv3.WithSerializable())
	if err != nil || len(got.Kvs) != want {
		t.Fatalf("%s: got %v, %v; want %d keys", endpoint, got, err, want)
	}
}

func TestEachMemberCanStopAndReturnsCaughtUpAtItsEndpoint(t *testing.T) {
	t.Parallel()
	c := tenuretest.Start(t, 3)
	for i, endpoint := range c.Endpoints() {
		c.Stop(i)
		c.Stop(i)
		put(t, c, fmt.Sprint("without ", i))
		c.Restart(i)
		wantKeys(t, endpoint, i+1)
	}
}

func TestWholeClusterRestartsOneMemberAtATime(t *testing.T) {
	t.Parallel()
	for _, size := range []int{1, 2, 5} {
		c := tenuretest.Start(t, size)
		put(t, c, "before")
		for i := range size {
			c.Stop(i)
		}
		for i := range size {
			c.Restart(i)
		}
		for _, endpoint := range c.Endpoints() {
			wantKeys(t, endpoint, 1)
		}
		c.Restart(0)
		put(t, c, "after")
	}
}

func TestStoppedMemberRefusesConnectionsAndKeepsItsPort(t *testing.T) {
	t.Parallel()
	c := tenuretest.Start(t, 1)
	address := strings.TrimPrefix(c.Endpoints()[0], "http://")
	c.Stop(0)
	if _, err := net.Dial("tcp", address); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("dialling: %v", err)
	}
	if _, err := net.Listen("tcp", address); !errors.Is(err, syscall.EADDRINUSE) {
		t.Errorf("taking the port: %v", err)
	}
}

func TestFlagsReachTheMembers(t *testing.T) {
	t.Parallel()
	client := tenuretest.Start(t, 1, "--max-request-bytes=100").Client()
	if _, err := client.Put(t.Context(), "key", strings.Repeat("v", 200)); !errors.Is(err, rpctypes.ErrRequestTooLarge) {
		t.Errorf("got %v", err)
	}
}

func TestMistakesFailTheTestWithTheirCause(t *testing.T) {
	t.Parallel()
	file := testbed.WriteFile(t, "member.yaml", []byte("name: m0\n"))
	for want, mistake := range map[string]func(testing.TB){
		"at least one member":                    func(t testing.TB) { tenuretest.Start(t, 0) },
		`unknown flag "--nam"`:                   func(t testing.TB) { tenuretest.Start(t, 1, "--nam=a") },
		"--config-file would replace":            func(t testing.TB) { tenuretest.Start(t, 1, "--config-file="+file) },
		"there is no member 1 in a cluster of 1": func(t testing.TB) { tenuretest.Start(t, 1).Stop(1) },
	} {
		func() {
			inner := new(exampleT)
			defer inner.end()
			defer func() {
				if got := fmt.Sprint(recover()); !strings.Contains(got, want) {
					t.Errorf("got %s, want %q", got, want)
				}
			}()
			mistake(inner)
		}()
	}
}
