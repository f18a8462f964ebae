package doctor

import (
	"crypto/x509"
	"slices"
	"strings"
	"time"

	"github.com/tenure-db/tenure/internal/tools/probe"
)

// The thresholds, which docs/diagnosis.md repeats.
const (
	memoryRatio          = 2
	memoryExcessBytes    = 128 << 20
	uncompactedRevisions = 10_000
	quotaShare           = 0.8
	snapshotCount        = 5
	snapshotInterval     = 10 * time.Minute
	slowFsync            = 64 * time.Millisecond
	slowFsyncShare       = 0.01
	slowFsyncCount       = 5
	leaderChangesPerHour = 4
	certificateNotice    = 30 * 24 * time.Hour
)

const replaceMember = "Save a snapshot from a member of the majority, then remove the odd member and add it back with an empty data directory."

var rules = []struct {
	name   string
	judge  func(*evidence, *Check)
	advice string
}{
	{"members", judgeMembers, "Read the log of each member named, and check its network path and certificates. Writes need a majority of the voters."},
	{"alarms", judgeAlarms, "For NOSPACE, delete keys and compact (on etcd, defragment too), then run `etcdctl alarm disarm`. For CORRUPT, replace the member."},
	{"overdue leases", judgeOverdue, "Expiry is behind or stuck, so keys and locks outlive their owners. Grant fewer leases, or revoke them when done. If `etcdctl lease revoke` does not know one, replace the member that lists it."},
	{"lease lists", judgeLeaseLists, "Run doctor again to rule out a member that is catching up. " + replaceMember},
	{"revisions", judgeRevisions, "A member that is behind has a slow disk or network, or has just restarted: run doctor again. One that has diverged must be replaced."},
	{"hashes", judgeHashes, "The members hold different data. " + replaceMember},
	{"memory", judgeMemory, "Check whether clients favour that member, and whether the others restarted lately. If neither, run `tenure soak` against the cluster to name what grows."},
	{"compaction", judgeCompaction, "History grows until the quota stops writes. Set --auto-compaction-retention, or run `etcdctl compact`."},
	{"quota", judgeQuota, "Writes stop at the quota. Delete keys (see the prefixes below) and compact, on etcd defragment too, or raise --quota-backend-bytes."},
	{"snapshots", judgeSnapshots, "Each snapshot reads the whole store, and on etcd keeps free pages from reuse. Find the backup job; take them less often, from one member."},
	{"fsync", judgeFsync, "Every write waits for fsync. Give the log a faster disk, or one of its own (--wal-dir)."},
	{"leader changes", judgeLeaderChanges, "Each change stalls writes. Unless restarts explain them, look for a slow disk, starved CPU or lost packets, or raise --election-timeout."},
	{"watchers", judgeWatchers, "These clients see changes late, and compaction will cancel their watches. Find who reads slowly, or narrow what they watch."},
	{"clients", judgeClients, clientsAdvice},
	{"certificates", judgeCertificates, "Renew them: new connections fail once one expires. Check the peer certificates too, which doctor cannot see."},
}

// canCompare notes why members cannot be compared, or not all of them.
func canCompare(e *evidence, c *Check) bool {
	switch size := e.clusterSize; {
	case size.err != nil:
		c.note(probe.NotMeasured, "no member list: %v", size.err)
	case size.value == 1 && len(e.members) == 1:
		c.note(probe.Skipped, "the cluster has one member")
	case len(e.members) >= size.value:
	case len(e.members)+len(e.unreachable) < size.value:
		c.note(probe.NotMeasured, "%d of %d members examined; give all endpoints, or --cluster", len(e.members), size.value)
	case len(e.members) == 1:
		c.note(probe.NotMeasured, "only 1 of %d members answers", size.value)
	default:
		// The members check reports those that are down.
		c.note(probe.OK, "among the %d of %d members that answer", len(e.members), size.value)
	}
	return len(e.members) > 1
}

// metric reads a series from the second look, noting its absence.
func (m *member) metric(c *Check, name string) (float64, bool) {
	value, ok := m.after.metrics.value.Value(name)
	switch {
	case m.after.metrics.err != nil:
		c.note(probe.NotMeasured, "no metrics from %s: %v", m.name, m.after.metrics.err)
	case !ok:
		c.note(probe.NotMeasured, "%s does not export %s", m.name, name)
	}
	return value, ok
}

func (m *member) uptime(c *Check, now time.Time) (time.Duration, bool) {
	start, ok := m.metric(c, "process_start_time_seconds")
	return max(now.Sub(time.Unix(int64(start), 0)), time.Second).Round(time.Second), ok
}

