package backup_test

import (
	"errors"
	"io"
	"path/filepath"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func TestEtcdsDataSurvivesAMoveToTenureAndBack(t *testing.T) {
	t.Parallel()
	moveInAndOut(t, testbed.Etcd(t))
}

func moveInAndOut(t *testing.T, etcd string) {
	t.Helper()
	tenure := testbed.Tenure(t)
	source := start(t, etcd, 1)
	populate(t, source)
	want := portray(t, source, source.Members[0])

	in := startRestored(t, tenure, 3, tenure, save(t, tenure, source))
	want.wantIn(t, in)
	out := startRestored(t, testbed.Etcd(t), 1, testbed.Etcdutl(t), save(t, testbed.Etcdctl(t), in))
	want.wantIn(t, out)
}

func TestEtcdCarriesOnFromTenuresSnapshotAsTenureDoes(t *testing.T) {
	t.Parallel()
	source := start(t, testbed.Tenure(t), 1)
	populate(t, source)
	etcd := startRestored(t, testbed.Etcd(t), 1, testbed.Etcdutl(t), save(t, testbed.Etcdctl(t), source))
	portray(t, source, source.Members[0]).wantIn(t, etcd)

	for _, c := range []*testbed.Cluster{source, etcd} {
		ctx, client := testbed.Context(t), c.Client()
		check(t, done(client.Delete(ctx, "/app/", clientv3.WithPrefix())))
		check(t, done(client.Compact(ctx, put(t, client, "/a", "2"), clientv3.WithCompactPhysical())))
		check(t, done(client.Defragment(ctx, c.Members[0].ClientURL)))
		put(t, client, "/a", "3")
	}
	portray(t, source, source.Members[0]).wantIn(t, etcd)
}

func TestStatusAgreesWithEtcdutl(t *testing.T) {
	t.Parallel()
	tenure := testbed.Tenure(t)
	for _, program := range []string{testbed.Etcd(t), tenure} {
		c := start(t, program, 1)
		populate(t, c)
		file := save(t, tenure, c)
		for _, format := range []string{"json", "simple", "fields"} {
			args := []string{"snapshot", "status", file, "-w", format}
			if got, want := run(t, tenure, args...), run(t, testbed.Etcdutl(t), args...); !strings.HasSuffix(got, want) {
				t.Errorf("of a snapshot of %s:\n got %s\nwant %s", program, got, want)
			}
		}
	}
}

func TestAnEmptyStoreSurvivesTheRoundTrip(t *testing.T) {
	t.Parallel()
	tenure := testbed.Tenure(t)
	etcd := startRestored(t, testbed.Etcd(t), 1, testbed.Etcdutl(t), save(t, tenure, start(t, tenure, 1)))
	back := startRestored(t, tenure, 1, tenure, save(t, tenure, etcd))
	if revision := put(t, back.Client(), "k", "v"); revision != 2 {
		t.Errorf("the first write has revision %d", revision)
	}
}

func TestSaveReachesAMemberThatRequiresCertificates(t *testing.T) {
	t.Parallel()
	tenure := testbed.Tenure(t)
	c := testbed.Start(t, testbed.Options{TLS: true})
	put(t, c.Client(), "k", "v")
	if out := run(t, tenure, "snapshot", "status", save(t, tenure, c), "-w", "json"); !strings.Contains(out, `"totalKey":1,`) {
		t.Errorf("status: %s", out)
	}
	out, err := testbed.Run(t, tenure, "snapshot", "save", filepath.Join(t.TempDir(), "db"), "--endpoints", c.Endpoints()[0], "--cacert", c.CA.File)
	wantRefusal(t, out, err, c.Endpoints()[0])
}

func TestABumpedRestoreNeverTakesTheRevisionBackwards(t *testing.T) {
	t.Parallel()
	tenure := testbed.Tenure(t)
	source := start(t, tenure, 1)
	client := source.Client()
	put(t, client, "k", "overwritten")
	saved := put(t, client, "k", "saved")
	file := save(t, testbed.Etcdctl(t), source)
	var seen int64
	for range 51 {
		seen = put(t, client, "k", "lost")
	}
	for _, tool := range []string{testbed.Etcdutl(t), tenure} {
		bumped := startRestored(t, tenure, 1, tool, file, "--bump-revision", "1000000", "--mark-compacted")
		// etcd must learn the revision too, though no key has it.
		onward := startRestored(t, testbed.Etcd(t), 1, testbed.Etcdutl(t), save(t, tenure, bumped))
		for _, c := range []*testbed.Cluster{bumped, onward} {
			client := c.Client()
			wantValue(t, client, "k", "saved")
			if revision := put(t, client, "k", "new"); revision != saved+1_000_001 {
				t.Errorf("%s: the next write has revision %d", tool, revision)
			}
			if r := <-client.Watch(testbed.Context(t), "k", clientv3.WithRev(seen)); !errors.Is(r.Err(), rpctypes.ErrCompacted) {
				t.Errorf("%s: a resumed watch got %v", tool, r.Err())
			}
		}
	}
}

func TestARestoredLeaseExpiresAndTakesItsKey(t *testing.T) {
	t.Parallel()
	tenure := testbed.Tenure(t)
	source := start(t, testbed.Etcd(t), 1)
	ctx, client := testbed.Context(t), source.Client()
	lease, err := client.Grant(ctx, 5)
	check(t, err)
	check(t, done(client.KeepAlive(ctx, lease.ID)))
	revision := put(t, client, "k", "v", clientv3.WithLease(lease.ID))
	c := startRestored(t, tenure, 1, tenure, save(t, tenure, source))
	r := <-c.Client().Watch(ctx, "k", clientv3.WithRev(revision+1))
	if len(r.Events) != 1 || r.Events[0].Type != clientv3.EventTypeDelete {
		t.Errorf("got %v, %v", r.Events, r.Err())
	}
}

func TestAMemberAddedAfterARestoreGetsAllTheData(t *testing.T) {
	t.Parallel()
	tenure := testbed.Tenure(t)
	source := start(t, tenure, 1)
	populate(t, source)
	want, file := portray(t, source, source.Members[0]), save(t, tenure, source)
	for _, tool := range []string{tenure, testbed.Etcdutl(t)} {
		c := startRestored(t, tenure, 1, tool, file)
		logIn(c)
		client := c.Client()
		added := c.NewMember()
		check(t, done(client.MemberAdd(testbed.Context(t), []string{added.PeerURL})))
		added.Start()
		want.wantIn(t, c)
	}
}

func TestAStalledBackupDoesNotFillTheStore(t *testing.T) {
	t.Parallel()
	c := start(t, testbed.Tenure(t), 1, "--quota-backend-bytes=33554432")
	ctx, client := testbed.Context(t), c.Client()
	rewrite := func(fill string) (revision int64) {
		for key := range 32 {
			revision = put(t, client, string(rune('A'+key)), strings.Repeat(fill, 64<<10))
		}
		return revision
	}
	rewrite("a")
	stream, err := pb.NewMaintenanceClient(c.Members[0].Conn(smallWindow...)).Snapshot(ctx, &pb.SnapshotRequest{})
	check(t, err)
	first, err := stream.Recv()
	check(t, err)
	for range 32 {
		check(t, done(client.Compact(ctx, rewrite("b"))))
	}
	file := testbed.WriteFile(t, "backup.db", append(first.Blob, readToEnd(t, stream)...))
	restored := startRestored(t, testbed.Tenure(t), 1, testbed.Tenure(t), file)
	wantValue(t, restored.Client(), "A", strings.Repeat("a", 64<<10))
}

// smallWindow keeps gRPC from taking in a download that the test does not read.
var smallWindow = []grpc.DialOption{grpc.WithStaticStreamWindowSize(64 << 10)}

func readToEnd(t *testing.T, stream pb.Maintenance_SnapshotClient) (rest []byte) {
	t.Helper()
	for {
		r, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return rest
		}
		check(t, err)
		rest = append(rest, r.Blob...)
	}
}
