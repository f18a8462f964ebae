package doctor

import (
	"time"

	"github.com/tenure-db/tenure/internal/tools/probe"
)

const (
	// History dwarfs the live data at historyRatio times its size, once it is large
	// enough to matter. The server warns at the same figures.
	historyRatio    = 10
	historyMinBytes = 32 << 20
	// keyOverheadBytes is about what either server stores with a key and its value.
	keyOverheadBytes = 100
	// etcd's periodic compaction runs at least once in this time.
	longestCompactionPeriod = 65 * time.Minute
)

func judgeCompaction(e *evidence, c *Check) {
	m := e.members[0]
	if history, live, known := m.history(e); known && history >= historyMinBytes && history >= historyRatio*live {
		sizes := probe.Bytes(history) + " of history for " + probe.Bytes(live) + " of live data"
		if m.compactsRegularly(e.now) {
			c.note(probe.OK, "%s, and it is compacted regularly", sizes)
			return
		}
		c.note(probe.Finding, "%s keeps %s", m.name, sizes)
	}
	switch revision := m.after.status.Header.GetRevision(); {
	case e.compacted.err != nil:
		c.note(probe.NotMeasured, "%v", e.compacted.err)
	case e.compacted.value:
		c.note(probe.OK, "history has been compacted")
	case revision >= uncompactedRevisions:
		c.note(probe.Finding, "history has never been compacted: all %d revisions are kept", revision)
	default:
		c.note(probe.OK, "never compacted, but only at revision %d", revision)
	}
}

// history splits the bytes in use. Where the server does not, the live part is
// what the survey of prefixes found, if that reached every key.
func (m *member) history(e *evidence) (history, live float64, known bool) {
	inUse := float64(m.after.status.DbSizeInUse)
	if history, ok := m.after.metrics.value.Value("tenure_history_bytes"); ok {
		return history, max(inUse-history, 0), true
	}
	p := e.prefixes
	live = float64(p.Bytes + p.Keys*keyOverheadBytes)
	return inUse - live, live, p.Error == "" && p.Surveyed >= p.Keys
}

func (m *member) compactsRegularly(now time.Time) bool {
	metrics := m.after.metrics.value
	if regularly, ok := metrics.Value("tenure_compacts_regularly"); ok {
		return regularly == 1
	}
	last, _ := metrics.Value("etcd_debugging_mvcc_db_compaction_last")
	return now.Sub(time.Unix(int64(last), 0)) < longestCompactionPeriod
}
