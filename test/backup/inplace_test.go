package backup_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// quickElections also shortens etcd's wait, on SIGTERM, for a leader to take over.
var quickElections = []string{"--heartbeat-interval=50", "--election-timeout=500"}

// change stops a member's etcd, if it runs, and launches Tenure with the same flags.
func change(t *testing.T, members ...*testbed.Member) {
	t.Helper()
	for _, m := range members {
		m.Stop()
		m.Program = testbed.Tenure(t)
		m.Launch()
	}
}

// putBack stops what the members run, and launches etcd.
func putBack(etcd string, members ...*testbed.Member) {
	for _, m := range members {
		m.Stop()
		m.Program = etcd
		m.Launch()
	}
}

// membership describes the cluster's ID and its members.
func membership(t *testing.T, m *testbed.Member) string {
	t.Helper()
	list, err := m.Client().MemberList(testbed.Context(t))
	check(t, err)
	var lines []string
	for _, m := range list.Members {
		lines = append(lines, fmt.Sprintf("%x: %x %s %s learner=%v", list.Header.ClusterId, m.ID, m.Name, m.PeerURLs, m.IsLearner))
	}
	slices.Sort(lines)
	return strings.Join(lines, "\n")
}

// writers put keys without pause, and remember those that were acknowledged.
type writers struct {
	acknowledged sync.Map
	count        atomic.Int64
	stop         func()
}

func startWriters(t *testing.T, c *testbed.Cluster) *writers {
	w := new(writers)
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	for _, m := range c.Members {
		client := m.Client()
		running.Go(func() {
			for i := 0; ctx.Err() == nil; i++ {
				key := fmt.Sprint("/acknowledged/", m.Name, "/", i)
				call, cancel := context.WithTimeout(ctx, time.Second)
				if _, err := client.Put(call, key, "v"); err == nil {
					w.acknowledged.Store(key, true)
					w.count.Add(1)
				}
				cancel()
				time.Sleep(2 * time.Millisecond)
			}
		})
	}
	w.stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(w.stop)
	return w
}

func (w *writers) awaitMore(t *testing.T) {
	t.Helper()
	want := w.count.Load() + 10
	testbed.Eventually(t, "more writes", func() error {
		if got := w.count.Load(); got < want {
			return fmt.Errorf("%d of %d", got, want)
		}
		return nil
	})
}

func (w *writers) wantAllIn(t *testing.T, c *testbed.Cluster) {
	t.Helper()
	w.stop()
	for _, m := range c.Members {
		stored, err := m.Client().Get(testbed.Context(t), "/acknowledged/", clientv3.WithPrefix())
		check(t, err)
		has := map[any]bool{}
		for _, kv := range stored.Kvs {
			has[string(kv.Key)] = true
		}
		for key := range w.acknowledged.Range {
			if !has[key] {
				t.Fatalf("%s lost %s", m.Name, key)
			}
		}
	}
}

func TestAWholeClusterChangesInPlaceUnderLoad(t *testing.T) {
	t.Parallel()
	changeUnderLoad(t, testbed.Etcd(t))
}

func changeUnderLoad(t *testing.T, etcd string) {
	t.Helper()
	c := testbed.Start(t, testbed.Options{Program: etcd, Size: 3, TLS: true, Flags: append([]string{"--snapshot-count=20"}, quickElections...)})
	want := membership(t, c.Members[0])
	w := startWriters(t, c)
	w.awaitMore(t)
	first := c.Followers()[0]
	first.Stop()
	before := fingerprint(t, first.DataDir)
	change(t, first)
	first.WaitLog("waiting for member")

	// The others go on as etcd, and keep calling the first.
	w.awaitMore(t)
	last := c.Leader(c.Others(first)...)
	second := slices.DeleteFunc(c.Others(first), func(m *testbed.Member) bool { return m == last })[0]
	lastID := last.ID()
	change(t, second)
	first.WaitLog(fmt.Sprintf(`"waiting for member %s (%x) to change`, last.Name, lastID))
	first.WaitLog(fmt.Sprintf("etcdctl member remove %x", lastID))
	wantUntouched(t, first.DataDir, before)

	change(t, last)
	c.Start()
	w.awaitMore(t)
	w.wantAllIn(t, c)
	if got := membership(t, first); got != want {
		t.Errorf("the members are\n%s\nand were\n%s", got, want)
	}
	first.Restart()
	wantEtcdToRefuse(t, etcd, second)
	second.Start()
	w.wantAllIn(t, c)
}

