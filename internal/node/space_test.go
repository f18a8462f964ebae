package node

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/wire"
)

// The test disks have a reserve of 512 MiB, and are full below 128 MiB.
const (
	ampleBytes = 1 << 39
	shortBytes = 300 << 20
	fullBytes  = 10 << 20
)

// sizedFS gives a member's disk its size. Unless diskBytes is set, the disk is huge
// and the test says how much is free. If it is set, the member's files fill it.
type sizedFS struct {
	vfs.FS
	member *testMember
	files  *vfs.MemFS
}

func (fs sizedFS) GetDiskUsage(string) (vfs.DiskUsage, error) {
	total := fs.member.diskBytes.Load()
	if total == 0 {
		return vfs.DiskUsage{AvailBytes: fs.member.free.Load(), TotalBytes: 1 << 40}, nil
	}
	var used uint64
	for _, dir := range []string{logDir, stateDir} {
		names, _ := fs.files.List(dir)
		for _, name := range names {
			if info, err := fs.files.Stat(dir + "/" + name); err == nil {
				used += uint64(info.Size())
			}
		}
	}
	return vfs.DiskUsage{AvailBytes: total - min(used, total), TotalBytes: total}, nil
}

func (m *testMember) try(c wire.Command) error {
	_, err := m.node().Do(m.cluster.t.Context(), c)
	return err
}

func (m *testMember) alarms() []member.Alarm { return m.node().View().Cluster.Alarms }

func (m *testMember) awaitWrites() {
	m.cluster.t.Helper()
	eventually(m.cluster.t, "writes to resume", func() bool { return m.try(put("k", "v")) == nil })
}

func (c *testCluster) followers() []*testMember {
	leader := c.leader()
	return slices.DeleteFunc(slices.Clone(c.members), func(m *testMember) bool { return m == leader })
}

func noise(size int) string {
	b := make([]byte, size)
	_, _ = rand.Read(b)
	return string(b)
}

func TestLeaderThatIsShortOfSpaceHandsOverAndStillServes(t *testing.T) {
	c := newCluster(t, 3, nil)
	short := c.leader()
	short.free.Store(shortBytes)
	eventually(t, "the member to advise against itself", func() bool {
		if err := short.try(put("k", "v")); errors.Is(err, rpctypes.ErrGRPCNoSpace) {
			t.Fatal("one member's disk stopped a write")
		}
		return short.node().CheckDisk() != nil
	})
	if err := short.node().DiskShortage(); short.node().leads() || !strings.Contains(err.Error(), "has 300 MiB free, and needs 544 MiB") {
		t.Errorf("the member has %+v, and says %v", short.node().Status(), err)
	}
	short.mustDo(put("k", "v"))
	if alarms := short.alarms(); len(alarms) > 0 {
		t.Errorf("alarms: %v", alarms)
	}
}

func TestMemberWithAFullDiskIsLeftOutAndCatchesUpByItself(t *testing.T) {
	c := newCluster(t, 3, nil)
	full := c.followers()[0]
	full.free.Store(0)
	full.failWith(syscall.ENOSPC)
	for i := range 20 {
		c.leader().mustDo(put(fmt.Sprint(i), "v"))
	}
	eventually(t, "the member to refuse reads", func() bool { return full.node().status.Load().LeftOut })
	if _, err := full.contents(); !errors.Is(err, errLeftOut) || !errors.Is(full.try(put("k", "v")), errLeftOut) {
		t.Errorf("the member does not send its clients away: %v", err)
	}

	full.fault.Store(nil)
	full.free.Store(ampleBytes)
	eventually(t, "the member to catch up", func() bool {
		contents, _ := full.contents()
		return len(contents) == 20
	})
}

func TestSnapshotThatDoesNotFitIsRefusedOnce(t *testing.T) {
	c := newCluster(t, 3, func(cfg *Config) {
		cfg.SnapshotCount = 1
		cfg.CatchUpEntries = 0
	})
	lagging := c.followers()[0]
	_, behind := lagging.node().log.Span()
	must(t, lagging.stop())
	for i := range 16 {
		c.leader().mustDo(put(fmt.Sprint(i), noise(512<<10)))
	}
	eventually(t, "the others to truncate their logs", func() bool {
		return !slices.ContainsFunc(c.members, func(m *testMember) bool {
			if m == lagging {
				return false
			}
			base, _ := m.node().log.Span()
			return base < behind+16
		})
	})
	var offers atomic.Int64
	lagging.inject(func(op errorfs.Op) error {
		if op.Kind == errorfs.OpCreate && strings.Contains(op.Path, "staging") {
			offers.Add(1)
		}
		return nil
	})
	lagging.diskBytes.Store(8 << 20)
	lagging.mustStart()
	eventually(t, "the refusal", func() bool {
		return strings.Contains(fmt.Sprint(lagging.node().CheckDisk()), "the leader's snapshot")
	})
	refused := offers.Load()
	time.Sleep(3 * lagging.cfg.ElectionTimeout)
	c.leader().mustDo(put("k", "v"))
	if more := offers.Load() - refused; more > 1 {
		t.Errorf("the leader offered %d more snapshots", more)
	}

	lagging.diskBytes.Store(64 << 20)
	lagging.awaitReady()
}

