package sim

import (
	"bytes"
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/backup/etcdfile"
	"github.com/tenure-db/tenure/internal/feed"
	"github.com/tenure-db/tenure/internal/move"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/mvcc"
)

func (s *source) Snapshot(ctx context.Context) (*move.Snapshot, error) {
	return remoteRead(ctx, s, func(from server, view *state.View) (*move.Snapshot, error) {
		contents, err := state.Export(from.rows())
		if err != nil {
			return nil, err
		}
		snapshot := &move.Snapshot{Close: func() error { return nil }}
		snapshot.Compacted = max(contents.Compacted, 0)
		snapshot.AuthRevision = view.Auth.Revision()
		snapshot.Position = feed.Position{ClusterID: view.Cluster.ID, Revision: contents.Revision, Compacted: snapshot.Compacted}
		snapshot.Position.Advance(feed.Update{Mark: markOf(view)})
		snapshot.History = func(visit func(etcdfile.Change) error) (int64, error) {
			return contents.Revision, contents.Rows(func(row mvcc.Row) error {
				return visit(etcdfile.Change{Revision: row.Revision, Sub: row.Sub, Delete: row.Deleted, KeyValue: bytes.Clone(row.KV)})
			})
		}
		return snapshot, nil
	})
}

func markOf(view *state.View) *feed.Mark {
	mark := &feed.Mark{Revision: view.KV.Revision(), Compacted: max(view.KV.Compacted(), 0), Auth: feed.Auth{Known: true, Revision: 1}, AllLeases: true}
	for l := range view.Leases.All() {
		mark.Granted = append(mark.Granted, etcdfile.Lease{ID: l.ID, TTL: l.TTL()})
	}
	return mark
}

func (s *source) Start(ctx context.Context) (*move.Snapshot, move.Feed, error) {
	snapshot, err := s.Snapshot(ctx)
	if err != nil {
		return nil, nil, err
	}
	updates, err := s.Resume(snapshot.Position)
	return snapshot, updates, err
}

func (s *source) Resume(from feed.Position) (move.Feed, error) {
	f := &polledFeed{source: s, revision: from.Revision}
	f.poller = s.spawn(s.process, f.poll)
	return f, nil
}

// polledFeed is a move.Feed that keeps the promises of package feed by asking the
// source again and again.
type polledFeed struct {
	*source
	poller   *task
	revision int64
	spool    []feed.Update
	failure  error
	// begun counts the marks, wanted is the one that was requested, and the next is due at due.
	begun, wanted uint64
	due           time.Duration
}

func (f *polledFeed) poll(ctx context.Context) {
	for f.failure == nil && f.sleep(ctx, f.upTo(40*ms)) == nil {
		updates, err := f.fetch(withTimeout(ctx, time.Second))
		if errors.Is(err, feed.ErrCompacted) {
			f.note("follower passed by a compaction")
			f.failure = err
		}
		if err != nil {
			continue
		}
		for _, u := range updates {
			if u.Mark == nil {
				f.revision = u.Revision.Number
			} else if u.Mark.Serial >= f.wanted {
				f.due = f.now + time.Second
			}
		}
		f.spool = append(f.spool, updates...)
	}
}

func (f *polledFeed) fetch(ctx context.Context) ([]feed.Update, error) {
	after := f.revision
	if f.now < f.due {
		return remote(ctx, f.source, func(_ context.Context, from server) ([]feed.Update, error) { return revisionsAfter(from.View(), after) })
	}
	f.begun++
	serial := f.begun
	return remoteRead(ctx, f.source, func(_ server, view *state.View) ([]feed.Update, error) {
		mark := markOf(view)
		mark.Serial = serial
		mark.Time = f.Now()
		updates, err := revisionsAfter(view, after)
		return append(updates, feed.Update{Mark: mark}), err
	})
}

func revisionsAfter(view *state.View, after int64) (updates []feed.Update, err error) {
	if view.KV.Compacted() > after {
		return nil, feed.ErrCompacted
	}
	var last *feed.Revision
	through := view.KV.Revision()
	for next := (mvcc.Position{Revision: after + 1}); err == nil && next.Revision <= through; {
		next, err = view.KV.Events(nil, nil, next, through, func(e *mvcc.Event) bool {
			if last == nil || last.Number != e.Revision {
				last = &feed.Revision{Number: e.Revision}
				updates = append(updates, feed.Update{Revision: last})
			}
			row := e.KV
			if e.Deleted {
				row, _ = proto.Marshal(&mvccpb.KeyValue{Key: e.Key}) // Bytes alone cannot fail.
			}
			last.Add(e.Deleted, row)
			return true
		})
	}
	return updates, err
}

func (f *polledFeed) Next(ctx context.Context) (feed.Update, error) {
	for len(f.spool) == 0 {
		if f.failure != nil {
			return feed.Update{}, f.failure
		}
		if err := f.sleep(ctx, 20*ms); err != nil {
			return feed.Update{}, err
		}
	}
	u := f.spool[0]
	f.spool = f.spool[1:]
	return u, nil
}

func (f *polledFeed) Backlog() int64 { return int64(len(f.spool)) }

func (f *polledFeed) RequestMark() uint64 {
	f.wanted = f.begun + 1
	f.due = 0
	return f.wanted
}

func (f *polledFeed) Close() { f.poller.stop() }
