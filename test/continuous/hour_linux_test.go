//go:build clients

package continuous_test

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/backup/etcdfile"
	"github.com/tenure-db/tenure/internal/testing/testbed"
	"github.com/tenure-db/tenure/internal/tools/load"
)

var hourRate = flag.Int("hour", 0, "back up a store of 2 GB for an hour, at this many writes a second. It needs about 25 GB of disk")

const (
	largeKeys      = 1_800_000
	laterRevisions = 1_000_000
)

// startLargeStore restores a member from a snapshot, which is much quicker than writing to it.
func startLargeStore(t *testing.T) *testbed.Cluster {
	file := must(os.Create(filepath.Join(t.TempDir(), "large.db")))
	w := etcdfile.NewWriter(file)
	for revision := int64(2); revision < largeKeys+2; revision++ {
		kv := &mvccpb.KeyValue{
			Key: fmt.Appendf(nil, "/registry/pods/default/pod-%08d", revision), Value: load.Noise(1024),
			CreateRevision: revision, ModRevision: revision, Version: 1,
		}
		check(t, w.Add(etcdfile.Change{Revision: revision, KeyValue: must(proto.Marshal(kv))}))
	}
	check(t, w.Finish(etcdfile.Contents{}))
	check(t, file.Close())
	c := testbed.New(t, testbed.Options{Flags: []string{"--auto-compaction-retention=10m"}})
	m := c.Members[0]
	runTimed(t, "snapshot", "restore", file.Name(), "--skip-hash-check", "--data-dir", m.DataDir, "--name", m.Name, "--initial-cluster", c.InitialCluster())
	check(t, os.Remove(file.Name()))
	c.Start()
	return c
}

func memoryMiB(p *testbed.Process) (now, peak uint64) {
	status := must(must(procfs.NewProc(p.PID())).NewStatus())
	return status.VmRSS >> 20, status.VmHWM >> 20
}

func median(samples []uint64) uint64 { return slices.Sorted(slices.Values(samples))[len(samples)/2] }

// One runner writes to a directory and another to a bucket. The hour includes their bases.
func TestAnHourOnALargeStore(t *testing.T) {
	if *hourRate == 0 {
		t.Skip("give -hour RATE")
	}
	s3 := testbed.StartS3(t)
	source := startLargeStore(t)
	rigs := []*rig{newRigOn(t, source, directory(t)), newRigOn(t, source, bucket(s3, "hour"))}
	var runners []*runner
	for _, r := range rigs {
		runners = append(runners, r.run("--interval=1s"))
	}
	written, stop := putSteadily(t, rigs[0].client, *hourRate, 25)
	began := time.Now()
	samples := make([][]uint64, len(runners))
	for minute := 1; minute <= 60; minute++ {
		time.Sleep(time.Until(began.Add(time.Duration(minute) * time.Minute)))
		line := fmt.Sprintf("minute %d: %d writes", minute, written.Load())
		for i, backup := range runners {
			now, peak := memoryMiB(backup.Process)
			samples[i] = append(samples[i], now)
			age := must(backup.metric("tenure_archive_newest_point_age_seconds"))
			line += fmt.Sprintf("; %d MiB, peak %d, %.0f s of CPU, age %.1f s", now, peak, cpuSeconds(backup.Process), age)
		}
		t.Log(line)
	}
	stop()

	for i, r := range rigs {
		_, peak := memoryMiB(runners[i].Process)
		early := median(samples[i][20:40])
		late := median(samples[i][40:])
		runners[i].stop()
		catalog := r.list()
		base := catalog.Spans[0].Bases[0]
		t.Logf("%s: peak %d MiB, median %d MiB in minutes 21 to 40 and %d in 41 to 60; %.2f GB stored, against %.0f GB for a snapshot a minute",
			r.target, peak, early, late, float64(catalog.Bytes)/1e9, 60*float64(base.Bytes)/1e9)
		if peak >= 200 || late > early*5/4 {
			t.Error("the runner is too large, or grows")
		}
	}
	source.Kill()
	for _, r := range rigs {
		goal := atRevision(r.list().Spans[0].From.Revision + laterRevisions)
		for _, destination := range []string{"--output", "--data-dir"} {
			path := filepath.Join(t.TempDir(), "restored")
			if took, peakMiB := runTimed(t, r.arguments("restore", goal, destination, path)...); took > 2*time.Minute || peakMiB >= 1024 {
				t.Error("the restore is too slow, or too large")
			}
			check(t, os.RemoveAll(path))
		}
	}
	runTimed(t, rigs[0].arguments("verify")...)
}

func runTimed(t *testing.T, args ...string) (took time.Duration, peakMiB int64) {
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
