package node

import (
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/storage/pebblestore"
	"github.com/tenure-db/tenure/internal/wire"
)

func TestAutoCompactionKeepsWhatItWasToldTo(t *testing.T) {
	for name, c := range map[string]struct {
		edit func(*Config)
		kept int64
	}{
		"periodic": {func(cfg *Config) { cfg.CompactPeriod = 200 * time.Millisecond }, 0},
		"revision": {func(cfg *Config) { cfg.CompactRevisions = 3 }, 3},
	} {
		t.Run(name, func(t *testing.T) {
			m := newCluster(t, 1, c.edit).members[0]
			var revision int64
			for range 10 {
				revision = m.mustDo(put("k", "v")).Revision
			}
			eventually(t, "the compaction", func() bool { return m.node().View().KV.Compacted() == revision-c.kept })
		})
	}
}

// diverge gives a stopped member a write that the others never had.
func (m *testMember) diverge() {
	t := m.cluster.t
	must := func(err error) {
		if err != nil {
			t.Fatal(err)
		}
	}
	s, err := pebblestore.Open(m.cfg.Dir.StatePath(), pebblestore.Options{FS: m.disk})
	must(err)
	machine, err := state.Open(s, state.Options{})
	must(err)
	must(machine.Apply(machine.View().Index, machine.View().Term, &wire.Entry{Commands: []wire.Command{put("stray", "v")}}, 0))
	_, err = machine.Commit()
	must(err)
	must(s.Flush())
	must(s.Close())
}

func TestMemberWhoseKeysDifferIsFoundOut(t *testing.T) {
	c := newCluster(t, 3, func(cfg *Config) { cfg.CorruptCheckInterval = 100 * time.Millisecond })
	healthy, odd := c.members[0], c.members[1]
	healthy.mustDo(put("k", "1"))
	id := odd.node().id.MemberID
	if _, err := odd.contents(); err != nil || odd.stop() != nil {
		t.Fatal(err)
	}
	odd.diverge()
	healthy.mustDo(put("k", "2"))
	if alarms := healthy.node().View().Cluster.Alarms; len(alarms) > 0 {
		t.Fatalf("alarms among healthy members: %v", alarms)
	}

	odd.cfg.InitialCorruptCheck = true
	if err := odd.start(); err == nil || !strings.Contains(err.Error(), "keys differ") {
		t.Fatalf("with the initial check, the start gave %v", err)
	}

	odd.cfg.InitialCorruptCheck = false
	odd.mustStart()
	eventually(t, "CORRUPT for the odd member", func() bool {
		return slices.Contains(healthy.node().View().Cluster.Alarms, member.Alarm{Member: id, Type: pb.AlarmType_CORRUPT})
	})
}
