package installers

import (
	"encoding/json"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/tenure-db/tenure/internal/api/lockpb"
	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func awaitMetric(t *testing.T, m *testbed.Member, name string, want float64) {
	t.Helper()
	testbed.Eventually(t, name, func() error {
		if got := m.Metric(name); got != want {
			return fmt.Errorf("it is %v, want %v", got, want)
		}
		return nil
	})
}

func readFile(t *testing.T, name string) string {
	t.Helper()
	content, err := os.ReadFile(filepath.Join(testbed.Root(t), name))
	check(t, err)
	return string(content)
}

func captures(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	return found
}

func families(page string) []string { return captures(`# TYPE (\w+)`, page) }

// work makes calls whose counts and log lines must come out the same on both servers.
func work(t *testing.T, m *testbed.Member) {
	ctx, client := testbed.Context(t), m.Client()
	lease, err := client.Grant(ctx, 600)
	check(t, err)
	_, err = client.Put(ctx, "leased", "value", clientv3.WithLease(lease.ID))
	check(t, err)
	_, err = client.KeepAliveOnce(ctx, lease.ID)
	check(t, err)
	_, err = client.Txn(ctx).Then(clientv3.OpPut("a", "1"), clientv3.OpPut("b", "2"), clientv3.OpDelete("c")).Commit()
	check(t, err)
	_, err = client.Revoke(ctx, lease.ID)
	check(t, err)
	last, err := client.Put(ctx, "a", "3")
	check(t, err)
	_, err = client.Compact(ctx, last.Header.Revision, clientv3.WithCompactPhysical())
	check(t, err)
	_, err = client.Get(ctx, "a")
	check(t, err)
}

func TestCountsAndLogLinesAreEtcds(t *testing.T) {
	t.Parallel()
	members := map[string]*testbed.Member{}
	for name, program := range map[string]string{"etcd": testbed.Etcd(t), "Tenure": testbed.Tenure(t)} {
		m := testbed.Start(t, testbed.Options{Program: program, Size: 2}).Leader()
		members[name] = m
		work(t, m)
		for series, want := range map[string]float64{
			"etcd_mvcc_put_total":                          4,
			"etcd_mvcc_delete_total":                       2,
			"etcd_mvcc_txn_total":                          1,
			"etcd_debugging_mvcc_total_put_size_in_bytes":  17,
			"etcd_debugging_mvcc_db_compaction_keys_total": 3,
			"etcd_debugging_lease_granted_total":           1,
			"etcd_debugging_lease_renewed_total":           1,
			"etcd_debugging_lease_revoked_total":           1,
			"etcd_debugging_lease_ttl_total_sum":           600,
			"etcd_network_known_peers":                     2,
		} {
			awaitMetric(t, m, series, want)
		}
		for _, series := range strings.Fields(`etcd_mvcc_range_total etcd_disk_wal_write_bytes_total etcd_server_client_requests_total
			etcd_server_request_duration_seconds_count grpc_server_msg_sent_total grpc_server_msg_received_total etcd_debugging_mvcc_db_compaction_last`) {
			if m.Metric(series) <= 0 {
				t.Errorf("%s has not moved %s", name, series)
			}
		}
		for _, text := range []string{`"caller":"`, stillMember, "serving client traffic insecurely", `"msg":"finished scheduled compaction","compact-revision":5,`} {
			m.WaitLog(text)
		}
	}

	_, theirs := members["etcd"].Get("/metrics")
	_, ours := members["Tenure"].Get("/metrics")
	_, absentees, _ := strings.Cut(readFile(t, "docs/metrics.md"), "## Series of etcd that are absent")
	for _, family := range families(theirs) {
		excused := slices.ContainsFunc(captures("`([\\w*]+)`", absentees), func(pattern string) bool {
			matched, _ := path.Match(pattern, family)
			return matched
		})
		ofEtcd := regexp.MustCompile(`^(etcd|grpc|os)_`).MatchString(family)
		if ofEtcd && !excused && !slices.Contains(families(ours), family) {
			t.Errorf("etcd exports %s, and docs/metrics.md does not say why Tenure lacks it", family)
		}
	}
}

func TestStallsShowInEtcdsSeries(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Size: 2, Flags: []string{"--heartbeat-interval=20", "--election-timeout=3000"}})
	leader := c.Leader()
	follower := c.Others(leader)[0]
	client := follower.Client()
	late := leader.Metric("etcd_server_heartbeat_send_failures_total")
	slow := follower.Metric("etcd_server_slow_read_indexes_total")
	testbed.Eventually(t, "a late heartbeat and a slow read", func() error {
		leader.Pause()
		resume := time.AfterFunc(700*time.Millisecond, leader.Resume)
		defer resume.Stop()
		_, err := client.Get(testbed.Context(t), "k")
		leader.Resume()
		if leader.Metric("etcd_server_heartbeat_send_failures_total") == late || follower.Metric("etcd_server_slow_read_indexes_total") == slow {
			return fmt.Errorf("one has not moved, after a read that gave %w", err)
		}
		return nil
	})
}

