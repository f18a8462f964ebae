package node

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/tenure-db/tenure/internal/state/member"
)

const (
	logDir   = "/data/member/tenure/log"
	stateDir = "/data/member/tenure/state"
)

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// kill ends the member, and leaves on its disk all that it wrote.
func (m *testMember) kill() {
	m.failWritesAfter(0)
	_ = m.stop()
	m.fault.Store(nil)
}

// files returns the paths in a directory that have a suffix, in order.
func (m *testMember) files(dir, suffix string) (paths []string) {
	names, err := m.disk.List(dir)
	must(m.cluster.t, err)
	for _, name := range slices.Sorted(slices.Values(names)) {
		if strings.HasSuffix(name, suffix) {
			paths = append(paths, dir+"/"+name)
		}
	}
	return paths
}

func (m *testMember) read(path string) []byte {
	file, err := m.disk.Open(path)
	must(m.cluster.t, err)
	data, err := io.ReadAll(file)
	must(m.cluster.t, err, file.Close())
	return data
}

func (m *testMember) rewrite(path string, data []byte) {
	file, err := m.disk.Create(path, vfs.WriteCategoryUnspecified)
	must(m.cluster.t, err)
	_, err = file.Write(data)
	must(m.cluster.t, err, file.Close())
}

// flipBit damages each of the files that has the marker in it.
func (m *testMember) flipBit(paths []string, marker string) {
	found := false
	for _, path := range paths {
		data := m.read(path)
		if at := bytes.Index(data, []byte(marker)); at >= 0 {
			data[at] ^= 1
			m.rewrite(path, data)
			found = true
		}
	}
	if !found {
		m.cluster.t.Fatalf("none of %v holds %q", paths, marker)
	}
}

// copyAside returns a function that puts a directory back as it is now.
func (m *testMember) copyAside(dir string) (putBack func()) {
	_, err := vfs.Clone(m.disk, m.disk, dir, "/copy")
	must(m.cluster.t, err)
	return func() {
		must(m.cluster.t, m.disk.RemoveAll(dir))
		_, err := vfs.Clone(m.disk, m.disk, "/copy", dir)
		must(m.cluster.t, err)
	}
}

func (m *testMember) mustRefuseToStart(wants ...string) {
	m.cluster.t.Helper()
	err := m.start()
	for _, want := range wants {
		if err == nil || !strings.Contains(err.Error(), want) {
			m.cluster.t.Fatalf("the start gave %v, want %q", err, want)
		}
	}
}

func TestLoneMemberNamesItsDamagedLogAndCanBeForcedToKeepTheRest(t *testing.T) {
	const keys = 20
	for name, c := range map[string]struct {
		damage func(m *testMember, files []string) (named string)
		least  int
	}{
		"newest file removed": {func(m *testMember, files []string) string {
			must(t, m.disk.Remove(files[2]))
			return files[2]
		}, 16},
		"newest file truncated": {func(m *testMember, files []string) string {
			m.rewrite(files[2], m.read(files[2])[:1<<20+4096])
			return files[2]
		}, 18},
		"newest file half zeroed": {func(m *testMember, files []string) string {
			data := m.read(files[2])
			clear(data[len(data)/2:])
			m.rewrite(files[2], data)
			return files[2]
		}, 17},
		"bit flipped in the last record": {func(m *testMember, files []string) string {
			m.flipBit(files, "key-19")
			return files[2]
		}, 19},
		"middle file removed": {func(m *testMember, files []string) string {
			must(t, m.disk.Remove(files[1]))
			return files[1]
		}, 8},
		"oldest file removed": {func(m *testMember, files []string) string {
			must(t, m.disk.Remove(files[0]))
			return "the file before " + files[1]
		}, 0},
		"everything removed": {func(m *testMember, files []string) string {
			for _, path := range append(files, logDir+"/SYNCED") {
				must(t, m.disk.Remove(path))
			}
			return "raft log is missing"
		}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			m := newCluster(t, 1, func(cfg *Config) {
				cfg.CacheBytes = 512 << 20
				// By these no sync is slow, so the log has three files of the usual size.
				cfg.Heartbeat, cfg.ElectionTimeout = 10*time.Second, time.Minute
			}).members[0]
			for i := range keys {
				m.mustDo(put(fmt.Sprint("key-", i), strings.Repeat("v", 512<<10)))
			}
			m.kill()
			named := c.damage(m, m.files(logDir, ".raft"))
			for range 2 {
				m.mustRefuseToStart(named, "tenure snapshot restore", "--force-new-cluster")
			}

			m.cfg.ForceNewCluster = true
			m.mustStart()
			m.mustDo(put("after", "v"))
			m.kill()
			m.cfg.ForceNewCluster = false
			m.mustStart()
			contents, err := m.contents()
			if err != nil || contents["after"] != "v" || len(contents)-1 < c.least {
				t.Fatalf("%d keys are left, want %d and the new one: %v", len(contents), c.least, err)
			}
			for i := range len(contents) - 1 {
				if contents[fmt.Sprint("key-", i)] == "" {
					t.Errorf("key %d is lost, and a later one kept", i)
				}
			}
		})
	}
}

