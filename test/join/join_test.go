// Package join checks --join on real processes. The simulator has its races.
package join

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"

	"github.com/tenure-db/tenure/internal/testing/testbed"
	"github.com/tenure-db/tenure/internal/wire"
)

func TestMain(m *testing.M) {
	// The tests wait for members to be given up rather than for the CPU.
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

// start begins a parallel test with a cluster that holds one key, and can take joins.
func start(t *testing.T, options testbed.Options) *testbed.Cluster {
	t.Parallel()
	c := testbed.Start(t, options)
	testbed.Eventually(t, "a write, and format 2", func() error {
		for _, m := range c.Members {
			if m.Metric("tenure_cluster_format") < 2 {
				return fmt.Errorf("%s is at format 1", m.Name)
			}
		}
		_, err := c.Members[0].Client().Put(testbed.Context(t), "key", "value")
		return err
	})
	return c
}

// launch starts a member with no --initial-cluster of any kind.
func launch(t *testing.T, m *testbed.Member, flags ...string) {
	t.Helper()
	args := slices.DeleteFunc(m.Args(), func(arg string) bool { return strings.HasPrefix(arg, "--initial-cluster") })
	m.Process = testbed.Launch(t, testbed.Command(testbed.Tenure(t), append(args, flags...)...))
}

func joining(members ...*testbed.Member) string {
	var urls []string
	for _, m := range members {
		urls = append(urls, m.ClientURL)
	}
	return "--join=" + strings.Join(urls, ",")
}

// awaitVoters waits until exactly the given members are listed, and each votes and has the key.
func awaitVoters(t *testing.T, members ...*testbed.Member) {
	t.Helper()
	var want []string
	for _, m := range members {
		m.WaitReady()
		want = append(want, m.Name+" "+m.PeerURL)
	}
	slices.Sort(want)
	ctx := testbed.Context(t)
	for _, m := range members {
		client := m.Client()
		testbed.Eventually(t, m.Name+" to vote", func() error {
			list, err := client.MemberList(ctx)
			if err != nil {
				return err
			}
			var got []string
			for _, listed := range list.Members {
				got = append(got, listed.Name+" "+listed.PeerURLs[0])
			}
			slices.Sort(got)
			read, err := client.Get(ctx, "key") // A learner would refuse.
			if err == nil && (read.Count != 1 || !slices.Equal(got, want)) {
				err = fmt.Errorf("it has %d keys and the members %q", read.Count, got)
			}
			return err
		})
	}
}

func wantRefusal(t *testing.T, m *testbed.Member, cause string, flags ...string) {
	t.Helper()
	launch(t, m, flags...)
	if output, err := m.Output(); err == nil || !strings.Contains(output, cause) || strings.Contains(output, "s3cret") {
		t.Errorf("with %q: got %v, want a failure that says %q and holds no password:\n%s", flags, err, cause, output)
	}
}

func TestSeveralJoinAtOnceAndThenNeedTheFlagNoMore(t *testing.T) {
	c := start(t, testbed.Options{})
	joiners := []*testbed.Member{c.NewMember(), c.NewMember(), c.NewMember()}
	for _, m := range joiners {
		launch(t, m, joining(c.Members...))
	}
	awaitVoters(t, c.Members...)

	m := joiners[0]
	id := m.ID()
	m.Kill()
	launch(t, m, "--join="+testbed.URL(t), "--join-user=root", "--join-password-file=missing")
	awaitVoters(t, c.Members...)
	if m.ID() != id {
		t.Error("a member with data joined again")
	}
}

func TestJoinerWaitsForItsNamesakeToGoDown(t *testing.T) {
	c := start(t, testbed.Options{Size: 3})
	a := c.Members[0]
	b := c.Members[1]
	old := c.Members[2]
	twin := c.NewMember()
	twin.Name = old.Name
	launch(t, twin, joining(a, b))
	twin.WaitLog("a member of this name is running")
	awaitVoters(t, a, b, old)

	old.Kill()
	awaitVoters(t, a, b, twin)
	launch(t, old, joining(a, b))
	if output, err := old.Output(); err != nil || !strings.Contains(output, "removed") {
		t.Errorf("the replaced member came back, and ended with %v:\n%s", err, output)
	}
	awaitVoters(t, a, b, twin)
}

func TestWipedMemberWaitsForAQuorumAndTakesItsOwnPlace(t *testing.T) {
	c := start(t, testbed.Options{Size: 3})
	a := c.Members[0]
	b := c.Members[1]
	wiped := c.Members[2]
	ids := []uint64{b.ID(), wiped.ID()}
	b.Kill()
	wiped.Kill()
	check(t, os.RemoveAll(wiped.DataDir))
	launch(t, wiped, joining(c.Members...))
	wiped.WaitLog("waiting to join")

	b.Launch()
	awaitVoters(t, a, b, wiped)
	if b.ID() != ids[0] || wiped.ID() == ids[1] {
		t.Errorf("the IDs went from %x to %x and %x", ids, b.ID(), wiped.ID())
	}
}

func TestJoinSurvivesACrashAtEachStep(t *testing.T) {
	c := start(t, testbed.Options{})
	founder := c.Members[0]
	m := c.NewMember()

	// It dies with a place in the cluster, and nothing on its disk.
	askOnly(t, founder, m)
	launch(t, m, joining(founder))
	// It dies with an identity on its disk, and perhaps no data.
	m.WaitLog(`"msg":"started"`)
	m.Kill()
	founder.Kill()

	// Promotion is the cluster's business, and needs neither the flag nor the same leader.
	founder.Launch()
	launch(t, m)
	awaitVoters(t, founder, m)
}

// askOnly makes the request that m would, and does not start it.
func askOnly(t *testing.T, at, m *testbed.Member) {
	t.Helper()
	request, err := json.Marshal(wire.JoinRequest{Name: m.Name, PeerURLs: []string{m.PeerURL}, DiskID: 1})
	check(t, err)
	ctx := metadata.AppendToOutgoingContext(testbed.Context(t), wire.JoinKey, string(request))
	_, err = pb.NewClusterClient(at.Conn()).MemberAdd(ctx, &pb.MemberAddRequest{})
	check(t, err)
}

func TestAnotherSpellingOfAMembersURLIsTaken(t *testing.T) {
	c := start(t, testbed.Options{})
	founder := c.Members[0]
	respelled := strings.Replace(founder.PeerURL, "127.0.0.1", "[::ffff:127.0.0.1]", 1)
	wantRefusal(t, c.NewMember(), "has this one's peer URL", joining(founder), "--initial-advertise-peer-urls="+respelled)
	if _, err := founder.Client().MemberAddAsLearner(testbed.Context(t), []string{respelled}); !errors.Is(err, rpctypes.ErrPeerURLExist) {
		t.Errorf("member add got %v", err)
	}
}

func TestJoinAtAPeerURLSaysSo(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{})
	wantRefusal(t, c.NewMember(), "does not take peer URLs", "--join="+c.Members[0].PeerURL)
}

