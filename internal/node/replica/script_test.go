package replica

import (
	"fmt"
	"log/slog"
	"slices"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/storage/journal"
	"github.com/tenure-db/tenure/internal/storage/raftlog"
	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/wire"
)

const ms = time.Millisecond

// script drives three replicas by hand. Nothing is random and nothing takes time,
// unless the test says so. Member a leads at the start.
type script struct {
	*testing.T
	now     time.Duration
	a, b, c *actor
	// lose says which messages the network drops.
	lose func(from uint64, e Envelope) bool
	// sent holds every message since the start of the script.
	sent []Envelope
}

type actor struct {
	*Replica
	script  *script
	applier *Applier

	paused bool
	// A sync or an apply takes this long.
	syncTime, applyTime time.Duration

	inbox     []func()
	appends   disk[Append]
	committed disk[Committed]
	answered  map[any]time.Duration // When each request or read came back.
	lateness  []time.Duration
}

// disk works on all that is queued, in one step that takes a while.
type disk[T any] struct {
	queued, working []T
	began           time.Duration
}

func (d *disk[T]) finished(now, takes time.Duration) (done []T) {
	if d.working == nil {
		d.working, d.queued, d.began = d.queued, nil, now
	}
	if now-d.began >= takes {
		done, d.working = d.working, nil
	}
	return done
}

const hung = time.Hour

func newScript(t *testing.T, format uint32) *script {
	s := &script{T: t}
	cluster := &member.Cluster{ID: 1, Format: format, Members: []member.Member{{ID: 1}, {ID: 2}, {ID: 3}}}
	s.a, s.b, s.c = s.start(1, cluster), s.start(2, cluster), s.start(3, cluster)
	for _, from := range s.actors() {
		for _, to := range s.actors() {
			if from != to {
				from.Connected(to.cfg.ID)
			}
		}
	}
	s.wait(10 * ms)
	s.wantLeader(s.a)
	s.sent = nil
	return s
}