func TestMemberWithADamagedLogIsReplacedAsItSays(t *testing.T) {
	c := newCluster(t, 3, func(cfg *Config) { cfg.HoldFormat = true })
	healthy, damaged := c.members[0], c.members[1]
	damaged.mustDo(put("k", "v"))
	id := damaged.node().id.MemberID
	damaged.kill()
	file := damaged.files(logDir, ".log")[0]
	damaged.rewrite(file, damaged.read(file)[:100])
	damaged.mustRefuseToStart(file, fmt.Sprintf("etcdctl member remove %x", id))

	healthy.mustDo(member.Remove(id))
	healthy.mustDo(member.Add(member.Member{ID: 7, PeerURLs: damaged.cfg.PeerURLs}, 1))
	damaged.disk = vfs.NewCrashableMem()
	damaged.cfg.Join = true
	damaged.mustStart()
	damaged.awaitReady()
	if contents, err := damaged.contents(); contents["k"] != "v" {
		t.Errorf("the new member has %v, %v", contents, err)
	}
}

func TestFileRemovedUnderARunningMemberStopsItAndLosesNothing(t *testing.T) {
	m := newCluster(t, 1, nil).members[0]
	m.mustDo(put("k", "v"))
	file := m.files(logDir, ".raft")[0]
	must(t, m.disk.Remove(file))
	eventually(t, "the member to stop", func() bool { return m.node().Err() != nil })
	if cause := m.node().Err().Error(); !strings.Contains(cause, file) || !strings.Contains(cause, "--force-new-cluster") {
		t.Errorf("the cause is %s", cause)
	}
	m.kill()
	m.cfg.ForceNewCluster = true
	m.mustStart()
	if contents, err := m.contents(); contents["k"] != "v" {
		t.Errorf("the member has %v, %v", contents, err)
	}
}

func TestLogAndStateOfDifferentAgesAreRefused(t *testing.T) {
	for dir, want := range map[string]string{logDir: "older than the state", stateDir: "state is damaged"} {
		t.Run(want, func(t *testing.T) {
			m := newCluster(t, 1, nil).members[0]
			must(t, m.stop())
			putBack := m.copyAside(dir)
			m.cfg.SnapshotCount = 1
			m.cfg.CatchUpEntries = 0
			m.mustStart()
			revision := m.mustDo(put("k", "v")).Revision
			eventually(t, "the log's truncation", func() bool {
				base, _ := m.node().log.Span()
				return int64(base) > revision+2
			})
			m.mustDo(put("k", "saves the log's new start"))
			must(t, m.stop())
			putBack()
			m.mustRefuseToStart(dir, want, "tenure snapshot restore")
		})
	}
}

func TestStateThatHasLostAFileIsRefusedAndLeftAlone(t *testing.T) {
	for _, lost := range []string{"marker.manifest", "MANIFEST", ".sst"} {
		t.Run(lost, func(t *testing.T) {
			m := newCluster(t, 1, nil).members[0]
			m.mustDo(put("k", "v"))
			must(t, m.stop())
			for _, path := range m.files(stateDir, "") {
				if strings.Contains(path, lost) {
					must(t, m.disk.Remove(path))
				}
			}
			tables := m.files(stateDir, ".sst")
			m.mustRefuseToStart("state is damaged", "tenure snapshot restore")
			if left := m.files(stateDir, ".sst"); !slices.Equal(left, tables) {
				t.Errorf("of %v, only %v are left", tables, left)
			}
		})
	}
}

func TestLogCleanerFindsNothingThatMatters(t *testing.T) {
	c := newCluster(t, 3, nil)
	m := c.members[0]
	eventually(t, "format 2", func() bool { return len(m.files(logDir, ".raft")) > 0 })
	m.mustDo(put("k", "v"))
	m.kill()
	for _, path := range append(m.files(logDir, ".log"), m.files(stateDir, ".log")...) {
		must(t, m.disk.Remove(path))
	}
	m.mustStart()
	if contents, err := m.contents(); contents["k"] != "v" {
		t.Errorf("the member has %v, %v", contents, err)
	}
}

func TestFlippedBitInTheStateIsReportedAndNeverServed(t *testing.T) {
	const marker = "Qx7#vL2@mZ9"
	m := newCluster(t, 1, nil).members[0]
	m.mustDo(put("k", marker))
	must(t, m.stop())
	m.flipBit(m.files(stateDir, ".sst"), marker)
	err := m.start()
	if err == nil {
		if contents, err := m.contents(); err == nil {
			t.Fatalf("the member serves %v", contents)
		}
		eventually(t, "the member to report the damage", func() bool { return m.node().Err() != nil })
		err = m.node().Err()
	}
	if !strings.Contains(err.Error(), ".sst is damaged") || !strings.Contains(err.Error(), "tenure snapshot restore") {
		t.Errorf("the cause is %v", err)
	}
}
