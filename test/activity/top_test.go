package activity

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/testing/testbed"
	"github.com/tenure-db/tenure/internal/tools/top"
)

func topOnce(t *testing.T, c *testbed.Cluster, m *testbed.Member, wantExit int) (r top.Report) {
	t.Helper()
	out, exit := tenure(t, c, m, "top", "--once", "--window=10m", "-w", "json")
	if err := json.Unmarshal([]byte(out), &r); err != nil || exit != wantExit {
		t.Fatalf("exit %d: %v\n%s", exit, err, out)
	}
	return r
}

func TestOneCommandNamesTheClientThatListed3MiB800Times(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Size: 3, Flags: []string{"--bcrypt-cost=4"}})
	enableAuth(t, c)
	ctx := testbed.Context(t)
	root := c.Client()
	for i := range 48 {
		must(root.Put(ctx, fmt.Sprint("/app/catalog/", i), value+strings.Repeat("x", 64<<10)))
	}
	lister := program(t, c, c.Members[2], "alice", "catalog-sync/0.3")
	for range 800 {
		must(lister.Get(ctx, "/app/catalog/", clientv3.WithPrefix(), clientv3.WithSerializable()))
	}

	// Both commands are pointed at a member that the client never used.
	out, exit := tenure(t, c, c.Members[0], "doctor", "--cluster", "--skip-hash")
	_, finding, _ := strings.Cut(out, "FINDING: clients\n  alice at 127.0.0.1 made ")
	if exit != 1 || !strings.Contains(finding, "catalog-sync/0.3") || !strings.Contains(finding, "mainly KV/Range; mainly on /app/catalog/; seen at 127.0.0.1:") {
		t.Errorf("doctor exited %d:\n%s", exit, out)
	}
	r := topOnce(t, c, c.Members[0], 0)
	if first := r.Clients[0]; first.User != "alice" || first.Calls != 800 || first.SentBytes < 800*3<<20 || first.Prefix != "/app/catalog/" {
		t.Errorf("the first client is %+v", first)
	}
	if r.Prefixes[0].Name != "/app/catalog/" || r.Methods[0].Name != "KV/Range" || len(r.Slowest) != 10 {
		t.Errorf("got %+v", r)
	}
	out, _ = tenure(t, c, c.Members[0], "top", "--once", "--window=10m")
	_, rows, _ := strings.Cut(out, "LEASES\n")
	if !strings.HasPrefix(rows, "alice at 127.0.0.1 ") || strings.Contains(out, value) || strings.Contains(out, password) {
		t.Errorf("top printed:\n%s", out)
	}
	t.Log("\n" + out)

	out, exit = tenure(t, c, c.Members[0], "top", "--once", "--user=alice")
	if exit != 2 || !strings.Contains(out, "need the root role") {
		t.Errorf("without the root role, top exited %d: %s", exit, out)
	}
}