func TestJoinNeedsTheRightsOfMemberAdd(t *testing.T) {
	t.Parallel()
	password := testbed.WriteFile(t, "password", []byte("\ufeffs3cret: $x\r\n"))
	c := testbed.New(t, testbed.Options{TLS: true, Flags: []string{"--bcrypt-cost=4", "--auth-root-password-file=" + password}})
	c.ClientCert = c.CA.Issue("")
	c.Username = "root"
	c.Password = "s3cret: $x"
	c.Start()
	founder := c.Members[0]
	ctx := testbed.Context(t)
	root := founder.Client()
	_, err := root.Put(ctx, "key", "value")
	check(t, err)
	_, err = root.UserAdd(ctx, "guest", "s3cret")
	check(t, err)

	m := c.NewMember()
	certificate := func(name string) []string {
		cert := c.CA.Issue(name)
		return []string{joining(founder), "--join-cert=" + cert.CertFile, "--join-key=" + cert.KeyFile}
	}
	wantRefusal(t, m, "auth is on", certificate("")...)
	wantRefusal(t, m, "names no user", certificate("stranger")...)
	wantRefusal(t, m, "needs the root role", certificate("guest")...)
	wantRefusal(t, m, "needs the root role", joining(founder), "--join-user=guest:s3cret")
	wantRefusal(t, m, "invalid user ID or password", joining(founder), "--join-user=root:s3cret")
	wantRefusal(t, m, "needs a name and a password", joining(founder), "--join-user=root")
	wantRefusal(t, m, "must hold a password", joining(founder), "--join-user=root", "--join-password-file="+testbed.WriteFile(t, "empty", []byte("\n")))
	launch(t, m, joining(founder), "--join-user=root:s3cret: $x", "--join-cacert="+testbed.NewCA(t).File)
	m.WaitLog("unknown authority")
	m.Kill()
	awaitVoters(t, founder)

	launch(t, m, joining(founder), "--join-user=root", "--join-password-file="+password)
	launch(t, c.NewMember(), certificate("root")...)
	awaitVoters(t, c.Members...)
}

func TestClusterThatCannotTakeAJoinSaysWhyAndAddsNobody(t *testing.T) {
	t.Parallel()
	for cause, options := range map[string]testbed.Options{
		"it runs etcd":            {Program: testbed.Etcd(t)},
		"runs with --hold-format": {Flags: []string{"--hold-format"}},
		"--max-learners is 0":     {Flags: []string{"--max-learners=0"}},
	} {
		c := testbed.Start(t, options)
		founder := c.Members[0]
		wantRefusal(t, c.NewMember(), cause, joining(founder))
		list, err := founder.Client().MemberList(testbed.Context(t))
		check(t, err)
		if len(list.Members) != 1 {
			t.Errorf("%s: the members are %v", cause, list.Members)
		}
	}
}
