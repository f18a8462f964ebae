package api

import (
	"context"
	"errors"
	"io"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/share"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/auth"
	"github.com/tenure-db/tenure/internal/state/watch"
	"github.com/tenure-db/tenure/internal/wire"
)

const (
	// watchRequestsAheadBytes bounds the requests read but not yet handled. Each
	// counts as operationBytes more than its encoding.
	watchRequestsAheadBytes = 16 << 10
	// watcherKeyBytes is how much of a range counts as one watcher against
	// MaxWatchers, so that the limit bounds memory too.
	watcherKeyBytes = 256
	// noWatchID is the ID in the refusal of a watcher.
	noWatchID = -1
)

var (
	errReservedWatchID  = errors.New("etcdserver: watch ID -1 is reserved")
	errRevisionTooLarge = errors.New("etcdserver: a revision is too large for one message; watch with fragments")
)

type watchService struct{ pb.UnsafeWatchServer }

// watchCall is one Watch stream. A single goroutine handles its requests and
// sends its responses, so a watcher's creation precedes its events and nothing
// follows its end.
type watchCall struct {
	*call
	stream *watch.Stream
	// grantsMu is held to change grants, and by other goroutines to read it.
	grantsMu sync.Mutex
	grants   map[int64]grant
	// checked is the auth state that every grant has passed.
	checked *auth.State
	// places covers the grants, whose weights add up to weight.
	places *share.Loan
	weight int64

	batchBytes int
	// uncharged is the cost of the small responses sent since the last loan.
	uncharged int64
	// awaited is the loan for a batch that was put back until there was room.
	awaited *share.Loan
}

// grant is what a watcher was allowed, and to whom.
type grant struct {
	caller   wire.Caller
	key, end []byte
	fragment bool
}

func (g grant) weight() int64 { return int64(1 + (len(g.key)+len(g.end))/watcherKeyBytes) }

func (watchService) Watch(stream pb.Watch_WatchServer) error {
	c := callOf(stream.Context())
	w := &watchCall{
		call:       c,
		stream:     c.api.node.Watches().NewStream(),
		grants:     map[int64]grant{},
		places:     c.api.budgets.watchers.NewLoan(c.client),
		batchBytes: minBatchBytes,
	}
	w.places.OnEviction(c.evict)
	defer w.places.Repay()
	defer w.stream.Close()
	c.api.watches.add(w)
	defer c.api.watches.remove(w)
	err := w.serve()
	if errors.Is(err, context.Canceled) {
		return rpctypes.ErrGRPCWatchCanceled
	}
	return err
}

func (w *watchCall) serve() error {
	requests := readAhead(w.call, watchRequestsAheadBytes, func() (*pb.WatchRequest, int64, error) {
		r := new(pb.WatchRequest)
		err := w.RecvMsg(r)
		return r, w.source.decodedBytes + operationBytes, err
	})
	// The jitter parts streams that reconnected together.
	interval := w.api.opts.ProgressInterval
	ticker := time.NewTicker(interval + rand.N(interval/10))
	defer ticker.Stop()
	for {
		var err error
		select {
		case <-w.ctx.Done():
			return w.ctx.Err()
		case <-ticker.C:
			w.stream.Tick()
		case <-requests.ready:
			err = w.handleRequests(requests.take())
		case <-w.stream.Ready():
			err = w.deliver()
		}
		if err != nil {
			return err
		}
	}
}