func TestEtcdCanBePutBackWhileOthersWaitAndALearnerComesAlong(t *testing.T) {
	t.Parallel()
	putBackWithALearner(t, testbed.Etcd(t))
}

func putBackWithALearner(t *testing.T, etcd string) {
	t.Helper()
	c := start(t, etcd, 1, quickElections...)
	voter := c.Members[0]
	populate(t, c)
	learner := c.NewMember()
	added, err := voter.Client().MemberAddAsLearner(testbed.Context(t), []string{learner.PeerURL})
	check(t, err)
	learner.Launch()
	testbed.Eventually(t, "the learner to start", func() error {
		if members := membership(t, voter); !strings.Contains(members, " "+learner.Name+" ") {
			return fmt.Errorf("the members are %s", members)
		}
		return nil
	})
	members := membership(t, voter)

	change(t, voter)
	voter.WaitLog("waiting for member " + learner.Name)
	putBack(etcd, voter)
	voter.WaitReady()
	change(t, learner)
	learner.WaitLog("most likely it still runs etcd")
	client := voter.Client()
	put(t, client, "k", "written while the learner waited")
	// etcd 3.4 does not record that it has applied these.
	check(t, done(client.Txn(testbed.Context(t)).If(clientv3.Compare(clientv3.Version("k"), "=", 0)).Then(clientv3.OpPut("k", "no")).Commit()))
	check(t, done(client.Grant(testbed.Context(t), 9000)))
	want := portray(t, c, voter)

	change(t, voter)
	c.Start()
	if got := membership(t, voter); got != members {
		t.Errorf("the members are\n%s\nand were\n%s", got, members)
	}
	testbed.Eventually(t, "the promotion", func() error { return done(voter.Client().MemberPromote(testbed.Context(t), added.Member.ID)) })
	want.wantIn(t, c)
}

func TestMembersThatWereKilledSayWhatToRunAndLoseNothing(t *testing.T) {
	t.Parallel()
	killAndChange(t, testbed.Etcd(t))
}

func killAndChange(t *testing.T, etcd string) {
	t.Helper()
	c := start(t, etcd, 2, append([]string{"--backend-batch-interval=1h"}, quickElections...)...)
	put(t, c.Client(), "k", "only in the logs")
	c.Kill()
	change(t, c.Members...)
	for _, m := range c.Members {
		m.WaitLog("Put etcd back on every member")
	}

	// With no quorum, etcd cannot learn that its last entry was committed. Running
	// and stopping it like that must not pass for a clean stop.
	for _, m := range c.Members {
		putBack(etcd, m)
		m.WaitLog("starting")
		time.Sleep(300 * time.Millisecond)
		change(t, m)
	}
	testbed.Eventually(t, "a refusal, or the data", func() error {
		log := c.Members[1].Log()
		if strings.Contains(log, "ready to serve") {
			wantValue(t, c.Client(), "k", "only in the logs")
		} else if !strings.Contains(log, "Put etcd back on every member") {
			return fmt.Errorf("the log is %s", log)
		}
		return nil
	})
	if !strings.Contains(c.Members[1].Log(), "every member is here") {
		putBack(etcd, c.Members...)
		c.Start()
		change(t, c.Members...)
	}
	c.Start()
	wantValue(t, c.Client(), "k", "only in the logs")
}