func TestWaitingForALockIsNoSlowUnaryCall(t *testing.T) {
	t.Parallel()
	m := testbed.Start(t, testbed.Options{}).Members[0]
	session, err := concurrency.NewSession(m.Client())
	check(t, err)
	_, err = lockpb.NewLockClient(m.Conn()).Lock(testbed.Context(t), &lockpb.LockRequest{Name: []byte("l"), Lease: int64(session.Lease())})
	check(t, err)
	_, page := m.Get("/metrics")
	types := captures(`grpc_server_handling_seconds_count\{grpc_method="(?:Lock|Campaign)",.*grpc_type="(\w+".*)`, page)
	if !slices.Equal(types, []string{`blocking"} 0`, `blocking"} 1`}) {
		t.Errorf("the durations of Campaign and Lock are under %q", types)
	}
}

func TestStatusOfAnEmptyStoreHasBothSizes(t *testing.T) {
	t.Parallel()
	printed, err := testbed.Start(t, testbed.Options{}).Etcdctl("endpoint", "status", "-w", "json")
	check(t, err)
	var got []struct{ Status map[string]any }
	check(t, json.Unmarshal([]byte(printed), &got))
	if got[0].Status["dbSize"] == nil || got[0].Status["dbSizeInUse"] == nil {
		t.Errorf("got %s", printed)
	}
}

func TestHistoryThatDwarfsTheDataIsKeptAndWarnedOf(t *testing.T) {
	t.Parallel()
	const flag = "--auto-compaction-retention"
	m := testbed.Start(t, testbed.Options{}).Members[0]
	ctx, client := testbed.Context(t), m.Client()
	value := strings.Repeat("v", 512<<10)
	for i := range 70 {
		if i == 60 && strings.Contains(m.Log(), flag) {
			t.Error("it warns of 30 MiB")
		}
		_, err := client.Put(ctx, "k", value)
		check(t, err)
	}
	m.WaitLog(flag)
	report, _ := testbed.Run(t, m.Program, "doctor", "--endpoints="+m.ClientURL, "--dial-timeout=30s", "--command-timeout=60s")
	if !strings.Contains(report, "of history for 512 KiB of live data") || !strings.Contains(report, flag) {
		t.Errorf("doctor says:\n%s", report)
	}
	if count := strings.Count(m.Log(), flag); count != 1 {
		t.Errorf("the server warned %d times", count)
	}

	m.Flags = []string{flag + "=1h"}
	m.Restart()
	_, err := client.Get(ctx, "k", clientv3.WithRev(2))
	check(t, err)
	if strings.Contains(m.Log(), flag) || m.Metric("tenure_compacts_regularly") != 1 {
		t.Errorf("with the flag, it still warns:\n%s", m.Log())
	}
}
