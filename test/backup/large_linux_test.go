package backup_test

import (
	"crypto/rand"
	"fmt"
	"os"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// BenchmarkLargeRoundTrip moves two million keys of 1 KiB from Tenure to etcd and
// back, and reports what the restore into Tenure cost. It needs about 15 GB of disk.
func BenchmarkLargeRoundTrip(b *testing.B) {
	tenure := testbed.Tenure(b)
	const quota = "--quota-backend-bytes=8589934592"
	for b.Loop() {
		source := start(b, tenure, 1, quota)
		fillWithRandomValues(b, source.Client(), 2_000_000)
		want := hashOf(b, source)
		etcd := lay(b, testbed.Etcd(b), 1, quota)
		restore(b, testbed.Etcdutl(b), save(b, tenure, source), etcd)
		source.Kill()
		etcd.Start()
		inEtcd, file := hashOf(b, etcd), save(b, tenure, etcd)
		etcd.Kill()

		back := lay(b, tenure, 1, quota)
		m := back.Members[0]
		measureRestore(b, file, "--name", m.Name, "--data-dir", m.DataDir, "--initial-cluster", back.InitialCluster())
		back.Start()
		if got := hashOf(b, back); got != want || inEtcd != want {
			b.Fatalf("Tenure had %s, then etcd %s, then Tenure %s", want, inEtcd, got)
		}
	}
}

func fillWithRandomValues(b *testing.B, client *clientv3.Client, keys int) {
	b.Helper()
	value, puts := make([]byte, 1024), make([]clientv3.Op, 125)
	for first := 0; first < keys; first += len(puts) {
		for i := range puts {
			check(b, done(rand.Read(value)))
			puts[i] = clientv3.OpPut(fmt.Sprintf("/registry/pods/default/pod-%08d", first+i), string(value))
		}
		check(b, done(client.Txn(b.Context()).Then(puts...).Commit()))
	}
}

func hashOf(b *testing.B, c *testbed.Cluster) string {
	b.Helper()
	r, err := c.Client().HashKV(b.Context(), c.Members[0].ClientURL, 0)
	check(b, err)
	return fmt.Sprintf("hash %x at revision %d", r.Hash, r.Header.Revision)
}

func measureRestore(b *testing.B, file string, flags ...string) {
	b.Helper()
	info, err := os.Stat(file)
	check(b, err)
	cmd := testbed.Command(testbed.Tenure(b), append([]string{"snapshot", "restore", file}, flags...)...)
	if out, err := cmd.CombinedOutput(); err != nil {
		b.Fatalf("%v\n%s", err, out)
	}
	usage, _ := cmd.ProcessState.SysUsage().(*syscall.Rusage)
	b.ReportMetric(float64(info.Size())/1e9, "snapshot-GB")
	b.ReportMetric(float64(usage.Maxrss)/1024, "restore-peak-MiB")
	b.ReportMetric(time.Duration(usage.Utime.Nano()+usage.Stime.Nano()).Seconds(), "restore-cpu-s")
}