func (m *member) isTenure() bool {
	for name := range m.after.metrics.value {
		if strings.HasPrefix(name, "tenure_") {
			return true
		}
	}
	return false
}

func judgeMembers(e *evidence, c *Check) {
	for _, err := range e.unreachable {
		c.note(probe.Finding, "%v", err)
	}
	first := e.members[0]
	for _, m := range e.members {
		if st := m.after.status; st.Leader == 0 {
			c.note(probe.Finding, "%s has no leader %q", m.name, st.Errors)
		}
		if m.after.status.Header.GetClusterId() != first.after.status.Header.GetClusterId() {
			c.note(probe.Finding, "%s and %s belong to different clusters", first.endpoint, m.endpoint)
		}
	}
	c.note(probe.OK, "%d answering, with a leader", len(e.members))
}

func judgeAlarms(e *evidence, c *Check) {
	if e.alarms.err != nil {
		c.note(probe.NotMeasured, "%v", e.alarms.err)
	}
	for _, a := range e.alarms.value {
		if m := e.find(a.MemberID); m != nil {
			c.note(probe.Finding, "%s is raised for %s", a.Alarm, m.name)
		} else {
			c.note(probe.Finding, "%s is raised for member %x", a.Alarm, a.MemberID)
		}
	}
	c.note(probe.OK, "none raised")
}

func judgeRevisions(e *evidence, c *Check) {
	if !canCompare(e, c) {
		return
	}
	// A status is not read atomically, so index and revision are known to
	// belong together only on a member that stood still.
	still := func(m *member) bool {
		return m.before.status.RaftAppliedIndex == m.after.status.RaftAppliedIndex
	}
	for _, m := range e.members {
		has := m.after.status.Header.GetRevision()
		for _, other := range e.members {
			had := other.before.status.Header.GetRevision()
			if has >= had {
				continue
			}
			if index := m.after.status.RaftAppliedIndex; still(m) && still(other) && index == other.after.status.RaftAppliedIndex {
				c.note(probe.Finding, "%s has diverged: at log index %d it has revision %d, and %s has %d", m.name, index, has, other.name, had)
			} else {
				c.note(probe.Finding, "%s is behind: it has revision %d, and %s had %d some %v earlier", m.name, has, other.name, had, window)
			}
			break
		}
	}
	c.note(probe.OK, "no member is behind")
}

func judgeHashes(e *evidence, c *Check) {
	if e.skipHash {
		c.note(probe.Skipped, "left out on request")
		return
	}
	if !canCompare(e, c) {
		return
	}
	for i, a := range e.members {
		if a.hash.err != nil {
			c.note(probe.NotMeasured, "no hash from %s: %v", a.name, a.hash.err)
			continue
		}
		for _, b := range e.members[i+1:] {
			switch x, y := a.hash.value, b.hash.value; {
			case b.hash.err != nil:
			case !x.comparable(y):
				c.note(probe.NotMeasured, "%s and %s are compacted to different revisions, %d and %d", a.name, b.name, x.compacted, y.compacted)
			case x.sum != y.sum:
				c.note(probe.Finding, "at revision %d, %s has hash %08x and %s has %08x", x.revision, a.name, x.sum, b.name, y.sum)
			default:
				c.note(probe.OK, "equal at revision %d", x.revision)
			}
		}
	}
}

func judgeMemory(e *evidence, c *Check) {
	if !canCompare(e, c) {
		return
	}
	resident := map[*member]float64{}
	var sizes []float64
	for _, m := range e.members {
		if size, ok := m.metric(c, "process_resident_memory_bytes"); ok {
			resident[m] = size
			sizes = append(sizes, size)
		}
	}
	if len(sizes) == 0 {
		return
	}
	// The smallest is the yardstick, since a leak may afflict every follower.
	least := slices.Min(sizes)
	for _, m := range e.members {
		if size := resident[m]; size > memoryRatio*least && size > least+memoryExcessBytes {
			c.note(probe.Finding, "%s has %s resident, against %s on the smallest member", m.name, probe.Bytes(size), probe.Bytes(least))
		}
	}
	c.note(probe.OK, "%s to %s resident", probe.Bytes(least), probe.Bytes(slices.Max(sizes)))
}

