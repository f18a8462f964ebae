package api

import (
	"context"
	"errors"
	"io"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/api/reply"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/auth"
	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/state/watch"
	"github.com/tenure-db/tenure/internal/wire"
)

const (
	// A stream's batches of events start small. They grow while its client keeps
	// taking them and the watch budget has room.
	minBatchBytes = 32 << 10
	maxBatchBytes = 512 << 10
	// watchRequestsAhead bounds the requests read but not yet handled.
	watchRequestsAhead = 4
	// watcherKeyBytes is how much of a range counts as one watcher against
	// MaxWatchers, so that the limit bounds memory too.
	watcherKeyBytes = 1 << 10
	// noWatchID is the ID in the refusal of a watcher.
	noWatchID = -1
)

// Fields of WatchResponse and Event.
const (
	watchID       = 2
	watchFragment = 7
	watchEvents   = 11
	eventType     = 1
	eventKV       = 2
	eventPrevKV   = 3
)

var errReservedWatchID = errors.New("etcdserver: watch ID -1 is reserved")

type watchService struct {
	*API
	pb.UnsafeWatchServer
}

// watchCall is one Watch stream. A single goroutine handles its requests and
// sends its responses, so a watcher's creation precedes its events and nothing
// follows its end.
type watchCall struct {
	*API
	client pb.Watch_WatchServer
	stream *watch.Stream
	grants map[int64]grant
	// checked is the auth state that every grant has passed.
	checked    *auth.State
	batchBytes int
}

// grant is what a watcher was allowed, and to whom.
type grant struct {
	caller   wire.Caller
	key, end []byte
	fragment bool
}

func (g grant) weight() int { return 1 + (len(g.key)+len(g.end))/watcherKeyBytes }

func (s watchService) Watch(client pb.Watch_WatchServer) error {
	c := &watchCall{API: s.API, client: client, stream: s.node.Watches().NewStream(), grants: map[int64]grant{}, batchBytes: minBatchBytes}
	defer func() {
		for id := range c.grants {
			c.drop(id)
		}
		c.stream.Close()
	}()
	err := c.serve(client.Context())
	if errors.Is(err, context.Canceled) {
		return rpctypes.ErrGRPCWatchCanceled
	}
	return err
}

func (c *watchCall) serve(ctx context.Context) error {
	requests := readAhead(ctx, watchRequestsAhead, c.client.Recv)
	// The jitter parts streams that reconnected together.
	ticker := time.NewTicker(c.opts.ProgressInterval + rand.N(c.opts.ProgressInterval/10))
	defer ticker.Stop()
	for {
		var err error
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-ticker.C:
			c.stream.Tick()
		case <-requests.ready:
			err = c.handle(requests.take())
		case <-c.stream.Ready():
			err = c.deliver(ctx)
		}
		if err != nil {
			return err
		}
	}
}

func (c *watchCall) handle(requests []*pb.WatchRequest, ended error) error {
	for _, request := range requests {
		var err error
		switch r := request.RequestUnion.(type) {
		case *pb.WatchRequest_CreateRequest:
			err = c.client.Send(c.create(r.CreateRequest))
		case *pb.WatchRequest_CancelRequest:
			if id := r.CancelRequest.GetWatchId(); c.drop(id) {
				err = c.client.Send(&pb.WatchResponse{Header: c.currentHeader(), WatchId: id, Canceled: true})
			}
		case *pb.WatchRequest_ProgressRequest:
			c.stream.RequestProgress()
		}
		if err != nil {
			return err
		}
	}
	if errors.Is(ended, io.EOF) {
		return nil // The watchers outlive a half-close.
	}
	return ended
}

func (c *watchCall) currentHeader() *pb.ResponseHeader {
	return c.Header(c.node.View().KV.Revision())
}

func (c *watchCall) create(r *pb.WatchCreateRequest) *pb.WatchResponse {
	id, revision, err := c.add(r)
	if err != nil {
		return &pb.WatchResponse{Header: c.currentHeader(), WatchId: noWatchID, Created: true, Canceled: true, CancelReason: err.Error()}
	}
	return &pb.WatchResponse{Header: c.Header(revision), WatchId: id, Created: true}
}

func (c *watchCall) add(r *pb.WatchCreateRequest) (id, revision int64, err error) {
	switch {
	case r.StartRevision < 0:
		return 0, 0, rpctypes.ErrCompacted
	case r.WatchId == noWatchID:
		return 0, 0, errReservedWatchID
	}
	g := grant{key: r.Key, end: r.RangeEnd, fragment: r.Fragment}
	if len(g.key) == 0 {
		g.key = []byte{0}
	}
	if g.caller, err = c.access.identify(c.client.Context()); err != nil {
		return 0, 0, err
	}
	allowed := func(v *state.View) error { return v.Auth.CheckRange(g.caller, g.key, g.end) }
	if err := c.ConfirmRefusal(c.client.Context(), allowed); err != nil {
		return 0, 0, err
	}
	if !c.watchers.take(g.weight()) {
		return 0, 0, rpctypes.ErrGRPCRequestTooManyRequests
	}
	id, revision, err = c.stream.Add(watch.Request{
		ID: r.WatchId, Key: g.key, End: g.end, Start: r.StartRevision, PrevKV: r.PrevKv, ProgressNotify: r.ProgressNotify,
		NoPut:    slices.Contains(r.Filters, pb.WatchCreateRequest_NOPUT),
		NoDelete: slices.Contains(r.Filters, pb.WatchCreateRequest_NODELETE),
	})
	if err != nil {
		c.watchers.release(g.weight())
		return 0, 0, err
	}
	c.grants[id] = g
	return id, revision, nil
}

