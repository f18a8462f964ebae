package activity

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"

	"github.com/tenure-db/tenure/internal/api/lockpb"
	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func TestOneSearchSaysWhoDeletedThePrefix(t *testing.T) {
	t.Parallel()
	c := startAudited(t, testbed.Options{Size: 3})
	enableAuth(t, c)
	ctx := testbed.Context(t)
	alice := program(t, c, c.Followers()[0], "alice", "cleanup-job/2.1")
	for i := range 25 {
		must(alice.Put(ctx, fmt.Sprint("/app/config/", i), value))
	}
	deletion := must(alice.Delete(ctx, "/app/config/", clientv3.WithPrefix(), clientv3.WithPrevKV()))

	search := []string{"-h", `"key":"/app/config/`}
	for _, m := range c.Members {
		search = append(search, auditPath(m))
	}
	var out string
	testbed.Eventually(t, "grep finds the deletion", func() (err error) {
		out, err = testbed.Run(t, "grep", search...)
		return err
	})
	found := matching([]byte(out), line{})
	want := line{"event": "delete", "user": "alice", "range_end": "/app/config0", "count": 25, "revision": deletion.Header.Revision, "result": "ok"}
	if len(found) != 1 || !found[0].has(want) || !strings.Contains(out, `"address":"127.0.0.1:`) || !strings.Contains(out, `"agent":"cleanup-job/2.1`) {
		t.Fatalf("got %s", out)
	}
	if at := must(time.Parse(time.RFC3339, found[0]["time"].(string))); time.Since(at).Abs() > 2*testbed.Patience {
		t.Errorf("the line's time is %v", at)
	}

	// An expiry has no client, so every member writes it, with the leader's time.
	lease := must(alice.Grant(metadata.AppendToOutgoingContext(ctx, "tenure-ttl", "100ms"), 1)).ID
	times := map[any]bool{}
	for _, m := range c.Members {
		expiry := awaitLine(t, m, line{"event": "expire", "lease": fmt.Sprintf("%016x", lease), "automatic": true, "member": m.Name})
		times[expiry["time"]] = true
	}
	if len(times) != 1 {
		t.Errorf("the members give the expiry these times: %v", times)
	}
}