func judgeQuota(e *evidence, c *Check) {
	var fullest float64
	for _, m := range e.members {
		st := m.after.status
		quota := float64(st.DbSizeQuota)
		ok := true
		if quota <= 0 { // Status has carried it since etcd 3.6
			quota, ok = m.metric(c, "etcd_server_quota_backend_bytes")
		}
		if !ok || quota <= 0 {
			continue
		}
		// etcd counts its whole file against the quota; Tenure, the bytes in use.
		used := float64(st.DbSize)
		if m.isTenure() {
			used = float64(st.DbSizeInUse)
		}
		fullest = max(fullest, used/quota)
		if used >= quotaShare*quota {
			c.note(probe.Finding, "%s is at %.0f%% of its %s quota, with %s in use", m.name, 100*used/quota, probe.Bytes(quota), probe.Bytes(float64(st.DbSizeInUse)))
		}
	}
	c.note(probe.OK, "at most %.0f%% used", 100*fullest)
}

func judgeSnapshots(e *evidence, c *Check) {
	const calls = "grpc_server_started_total"
	var total float64
	for _, m := range e.members {
		uptime, known := m.uptime(c, e.now)
		if _, ok := m.metric(c, calls); !ok || !known {
			continue
		}
		n, _ := m.after.metrics.value.Where(calls, "grpc_method", "Snapshot")
		total += n
		if n >= snapshotCount && uptime/time.Duration(n) < snapshotInterval {
			c.note(probe.Finding, "%s has served %.0f snapshots in %v, one every %v", m.name, n, uptime, (uptime / time.Duration(n)).Round(100*time.Millisecond))
		}
	}
	c.note(probe.OK, "%.0f served since start", total)
}

func judgeFsync(e *evidence, c *Check) {
	const histogram = "etcd_disk_wal_fsync_duration_seconds"
	var allSlow, all uint64
	for _, m := range e.members {
		if _, ok := m.metric(c, histogram); !ok {
			continue
		}
		if age, _ := m.after.metrics.value.Value("tenure_raft_log_sync_age_seconds"); age > window.Seconds() {
			c.note(probe.Finding, "on %s, an fsync has not ended after %.0f s", m.name, age)
		}
		slow, total, _ := m.after.metrics.value.Above(histogram, slowFsync.Seconds())
		allSlow += slow
		all += total
		if slow >= slowFsyncCount && float64(slow) > slowFsyncShare*float64(total) {
			c.note(probe.Finding, "on %s, %d of %d fsyncs since start took over %v", m.name, slow, total, slowFsync)
		}
	}
	c.note(probe.OK, "%d of %d took over %v", allSlow, all, slowFsync)
}

func judgeLeaderChanges(e *evidence, c *Check) {
	var most float64
	for _, m := range e.members {
		uptime, known := m.uptime(c, e.now)
		seen, ok := m.metric(c, "etcd_server_leader_changes_seen_total")
		if !ok || !known {
			continue
		}
		changes := max(seen-1, 0) // finding the first leader counts as one
		most = max(most, changes)
		if changes >= leaderChangesPerHour*max(uptime.Hours(), 1) {
			c.note(probe.Finding, "%s has seen the leader change %.0f times in %v", m.name, changes, uptime)
		}
	}
	c.note(probe.OK, "%.0f since start", most)
}

func judgeWatchers(e *evidence, c *Check) {
	const gauge = "etcd_debugging_mvcc_slow_watcher_total"
	for _, m := range e.members {
		now, _ := m.metric(c, gauge)
		if earlier, _ := m.before.metrics.value.Value(gauge); now > 0 && earlier > 0 {
			c.note(probe.Finding, "%s has %.0f watchers that are behind, and had %.0f some %v earlier", m.name, now, earlier, window)
		}
	}
	c.note(probe.OK, "none stays behind")
}

func judgeCertificates(e *evidence, c *Check) {
	var soonest time.Time
	inspect := func(owner string, chain []*x509.Certificate) {
		for _, cert := range chain {
			if soonest.IsZero() || cert.NotAfter.Before(soonest) {
				soonest = cert.NotAfter
			}
			if left := cert.NotAfter.Sub(e.now); left < certificateNotice {
				c.note(probe.Finding, "the certificate %q of %s has %.0f days left: it ends at %s",
					cert.Subject.String(), owner, max(left.Hours()/24, 0), cert.NotAfter.UTC().Format(time.RFC3339))
			}
		}
	}
	for _, m := range e.members {
		inspect(m.name, m.certs)
	}
	inspect("this client", e.clientCerts)
	if soonest.IsZero() {
		c.note(probe.Skipped, "the connections do not use TLS")
	} else {
		c.note(probe.OK, "client-port certificates last until %s", soonest.UTC().Format(time.DateOnly))
	}
}