func (s *script) must(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

func (s *script) start(id uint64, cluster *member.Cluster) *actor {
	rows := store.NewMemory()
	s.must(state.Bootstrap(rows, cluster))
	log, err := raftlog.Open(journal.Options{FS: vfs.NewMem(), Dir: "/"}, 1<<20)
	s.must(err)
	m := &actor{script: s, answered: map[any]time.Duration{}}
	m.applier, err = Recover(log, rows, state.Options{}, 100+id)
	s.must(err)
	m.Replica, err = New(Config{
		ID: id, Origin: 100 + id, Logger: slog.New(slog.DiscardHandler),
		Heartbeat: 100 * ms, ElectionTimeout: time.Second, RequestTimeout: 7 * time.Second,
		PipelineBytes: 64 << 10, BacklogBytes: 1 << 20, FlushEntries: 1 << 30,
	}, log, m.applier.View(), 0)
	s.must(err)
	return m
}

func (s *script) actors() []*actor { return []*actor{s.a, s.b, s.c} }

// wait lets time pass, a millisecond at a time.
func (s *script) wait(d time.Duration) {
	for end := s.now + d; ; s.now += ms {
		for busy := true; busy; {
			busy = false
			for _, m := range s.actors() {
				busy = m.step() || busy
			}
		}
		if s.now >= end {
			return
		}
	}
}

// step gives the replica one turn, and reports whether that may lead to more.
func (m *actor) step() (busy bool) {
	if m.paused {
		return false
	}
	s := m.script
	if done := m.appends.finished(s.now, m.syncTime); done != nil {
		s.must(Persist(m.log, done, nil))
		m.Persisted(done)
	}
	if done := m.committed.finished(s.now, m.applyTime); done != nil {
		result, err := m.applier.Apply(done)
		s.must(err)
		m.Applied(result)
	}
	for _, input := range m.inbox {
		input()
	}
	m.inbox = nil

	work := m.Turn(s.now)
	for _, e := range work.Send {
		s.carry(m.cfg.ID, e)
	}
	m.appends.queued = append(m.appends.queued, work.Appends...)
	m.committed.queued = append(m.committed.queued, work.Committed...)
	for _, req := range work.Answered {
		m.answered[req] = s.now
	}
	for _, read := range work.Reads {
		m.answered[read] = s.now
	}
	m.lateness = append(m.lateness, work.Lateness...)
	return len(work.Send)+len(work.Appends)+len(work.Committed) > 0
}

func (s *script) carry(from uint64, e Envelope) {
	s.sent = append(s.sent, e)
	if s.lose != nil && s.lose(from, e) {
		return
	}
	frame, err := wire.AppendMessage(nil, e.Message)
	s.must(err)
	message, _, err := wire.NextMessage(frame)
	s.must(err)
	to := s.actors()[e.To-1]
	to.inbox = append(to.inbox, func() { s.must(to.Receive(from, message)) })
}

func (s *script) isolate(m *actor) {
	s.lose = func(from uint64, e Envelope) bool { return from == m.cfg.ID || e.To == m.cfg.ID }
}

func (s *script) slowAllSyncs(d time.Duration) {
	for _, m := range s.actors() {
		m.syncTime = d
	}
}

func command(kind wire.Kind, request proto.Message) wire.Command {
	body, _ := proto.Marshal(request)
	return wire.Command{Kind: kind, Body: body}
}

func put(valueBytes int) wire.Command {
	return command(wire.Put, &pb.PutRequest{Key: []byte("k"), Value: make([]byte, valueBytes)})
}

func grant(id, ttl int64) wire.Command {
	return command(wire.LeaseGrant, &pb.LeaseGrantRequest{ID: id, TTL: ttl})
}

func renewal(ids ...int64) wire.Command { return wire.Renewal(ids) }

func (m *actor) submit(c wire.Command) *Request { return m.submitAs("", c) }

func (m *actor) submitAs(client string, c wire.Command) *Request {
	req := &Request{Command: c, Client: client}
	m.Submit(req)
	return req
}

func (m *actor) read() *Read {
	read := &Read{}
	m.Read(read)
	return read
}

// outcome describes a request or a read: "waiting", "ok", or its error.
func (m *actor) outcome(call any) string {
	if _, done := m.answered[call]; !done {
		return "waiting"
	}
	var err error
	switch c := call.(type) {
	case *Request:
		err = c.Result.Err
	case *Read:
		err = c.Err
	}
	if err != nil {
		return err.Error()
	}
	return "ok"
}

func (m *actor) want(call any, outcome any) {
	m.script.Helper()
	if got := m.outcome(call); got != fmt.Sprint(outcome) {
		m.script.Fatalf("at %v on member %d: got %q, want %q", m.script.now, m.cfg.ID, got, outcome)
	}
}

func (m *actor) hasLease(id int64) bool {
	_, live := m.view.Leases.Get(id)
	return live
}

func (m *actor) wantPuts(want int64) {
	m.script.Helper()
	if got := m.view.KV.Revision() - 1; got != want {
		m.script.Fatalf("at %v member %d has applied %d puts, want %d", m.script.now, m.cfg.ID, got, want)
	}
}

// wantLeader wants one of the given members to lead, by its own account.
func (s *script) wantLeader(among ...*actor) {
	s.Helper()
	if !slices.ContainsFunc(among, func(m *actor) bool { return m.leader != nil }) {
		s.Fatalf("at %v the members follow %d, %d and %d", s.now, s.a.status.Leader, s.b.status.Leader, s.c.status.Leader)
	}
}

// until waits for a condition and returns how long that took.
func (s *script) until(holds func() bool) time.Duration {
	s.Helper()
	began := s.now
	for s.wait(0); !holds(); s.wait(ms) {
		if s.now > began+5*time.Minute {
			s.Fatal("it never happened")
		}
	}
	return s.now - began
}

func (s *script) wantBetween(what string, got, least, most time.Duration) {
	s.Helper()
	if got < least || got > most {
		s.Fatalf("%s: %v, want %v to %v", what, got, least, most)
	}
}
