package node

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/storage/datadir"
	"github.com/tenure-db/tenure/internal/wire"
)

// testCluster is real nodes and real Pebble over loopback, on disks in memory
// that can fail, stall, fill up and lose power.
type testCluster struct {
	t         *testing.T
	members   []*testMember
	addresses sync.Map // From peer URL to where the member listens now.
}

type testMember struct {
	cluster   *testCluster
	cfg       Config
	disk      *vfs.MemFS
	fault     atomic.Pointer[func(errorfs.Op) error]
	free      atomic.Uint64
	diskBytes atomic.Uint64
	current   atomic.Pointer[Node]
}

func newCluster(t *testing.T, size int, edit func(*Config)) *testCluster {
	t.Parallel()
	c, initial := &testCluster{t: t}, map[string][]string{}
	for i := range size {
		name := fmt.Sprint("m", i)
		initial[name] = []string{"http://" + name + ":2380"}
		m := &testMember{cluster: c, disk: vfs.NewCrashableMem(), cfg: Config{
			Name: name, PeerURLs: initial[name], InitialCluster: initial, DialPeer: c.dial,
			Heartbeat: 50 * time.Millisecond, ElectionTimeout: 500 * time.Millisecond,
			SnapshotCount: 10_000, CatchUpEntries: 5000, CacheBytes: 8 << 20, MaxRequestBytes: 1 << 20,
			Logger: slog.New(slog.DiscardHandler),
		}}
		m.free.Store(1 << 40)
		if edit != nil {
			edit(&m.cfg)
		}
		c.members = append(c.members, m)
		t.Cleanup(func() { _ = m.stop() })
	}
	for _, m := range c.members {
		m.mustStart()
	}
	for _, m := range c.members {
		m.awaitReady()
	}
	return c
}

func (c *testCluster) dial(ctx context.Context, url string) (net.Conn, error) {
	address, ok := c.addresses.Load(url)
	if !ok {
		return nil, syscall.ECONNREFUSED
	}
	return new(net.Dialer).DialContext(ctx, "tcp", address.(string))
}

func (c *testCluster) leader() (leader *testMember) {
	eventually(c.t, "a leader", func() bool {
		for _, m := range c.members {
			if n := m.node(); n != nil && n.leads() {
				leader = m
			}
		}
		return leader != nil
	})
	return leader
}

func (m *testMember) node() *Node { return m.current.Load() }

func (m *testMember) inject(fault func(errorfs.Op) error) { m.fault.Store(&fault) }

func (m *testMember) start() (err error) {
	faulty := errorfs.Wrap(m.disk, errorfs.InjectorFunc(func(op errorfs.Op) error {
		if fault := m.fault.Load(); fault != nil {
			return (*fault)(op)
		}
		return nil
	}))
	if m.cfg.Dir, err = datadir.Open(datadir.Options{FS: sizedFS{faulty, m, m.disk}, Path: "/data"}); err != nil {
		return err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	m.cfg.PeerListeners = []net.Listener{listener}
	n, err := Start(m.cluster.t.Context(), m.cfg)
	if err != nil {
		_, _ = listener.Close(), m.cfg.Dir.Close()
		return err
	}
	m.cluster.addresses.Store(m.cfg.PeerURLs[0], listener.Addr().String())
	m.current.Store(n)
	return nil
}

func (m *testMember) mustStart() {
	m.cluster.t.Helper()
	if err := m.start(); err != nil {
		m.cluster.t.Fatalf("start %s: %v", m.cfg.Name, err)
	}
}

func (m *testMember) awaitReady() {
	m.cluster.t.Helper()
	select {
	case <-m.node().Ready():
	case <-m.node().Done():
		m.cluster.t.Fatalf("%s stopped: %v", m.cfg.Name, m.node().Err())
	case <-time.After(time.Minute):
		m.cluster.t.Fatalf("%s did not become ready", m.cfg.Name)
	}
}

func (m *testMember) stop() error {
	n := m.current.Swap(nil)
	if n == nil {
		return nil
	}
	m.cluster.addresses.Delete(m.cfg.PeerURLs[0])
	defer func() { _ = m.cfg.Dir.Close() }()
	return n.Stop()
}

// failWritesAfter lets some more writes reach the disk, and fails all after.
func (m *testMember) failWritesAfter(writes int64) {
	var done atomic.Int64
	m.inject(func(op errorfs.Op) error {
		if op.Kind.ReadOrWrite() == errorfs.OpIsWrite && done.Add(1) > writes {
			return syscall.EIO
		}
		return nil
	})
}

// losePower ends the member, and leaves on its disk only what crash keeps.
func (m *testMember) losePower(crash vfs.CrashCloneCfg) {
	m.failWritesAfter(0)
	_ = m.stop()
	m.disk = m.disk.CrashClone(crash)
	m.fault.Store(nil)
}

func isLogSync(op errorfs.Op) bool {
	return op.Kind == errorfs.OpFileSyncData && strings.Contains(op.Path, "/log/")
}

func request(kind wire.Kind, message proto.Message) wire.Command {
	body, _ := proto.Marshal(message)
	return wire.Command{Kind: kind, Body: body}
}

func put(key, value string) wire.Command {
	return request(wire.Put, &pb.PutRequest{Key: []byte(key), Value: []byte(value)})
}

func (m *testMember) mustDo(c wire.Command) state.Result {
	m.cluster.t.Helper()
	result, err := m.node().Do(m.cluster.t.Context(), c)
	if err != nil {
		m.cluster.t.Fatalf("command of kind %d: %v", c.Kind, err)
	}
	return result
}

func (m *testMember) contents() (map[string]string, error) {
	view, err := m.node().Read(m.cluster.t.Context())
	if err != nil {
		return nil, err
	}
	all, err := view.KV.Range(&pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}})
	contents := map[string]string{}
	for _, kv := range all.GetKvs() {
		contents[string(kv.Key)] = string(kv.Value)
	}
	return contents, err
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}
