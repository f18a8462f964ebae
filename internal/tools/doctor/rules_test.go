package doctor

import (
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tenure-db/tenure/internal/tools/probe"
)

var now = time.Unix(2_000_000_000, 0)

// healthyMetrics is a member that has been up for two hours.
const healthyMetrics = `process_start_time_seconds 1999992800
process_resident_memory_bytes 2e8
etcd_server_quota_backend_bytes 1000
etcd_server_leader_changes_seen_total 1
etcd_debugging_mvcc_slow_watcher_total 0
grpc_server_started_total{grpc_method="Put"} 9000
`

func fsyncs(slow, total int) string {
	const name = "etcd_disk_wal_fsync_duration_seconds"
	return fmt.Sprintf("# TYPE %[1]s histogram\n%[1]s_bucket{le=\"0.032\"} 0\n%[1]s_bucket{le=\"0.064\"} %[2]d\n%[1]s_bucket{le=\"+Inf\"} %[3]d\n%[1]s_count %[3]d", name, total-slow, total)
}

// export replaces the families that the text names.
func (l *look) export(text string) {
	parsed, err := probe.ParseMetrics(strings.NewReader(text + "\n"))
	if err != nil {
		panic(err)
	}
	for name, family := range parsed {
		l.metrics.value[name] = family
	}
}

func certificate(days int) []*x509.Certificate {
	return []*x509.Certificate{{NotAfter: now.AddDate(0, 0, days)}}
}

func healthy() *evidence {
	e := &evidence{now: now, clusterSize: answer[int]{value: 3}, compacted: answer[bool]{value: true}}
	for id := uint64(1); id <= 3; id++ {
		m := &member{name: fmt.Sprint("m", id), hash: answer[hash]{value: hash{7, 50_000, 100}}, certs: certificate(365)}
		for _, l := range []*look{&m.before, &m.after} {
			l.status = &clientv3.StatusResponse{
				Header: &pb.ResponseHeader{ClusterId: 9, MemberId: id, Revision: 50_000},
				Leader: 1, RaftAppliedIndex: 60_000, DbSize: 100, DbSizeInUse: 50,
			}
			l.leases.value, l.metrics.value = []int64{1, 2}, probe.Metrics{}
			l.export(healthyMetrics + fsyncs(0, 1000))
		}
		e.members = append(e.members, m)
	}
	return e
}

// keepHistory gives the first member 50.5 MB in use, and these metrics.
func keepHistory(e *evidence, metrics string) {
	m := e.members[0]
	m.after.status.DbSizeInUse = 50_500_000
	m.after.status.DbSizeQuota = 1 << 30
	m.after.export(metrics)
}

