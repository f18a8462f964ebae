package tools

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/tenure-db/tenure/internal/api/lockpb"
	"github.com/tenure-db/tenure/internal/testing/testbed"
	"github.com/tenure-db/tenure/internal/tools/inspect"
)

// askMember runs a command against one member, and returns what it printed.
func askMember(t *testing.T, c *testbed.Cluster, m *testbed.Member, args ...string) (string, int) {
	t.Helper()
	p := launch(t, nil, slices.Concat(args, c.EtcdctlFlags(m.ClientURL), []string{"--dial-timeout=30s", "--command-timeout=60s"})...)
	exit := p.Wait()
	return p.Log(), exit
}

func askJSON[Report any](t *testing.T, c *testbed.Cluster, m *testbed.Member, args ...string) (r Report) {
	t.Helper()
	out, exit := askMember(t, c, m, append(args, "-w", "json")...)
	if err := json.Unmarshal([]byte(out), &r); err != nil || exit != 0 {
		t.Fatalf("%q exited %d: %v\n%s", args, exit, err, out)
	}
	return r
}

func expectAnswer(t *testing.T, c *testbed.Cluster, m *testbed.Member, args []string, wantExit int, patterns ...string) string {
	t.Helper()
	out, exit := askMember(t, c, m, args...)
	t.Logf("tenure %s\n%s", strings.Join(args, " "), out)
	for _, pattern := range patterns {
		if exit != wantExit || !regexp.MustCompile(pattern).MatchString(out) {
			t.Errorf("%q exited %d, and should exit %d and match %q", args, exit, wantExit, pattern)
		}
	}
	return out
}

// named returns a client of one member that has a user agent of its own.
func named(t *testing.T, c *testbed.Cluster, m *testbed.Member, agent string) *clientv3.Client {
	config := c.ClientConfig(m.ClientURL)
	config.DialOptions = append(config.DialOptions, grpc.WithUserAgent(agent))
	return testbed.Connect(t, config)
}

func startRecording(t *testing.T, options testbed.Options) *testbed.Cluster {
	c := testbed.Start(t, options)
	for _, m := range c.Members {
		testbed.Eventually(t, "format 2", func() error {
			if !askJSON[inspect.LeaseList](t, c, m, "lease", "list").Histories {
				return fmt.Errorf("%s keeps no histories yet", m.Name)
			}
			return nil
		})
	}
	return c
}

func awaitKeys(t *testing.T, client *clientv3.Client, prefix string, want int64) {
	t.Helper()
	testbed.Eventually(t, "the keys under "+prefix, func() error {
		found, err := client.Get(testbed.Context(t), prefix, clientv3.WithPrefix(), clientv3.WithCountOnly())
		if err == nil && found.Count != want {
			return fmt.Errorf("there are %d, not %d", found.Count, want)
		}
		return err
	})
}

func hexID(id clientv3.LeaseID) string { return inspect.FormatID(int64(id)) }

func TestLocksNamesTheHolderAndTheWaitersHoweverTheyCame(t *testing.T) {
	t.Parallel()
	c := startRecording(t, testbed.Options{Size: 3})
	ctx := testbed.Context(t)
	first := named(t, c, c.Members[0], "billing")
	mutex := concurrency.NewMutex(must(concurrency.NewSession(first, concurrency.WithTTL(600)))(t), "/locks/ledger")
	if err := mutex.Lock(ctx); err != nil {
		t.Fatal(err)
	}
	var waiters sync.WaitGroup
	t.Cleanup(waiters.Wait)
	second := lockpb.NewLockClient(named(t, c, c.Members[1], "reports").ActiveConnection())
	secondLease := must(named(t, c, c.Members[1], "reports").Grant(ctx, 600))(t).ID
	waiters.Go(func() {
		_, _ = second.Lock(ctx, &lockpb.LockRequest{Name: []byte("/locks/ledger"), Lease: int64(secondLease)})
	})
	awaitKeys(t, first, "/locks/ledger/", 2)
	// This one names no lease, so the service grants one on its behalf.
	third := lockpb.NewLockClient(named(t, c, c.Members[2], "archiver").ActiveConnection())
	waiters.Go(func() { _, _ = third.Lock(ctx, &lockpb.LockRequest{Name: []byte("/locks/ledger")}) })
	awaitKeys(t, first, "/locks/ledger/", 3)
	election := concurrency.NewElection(must(concurrency.NewSession(first, concurrency.WithTTL(600)))(t), "/elections/main")
	if err := election.Campaign(ctx, "top-secret"); err != nil {
		t.Fatal(err)
	}

	out := expectAnswer(t, c, c.Members[2], []string{"locks"}, 0,
		`/elections/main\n +holder .*billing`,
		`/locks/ledger\n +holder +for \S+s +127\.0\.0\.1:\d+ \(billing.*\n +waiter 1 +for .*reports.*`+hexID(secondLease)+`.*\n +waiter 2 +for .*archiver`)
	if strings.Contains(out, "top-secret") {
		t.Error("a value is shown that nobody asked for")
	}
	expectAnswer(t, c, c.Members[0], []string{"locks", "/elections", "--values"}, 0, `^/elections/main\n.*value top-secret\n$`)
	expectAnswer(t, c, c.Members[0], []string{"locks", "/other"}, 0, `^No lock or election whose name begins with /other is held`)
	expectAnswer(t, c, c.Members[0], []string{"locks", "--limit=1"}, 0, `There are more`)

	released := time.Now().Truncate(time.Millisecond)
	if err := mutex.Unlock(ctx); err != nil {
		t.Fatal(err)
	}
	lock := askJSON[inspect.LockList](t, c, c.Members[0], "locks", "/locks/", "--waiters=0").Locks[0]
	if lock.Holder.Lease.ID != hexID(secondLease) || lock.Holder.Since.Before(released) || lock.WaiterCount != 1 || len(lock.Waiters) != 0 {
		t.Errorf("after a release at %v the lock is %+v, held by %+v", released, lock, lock.Holder)
	}
}

