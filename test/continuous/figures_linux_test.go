//go:build clients

package continuous_test

import (
	"context"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/testing/testbed"
	"github.com/tenure-db/tenure/internal/tools/load"
)

var hour = flag.Bool("hour", false, "back up a store of 2 GB for an hour, which needs about 25 GB of disk")

func cpuSeconds(processes ...*testbed.Process) (total float64) {
	for _, p := range processes {
		total += must(must(procfs.NewProc(p.PID())).Stat()).CPUTime()
	}
	return total
}

func memoryMiB(p *testbed.Process) (now, peak uint64) {
	status := must(must(procfs.NewProc(p.PID())).NewStatus())
	return status.VmRSS >> 20, status.VmHWM >> 20
}

// putSteadily writes random values of 512 bytes to 100,000 keys, and counts them.
func putSteadily(t *testing.T, client *clientv3.Client, burst int) (written *atomic.Int64, stop func()) {
	written = new(atomic.Int64)
	return written, writeSteadily(t, burst, func(ctx context.Context, n int) {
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
			written, _ := putSteadily(t, r.client, 1)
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

func TestAnHourOnALargeStore(t *testing.T) {
	if !*hour {
		t.Skip("give -hour")
	}
	source := testbed.Start(t, testbed.Options{Flags: []string{"--auto-compaction-retention=5m"}})
	member := source.Members[0].Process
	rigs := []*rig{newRigOn(t, source, directory(t)), newRigOn(t, source, bucket(testbed.StartS3(t), "hour"))}
	client := rigs[0].client
	puts := make([]clientv3.Op, 125)
	var filled int64
	for first := 0; first < 1_800_000; first += len(puts) {
		for i := range puts {
			puts[i] = clientv3.OpPut(fmt.Sprintf("/registry/pods/default/pod-%08d", first+i), string(load.Noise(1024)))
		}
		filled = must(client.Txn(t.Context()).Then(puts...).Commit()).Header.Revision
	}

	var runners []*runner
	for _, r := range rigs {
		backup := r.run("--interval=1s", "--hash-interval=55m")
		runners = append(runners, backup)
		for revision := 0.0; revision == 0 && backup.Running(); revision, _ = backup.metric("tenure_archive_newest_revision") {
			time.Sleep(time.Second)
		}
	}
	baseBytes := rigs[0].list().Spans[0].Bases[0].Bytes
	t.Logf("the snapshot has %.2f GB, at revision %d", float64(baseBytes)/1e9, filled)

	written, stop := putSteadily(t, client, 25)
	began := time.Now()
	memberCPU := cpuSeconds(member)
	samples := make([][]uint64, len(runners))
	for minute := 1; minute <= 60; minute++ {
		time.Sleep(time.Until(began.Add(time.Duration(minute) * time.Minute)))
		line := fmt.Sprintf("minute %d: %d writes, member %.0f s of CPU", minute, written.Load(), cpuSeconds(member)-memberCPU)
		for i, backup := range runners {
			now, peak := memoryMiB(backup.Process)
			samples[i] = append(samples[i], now)
			age := must(backup.metric("tenure_archive_newest_point_age_seconds"))
			line += fmt.Sprintf("; runner %d MiB, peak %d, %.0f s of CPU, age %.1f s", now, peak, cpuSeconds(backup.Process), age)
		}
		t.Log(line)
	}
	stop()

	for i, r := range rigs {
		_, peak := memoryMiB(runners[i].Process)
		early := slices.Sorted(slices.Values(samples[i][10:30]))[10]
		late := slices.Sorted(slices.Values(samples[i][40:]))[10]
		runners[i].stop()
		t.Logf("%s: peak %d MiB, median %d MiB in minutes 11 to 30 and %d in 41 to 60; %.2f GB stored, against %.0f GB for a snapshot a minute",
			r.target, peak, early, late, float64(r.list().Bytes)/1e9, 60*float64(baseBytes)/1e9)
		if peak >= 200 || late > early*5/4 {
			t.Error("the runner is too large, or grows")
		}
		output := filepath.Join(t.TempDir(), "restored.db")
		took, peakMiB := runTimed(t, r.arguments("restore", atRevision(filled+1_000_000), "--output", output))
		if took > 2*time.Minute || peakMiB >= 1024 {
			t.Error("the restore is too slow, or too large")
		}
		check(t, os.Remove(output))
	}
	runTimed(t, rigs[0].arguments("verify"))
}

func runTimed(t *testing.T, args []string) (took time.Duration, peakMiB int64) {
	t.Helper()
	cmd := testbed.Command(testbed.Tenure(t), args...)
	began := time.Now()
	out, err := cmd.Output()
	took = time.Since(began)
	if err != nil {
		t.Fatalf("%s: %v\n%s", args, err, out)
	}
	peakMiB = cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss >> 10
	t.Logf("%stook %s, %s of CPU and %d MiB", out, took, cmd.ProcessState.UserTime()+cmd.ProcessState.SystemTime(), peakMiB)
	return took, peakMiB
}