func TestEveryKindOfEventGetsALineWithNoSecret(t *testing.T) {
	t.Parallel()
	c := startAudited(t, testbed.Options{Size: 1, Flags: []string{"--audit-log-puts", "--log-level=debug"}})
	m := c.Members[0]
	enableAuth(t, c)
	ctx := testbed.Context(t)
	root := c.Client()
	alice := program(t, c, m, "alice", "app")
	var wanted []line
	want := func(fields line) { wanted = append(wanted, fields) }

	want(line{"event": "auth", "change": "user add", "target_user": "alice", "result": "ok"})
	want(line{"event": "auth", "change": "role grant-permission", "role": "alice", "permission": "readwrite", "key": "/app/", "range_end": "/app0"})
	want(line{"event": "auth", "change": "enable"})

	put := must(alice.Put(ctx, "/app/a", value))
	want(line{"event": "put", "user": "alice", "key": "/app/a", "count": 1, "revision": put.Header.Revision})

	nested := clientv3.OpTxn(nil, []clientv3.Op{clientv3.OpDelete("/app/a")}, nil)
	txn := must(alice.Txn(ctx).If(clientv3.Compare(clientv3.Value("/app/a"), "!=", value)).
		Then(clientv3.OpDelete("/app/not-taken")).Else(clientv3.OpGet("/app/a"), nested, clientv3.OpPut("/app/b", value)).Commit())
	want(line{"event": "delete", "user": "alice", "key": "/app/a", "count": 1, "revision": txn.Header.Revision, "method": pb.KV_Txn_FullMethodName})
	want(line{"event": "put", "key": "/app/b"})

	lease := must(alice.Grant(ctx, 600)).ID
	locks := lockpb.NewLockClient(alice.ActiveConnection())
	lock := must(locks.Lock(ctx, &lockpb.LockRequest{Name: []byte("/app/lock"), Lease: int64(lease)}))
	must(locks.Unlock(ctx, &lockpb.UnlockRequest{Key: lock.Key}))
	want(line{"event": "delete", "user": "alice", "key": string(lock.Key), "count": 1, "method": lockpb.Lock_Unlock_FullMethodName})
	elections := lockpb.NewElectionClient(alice.ActiveConnection())
	won := must(elections.Campaign(ctx, &lockpb.CampaignRequest{Name: []byte("/app/vote"), Lease: int64(lease), Value: []byte(value)}))
	must(elections.Resign(ctx, &lockpb.ResignRequest{Leader: won.Leader}))
	want(line{"event": "delete", "key": string(won.Leader.Key), "count": 1, "method": lockpb.Election_Resign_FullMethodName})

	must(alice.Put(ctx, "/app/l1", value, clientv3.WithLease(lease)))
	must(alice.Put(ctx, "/app/l2", value, clientv3.WithLease(lease)))
	revoked := must(alice.Revoke(ctx, lease))
	want(line{
		"event": "revoke", "user": "alice", "lease": fmt.Sprintf("%016x", lease),
		"key": "/app/l1", "range_end": "/app/l2\x00", "count": 2, "revision": revoked.Header.Revision,
	})
	_, _ = alice.Revoke(ctx, 7)
	want(line{"event": "revoke", "lease": "0000000000000007", "result": "failed", "error": "etcdserver: requested lease not found"})
	brief := must(alice.Put(metadata.AppendToOutgoingContext(ctx, "tenure-ttl", "50ms"), "/app/brief", value))
	want(line{"event": "expire", "key": "/app/brief", "count": 1, "revision": brief.Header.Revision + 1})

	_, _ = alice.Delete(ctx, "/other/", clientv3.WithPrefix())
	want(line{"user": "alice", "key": "/other/", "range_end": "/other0", "event": "denied", "result": "denied"})
	_, _ = alice.Get(ctx, "/other/read")
	want(line{"event": "denied", "user": "alice", "key": "/other/read"})
	forbidden := clientv3.OpTxn(nil, nil, []clientv3.Op{clientv3.OpGet("/app/a"), clientv3.OpDelete("/other/nested/", clientv3.WithPrefix())})
	_, _ = alice.Txn(ctx).Then(clientv3.OpGet("/app/a"), forbidden).Commit()
	want(line{"event": "denied", "user": "alice", "key": "/other/nested/", "range_end": "/other/nested0"})
	_, _ = alice.Txn(ctx).If(clientv3.Compare(clientv3.Version("/other/compared"), "=", 0)).Then(clientv3.OpGet("/app/a")).Commit()
	want(line{"event": "denied", "user": "alice", "key": "/other/compared"})
	<-alice.Watch(ctx, "/other/watched")
	want(line{"event": "denied", "user": "alice", "key": "/other/watched"})
	_, _ = pb.NewAuthClient(m.Conn()).Authenticate(ctx, &pb.AuthenticateRequest{Name: "root", Password: value})
	want(line{"event": "denied", "user": "", "target_user": "root"})
	request := must(http.NewRequestWithContext(ctx, http.MethodPost, m.ClientURL+"/v3/kv/deleterange", strings.NewReader(`{"key":"anNvbg=="}`)))
	request.Header.Set("User-Agent", "curl/8")
	_ = must(c.HTTP().Do(request)).Body.Close()
	want(line{"event": "denied", "key": "json", "agent": "curl/8"})

	must(root.Compact(ctx, put.Header.Revision))
	want(line{"event": "compact", "user": "root", "compacted_to": put.Header.Revision})
	snapshot := must(root.Snapshot(ctx))
	size := must(io.Copy(io.Discard, snapshot))
	want(line{"event": "snapshot", "user": "root", "bytes": size, "result": "ok"})
	added := must(root.MemberAddAsLearner(ctx, []string{testbed.URL(t)})).Member
	must(root.MemberRemove(ctx, added.ID))
	want(line{"event": "member", "user": "root", "change": "add", "role": "learner", "peer_urls": added.PeerURLs[0]})
	want(line{"event": "member", "change": "remove", "target_member": strconv.FormatUint(added.ID, 16)})
	must(pb.NewMaintenanceClient(root.ActiveConnection()).Alarm(ctx, &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, Alarm: pb.AlarmType_NOSPACE, MemberID: m.ID()}))
	want(line{"event": "alarm", "user": "root", "change": "activate", "alarm": "NOSPACE"})
	must(root.UserChangePassword(ctx, "alice", value))
	want(line{"event": "auth", "user": "root", "change": "user passwd", "target_user": "alice"})

	for _, fields := range wanted {
		awaitLine(t, m, fields)
	}
	log := string(must(os.ReadFile(auditPath(m))))
	for _, secret := range []string{value, password, "$2a$", "JDJh"} {
		if strings.Contains(log+m.Log(), secret) {
			t.Errorf("a log has %q", secret)
		}
	}
	if strings.Contains(log, "not-taken") {
		t.Error("the log has a delete that did not run")
	}
}