func (w *watchCall) handleRequests(requests []*pb.WatchRequest, ended error) error {
	for _, request := range requests {
		var err error
		switch r := request.RequestUnion.(type) {
		case *pb.WatchRequest_CreateRequest:
			err = w.sendNotice(w.create(r.CreateRequest))
		case *pb.WatchRequest_CancelRequest:
			w.accountSoFar(1, w.grants[r.CancelRequest.GetWatchId()].key, nil)
			if id := r.CancelRequest.GetWatchId(); w.drop(id) {
				err = w.sendNotice(&pb.WatchResponse{Header: w.currentHeader(), WatchId: id, Canceled: true})
			}
		case *pb.WatchRequest_ProgressRequest:
			w.accountSoFar(1, nil, nil)
			w.stream.RequestProgress()
		}
		if err != nil {
			return err
		}
	}
	if errors.Is(ended, io.EOF) {
		return nil // The watchers outlive a half-close.
	}
	if ended != nil && w.uncharged > 0 && w.ctx.Err() == nil {
		// The client sent a bad request. gRPC keeps its stream for as long as
		// responses are unread, and no message follows that could tell when.
		leftover := w.api.budgets.events.NewLoan(w.client)
		leftover.Set(w.uncharged + callBytes)
		leftover.Sent()
	}
	return ended
}

func (w *watchCall) currentHeader() *pb.ResponseHeader {
	return w.api.Header(w.api.node.View().KV.Revision())
}

func (w *watchCall) create(r *pb.WatchCreateRequest) *pb.WatchResponse {
	id, revision, err := w.add(r)
	w.accountSoFar(1, r.GetKey(), err)
	if err != nil {
		w.auditIfDenied(r, err)
		return &pb.WatchResponse{Header: w.currentHeader(), WatchId: noWatchID, Created: true, Canceled: true, CancelReason: err.Error()}
	}
	return &pb.WatchResponse{Header: w.api.Header(revision), WatchId: id, Created: true}
}

func (w *watchCall) add(r *pb.WatchCreateRequest) (id, revision int64, err error) {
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
	g.caller, err = w.api.access.identify(&w.ctx, &w.token)
	if err != nil {
		return 0, 0, err
	}
	allowed := func(v *state.View) error { return v.Auth.CheckRange(g.caller, g.key, g.end) }
	if err := w.api.ConfirmRefusal(&w.ctx, allowed); err != nil {
		return 0, 0, err
	}
	if !w.places.Seize(w.weight + g.weight()) {
		return 0, 0, rpctypes.ErrGRPCRequestTooManyRequests
	}
	id, revision, err = w.stream.Add(watch.Request{
		ID: r.WatchId, Key: g.key, End: g.end, Start: r.StartRevision, PrevKV: r.PrevKv, ProgressNotify: r.ProgressNotify,
		NoPut:    slices.Contains(r.Filters, pb.WatchCreateRequest_NOPUT),
		NoDelete: slices.Contains(r.Filters, pb.WatchCreateRequest_NODELETE),
	})
	if err != nil {
		w.places.Set(w.weight)
		return 0, 0, err
	}
	w.grantsMu.Lock()
	w.grants[id] = g
	w.grantsMu.Unlock()
	w.weight += g.weight()
	return id, revision, nil
}

// drop ends a watcher, and reports whether there was one.
func (w *watchCall) drop(id int64) bool {
	g, ok := w.grants[id]
	if ok {
		w.grantsMu.Lock()
		delete(w.grants, id)
		w.grantsMu.Unlock()
		w.weight -= g.weight()
		w.places.Set(w.weight)
		w.stream.Cancel(id)
	}
	return ok
}

// cancel ends a watcher, and tells its client why.
func (w *watchCall) cancel(id int64, reason error) error {
	w.drop(id)
	return w.sendNotice(&pb.WatchResponse{Header: w.currentHeader(), WatchId: id, Canceled: true, CancelReason: reason.Error()})
}

// enforcePermissions ends the watchers whose callers have lost their access.
func (w *watchCall) enforcePermissions() error {
	permissions := w.api.node.View().Auth
	if permissions == w.checked {
		return nil
	}
	w.checked = permissions
	for _, id := range slices.Sorted(maps.Keys(w.grants)) {
		g := w.grants[id]
		if denied := permissions.CheckRange(g.caller, g.key, g.end); denied != nil {
			w.auditIfDenied(&pb.WatchCreateRequest{Key: g.key, RangeEnd: g.end}, denied)
			if err := w.cancel(id, denied); err != nil {
				return err
			}
		}
	}
	return nil
}