func TestEachFindingAppearsOnlyWhenItsConditionHolds(t *testing.T) {
	const found, fine, unknown = probe.Finding, probe.OK, probe.NotMeasured
	denied := errors.New("permission denied")
	// Each case alters a healthy cluster; m is its second member.
	for _, c := range []struct {
		check    string
		want     probe.Verdict
		evidence string
		alter    func(e *evidence, m *member)
	}{
		{"members", found, "refused", func(e *evidence, _ *member) { e.unreachable = []error{errors.New("refused")} }},
		{"members", found, "m2 has no leader", func(_ *evidence, m *member) { m.after.status.Leader = 0 }},
		{"members", found, "different clusters", func(_ *evidence, m *member) { m.after.status.Header.ClusterId++ }},

		{"alarms", found, "NOSPACE is raised for m2", func(e *evidence, _ *member) {
			e.alarms.value = []*pb.AlarmMember{{MemberID: 2, Alarm: pb.AlarmType_NOSPACE}}
		}},
		{"alarms", unknown, "denied", func(e *evidence, _ *member) { e.alarms.err = denied }},

		{"overdue leases", found, "0000000000000002", func(e *evidence, _ *member) { e.overdue.value.spent = []int64{2} }},
		{"overdue leases", fine, "", func(e *evidence, _ *member) { e.overdue.value.spent = []int64{3} }}, // it expired meanwhile
		{"overdue leases", unknown, "denied", func(e *evidence, _ *member) { e.overdue.err = denied }},

		{"lease lists", found, "m2 lists 1 leases missing on m1 or m3", func(_ *evidence, m *member) {
			m.before.leases.value, m.after.leases.value = []int64{1, 2, 3}, []int64{1, 2, 3}
		}},
		{"lease lists", fine, "", func(_ *evidence, m *member) { m.before.leases.value = []int64{1, 3} }}, // in flight

		{"revisions", found, "m2 is behind", func(_ *evidence, m *member) {
			m.before.status.Header.Revision, m.after.status.Header.Revision, m.after.status.RaftAppliedIndex = 10, 20, 30
		}},
		{"revisions", found, "m2 has diverged", func(_ *evidence, m *member) {
			m.before.status.Header.Revision, m.after.status.Header.Revision = 49_999, 49_999
		}},
		{"revisions", fine, "", func(_ *evidence, m *member) { m.after.status.Header.Revision += 500 }}, // writes go on

		{"hashes", found, "m2 has hash 00000008", func(_ *evidence, m *member) { m.hash.value.sum++ }},
		{"hashes", unknown, "compacted to different", func(_ *evidence, m *member) { m.hash.value = hash{8, 50_000, 200} }},
		{"hashes", unknown, "denied", func(_ *evidence, m *member) { m.hash.err = denied }},

		{"memory", found, "m2 has 477 MiB", func(_ *evidence, m *member) { m.after.export("process_resident_memory_bytes 5e8") }},
		{"memory", fine, "", func(_ *evidence, m *member) { m.after.export("process_resident_memory_bytes 3.9e8") }},
		{"memory", fine, "", func(_ *evidence, m *member) { m.after.export("process_resident_memory_bytes 9e7") }}, // too little to matter

		{"compaction", found, "all 50000 revisions", func(e *evidence, _ *member) { e.compacted.value = false }},
		{"compaction", fine, "", func(e *evidence, _ *member) {
			e.compacted.value = false
			for _, m := range e.members {
				m.before.status.Header.Revision, m.after.status.Header.Revision = 9999, 9999
			}
		}},
		{"compaction", found, "m1 keeps 47.7 MiB of history for 488 KiB", func(e *evidence, _ *member) { keepHistory(e, "tenure_history_bytes 5e7") }},
		{"compaction", fine, "regularly", func(e *evidence, _ *member) { keepHistory(e, "tenure_history_bytes 5e7\ntenure_compacts_regularly 1") }},
		{"compaction", fine, "", func(e *evidence, _ *member) { keepHistory(e, "tenure_history_bytes 4e7") }}, // a fifth is live
		{"compaction", found, "of history", func(e *evidence, _ *member) { keepHistory(e, "etcd_debugging_mvcc_db_compaction_last 0") }},
		{"compaction", fine, "regularly", func(e *evidence, _ *member) { keepHistory(e, "etcd_debugging_mvcc_db_compaction_last 1999999700") }},
		{"compaction", fine, "", func(e *evidence, _ *member) {
			keepHistory(e, "")
			e.prefixes.Keys = 1e6 // The survey did not reach them.
		}},

		{"quota", found, "m2 is at 80%", func(_ *evidence, m *member) { m.after.status.DbSize = 800 }},
		{"quota", fine, "", func(_ *evidence, m *member) { m.after.status.DbSize = 790 }},
		{"quota", fine, "", func(_ *evidence, m *member) { m.after.status.DbSize = 900; m.after.export("tenure_any 1") }},

		{"snapshots", found, "one every 1m0s", func(_ *evidence, m *member) { m.after.export(`grpc_server_started_total{grpc_method="Snapshot"} 120`) }},
		{"snapshots", fine, "", func(_ *evidence, m *member) { m.after.export(`grpc_server_started_total{grpc_method="Snapshot"} 8`) }},

		{"fsync", found, "20 of 1000", func(_ *evidence, m *member) { m.after.export(fsyncs(20, 1000)) }},
		{"fsync", fine, "", func(_ *evidence, m *member) { m.after.export(fsyncs(9, 1000)) }},
		{"fsync", fine, "", func(_ *evidence, m *member) { m.after.export(fsyncs(1, 10)) }},
		{"fsync", found, "not ended after 30 s", func(_ *evidence, m *member) { m.after.export("tenure_raft_log_sync_age_seconds 30") }},

		{"leader changes", found, "8 times in 2h", func(_ *evidence, m *member) { m.after.export("etcd_server_leader_changes_seen_total 9") }},
		{"leader changes", fine, "", func(_ *evidence, m *member) { m.after.export("etcd_server_leader_changes_seen_total 8") }},

		{"watchers", found, "m2 has 3 watchers", func(_ *evidence, m *member) {
			m.before.export("etcd_debugging_mvcc_slow_watcher_total 1")
			m.after.export("etcd_debugging_mvcc_slow_watcher_total 3")
		}},
		{"watchers", fine, "", func(_ *evidence, m *member) { m.after.export("etcd_debugging_mvcc_slow_watcher_total 3") }}, // catching up
		{"watchers", unknown, "does not export", func(_ *evidence, m *member) { delete(m.after.metrics.value, "etcd_debugging_mvcc_slow_watcher_total") }},

		{"certificates", found, "of m2 has 29 days", func(_ *evidence, m *member) { m.certs = certificate(29) }},
		{"certificates", found, "this client", func(e *evidence, _ *member) { e.clientCerts = certificate(1) }},
		{"certificates", fine, "", func(_ *evidence, m *member) { m.certs = certificate(31) }},
	} {
		e := healthy()
		c.alter(e, e.members[1])
		report := diagnose(e)
		if report.Verdict != c.want {
			t.Errorf("%s (%s): the verdict is %s, want %s", c.check, c.evidence, report.Verdict, c.want)
		}
		for _, got := range report.Checks {
			want, evidence := fine, ""
			if got.Name == c.check {
				want, evidence = c.want, c.evidence
			}
			if got.Verdict != want || !strings.Contains(strings.Join(got.Evidence, "\n"), evidence) || (got.Advice != "") != (want == found) {
				t.Errorf("%s (%s): got %+v, want %s", c.check, c.evidence, got, want)
			}
		}
	}
}