func TestMembersOwnCompactionsAndAlarmsAreMarkedAutomatic(t *testing.T) {
	t.Parallel()
	c := startAudited(t, testbed.Options{Size: 1, Flags: []string{"--auto-compaction-retention=200ms", "--quota-backend-bytes=4096"}})
	ctx := testbed.Context(t)
	client := c.Client()
	put := must(client.Put(ctx, "a", value))
	awaitLine(t, c.Members[0], line{"event": "compact", "automatic": true, "compacted_to": put.Header.Revision})
	_, _ = client.Put(ctx, "b", strings.Repeat("x", 8192))
	awaitLine(t, c.Members[0], line{"event": "alarm", "automatic": true, "change": "activate", "alarm": "NOSPACE"})
}

func TestJoinAndItsPromotionAreLogged(t *testing.T) {
	t.Parallel()
	c := startAudited(t, testbed.Options{Size: 1})
	first := c.Members[0]
	testbed.Launch(t, testbed.Command(first.Program, "--name=joiner", "--data-dir="+t.TempDir(), "--join="+first.ClientURL,
		"--listen-client-urls="+testbed.URL(t), "--listen-peer-urls="+testbed.URL(t)))
	joined := awaitLine(t, first, line{"event": "member", "change": "join", "name": "joiner", "result": "ok"})
	awaitLine(t, first, line{"event": "member", "change": "promote", "target_member": joined["target_member"], "automatic": true})
}

func TestDeleteThatOutlastsItsClientIsLoggedWithItsOutcome(t *testing.T) {
	t.Parallel()
	c := startAudited(t, testbed.Options{Size: 2, Proxy: true})
	leader := c.Leader()
	client := leader.Client()
	// A TTL waits for the format to be raised, after which the members propose nothing of their own.
	must(client.Put(metadata.AppendToOutgoingContext(testbed.Context(t), "tenure-ttl", "1h"), "doomed", value))
	c.ShapeLinks(leader, testbed.Shape{Delay: 150 * time.Millisecond})

	// The client leaves once the leader has taken the delete, and before a quorum has.
	const pending = "etcd_server_proposals_pending"
	ctx, leave := context.WithCancel(testbed.Context(t))
	left := make(chan struct{})
	go func() {
		defer close(left)
		_, _ = client.Delete(ctx, "doomed")
	}()
	for leader.Metric(pending) == 0 && len(matching(must(os.ReadFile(auditPath(leader))), line{"key": "doomed"})) == 0 {
		time.Sleep(time.Millisecond)
	}
	leave()
	<-left
	if got := awaitLine(t, leader, line{"key": "doomed"}); !got.has(line{"result": "ok", "count": 1}) {
		t.Errorf("got %v", got)
	}
}

