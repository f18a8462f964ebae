package sim

import (
	"context"
	"errors"
	"log/slog"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/move"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/wire"
)

// server is what a client or the other cluster calls: a member of Tenure, or etcd.
type server interface {
	// serve runs a call as a task of the server, unless the server is down.
	serve(call func(context.Context)) (up bool)
	// View is the server's own, and read returns a linearizable one.
	View() *state.View
	read(ctx context.Context) (*state.View, error)
	write(ctx context.Context, c wire.Command) (state.Result, error)
	renew(ctx context.Context, ids []int64) (state.Result, error)
	describe(*state.View) move.Condition
	rows() store.Reader
}

// mover does for package move what package mover does. It is a move.Member and a server.
type mover struct {
	*migration
	process *process
	passage *move.Passage
	leader  *move.Leader
	leading []*task
}

func (g *migration) moverOf(p *process) *mover {
	if g.movers[p] == nil {
		m := &mover{migration: g, process: p}
		m.passage = move.NewPassage(m, p.world.requestTimeout)
		g.movers[p] = m
		g.spawn(p, m.passage.Tell)
	}
	return g.movers[p]
}

// supervise runs the leader's tasks while the member believes that it leads.
func (m *mover) supervise() {
	view := m.View()
	raft := m.process.replica.Status()
	leads := raft.Leader == m.process.host.id && raft.Term == view.Term && view.Move.Mode != state.Own
	if m.leader != nil && (!leads || !m.leader.Serves(view)) {
		for _, t := range m.leading {
			t.stop()
		}
		m.leader = nil
		m.leading = nil
	}
	if m.leader != nil || !leads {
		return
	}
	if mode := view.Move.Mode; mode == state.Fencing || mode == state.Frozen {
		m.note("new leader while " + mode.String())
	}
	m.leader = move.NewLeader(m, view, move.Options{Logger: slog.New(slog.DiscardHandler)})
	for _, run := range m.leader.Tasks() {
		m.leading = append(m.leading, m.spawn(m.process, run))
	}
}

func (m *mover) View() *state.View { return m.process.view }

func (m *mover) Read(ctx context.Context) (*state.View, error) {
	_, err := await(ctx, func(done func(struct{}, error)) {
		m.process.read(func(r state.Result) { done(struct{}{}, r.Err) })
	})
	if err != nil {
		return nil, err
	}
	return m.View(), nil
}

func (m *mover) Do(ctx context.Context, c wire.Command) (state.Result, error) {
	return await(ctx, func(done func(state.Result, error)) {
		m.process.call(c, func(r state.Result) { done(r, r.Err) })
	})
}

func (m *mover) Await(ctx context.Context, good func(*state.View) bool) (*state.View, error) {
	for pause := ms; !good(m.View()); pause = min(2*pause, 30*ms) {
		if err := m.sleep(ctx, pause); err != nil {
			return nil, err
		}
	}
	return m.View(), nil
}

func (g *migration) Now() time.Time { return time.Unix(1e9, 0).UTC().Add(g.now) }

func (m *mover) Sleep(ctx context.Context, d time.Duration) error { return m.sleep(ctx, d) }

func (m *mover) WithTimeout(ctx context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	return withTimeout(ctx, d), func() {}
}

func (m *mover) Source(current *state.Move) move.Source { return &source{m, current} }

// serve keeps the API closed until the first load has caught up, as package server does.
func (m *mover) serve(call func(context.Context)) bool {
	current := m.View().Move
	if m.process.world == m.world && !current.Served {
		return false
	}
	m.spawn(m.process, call)
	return true
}

func (m *mover) read(ctx context.Context) (*state.View, error) {
	view, err := m.Read(ctx)
	if err != nil {
		return nil, err
	}
	return m.passage.Confirm(ctx, view)
}

func (m *mover) write(ctx context.Context, c wire.Command) (state.Result, error) {
	began := m.View().Move.Mode
	result, err := m.passage.Write(ctx, c)
	switch {
	case err == nil && result.Passed:
		m.note("write passed on")
	case err == nil && began.Follows():
		m.note("write held through a switch")
	}
	return result, err
}

func (m *mover) renew(ctx context.Context, ids []int64) (state.Result, error) {
	return m.passage.Renew(ctx, ids)
}

func (m *mover) describe(view *state.View) move.Condition {
	return move.Condition{Header: headerOf(view), Server: move.Tenure, Index: view.Index, FrozenBy: view.Move.FrozenBy}
}

func (m *mover) rows() store.Reader { return m.process.host.state.Snapshot() }

func headerOf(view *state.View) *pb.ResponseHeader {
	return &pb.ResponseHeader{ClusterId: view.Cluster.ID, Revision: view.KV.Revision()}
}

// rangeOn answers a linearizable read, as package api does.
func rangeOn(ctx context.Context, s server, r *pb.RangeRequest) (proto.Message, error) {
	view, err := s.read(ctx)
	if m, ok := s.(*mover); ok && errors.Is(err, move.ErrAskSource) {
		m.note("read passed on")
		return m.passage.Fetch(ctx, r)
	}
	if err != nil {
		return nil, err
	}
	response, err := view.KV.Range(r)
	if err != nil {
		return nil, err
	}
	response.Header = headerOf(view)
	return response, nil
}
