package watch

import (
	"fmt"
	"slices"
	"strings"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/storage/store/storetest"
	"github.com/tenure-db/tenure/internal/wire"
)

// failer is what *testing.T and *rapid.T share.
type failer interface {
	Helper()
	Fatalf(format string, args ...any)
}

// testMember is a real state machine that feeds a hub.
type testMember struct {
	t       failer
	machine *state.Machine
	rows    *storetest.Counter
	view    atomic.Pointer[state.View]
	hub     *Hub
	// muted keeps batches from the hub, as when a member falls behind.
	muted bool
}

func newMember(t failer, o Options) *testMember {
	return newMemberOn(t, store.NewMemory(), o, 1<<20)
}

func newMemberOn(t failer, rows store.Store, o Options, cacheBytes int64) *testMember {
	m := &testMember{t: t, rows: &storetest.Counter{Store: rows}}
	cluster, err := member.Initial("test", map[string][]string{"a": {"http://127.0.0.1:1"}})
	m.must(err)
	m.must(state.Bootstrap(m.rows, cluster))
	m.start(o, cacheBytes)
	return m
}

// start loads the store as a new process does.
func (m *testMember) start(o Options, cacheBytes int64) {
	var err error
	m.machine, err = state.Open(m.rows, state.Options{CacheBytes: cacheBytes})
	m.must(err)
	m.view.Store(m.machine.View())
	m.hub = NewHub(m.view.Load, o)
}

func (m *testMember) must(err error) {
	m.t.Helper()
	if err != nil {
		m.t.Fatalf("%v", err)
	}
}

func (m *testMember) apply(kind wire.Kind, request proto.Message) []mvcc.Event {
	body, err := proto.Marshal(request)
	m.must(err)
	m.must(m.machine.Apply(m.machine.View().Index+1, 1, &wire.Entry{Commands: []wire.Command{{Origin: 1, Kind: kind, Body: body}}}, 1))
	outcome, err := m.machine.Commit()
	m.must(err)
	m.must(outcome.Results[0].Err)
	if !m.muted {
		m.publish(outcome.View, outcome.Events)
	}
	return slices.Collect(mvcc.Each(outcome.Events))
}

func (m *testMember) publish(view *state.View, events []mvcc.Event) {
	m.hub.Prepare(view, events)
	m.view.Store(view)
	m.hub.Wake()
}

// write makes one revision of changes: "k=v" puts, and "k" deletes.
func (m *testMember) write(changes ...string) []mvcc.Event {
	txn := &pb.TxnRequest{}
	for _, change := range changes {
		op := &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: &pb.DeleteRangeRequest{Key: []byte(change)}}}
		if key, value, put := strings.Cut(change, "="); put {
			op.Request = &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: []byte(key), Value: []byte(value)}}
		}
		txn.Success = append(txn.Success, op)
	}
	return m.apply(wire.Txn, txn)
}

func (m *testMember) compact(revision int64) {
	m.apply(wire.Compact, &pb.CompactionRequest{Revision: revision})
	for more := true; more; {
		var err error
		more, err = m.machine.Sweep()
		m.must(err)
	}
}

func (m *testMember) watch(requests ...Request) *Stream {
	s := m.hub.NewStream()
	for _, r := range requests {
		_, _, err := s.Add(r)
		m.must(err)
	}
	return s
}

// drain takes responses as a real caller does, only when told that there may be
// some, so that a lost wake-up loses responses.
func (m *testMember) drain(s *Stream, maxBytes int, each func(Response)) {
	for len(s.Ready()) > 0 {
		<-s.Ready()
		for {
			r, due, err := s.Next(maxBytes)
			m.must(err)
			if !due {
				break
			}
			each(r)
		}
	}
}

// expect checks all that a stream has to say, one revision to a response.
func (m *testMember) expect(s *Stream, want ...string) {
	m.t.Helper()
	var got []string
	m.drain(s, 1, func(r Response) {
		switch {
		case r.Compacted != 0:
			got = append(got, fmt.Sprintf("%d: compacted %d", r.ID, r.Compacted))
		case len(r.Events) == 0:
			got = append(got, fmt.Sprintf("%d: progress %d", r.ID, r.Revision))
		default:
			got = append(got, fmt.Sprintf("%d: %s", r.ID, strings.Join(m.describe(r.Events), " ")))
		}
	})
	if g, w := strings.Join(got, "\n"), strings.Join(want, "\n"); g != w {
		m.t.Fatalf("got:\n%s\nwant:\n%s", g, w)
	}
}

// describe spells events as write does, with "@revision" and "<previous value".
func (m *testMember) describe(events []mvcc.Event) []string {
	var out []string
	for _, e := range events {
		var kv mvccpb.KeyValue
		m.must(proto.Unmarshal(e.KV, &kv))
		text := fmt.Sprintf("%s=%s@%d", kv.Key, kv.Value, kv.ModRevision)
		if e.Deleted {
			text = fmt.Sprintf("%s@%d", kv.Key, kv.ModRevision)
		}
		if e.Prev != nil {
			m.must(proto.Unmarshal(e.Prev, &kv))
			text += "<" + string(kv.Value)
		}
		out = append(out, text)
	}
	return out
}