// deleteMany makes so many transactions, each of which gives 100 long lines.
func deleteMany(t *testing.T, client *clientv3.Client, transactions int) (lines int) {
	var ops []clientv3.Op
	for i := range 100 {
		ops = append(ops, clientv3.OpDelete(fmt.Sprint(i, strings.Repeat("k", 1000))))
	}
	for range transactions {
		must(client.Txn(testbed.Context(t)).Then(ops...).Commit())
	}
	return transactions * len(ops)
}

func TestLogRotatesBetweenLinesAndMendsALineThatWasCut(t *testing.T) {
	t.Parallel()
	c := testbed.New(t, testbed.Options{Size: 1})
	m := c.Members[0]
	path := testbed.WriteFile(t, "audit.log", []byte(`{"event":"cut short"}`))
	m.Flags = []string{"--audit-log=" + path, `--audit-log-rotation-config-json={"maxsize":1}`}
	c.Start()
	want := deleteMany(t, c.Client(), 20)
	m.Stop()

	files := must(filepath.Glob(filepath.Join(filepath.Dir(path), "*")))
	got := 0
	for _, file := range files {
		log := must(os.ReadFile(file))
		got += len(matching(log, line{"event": "delete"}))
		if len(log) > 1<<20 {
			t.Errorf("%s has %d bytes", file, len(log))
		}
	}
	if got != want || len(files) < 3 {
		t.Errorf("%d of %d lines are in %q", got, want, files)
	}
}

func TestStuckLogHoldsUpNoRequestAndNotesItsDrops(t *testing.T) {
	t.Parallel()
	c := testbed.New(t, testbed.Options{Size: 1})
	m := c.Members[0]
	path := filepath.Join(t.TempDir(), "pipe")
	if err := syscall.Mkfifo(path, 0o600); err != nil {
		t.Fatal(err)
	}
	pipe := must(os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0))
	defer pipe.Close()
	m.Flags = []string{"--audit-log=" + path}
	c.Start()
	client := c.Client()
	made := 0
	for m.Metric("tenure_audit_lines_dropped_total") == 0 && made < 50_000 {
		made += deleteMany(t, client, 20)
	}
	dropped := int(m.Metric("tenure_audit_lines_dropped_total"))

	read := make(chan []byte)
	go func() {
		log, _ := io.ReadAll(pipe)
		read <- log
	}()
	testbed.Eventually(t, "the log catches up", func() error {
		if written := int(m.Metric("tenure_audit_lines_written_total")); written <= made-dropped {
			return fmt.Errorf("%d lines are written", written)
		}
		return nil
	})
	m.Stop()
	log := <-read
	note := log[bytes.LastIndexByte(log[:len(log)-1], '\n')+1:]
	if len(matching(note, line{"event": "dropped", "count": dropped})) != 1 || bytes.Count(log, []byte("\n")) != made-dropped+1 {
		t.Errorf("of %d lines %d were dropped, and the log has %d, ending in %s", made, dropped, bytes.Count(log, []byte("\n")), note)
	}
}

func TestLogThatCannotBeOpenedStopsTheStart(t *testing.T) {
	t.Parallel()
	m := testbed.New(t, testbed.Options{Size: 1}).Members[0]
	for cause, flag := range map[string]string{
		"--audit-log: open": "--audit-log=" + filepath.Join(t.TempDir(), "missing", "audit.log"),
		"needs --audit-log": "--audit-log-puts",
	} {
		if out, err := testbed.Run(t, m.Program, append(m.Args(), flag)...); err == nil || !strings.Contains(out, cause) {
			t.Errorf("%s: %v: %s", flag, err, out)
		}
	}
}