func TestInspectTellsOnAnyMemberWhatBecameOfALease(t *testing.T) {
	t.Parallel()
	c := startRecording(t, testbed.Options{Size: 3})
	ctx := testbed.Context(t)
	a, b, late := c.Members[0], c.Members[1], c.Members[2]
	owner := named(t, c, a, "scheduler")

	revoked := must(owner.Grant(ctx, 600))(t).ID
	must(owner.Put(ctx, "/nodes/7", "top-secret", clientv3.WithLease(revoked)))(t)
	must(named(t, c, b, "scheduler").KeepAliveOnce(ctx, revoked))(t)
	life := []string{
		`Granted by +127\.0\.0\.1:\d+ \(scheduler.*through ` + a.Name, `Last renewal .* ago\), through ` + b.Name,
		`Closest renewal +(9m\S+|10m0s) left`, `\n +/nodes/7\n`,
	}
	expectAnswer(t, c, late, []string{"lease", "inspect", hexID(revoked)}, 0, append(life, "is live")...)
	expectAnswer(t, c, late, []string{"lease", "list"}, 0, hexID(revoked)+` +10m0s .* through `+b.Name+` .*scheduler.* /nodes/7\n`)

	must(named(t, c, b, "cleanup-job").Revoke(ctx, revoked))(t)
	must(owner.Put(metadata.AppendToOutgoingContext(ctx, "tenure-ttl", "50ms"), "/seen/1", "top-secret"))(t)
	awaitKeys(t, owner, "/seen/", 0)
	late.Restart()

	ended := askJSON[inspect.LeaseList](t, c, late, "lease", "list", "--ended").Leases
	if len(ended) != 2 || ended[0].State != inspect.Expired || ended[1].State != inspect.Revoked {
		t.Fatalf("the leases that ended are %+v", ended)
	}
	for _, m := range c.Members {
		out := expectAnswer(t, c, m, []string{"lease", "inspect", hexID(revoked)}, 0,
			append(life, `was revoked at \d{4}-`, `Revoked by .*cleanup-job.*through `+b.Name, `1 key, deleted at revision 3`)...)
		out += expectAnswer(t, c, m, []string{"lease", "inspect", ended[0].ID}, 0,
			`expired at \d{4}-`, `Granted by .*scheduler`, `TTL +50ms`, `Last renewal +never`, `/seen/1`)
		if strings.Contains(out, "top-secret") {
			t.Error("a value is shown")
		}
	}
	expectAnswer(t, c, a, []string{"lease", "inspect", "abc"}, 1, "0000000000000abc is not live, and not among")

	a.Kill()
	b.Kill()
	testbed.Eventually(t, "the survivor to miss its leader", func() error {
		if leader := late.Status().Leader; leader != 0 {
			return fmt.Errorf("it follows %x", leader)
		}
		return nil
	})
	expectAnswer(t, c, late, []string{"lease", "inspect", hexID(revoked)}, 0, "was revoked", "has no leader")
}

func TestInspectListsEveryKeyOfAnEndedLeaseUntilCompaction(t *testing.T) {
	t.Parallel()
	c := startRecording(t, testbed.Options{})
	ctx, client, m := testbed.Context(t), c.Client(), c.Members[0]
	id := must(client.Grant(ctx, 600))(t).ID
	// These fill several pages.
	var keys []string
	for range 6 {
		var puts []clientv3.Op
		for range 100 {
			keys = append(keys, fmt.Sprintf("/k/%05d/%s", len(keys), strings.Repeat("x", len(keys)*20)))
			puts = append(puts, clientv3.OpPut(keys[len(keys)-1], "", clientv3.WithLease(id)))
		}
		must(client.Txn(ctx).Then(puts...).Commit())(t)
	}
	listed := func() (texts []string, r inspect.LeaseReport) {
		r = askJSON[inspect.LeaseReport](t, c, m, "lease", "inspect", hexID(id), "--keys=0")
		for _, key := range r.Lease.Keys {
			texts = append(texts, key.Text)
		}
		return texts, r
	}
	if got, _ := listed(); !slices.Equal(got, keys) {
		t.Errorf("the live lease lists %d keys", len(got))
	}
	must(client.Revoke(ctx, id))(t)
	if got, _ := listed(); !slices.Equal(got, keys) {
		t.Errorf("the ended lease lists %d keys", len(got))
	}
	must(client.Compact(ctx, must(client.Put(ctx, "later", ""))(t).Header.Revision))(t)
	if got, r := listed(); len(got) == 0 || !slices.Equal(got, keys[:len(got)]) || r.Lease.KeyCount != 600 || !strings.Contains(fmt.Sprint(r.Notes), "compacted") {
		t.Errorf("after compaction it lists %d keys of %d, and notes %q", len(got), r.Lease.KeyCount, r.Notes)
	}
}

