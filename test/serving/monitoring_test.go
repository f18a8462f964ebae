package serving_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

func TestProbesWithAndWithoutAQuorum(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Size: 2})
	w := webOf(t, c.Members[0].ClientURL)
	for path, body := range map[string]string{
		"/health":                   `{"health":"true","reason":""}`,
		"/version":                  `{"etcdserver":"3.7.0","etcdcluster":"3.7.0","storage":"3.7.0"}`,
		"/livez?verbose":            "[+]serializable_read ok\nok\n",
		"/readyz":                   "ok\n",
		"/readyz/linearizable_read": "ok\n",
	} {
		testbed.Eventually(t, path, func() error { return w.get(path).is(200, body) })
	}
	w.post("/health", "").want(t, 405, "")

	c.Members[1].Kill()
	testbed.Eventually(t, "the loss to show", func() error {
		return w.get("/health").is(503, `{"health":"false","reason":"RAFT NO LEADER"}`)
	})
	w.get("/readyz").want(t, 503, "[-]linearizable_read failed")
	w.get("/readyz?exclude=linearizable_read").want(t, 200, "ok")
	w.get("/health?serializable=true").want(t, 200, `"true"`)
	w.get("/livez").want(t, 200, "ok")
	awaitMetric(t, c.Members[0], "etcd_server_has_leader", func(n float64) bool { return n == 0 })

	c.Members[1].Start()
	testbed.Eventually(t, "health to return", func() error { return w.get("/health").is(200, `"true"`) })
}

func TestAlarmsShowInProbes(t *testing.T) {
	t.Parallel()
	m := startOne(t)
	w := webOf(t, m.ClientURL)
	raise := func(alarm pb.AlarmType) {
		request := &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: m.ID(), Alarm: alarm}
		if _, err := pb.NewMaintenanceClient(m.Conn()).Alarm(testbed.Context(t), request); err != nil {
			t.Fatal(err)
		}
	}
	raise(pb.AlarmType_NOSPACE)
	w.get("/health").want(t, 503, "ALARM NOSPACE")
	w.get("/health?exclude=NOSPACE").want(t, 200, `"true"`)
	w.get("/readyz").want(t, 200, "ok")
	raise(pb.AlarmType_CORRUPT)
	w.get("/health?exclude=NOSPACE").want(t, 503, "ALARM CORRUPT")
	w.get("/readyz").want(t, 503, "[-]data_corruption failed")
}

func TestSeriesOfEtcdsAlertsAndDashboardMove(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Size: 3})
	m := c.Leader()
	put(t, m.Client(), "k", "v")
	c.Others(m)[0].Kill()
	for _, name := range strings.Fields(`
		etcd_server_has_leader etcd_server_leader_changes_seen_total etcd_server_quota_backend_bytes
		etcd_server_proposals_applied_total etcd_server_proposals_committed_total
		etcd_disk_wal_fsync_duration_seconds_bucket etcd_disk_backend_commit_duration_seconds_bucket
		etcd_mvcc_db_total_size_in_bytes etcd_mvcc_db_total_size_in_use_in_bytes
		etcd_network_client_grpc_sent_bytes_total etcd_network_client_grpc_received_bytes_total
		etcd_network_peer_sent_bytes_total etcd_network_peer_received_bytes_total
		etcd_network_peer_sent_failures_total etcd_network_peer_round_trip_time_seconds_bucket
		go_goroutines go_memstats_heap_inuse_bytes process_resident_memory_bytes process_open_fds`) {
		awaitMetric(t, m, name, positive)
	}
	awaitMetric(t, m, "etcd_server_proposals_pending", func(n float64) bool { return n == 0 })
	page := webOf(t, m.ClientURL).get("/metrics")
	const call = `grpc_method="Put",grpc_service="etcdserverpb.KV",grpc_type="unary"} 1`
	page.want(t, 200, "\netcd_server_proposals_failed_total ")
	page.want(t, 200, "grpc_server_started_total{"+call)
	page.want(t, 200, `grpc_server_handled_total{grpc_code="OK",`+call)
	page.want(t, 200, "grpc_server_handling_seconds_count{"+call)
}

func TestMetricsPageDocumentsEverySeries(t *testing.T) {
	t.Parallel()
	c := testbed.Start(t, testbed.Options{Size: 2, TLS: true, Flags: tracingFlags(testbed.Addr(t), 0)})
	m := c.Leader()
	put(t, m.Client(), "k", "v")
	m.Get("/readyz")
	_, exported := m.Get("/metrics")
	documented := string(must(os.ReadFile(filepath.Join(testbed.Root(t), "docs", "metrics.md"))))
	for _, match := range regexp.MustCompile(`# TYPE ((?:etcd|tenure|grpc)_\w+)`).FindAllStringSubmatch(exported, -1) {
		if !strings.Contains(documented, "`"+match[1]+"`") {
			t.Errorf("docs/metrics.md lacks %s", match[1])
		}
	}
}
