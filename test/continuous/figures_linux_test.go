//go:build clients

package continuous_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/testing/testbed"
	"github.com/tenure-db/tenure/internal/tools/load"
)

func cpuSeconds(processes ...*testbed.Process) (total float64) {
	for _, p := range processes {
		total += must(must(procfs.NewProc(p.PID())).Stat()).CPUTime()
	}
	return total
}

// putSteadily writes random values of 512 bytes to 100,000 keys, and counts them.
func putSteadily(t *testing.T, client *clientv3.Client, rate, burst int) (written *atomic.Int64, stop func()) {
	written = new(atomic.Int64)
	return written, writeSteadily(t, rate, burst, func(ctx context.Context, n int) {
		if _, err := client.Put(ctx, fmt.Sprintf("/registry/leases/node-%06d", n%100_000), string(load.Noise(512))); err == nil {
			written.Add(1)
		}
	})
}

// The runner is stopped and started in turns, so that a drift in the machine's speed counts for both.
func TestMembersSpendLittleMoreCPU(t *testing.T) {
	if !*measure {
		t.Skip("give -measure")
	}
	for name, program := range map[string]string{"tenure": testbed.Tenure(t), "etcd": testbed.Etcd(t)} {
		t.Run(name, func(t *testing.T) {
			r := newRigOn(t, testbed.Start(t, testbed.Options{Program: program, Size: 3}), directory(t))
			var members []*testbed.Process
			for _, m := range r.cluster.Members {
				members = append(members, m.Process)
			}
			written, _ := putSteadily(t, r.client, writesPerSecond, 1)
			microsPerWrite := func() float64 {
				cpu := cpuSeconds(members...)
				writes := written.Load()
				time.Sleep(5 * time.Second)
				return (cpuSeconds(members...) - cpu) * 1e6 / float64(written.Load()-writes)
			}
			var without, with float64
			const rounds = 4
			microsPerWrite()
			for range rounds {
				without += microsPerWrite() / rounds
				backup := r.run("--interval=1s", "--hash-interval=0")
				backup.awaitRevision(r.put("ready", ""))
				with += microsPerWrite() / rounds
				backup.stop()
			}
			t.Logf("three members use %.0f µs for each write alone, and %.0f µs with a runner: %+.1f%%", without, with, (with/without-1)*100)
			if with > without*1.1 {
				t.Error("that is over 10% more")
			}
		})
	}
}