func TestAMemberThatIsGoneForGoodCanBeRemovedAsAdvised(t *testing.T) {
	t.Parallel()
	c := start(t, testbed.Etcd(t), 3, quickElections...)
	gone := c.Followers()[0]
	id := fmt.Sprintf("%x", gone.ID())
	put(t, c.Client(), "k", "v")
	c.Forget(gone)
	change(t, c.Members...)
	c.Members[0].WaitLog("etcdctl member remove " + id)

	putBack(testbed.Etcd(t), c.Members...)
	c.Start()
	testbed.Eventually(t, "the removal", func() error { return done(c.Etcdctl("member", "remove", id)) })
	change(t, c.Members...)
	c.Start()
	wantValue(t, c.Client(), "k", "v")

	// Should it come back after all, it must not pass for a member.
	c.Members = append(c.Members, gone)
	change(t, gone)
	if out, err := gone.Output(); err != nil || !strings.Contains(out, "removed") {
		t.Errorf("got %v:\n%s", err, out)
	}
}

func TestAMemberWithTheWrongDirectoryNeitherFoundsAClusterNorDrivesTheOthersOut(t *testing.T) {
	t.Parallel()
	startOnTheWrongDirectory(t, testbed.Etcd(t))
}

func startOnTheWrongDirectory(t *testing.T, etcd string) {
	t.Helper()
	c := start(t, etcd, 2, quickElections...)
	put(t, c.Client(), "k", "v")
	right, wrong := c.Members[0], c.Members[1]
	wrong.Stop()
	etcdsDir := wrong.DataDir
	wrong.DataDir = t.TempDir()
	wantTenureToRefuse(t, wrong, "etcd's data is on "+right.Name)
	change(t, right)
	right.WaitLog("waiting for member")
	wantTenureToRefuse(t, wrong, "etcd's data is on "+right.Name)

	// With nobody to ask, it does found one.
	right.Stop()
	wrong.Launch()
	wrong.WaitLog(`"msg":"started"`)
	right.Launch()
	right.WaitLog("check its --data-dir")
	wrong.Stop()
	wrong.DataDir = etcdsDir
	c.Start()
	wantValue(t, wrong.Client(), "k", "v")
}

func TestAMemberThatLosesItsImportBeforeItsFirstStartIsNotTakenInEmpty(t *testing.T) {
	t.Parallel()
	c := start(t, testbed.Etcd(t), 3, quickElections...)
	put(t, c.Client(), "k", "v")
	unlucky := c.Members[2]
	flags := unlucky.Flags
	unlucky.Flags = []string{"--audit-log=" + filepath.Join(t.TempDir(), "missing", "audit.log")}
	change(t, c.Members...)
	out, err := unlucky.Output()
	wantRefusal(t, out, err, "imported etcd's data", "--audit-log")

	// The others serve if they heard of its import before it exited, and otherwise wait for it.
	unlucky.Flags = flags
	unlucky.DataDir = t.TempDir()
	unlucky.Launch()
	out, err = unlucky.Output()
	if strings.Contains(out, "etcd's data is on") {
		wantRefusal(t, out, err, "the data directory is empty")
	} else {
		wantRefusal(t, out, err, "has already been bootstrapped")
	}
}

// wantEtcdToRefuse stops Tenure on a member, and leaves it ready to start again.
func wantEtcdToRefuse(t *testing.T, etcd string, m *testbed.Member) {
	t.Helper()
	tenure := m.Program
	flags := m.Flags
	m.Stop()
	m.Flags = slices.DeleteFunc(slices.Clone(flags), func(flag string) bool { return flag == "--hold-format" })
	// etcd may crash, which the testbed would take for a failure.
	cmd := testbed.Command(etcd, m.Args()...)
	cmd.Dir = t.TempDir()
	log, err := os.Create(filepath.Join(cmd.Dir, "log"))
	check(t, err)
	cmd.Stderr = log
	check(t, cmd.Start())
	serving := time.AfterFunc(testbed.Patience/3, func() { _ = cmd.Process.Kill() })
	err = cmd.Wait()
	check(t, log.Close())
	if out, _ := os.ReadFile(log.Name()); !serving.Stop() || err == nil || !strings.Contains(string(out), "crc mismatch") {
		t.Fatalf("etcd was not turned away by the guard: %v\n%s", err, out)
	}
	m.Program = tenure
	m.Flags = flags
}