func TestInspectionNeedsRootAndPrintsHostileNamesAsText(t *testing.T) {
	t.Parallel()
	const hostile = "evil\x1b[2J\n\u202e"
	c := startRecording(t, testbed.Options{Flags: []string{"--bcrypt-cost=4"}})
	ctx, client, m := testbed.Context(t), c.Client(), c.Members[0]
	for _, user := range []string{"root", hostile, "guest"} {
		must(client.UserAdd(ctx, user, "pw"))(t)
	}
	must(client.UserGrantRole(ctx, "root", "root"))(t)
	must(client.UserGrantRole(ctx, hostile, "root"))(t)
	must(client.AuthEnable(ctx))(t)
	c.Username, c.Password = hostile, "pw"
	client = c.Client()
	id := must(client.Grant(ctx, 600))(t).ID
	must(client.Put(ctx, fmt.Sprintf("%s\xff/%x", hostile, id), hostile, clientv3.WithLease(id)))(t)

	for _, args := range [][]string{{"locks", "--values"}, {"lease", "list"}, {"lease", "inspect", hexID(id)}} {
		c.Username = "root"
		out := expectAnswer(t, c, m, args, 0, regexp.QuoteMeta(`user "evil\x1b[2J\n\u202e"`), regexp.QuoteMeta(`\u202e\xff`))
		inJSON, _ := askMember(t, c, m, append(args, "-w", "json")...)
		if strings.ContainsAny(out+inJSON, "\x1b\u202e") {
			t.Errorf("%q passes on control characters", args)
		}
		c.Username = "guest"
		expectAnswer(t, c, m, args, 2, "permission denied")
	}
}

func TestEtcdAndFormat1ShowWhatTheyHaveAndSayWhatTheyLack(t *testing.T) {
	t.Parallel()
	for lack, options := range map[string]testbed.Options{
		"This server does not record": {Program: testbed.Etcd(t)},
		"The cluster is at format 1":  {Flags: []string{"--hold-format"}},
	} {
		c := testbed.Start(t, options)
		ctx, client, m := testbed.Context(t), c.Client(), c.Members[0]
		must(client.Put(ctx, "/stuck/stray", ""))(t)
		var ids []clientv3.LeaseID
		for range 3 {
			ids = append(ids, must(client.Grant(ctx, 600))(t).ID)
		}
		for _, id := range slices.Backward(ids) {
			must(client.Put(ctx, fmt.Sprintf("/lock/%x", id), "", clientv3.WithLease(id)))(t)
		}
		must(client.Put(ctx, fmt.Sprintf("/stuck/%x", ids[0]), "", clientv3.WithLease(ids[0])))(t)

		expectAnswer(t, c, m, []string{"locks"}, 0, lack,
			`/lock\n +holder .*`+hexID(ids[2])+`.*\n +waiter 1 .*`+hexID(ids[1])+`.*\n +waiter 2 .*`+hexID(ids[0]),
			`/stuck\n +Nobody holds it: all wait for the older key /stuck/stray\n +waiter 1`)
		expectAnswer(t, c, m, []string{"lease", "list", "--limit=2"}, 0, lack, "These are 2 of 3")
		expectAnswer(t, c, m, []string{"lease", "inspect", hexID(ids[0])}, 0, lack, "is live", "Granted by +not on record", "2 keys")
		expectAnswer(t, c, m, []string{"lease", "inspect", "1"}, 1, lack, `is not live\.`)
	}
}

func TestInspectionMistakesNameTheCause(t *testing.T) {
	t.Parallel()
	nobody := "--endpoints=" + testbed.URL(t)
	for cause, args := range map[string][]string{
		"connecting to":                         {"locks", nobody, "--dial-timeout=100ms"},
		"takes one prefix":                      {"locks", nobody, "a", "b"},
		"takes one lease ID":                    {"lease", "inspect", nobody},
		"is not a lease ID":                     {"lease", "inspect", nobody, "xyz"},
		"in hexadecimal it is 694d77aa9e38260f": {"lease", "inspect", nobody, "7587852521871779343"},
	} {
		if p := launch(t, nil, args...); p.Wait() != 2 || !strings.Contains(p.Log(), cause) {
			t.Errorf("%q exited %d, want 2 and %q:\n%s", args, p.Wait(), cause, p.Log())
		}
	}
}
