package e2e

import (
	"fmt"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// etcdctl runs the real command line client against one cluster.
type etcdctl struct {
	t       *testing.T
	cluster *testbed.Cluster
	members []*testbed.Member
}

func startEtcdctl(t *testing.T, size int, flags ...string) etcdctl {
	_, c := start(t, size, flags...)
	return etcdctl{t, c, c.Members}
}

func (e etcdctl) on(members ...*testbed.Member) etcdctl {
	e.members = members
	return e
}

// launch starts a command, given as words with single spaces between them.
func (e etcdctl) launch(command, stdin string) *testbed.Process {
	e.t.Helper()
	var endpoints []string
	for _, m := range e.members {
		endpoints = append(endpoints, m.ClientURL)
	}
	cmd := testbed.Command(testbed.Etcdctl(e.t), append(e.cluster.EtcdctlFlags(endpoints...), strings.Split(command, " ")...)...)
	cmd.Stdin = strings.NewReader(stdin)
	return testbed.Launch(e.t, cmd)
}

// ok requires a command to succeed with output that matches pattern, and returns the last group.
func (e etcdctl) ok(command, pattern string) string {
	e.t.Helper()
	return e.expect(e.launch(command, ""), true, pattern)
}

func (e etcdctl) fails(command, pattern string) {
	e.t.Helper()
	e.expect(e.launch(command, ""), false, pattern)
}

func (e etcdctl) expect(p *testbed.Process, success bool, pattern string) string {
	e.t.Helper()
	out, err := p.Output()
	match := regexp.MustCompile("(?s)" + pattern).FindStringSubmatch(out)
	if (err == nil) != success || match == nil {
		e.t.Fatalf("want success=%v and output matching %q, got %v and:\n%s", success, pattern, err, out)
	}
	return match[len(match)-1]
}

func TestEtcdctlKeyCommands(t *testing.T) {
	e := startEtcdctl(t, 1)
	e.ok("put a 1", "^OK\n$")
	e.ok("put a 2 --prev-kv", "^OK\na\n1\n$")
	e.ok("put b 0", "^OK\n$")
	e.ok("get a --rev=2", "^a\n1\n$")
	e.ok("get a --from-key --sort-by=VALUE --print-value-only", "^0\n2\n$")
	e.ok("get a --from-key --stream", "^a\n2\nb\n0\n$")
	e.ok("get a --from-key --limit=1 -w json", `"more":true,"count":2`)
	e.expect(e.launch("txn", "value(\"a\") = \"2\"\n\nput c won\nget b\n\nput c lost\n\n"), true, "^SUCCESS\n\nOK\n\nb\n0\n$")

	watch := e.launch("watch a --rev=3 --prev-kv", "")
	watch.WaitLog("PUT\na\n1\na\n2\n")
	e.ok("del a c --range --prev-kv", "^2\na\n2\nb\n0\n$")
	watch.WaitLog("DELETE\na\n2\na\n\n")

	e.ok("compaction 5 --physical", "^compacted revision 5\n$")
	e.fails("get a --rev=4", "required revision has been compacted")
	e.fails("watch a --rev=4", "required revision has been compacted")
	e.ok("version", "API version: 3.7")
}

func TestEtcdctlLeaseAndConcurrencyCommands(t *testing.T) {
	e := startEtcdctl(t, 1)
	lease := e.ok("lease grant 600", `^lease (\w+) granted with TTL\(600s\)`)
	e.ok("put k v --lease="+lease, "^OK\n$")
	e.ok("lease list", "^found 1 leases\n"+lease+"\n$")
	e.ok("lease timetolive --keys "+lease, `remaining\([56]\d\ds\), attached keys\(\[k\]\)`)
	e.ok("lease keep-alive --once "+lease, `keepalived with TTL\(600\)`)
	e.launch("lease keep-alive "+lease, "").WaitLog("keepalived with TTL(600)")
	e.ok("lease revoke "+lease, "revoked")
	e.ok("lease timetolive "+lease, "already expired")
	e.ok("get k", "^$")

	client := e.cluster.Client()
	holder := e.launch("lock door --ttl=600", "")
	holder.WaitLog("door/")
	waiter := e.launch("lock door --ttl=600 echo inside", "")
	awaitCount(t, client, "door/", 2)
	if out := waiter.Log(); out != "" {
		t.Fatalf("while the lock was held, the waiter printed %q", out)
	}
	holder.Signal(syscall.SIGINT)
	e.expect(waiter, true, "^inside\n$")

	first := e.launch("elect office alice", "")
	first.WaitLog("alice")
	observer := e.launch("elect --listen office", "")
	observer.WaitLog("alice")
	second := e.launch("elect office bob", "")
	awaitCount(t, client, "office/", 2)
	first.Signal(syscall.SIGINT)
	second.WaitLog("bob")
	observer.WaitLog("bob")
}

func TestEtcdctlMaintenanceCommands(t *testing.T) {
	e := startEtcdctl(t, 3, steady, "--quota-backend-bytes=1048576")
	e.ok("endpoint health --cluster", `^(\S+ is healthy[^\n]*\n){3}$`)
	e.ok("endpoint status -w table", `(│ +3\.7\.\d+ │.*){3}`)
	e.ok("endpoint hashkv --rev=1", `^(\S+, 1084519789, 1\n){3}$`)
	e.ok("defrag", `(Finished defragmenting.*){3}`)

	target := e.cluster.Followers()[0]
	e.ok(fmt.Sprintf("move-leader %x", target.ID()), "^Leadership transferred")
	if leader := e.cluster.Leader(); leader != target {
		t.Fatalf("%s leads, want %s", leader.Name, target.Name)
	}

	e.ok("alarm list", "^$")
	e.expect(e.launch("put big", strings.Repeat("x", 1200<<10)), false, "database space exceeded")
	e.ok("alarm list", `^memberID:\d+ +alarm:NOSPACE`)
	e.fails("endpoint health", "NOSPACE")
	e.ok("alarm disarm", `^memberID:\d+ +alarm:NOSPACE`)
	e.ok("put small v", "^OK\n$")
}

func TestEtcdctlMemberCommands(t *testing.T) {
	e := startEtcdctl(t, 1)
	first, joiner := e.cluster.Members[0], e.cluster.NewMember()
	id := e.ok(fmt.Sprintf("member add %s --learner --peer-urls=%s", joiner.Name, testbed.URL(t)), `^Member +(\w+) added as learner`)
	e.ok(fmt.Sprintf("member update %s --peer-urls=%s", id, joiner.PeerURL), "updated in cluster")
	e.ok("member list", id+", unstarted, , "+joiner.PeerURL+", , true")
	e.fails("member promote "+id, "in sync with leader")

	joiner.Start()
	testbed.Eventually(t, "the promotion", func() error {
		_, err := first.Etcdctl("member", "promote", id)
		return err
	})
	e.ok("member list", fmt.Sprintf("%s, started, %s, %s, %s, false", id, joiner.Name, joiner.PeerURL, joiner.ClientURL))
	joiner.WaitReady()
	e.on(joiner).ok("put k v", "^OK\n$")

	testbed.Eventually(t, "the removal", func() error {
		_, err := first.Etcdctl("member", "remove", id)
		return err
	})
	joiner.Wait()
	e.ok("member list", `^\w+, started, `+first.Name+`[^\n]*\n$`)
}

func TestEtcdctlAuthCommands(t *testing.T) {
	e := startEtcdctl(t, 1, "--bcrypt-cost=4")
	e.ok("user add root:secret", "User root created")
	e.ok("role add root", "Role root created")
	e.ok("user grant-role root root", "Role root is granted to user root")
	e.ok("auth enable", "Authentication Enabled")
	e.fails("get k", "user name is empty")

	const root, app = "--user=root:secret ", "--user=app:changed "
	e.ok(root+"auth status", "Authentication Status: true")
	e.ok(root+"user add app:first", "User app created")
	e.expect(e.launch(root+"user passwd app --interactive=false", "changed\n"), true, "Password updated")
	e.ok(root+"role add writer", "Role writer created")
	e.ok(root+"role grant-permission writer readwrite app/ --prefix", "Role writer updated")
	e.ok(root+"user grant-role app writer", "Role writer is granted to user app")
	e.ok(root+"user list", "^app\nroot\n$")
	e.ok(root+"user get app", "^User: app\nRoles: writer\n$")
	e.ok(root+"role list", "^root\nwriter\n$")
	e.ok(root+"role get writer", `KV Write:\n\t\[app/, app0\) \(prefix app/\)`)
	e.ok(app+"put app/k v", "^OK\n$")
	e.fails(app+"put other v", "permission denied")
	e.fails("--user=app:first get app/k", "invalid user ID or password")

	e.ok(root+"role revoke-permission writer app/ --prefix", "is revoked from role writer")
	e.fails(app+"get app/k", "permission denied")
	e.ok(root+"user revoke-role app writer", "Role writer is revoked from user app")
	e.ok(root+"role delete writer", "Role writer deleted")
	e.ok(root+"user delete app", "User app deleted")
	e.ok(root+"auth disable", "Authentication Disabled")
	e.ok("get app/k", "^app/k\nv\n$")
}

func TestEtcdctlMakeMirror(t *testing.T) {
	e := startEtcdctl(t, 1)
	mirror := testbed.Start(t, testbed.Options{})
	e.ok("put k/before v", "OK")
	e.launch("make-mirror --prefix=k/ --dest-prefix=copy/ "+mirror.Members[0].ClientURL, "")
	awaitCount(t, mirror.Client(), "copy/before", 1)
	e.ok("put k/after v", "OK")
	awaitCount(t, mirror.Client(), "copy/after", 1)
	e.ok("del k/ --prefix", "^2\n$")
	awaitCount(t, mirror.Client(), "copy/", 0)
}

func TestEtcdctlCheckDatascale(t *testing.T) {
	e := startEtcdctl(t, 1)
	e.ok("check datascale --auto-compact --auto-defrag", "PASS: Approximate system memory used")
	e.ok("get /etcdctl-check-datascale/ --prefix", "^$")
}