// drop ends a watcher, and reports whether there was one.
func (c *watchCall) drop(id int64) bool {
	g, ok := c.grants[id]
	if ok {
		delete(c.grants, id)
		c.watchers.release(g.weight())
		c.stream.Cancel(id)
	}
	return ok
}

// deliver sends what is due, but leaves the rest for later after a while, so
// that requests are heard however busy the stream is.
func (c *watchCall) deliver(ctx context.Context) error {
	for range 64 {
		r, due, err := c.stream.Next(c.batchBytes)
		if err != nil {
			return err
		}
		// After Next, so that no event passes a revocation that preceded it.
		if err := c.enforcePermissions(); err != nil || !due {
			return err
		}
		g, open := c.grants[r.ID]
		switch {
		case !open && r.ID != watch.AllWatchers:
		case len(r.Events) > 0:
			err = c.sendEvents(ctx, r, g.fragment)
		default:
			if r.Compacted != 0 {
				c.drop(r.ID)
			}
			err = c.client.Send(&pb.WatchResponse{Header: c.Header(r.Revision), WatchId: r.ID, Canceled: r.Compacted != 0, CompactRevision: r.Compacted})
		}
		if err != nil {
			return err
		}
	}
	c.stream.Yield()
	return nil
}

// enforcePermissions ends the watchers whose callers have lost their access.
func (c *watchCall) enforcePermissions() error {
	permissions := c.node.View().Auth
	if permissions == c.checked {
		return nil
	}
	c.checked = permissions
	for _, id := range slices.Sorted(maps.Keys(c.grants)) {
		g := c.grants[id]
		if denied := permissions.CheckRange(g.caller, g.key, g.end); denied != nil {
			c.drop(id)
			if err := c.client.Send(&pb.WatchResponse{Header: c.currentHeader(), WatchId: id, Canceled: true, CancelReason: denied.Error()}); err != nil {
				return err
			}
		}
	}
	return nil
}

// sendEvents sends a batch: as one message, or if the watcher allows, as
// fragments that are each smaller than the largest request.
func (c *watchCall) sendEvents(ctx context.Context, r watch.Response, fragment bool) error {
	for events := r.Events; len(events) > 0; {
		n, size := 0, 0
		for ; n < len(events); n++ {
			more := reply.FieldBytes(eventBytes(&events[n]))
			if fragment && n > 0 && size+more+reply.EnvelopeBytes >= c.opts.MaxRequestBytes+requestOverheadBytes {
				break
			}
			size += more
		}
		m := reply.NewMessage(size)
		m.Varint(watchID, r.ID)
		m.Flag(watchFragment, n < len(events))
		for i := range events[:n] {
			addEvent(m, &events[i])
		}
		if err := c.sendMessage(ctx, m, size, r.Revision); err != nil {
			return err
		}
		events = events[n:]
	}
	return nil
}

// sendMessage waits until gRPC has written a large message, so that a stalled
// client holds only one. It never waits for the budget, which stalled clients
// could exhaust; a full budget keeps every stream's batches small instead.
func (c *watchCall) sendMessage(ctx context.Context, m *reply.Message, size int, revision int64) error {
	var l *reply.Loan
	if size > freeBytes {
		l = c.watchBytes.Overdraw(int64(size))
		defer l.Repay()
	}
	var header [reply.EnvelopeBytes]byte
	if err := c.client.SendMsg(m.Finish(reply.AppendHeader(header[:0], c.node.Status(), revision), l)); err != nil {
		return err
	}
	err := l.AwaitRepaid(ctx)
	if size >= c.batchBytes && c.watchBytes.Lent() < c.opts.WatchBudgetBytes {
		c.batchBytes = min(2*c.batchBytes, maxBatchBytes)
	} else {
		c.batchBytes = minBatchBytes
	}
	return err
}

func eventBytes(e *mvcc.Event) int {
	size := reply.FieldBytes(len(e.KV))
	if e.Deleted {
		size += 2
	}
	if e.Prev != nil {
		size += reply.FieldBytes(len(e.Prev))
	}
	return size
}

func addEvent(m *reply.Message, e *mvcc.Event) {
	m.Open(watchEvents, eventBytes(e))
	if e.Deleted {
		m.Varint(eventType, int64(mvccpb.Event_DELETE))
	}
	m.Bytes(eventKV, e.KV)
	if e.Prev != nil {
		m.Bytes(eventPrevKV, e.Prev)
	}
}