func TestTopCountsEveryMemberAndNamesOneThatIsDown(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Size: 3, TLS: true})
	ctx := testbed.Context(t)
	for _, m := range c.Members {
		client := program(t, c, m, "", "worker")
		<-client.Watch(ctx, "/jobs/queue/", clientv3.WithPrefix(), clientv3.WithCreatedNotify())
		must(client.Put(ctx, "/jobs/queue/"+m.Name, value, clientv3.WithLease(must(client.Grant(ctx, 600)).ID)))
	}
	for _, m := range c.Members {
		must(m.Client().Get(ctx, "catch-up"))
	}
	// This is refused before anything asks who calls, and is the same client's all the same.
	_, _ = pb.NewKVClient(program(t, c, c.Members[1], "", "worker").ActiveConnection()).Put(ctx, &pb.PutRequest{Value: make([]byte, 4<<20)})
	check := func(r top.Report, watchers int64) {
		t.Helper()
		i := slices.IndexFunc(r.Clients, func(c top.Client) bool { return strings.HasPrefix(c.Agent, "worker") })
		j := slices.IndexFunc(r.Prefixes, func(a top.Account) bool { return a.Name == "/jobs/queue/" })
		if i < 0 || j < 0 || r.Clients[i].Certificate != "root" || r.Clients[i].User != "root" || r.Clients[i].Refusals != 1 {
			t.Fatalf("got %+v", r)
		}
		for _, u := range []top.Usage{r.Total, r.Clients[i].Usage, r.Prefixes[j].Usage} {
			if u.Watchers != watchers || u.Leases != 3 {
				t.Errorf("got %+v, want %d watchers and 3 leases", u, watchers)
			}
		}
	}
	check(topOnce(t, c, c.Members[1], 0), 3)

	live := launch(t, c, c.Members[0], "top", "--interval=100ms", "--dial-timeout=1s")
	awaitText := func(text string) {
		t.Helper()
		seen := len(live.Log())
		testbed.Eventually(t, "top prints "+text, func() error {
			if !strings.Contains(live.Log()[seen:], text) {
				return errors.New(live.Log()[seen:])
			}
			return nil
		})
	}
	awaitText("on 3 of 3 members")
	down := c.Members[0]
	down.Kill()
	awaitText("MISSING: member " + down.Name + " is not counted")
	down.Start()
	awaitText("on 3 of 3 members")
	live.Signal(syscall.SIGINT)
	if exit := live.Wait(); exit != 0 {
		t.Errorf("top exited %d after Ctrl-C", exit)
	}

	down.Kill()
	out, exit := tenure(t, c, c.Members[1], "top", "--once", "--dial-timeout=2s")
	if exit != 2 || !strings.Contains(out, "on 2 of 3 members") || !strings.Contains(out, "2 watchers, 3 leases") {
		t.Errorf("top exited %d:\n%s", exit, out)
	}
}

func TestTopSaysWhyItCannotLogIn(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Size: 2, Flags: []string{"--bcrypt-cost=4"}})
	enableAuth(t, c)
	says := func(m *testbed.Member, cause string, flags ...string) {
		t.Helper()
		testbed.Eventually(t, "top says "+cause, func() error {
			if out, exit := tenure(t, c, m, "top", append(flags, "--once")...); exit != 2 || !strings.Contains(out, cause) {
				return errors.New(out)
			}
			return nil
		})
	}
	c.Username = ""
	c.Password = ""
	says(c.Members[0], "give --user")
	c.Username = "root"
	c.Password = password
	c.Members[1].Kill()
	says(c.Members[1], c.Members[1].ClientURL+": dial tcp")
	says(c.Members[0], "only while the cluster has a leader", "--dial-timeout=1s")
}

func TestTopReadsALearnerOfAClusterWithPasswords(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Size: 1, Flags: []string{"--bcrypt-cost=4"}})
	enableAuth(t, c)
	client := c.Client()
	learner := c.NewMember()
	must(client.MemberAddAsLearner(testbed.Context(t), []string{learner.PeerURL}))
	if r := topOnce(t, c, c.Members[0], 2); !strings.Contains(r.Members[0].Problem, "has never started") {
		t.Errorf("got %+v", r.Members)
	}
	learner.Launch()
	testbed.Eventually(t, "top counts the learner", func() error {
		if out, exit := tenure(t, c, c.Members[0], "top", "--once"); exit != 0 || !strings.Contains(out, "on 2 of 2 members") {
			return errors.New(out)
		}
		return nil
	})
}

func TestTopSaysThatEtcdAndAnOlderTenureKeepNoAccounts(t *testing.T) {
	t.Parallel()
	for name, program := range map[string]func(testing.TB) string{"etcd": testbed.Etcd, "format 1": testbed.Format1Tenure} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := testbed.Start(t, testbed.Options{Size: 1, Program: program(t)})
			if out, exit := tenure(t, c, c.Members[0], "top"); exit != 2 || !strings.Contains(out, top.ErrNoAccounts.Error()) {
				t.Errorf("top exited %d: %s", exit, out)
			}
		})
	}
}

func TestTopRefusesBadFlagsBeforeItConnects(t *testing.T) {
	t.Parallel()
	c := testbed.New(t, testbed.Options{Size: 1})
	for flag, cause := range map[string]string{"--sort=size": "choose load", "--window=1h": "10m", "--limit=0": "at least 1", "--interval=0": "at least 100ms"} {
		if out, exit := tenure(t, c, c.Members[0], "top", flag); exit != 2 || !strings.Contains(out, cause) {
			t.Errorf("%s: exit %d: %s", flag, exit, out)
		}
	}
}