func TestWithoutRoomOnAQuorumOnlyGrowthIsRefused(t *testing.T) {
	for _, size := range []int{1, 3} {
		t.Run(fmt.Sprint(size, " members"), func(t *testing.T) {
			c := newCluster(t, size, nil)
			m := c.members[size-1]
			m.mustDo(put("doomed", "v"))
			m.mustDo(request(wire.LeaseGrant, &pb.LeaseGrantRequest{ID: 1, TTL: 1000}))
			m.mustDo(request(wire.LeaseGrant, &pb.LeaseGrantRequest{ID: 2, TTL: 2}))
			quorum := c.members[:size/2+1]
			for _, m := range quorum {
				m.free.Store(fullBytes)
			}
			eventually(t, "NOSPACE", func() bool { return len(m.alarms()) > 0 && m.node().leads() })

			before, _ := m.node().log.Bytes()
			err := m.try(put("k", noise(512<<10)))
			if after, _ := m.node().log.Bytes(); !errors.Is(err, rpctypes.ErrGRPCNoSpace) || after-before > 512<<10 {
				t.Errorf("a put got %v, and %d bytes of the log", err, after-before)
			}
			remove := &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: &pb.DeleteRangeRequest{Key: []byte("doomed")}}}
			deleted := m.mustDo(request(wire.Txn, &pb.TxnRequest{Success: []*pb.RequestOp{remove}}))
			m.mustDo(request(wire.Compact, &pb.CompactionRequest{Revision: deleted.Revision}))
			if renewed := m.mustDo(wire.Renewal([]int64{1})); renewed.TTLs[0] != 1000 {
				t.Errorf("a renewal gave TTL %d", renewed.TTLs[0])
			}
			eventually(t, "the short lease to expire", func() bool { return m.node().View().Leases.Len() == 1 })
			must(t, quorum[0].node().CheckDisk())

			for _, m := range c.members {
				must(t, m.stop())
			}
			quorum[0].free.Store(ampleBytes)
			for _, m := range c.members {
				m.mustStart()
			}
			m.awaitWrites()
		})
	}
}

func TestLoneMemberWaitsOutADiskThatRefusesEveryWrite(t *testing.T) {
	m := newCluster(t, 1, nil).members[0]
	m.failWith(syscall.ENOSPC)
	waiting := make(chan error, 1)
	go func() { waiting <- m.try(put("waiting", "v")) }()
	eventually(t, "the member to notice", func() bool { return m.node().status.Load().QuorumRoom == replica.NoQuorumHasRoom })
	if _, err := m.contents(); err != nil || !errors.Is(m.try(put("k", "v")), rpctypes.ErrGRPCNoSpace) {
		t.Errorf("the member does not serve reads and refuse writes: %v", err)
	}
	m.fault.Store(nil)
	m.awaitWrites()
	<-waiting

	m.failWith(syscall.ENOSPC)
	must(t, m.stop())
}

// failWith fails every write to a file.
func (m *testMember) failWith(cause error) {
	m.inject(func(op errorfs.Op) error {
		if op.Kind == errorfs.OpFileWrite || op.Kind == errorfs.OpFileWriteAt {
			return cause
		}
		return nil
	})
}

func TestDeletingAQuarterOfAFullDiskBringsWritesBack(t *testing.T) {
	m := newCluster(t, 1, nil).members[0]
	must(t, m.stop())
	m.diskBytes.Store(48 << 20)
	m.mustStart()
	// The log's share of the disk comes back by itself, and is filled too.
	keys := 0
	for range 2 {
		for m.try(put(fmt.Sprint(keys%4, "/", keys), noise(128<<10))) == nil {
			keys++
		}
		must(t, m.node().store.Flush())
		time.Sleep(2 * maxMeasureInterval)
	}
	filled := m.node().store.DiskBytes()
	if filled < 24<<20 {
		t.Errorf("writes ended with only %d bytes in the state", filled)
	}
	deleted := m.mustDo(request(wire.DeleteRange, &pb.DeleteRangeRequest{Key: []byte("0/"), RangeEnd: []byte("1/")}))
	m.mustDo(request(wire.Compact, &pb.CompactionRequest{Revision: deleted.Revision}))
	eventually(t, "the space to return", func() bool { return m.node().store.DiskBytes() < filled*4/5 })
	m.awaitWrites()
}

func TestOnlyTheAlarmsOfARemovedMemberClearThemselves(t *testing.T) {
	c := newCluster(t, 3, nil)
	leader := c.leader()
	stays := member.Alarm{Member: leader.node().id.MemberID, Type: pb.AlarmType_NOSPACE}
	gone := c.followers()[0].node().id.MemberID
	for _, a := range []member.Alarm{stays, {Member: gone, Type: pb.AlarmType_NOSPACE}, {Member: gone, Type: pb.AlarmType_CORRUPT}} {
		leader.mustDo(request(wire.Alarm, &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, Alarm: a.Type, MemberID: a.Member}))
	}
	leader.mustDo(member.Remove(gone))
	eventually(t, "its alarms to go", func() bool { return len(leader.alarms()) < 2 })
	time.Sleep(2 * maxMeasureInterval)
	if left := leader.alarms(); !slices.Equal(left, []member.Alarm{stays}) {
		t.Errorf("the alarms are %v", left)
	}
}

func TestHungReadOfTheLogDoesNotHoldUpTheLeader(t *testing.T) {
	c := newCluster(t, 3, nil)
	lagging := c.followers()[0]
	must(t, lagging.stop())
	for i := range 4 {
		c.leader().mustDo(put(fmt.Sprint(i), noise(512<<10)))
	}
	released := make(chan struct{})
	release := sync.OnceFunc(func() { close(released) })
	t.Cleanup(release)
	var hung atomic.Bool
	leader := c.leader()
	leader.inject(func(op errorfs.Op) error {
		if op.Kind == errorfs.OpFileReadAt && strings.HasPrefix(op.Path, logDir) {
			hung.Store(true)
			<-released
		}
		return nil
	})
	lagging.mustStart()
	eventually(t, "the leader to read its log", hung.Load)
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	_, err := leader.node().Do(ctx, put("k", "v"))
	must(t, err)
	release()
	lagging.awaitReady()
}
