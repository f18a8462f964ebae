package tools

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/testing/testbed"
	"github.com/tenure-db/tenure/internal/tools/probe"
	"github.com/tenure-db/tenure/internal/tools/soak"
)

func find(t *testing.T, r *soak.Result, name string) soak.Check {
	t.Helper()
	i := slices.IndexFunc(r.Checks, func(c soak.Check) bool { return c.Name == name })
	if i < 0 {
		t.Fatalf("%s has no check %q: %+v", r.Name, name, r.Checks)
	}
	return r.Checks[i]
}

func TestSoakMeasuresExpiryThroughEveryFault(t *testing.T) {
	t.Parallel()
	report, _ := outcome[soak.Report](t, launch(t, nil, "soak", "expiry", "--duration=25s", "--rate=50", "--command-timeout=60s", "--dir", t.TempDir(), "-w", "json"))
	result := report.Scenarios[0]
	// Lateness depends on the machine, but no key may go early, or never.
	for _, phase := range []string{"at rest", "in a burst", "leader moved", "leader killed", "leader paused"} {
		if c := find(t, result, phase); strings.Contains(c.Detail, "went early") || strings.Contains(c.Detail, "still there") {
			t.Errorf("%+v", c)
		}
	}
	if len(result.Checks) != 5 || len(result.Phases) != 5 {
		t.Errorf("the run was cut short: %+v", result.Checks)
	}
	var led, timed int
	for _, m := range result.Members {
		if slices.ContainsFunc(m.Samples, func(s soak.Sample) bool { return s.Leader }) {
			led++
		}
		if slices.ContainsFunc(m.Samples, func(s soak.Sample) bool { _, ok := s.Values[soak.Lateness]; return ok }) {
			timed++
		}
	}
	if led < 2 || timed != 3 {
		t.Errorf("%d members led and %d reported lateness", led, timed)
	}
}

func TestSoakLeavesAnExistingClusterAsItFoundIt(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Size: 1, Flags: []string{"--enable-pprof"}})
	ctx, client := testbed.Context(t), c.Client()
	lease := must(client.Grant(ctx, 600))(t).ID
	first := must(client.Put(ctx, "/tenure-soak/theirs", "v", clientv3.WithLease(lease)))(t).Header.Revision

	// Side by side, to save time; each run must also leave the others alone.
	runs := map[string]*testbed.Process{}
	for _, name := range []string{"leases", "tracing", "locks", "snapshots"} {
		runs[name] = launch(t, nil, append([]string{"soak", name, "--duration=2s", "--rate=50", "-w", "json"}, c.EtcdctlFlags(c.Endpoints()...)...)...)
	}
	for name, p := range runs {
		report, exit := outcome[soak.Report](t, p)
		result := report.Scenarios[0]
		if exit != 2 || report.Verdict != probe.Inconclusive {
			t.Errorf("%s: a run of 2 s is %s, exit %d: %+v", name, report.Verdict, exit, result.Checks)
		}
		if result.Ops == 0 || result.Ops > 101 {
			t.Errorf("%s: %d operations in 2 s at 50 a second", name, result.Ops)
		}
	}

	keys := must(client.Get(ctx, "", clientv3.WithPrefix()))(t).Kvs
	leases := must(client.Leases(ctx))(t).Leases
	if len(keys) != 1 || keys[0].ModRevision != first || len(leases) != 1 || leases[0].ID != lease {
		t.Errorf("left %d keys and %d leases, want only those from before", len(keys), len(leases))
	}
	must(client.Get(ctx, "any", clientv3.WithRev(1)))(t) // nothing was compacted
}

func TestSoakWritesItsReportAfterCtrlC(t *testing.T) {
	t.Parallel()
	dir, path := t.TempDir(), filepath.Join(t.TempDir(), "report.html")
	// The variable must lose to the flags that ask for a cluster of soak's own.
	p := launch(t, []string{"ETCDCTL_ENDPOINTS=" + testbed.URL(t)},
		"soak", "locks", "snapshots", "--members=1", "--duration=1m", "--rate=20", "--command-timeout=60s", "--dir", dir, "--report", path)
	p.WaitLog("0 failed; heap")
	p.Signal(syscall.SIGINT)
	if exit := p.Wait(); exit != 2 || !strings.Contains(p.Log(), "too short") {
		t.Errorf("exit %d:\n%s", exit, p.Log())
	}
	page := string(must(os.ReadFile(path))(t))
	for _, want := range []string{"<h1>Inconclusive in locks</h1>", "and interrupted", "Live heap", "m1 (leader)"} {
		if !strings.Contains(page, want) {
			t.Errorf("the report lacks %q", want)
		}
	}
	if left := must(os.ReadDir(dir))(t); len(left) > 0 {
		t.Errorf("soak left %v", left)
	}
}
