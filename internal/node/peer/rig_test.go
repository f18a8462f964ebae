package peer

import (
	"context"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"
	"go.etcd.io/raft/v3/raftpb"
	"go.uber.org/goleak"

	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/wire"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const clusterID = 7

var discard = slog.New(slog.DiscardHandler)

func dial(ctx context.Context, url string) (net.Conn, error) {
	if path, isUnix := strings.CutPrefix(url, "unix://"); isUnix {
		return new(net.Dialer).DialContext(ctx, "unix", path)
	}
	return new(net.Dialer).DialContext(ctx, "tcp", strings.TrimPrefix(url, "http://"))
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func listen(t testing.TB) net.Listener {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func urlOf(l net.Listener) string {
	if l.Addr().Network() == "unix" {
		return "unix://" + l.Addr().String()
	}
	return "http://" + l.Addr().String()
}

// blackHole returns a URL that takes connections and never answers.
func blackHole(t testing.TB) string { return urlOf(listen(t)) }

// end is a transport on a real socket, and what it has been told.
type end struct {
	*Transport
	member    member.Member
	url       string // Where it really listens.
	received  chan wire.Message
	events    chan LinkEvent
	refusals  chan error
	snapshots chan int // The size of each that was taken whole.
}

// serial gives numbers that differ.
var serial atomic.Uint64

// newEnd returns a member that takes nothing for silence or for a death unless
// the test asks for that, however slow the machine.
func newEnd(t testing.TB, id uint64, edits ...func(*Config)) *end {
	return newEndOn(t, listen(t), id, edits...)
}

func newEndOn(t testing.TB, listener net.Listener, id uint64, edits ...func(*Config)) *end {
	e := &end{
		url: urlOf(listener), member: member.Member{ID: id, DiskID: id, PeerURLs: []string{urlOf(listener)}},
		received: make(chan wire.Message, 1000), events: make(chan LinkEvent, 100),
		refusals: make(chan error, 1), snapshots: make(chan int, 1),
	}
	cfg := Config{
		Self: wire.Hello{ClusterID: clusterID, From: id, DiskID: id, BootID: serial.Add(1), Format: wire.Format1},
		Port: Listen([]net.Listener{listener}, http.NotFoundHandler(), discard),
		Dial: dial, Silence: time.Hour, Blip: time.Hour, SnapshotStall: time.Hour, Logger: discard,
		Receive: func(_ uint64, messages []wire.Message) {
			for _, m := range messages {
				offer(e.received, m)
			}
		},
		Link:     func(_ uint64, event LinkEvent) { offer(e.events, event) },
		Refused:  func(err error) { offer(e.refusals, err) },
		Report:   func(revision int64) wire.Report { return wire.Report{Applied: id, HashRevision: revision} },
		Snapshot: e.takeChunks,
	}
	for _, edit := range edits {
		edit(&cfg)
	}
	e.Transport = New(cfg)
	e.Serve()
	t.Cleanup(e.Stop)
	return e
}

func (e *end) takeChunks(_ uint64, _ *raftpb.Message, next func() ([]byte, error)) error {
	for size := 0; ; {
		chunk, err := next()
		if err == io.EOF { //nolint:errorlint // A wrapped one would be a broken connection.
			offer(e.snapshots, size)
			return nil
		}
		if err != nil {
			return err
		}
		size += len(chunk)
	}
}

// at sets the URLs by which the cluster knows the member.
func (e *end) at(urls ...string) *end {
	e.member.PeerURLs = urls
	return e
}

func clusterOf(ends ...*end) *member.Cluster {
	c := &member.Cluster{ID: clusterID, Format: wire.Format1}
	for _, e := range ends {
		c.Members = append(c.Members, e.member)
	}
	return c
}

// join makes a cluster of two, and waits until both of its links are up.
func join(t testing.TB, a, b *end) {
	t.Helper()
	a.SetCluster(clusterOf(a, b))
	b.SetCluster(clusterOf(a, b))
	a.expect(t, Up)
	b.expect(t, Up)
}

// expect fails unless these are the next events.
func (e *end) expect(t testing.TB, events ...LinkEvent) {
	t.Helper()
	for _, want := range events {
		if got := await(t, e.events); got != want {
			t.Fatalf("member %d got event %d, want %d", e.member.ID, got, want)
		}
	}
}

func (e *end) message(kind raftpb.MessageType, index uint64, size int) wire.Message {
	m := &raftpb.Message{Type: &kind, From: &e.member.ID, Term: new(uint64(1)), Index: &index}
	if size > 0 {
		m.Entries = []*raftpb.Entry{{Data: make([]byte, size)}}
	}
	return wire.Message{Raft: m}
}

func (e *end) send(t testing.TB, to *end, m wire.Message) {
	t.Helper()
	if !e.Send(to.member.ID, m) {
		t.Fatalf("member %d could not send", e.member.ID)
	}
}

// sendSnapshot sends a snapshot of the given chunks, and then ends with err.
func (e *end) sendSnapshot(to *end, err error, chunks ...[]byte) error {
	m := &raftpb.Message{Type: raftpb.MsgSnap.Enum(), From: &e.member.ID, To: &to.member.ID}
	return e.SendSnapshot(m, func(send func([]byte) error) error {
		for _, chunk := range chunks {
			if err := send(chunk); err != nil {
				return err
			}
		}
		return err
	})
}

// checkEveryStream sends on both lanes, sends a snapshot and fetches a report.
func checkEveryStream(t *testing.T, from, to *end) {
	t.Helper()
	index := serial.Add(1) // An append is not sent twice.
	for _, m := range []wire.Message{from.message(raftpb.MsgHeartbeat, 0, 0), from.message(raftpb.MsgApp, index, 1<<20)} {
		from.send(t, to, m)
		if got := await(t, to.received); got.Raft.GetType() != m.Raft.GetType() || got.Size() != m.Size() {
			t.Errorf("sent a %v, and a %v of %d bytes came", m.Raft.GetType(), got.Raft.GetType(), got.Size())
		}
	}
	must(t, from.sendSnapshot(to, nil, make([]byte, 1<<19), make([]byte, 1<<19)))
	if size := await(t, to.snapshots); size != 1<<20 {
		t.Errorf("a snapshot of %d bytes came", size)
	}
	report, err := from.Ask(t.Context(), to.member.ID, 5, time.Minute)
	if err != nil || report.Applied != to.member.ID || report.HashRevision != 5 {
		t.Errorf("got the report %+v, %v", report, err)
	}
}

func offer[T any](c chan T, v T) {
	select {
	case c <- v:
	default:
	}
}

func await[T any](t testing.TB, c <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-c:
	case <-time.After(time.Minute):
		t.Fatal("nothing came")
	}
	return v
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func valueOf(m prometheus.Metric) float64 {
	var value dto.Metric
	_ = m.Write(&value)
	return value.GetCounter().GetValue() + value.GetGauge().GetValue()
}

// proxy relays TCP connections, and can act as if it were restarting.
type proxy struct {
	url      string
	accepted atomic.Int64

	mu   sync.Mutex
	life context.Context // Ended while the proxy is down.
	end  context.CancelFunc
}

// newProxy calls pace, unless that is nil, before it passes on a piece of what a
// caller sends. The count is of that connection's bytes so far.
func newProxy(t testing.TB, target string, pace func(ctx context.Context, count int)) *proxy {
	listener := listen(t)
	p := &proxy{url: urlOf(listener)}
	p.start(t)
	go func() {
		for {
			in, err := listener.Accept()
			if err != nil {
				return
			}
			p.accepted.Add(1)
			go p.relay(in, target, pace)
		}
	}()
	return p
}

func (p *proxy) start(t testing.TB) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.life, p.end = context.WithCancel(t.Context())
}

func (p *proxy) stop() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.end()
}

func (p *proxy) relay(in net.Conn, target string, pace func(context.Context, int)) {
	p.mu.Lock()
	ctx, hangUp := context.WithCancel(p.life)
	p.mu.Unlock()
	defer hangUp()
	context.AfterFunc(ctx, func() { _ = in.Close() })
	out, err := dial(ctx, target)
	if err != nil {
		return
	}
	context.AfterFunc(ctx, func() { _ = out.Close() })
	go func() {
		defer hangUp()
		_, _ = io.Copy(in, out)
	}()
	piece := make([]byte, 8<<10)
	for count := 0; ; {
		n, err := in.Read(piece)
		if err != nil {
			return
		}
		count += n
		if pace != nil {
			pace(ctx, count)
		}
		if _, err := out.Write(piece[:n]); err != nil {
			return
		}
	}
}

// holdLarge stops each connection after its first 64 KiB, until release is called.
func holdLarge() (pace func(context.Context, int), release func()) {
	released := make(chan struct{})
	return func(ctx context.Context, count int) {
		if count > 64<<10 {
			select {
			case <-released:
			case <-ctx.Done():
			}
		}
	}, func() { close(released) }
}

// rawStream opens a stream to a member, and says nothing on it.
func rawStream(t *testing.T, e *end, name string) *call {
	t.Helper()
	c, err := purpose{name, func(*call) error { return nil }}.openAt(t.Context(), dial, e.url)
	must(t, err)
	t.Cleanup(func() { _ = c.Close() })
	return c
}

// helloTo returns a valid greeting, as the first release would make it.
func helloTo(e *end, from uint64) wire.Hello {
	return wire.Hello{Protocol: wire.Protocol, ClusterID: clusterID, From: from, To: e.member.ID, Format: wire.Format1}
}