func checksWith(r *Report, v probe.Verdict) (names []string) {
	for _, c := range r.Checks {
		if c.Verdict == v {
			names = append(names, c.Name)
		}
	}
	return names
}

func TestChecksWithoutMetricsAreNotMeasured(t *testing.T) {
	e := healthy()
	for _, m := range e.members {
		m.after.metrics = answer[probe.Metrics]{err: errors.New("404")}
	}
	want := []string{"memory", "quota", "snapshots", "fsync", "leader changes", "watchers"}
	if got := checksWith(diagnose(e), probe.NotMeasured); !slices.Equal(got, want) {
		t.Errorf("not measured: %q, want %q", got, want)
	}
}

func TestComparisonsNeedEveryMember(t *testing.T) {
	want := []string{"lease lists", "revisions", "hashes", "memory"}
	e := healthy()
	e.members = e.members[:1]
	if got := checksWith(diagnose(e), probe.NotMeasured); !slices.Equal(got, want) {
		t.Errorf("with one member of three, not measured: %q, want %q", got, want)
	}
	e.clusterSize.value = 1
	if r := diagnose(e); r.Verdict != probe.OK || !slices.Equal(checksWith(r, probe.Skipped), want) {
		t.Errorf("a lone member is %s, skipping %q", r.Verdict, checksWith(r, probe.Skipped))
	}
}

func TestWithAMemberDownTheOthersAreCompared(t *testing.T) {
	e := healthy()
	e.members = e.members[:2]
	e.unreachable = []error{errors.New("refused")}
	if r := diagnose(e); len(checksWith(r, probe.NotMeasured)) > 0 || !slices.Equal(checksWith(r, probe.Finding), []string{"members"}) {
		t.Errorf("got %+v", r.Checks)
	}
	e.members[1].hash.value.sum++
	if found := checksWith(diagnose(e), probe.Finding); !slices.Contains(found, "hashes") {
		t.Errorf("with different hashes, the findings are %q", found)
	}
}

func TestNamesAndKeysCannotSteerTheTerminal(t *testing.T) {
	e := healthy()
	e.members[0].name, e.members[0].after.status.Leader = "a\x1b[2J", 0
	e.prefixes.Top = []Prefix{{Prefix: "/\x1b[2J\xff/"}}
	var out strings.Builder
	if err := diagnose(e).WriteText(&out); err != nil || strings.Contains(out.String(), "\x1b") {
		t.Errorf("WriteText gave %q, %v", out.String(), err)
	}
}

func TestEachMembersReleaseAndFormatAreShown(t *testing.T) {
	e := healthy()
	e.members[0].after.status.Version = "3.7.4"
	e.members[1].after.export("tenure_version{version=\"9.9.9\"} 1\ntenure_cluster_format 1\ntenure_member_format 2\ntenure_member_holds_format 1")
	e.members[2].after.metrics = answer[probe.Metrics]{err: errors.New("404")}
	var out strings.Builder
	if err := diagnose(e).WriteText(&out); err != nil {
		t.Fatal(err)
	}
	words := strings.Join(strings.Fields(out.String()), " ")
	for _, want := range []string{"m1 3.7.4 etcd 3.7.4 - leader", "m2 Tenure 9.9.9 1, can take 2, held follower", "m3 unknown - follower"} {
		if !strings.Contains(words, want) {
			t.Errorf("no row %q in\n%s", want, out.String())
		}
	}
}
