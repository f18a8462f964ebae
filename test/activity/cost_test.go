package activity

import (
	"flag"
	"fmt"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/sync/errgroup"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

var cost = flag.Duration("cost", 0, "load a member for this long with each kind of call, and report what share of its CPU time the accounts and the audit log take; needs perf")

var (
	accountsFrame = regexp.MustCompile(`internal/api\.\(\*call\)\.(record|userAgent|account)`)
	auditFrame    = regexp.MustCompile(`internal/audit\.`)
)

// Two rates differ by more than 3% from run to run. Samples of one run do not
// have that noise, so this counts those that fall within the added work.
func TestCostOfTheAccountsAndTheAuditLog(t *testing.T) {
	if *cost == 0 {
		t.Skip("needs -cost")
	}
	m := startAudited(t, testbed.Options{Size: 1}).Members[0]
	ctx := testbed.Context(t)
	kv := pb.NewKVClient(m.Conn())
	data := make([]byte, 256)
	key := func(i int64) []byte { return fmt.Appendf(nil, "/registry/pods/default/web-%d", i) }

	// The gets and the deletes go over the keys that were put.
	keys := profile(t, m, "put", 1<<62, func(i int64) error {
		_, err := kv.Put(ctx, &pb.PutRequest{Key: key(i), Value: data})
		return err
	})
	profile(t, m, "get", 1<<62, func(i int64) error {
		_, err := kv.Range(ctx, &pb.RangeRequest{Key: key(i % keys)})
		return err
	})
	profile(t, m, "delete", keys, func(i int64) error {
		_, err := kv.DeleteRange(ctx, &pb.DeleteRangeRequest{Key: key(i)})
		return err
	})
	if dropped := m.Metric("tenure_audit_lines_dropped_total"); dropped > 0 {
		t.Errorf("%v lines were dropped", dropped)
	}
}

// profile samples a member while 128 callers make at most so many calls, and
// returns how many they made.
func profile(t *testing.T, m *testbed.Member, name string, most int64, call func(i int64) error) int64 {
	samples := filepath.Join(t.TempDir(), "perf.data")
	perf := testbed.Launch(t, testbed.Command("perf", "record", "-e", "cpu-clock", "-F", "1999", "-g", "-o", samples, "-p", strconv.Itoa(m.PID())))
	cpuBefore := m.Metric("process_cpu_seconds_total")
	var begun atomic.Int64
	var callers errgroup.Group
	end := time.Now().Add(*cost)
	for range 128 {
		callers.Go(func() (err error) {
			for err == nil && time.Now().Before(end) && begun.Load() < most {
				err = call(begun.Add(1) - 1)
			}
			return err
		})
	}
	if err := callers.Wait(); err != nil {
		t.Fatal(err)
	}
	cpu := m.Metric("process_cpu_seconds_total") - cpuBefore
	perf.Signal(syscall.SIGINT)
	perf.Wait()

	stacks := strings.Split(strings.TrimSpace(must(testbed.Run(t, "perf", "script", "-F", "ip,sym", "-i", samples))), "\n\n")
	percentIn := func(frame *regexp.Regexp) float64 {
		within := 0
		for _, stack := range stacks {
			if frame.MatchString(stack) {
				within++
			}
		}
		return 100 * float64(within) / float64(len(stacks))
	}
	accounts := percentIn(accountsFrame)
	audit := percentIn(auditFrame)
	t.Logf("%s: %d calls at %.1f µs of CPU each; of %d samples, %.2f%% are in the accounts and %.2f%% in the audit log",
		name, begun.Load(), cpu*1e6/float64(begun.Load()), len(stacks), accounts, audit)
	if accounts == 0 || accounts >= 3 || audit >= 3 {
		t.Errorf("%s: each share must be under 3%%, and the accounts must show", name)
	}
	return begun.Load()
}
