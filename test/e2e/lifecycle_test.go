package e2e

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/api/lockpb"
	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func TestSIGTERMHandsOverLeadershipAndExitsWithStreamsOpen(t *testing.T) {
	ctx, c := start(t, 3, steady)
	leader := c.Leader()
	client, conn := leader.Client(), leader.Conn()
	lease := int64(grant(t, client, 600))
	watch := openWatch(ctx, t, conn, &pb.WatchCreateRequest{Key: []byte("idle")})
	keepAlive, err := pb.NewLeaseClient(conn).LeaseKeepAlive(ctx)
	check(t, err)
	check(t, keepAlive.Send(&pb.LeaseKeepAliveRequest{ID: lease}))
	_, err = keepAlive.Recv()
	check(t, err)
	check(t, concurrency.NewMutex(newSession(t, client), "lock").Lock(ctx))
	waiting := async(t, func(ctx context.Context) error {
		_, err := lockpb.NewLockClient(conn).Lock(ctx, &lockpb.LockRequest{Name: []byte("lock"), Lease: lease})
		return err
	})
	awaitCount(t, client, "lock/", 2)
	// This watcher never reads, so the server is stuck in a send.
	openWatch(ctx, t, leader.Conn(), &pb.WatchCreateRequest{Key: []byte("big")})
	for range 20 {
		put(t, client, "big", noise(1<<20))
	}
	id, term := leader.ID(), leader.Status().RaftTerm

	if code := leader.Stop(); code != 0 {
		t.Fatalf("exit code %d", code)
	}

	// Fast failover would soon elect a leader too, but only a handover is complete at exit.
	if !slices.ContainsFunc(c.Others(leader), func(m *testbed.Member) bool {
		s := m.Status()
		return s.Leader != 0 && s.Leader != id && s.RaftTerm == term+1
	}) {
		t.Error("no member had taken over when the leader exited")
	}
	_, watchErr := watch.Recv()
	_, keepAliveErr := keepAlive.Recv()
	for call, err := range map[string]error{"Watch": watchErr, "LeaseKeepAlive": keepAliveErr, "Lock": <-waiting} {
		if status.Code(err) != codes.Unavailable {
			t.Errorf("%s ended with %v, which clients do not retry elsewhere", call, err)
		}
	}
	leader.Start()
	requireEqualMembers(t, c.Members...)
}

func TestSIGTERMStopsAMemberThatIsWaitingForItsPeers(t *testing.T) {
	t.Parallel()
	m := testbed.New(t, testbed.Options{Size: 3}).Members[0]
	m.Launch()
	testbed.Eventually(t, "the data directory", func() error {
		_, err := os.Stat(m.DataDir)
		return err
	})
	if code := m.Stop(); code != 0 {
		t.Fatalf("exit code %d", code)
	}
}

// requireRefusal starts a member and requires it to exit with a message.
func requireRefusal(t *testing.T, m *testbed.Member, mentions ...string) {
	t.Helper()
	m.Launch()
	out, err := m.Output()
	if err == nil || strings.Contains(out, "goroutine ") {
		t.Fatalf("want a failure without a stack trace, got %v", err)
	}
	for _, text := range mentions {
		if !strings.Contains(out, text) {
			t.Errorf("the refusal does not mention %q", text)
		}
	}
}

func TestSecondServerOnADataDirectoryIsRefused(t *testing.T) {
	_, c := start(t, 1)
	revision := put(t, c.Client(), "k", "v")
	second := testbed.New(t, testbed.Options{}).Members[0]
	second.DataDir = c.Members[0].DataDir
	requireRefusal(t, second, second.DataDir, "in use")

	put(t, c.Client(), "k", "later")
	c.Members[0].Restart()
	if got := get(t, c.Client(), "k", clientv3.WithRev(revision)); got.Count != 1 || got.Header.Revision != revision+1 {
		t.Fatalf("the first server now answers %v", got)
	}
}

func TestBusyPortIsRefusedByName(t *testing.T) {
	_, c := start(t, 1)
	second := testbed.New(t, testbed.Options{}).Members[0]
	second.ClientURL = c.Members[0].ClientURL
	requireRefusal(t, second, strings.TrimPrefix(second.ClientURL, "http://"), "address already in use")
}

// contents describes every file under dir.
func contents(t *testing.T, dir string) (files []string) {
	t.Helper()
	check(t, filepath.Walk(dir, func(path string, info os.FileInfo, err error) error {
		if err == nil {
			files = append(files, fmt.Sprint(path, info.Mode(), info.Size(), info.ModTime()))
		}
		return err
	}))
	return files
}

func TestUnusableDataDirectoryIsRefusedAndLeftUntouched(t *testing.T) {
	for name, prepare := range map[string]func(*testing.T, *testbed.Member){
		"directly above another's": func(t *testing.T, m *testbed.Member) {
			above := m.DataDir
			m.DataDir = filepath.Join(above, "data")
			m.Start()
			m.Stop()
			m.DataDir = above
		},
		"damaged": func(t *testing.T, m *testbed.Member) {
			m.Start()
			m.Stop()
			check(t, os.Truncate(filepath.Join(m.DataDir, "member", "tenure", "identity"), 10))
		},
		"part of etcd's": func(t *testing.T, m *testbed.Member) {
			etcd := testbed.Start(t, testbed.Options{Program: testbed.Etcd(t)})
			put(t, etcd.Client(), "k", "v")
			etcd.Members[0].Stop()
			m.DataDir = etcd.Members[0].DataDir
			check(t, os.RemoveAll(filepath.Join(m.DataDir, "member", "wal")))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m := testbed.New(t, testbed.Options{}).Members[0]
			prepare(t, m)
			before := contents(t, m.DataDir)
			requireRefusal(t, m, m.DataDir)
			if after := contents(t, m.DataDir); !slices.Equal(after, before) {
				t.Fatalf("the directory changed from\n%s\nto\n%s", strings.Join(before, "\n"), strings.Join(after, "\n"))
			}
		})
	}
}
