package differential

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

const progressID = -1

// watchStream is one side's Watch call. Servers may batch events as they like,
// so it gathers them by watcher for comparison at points where both have sent all.
type watchStream struct {
	p         *pair
	stream    pb.Watch_WatchClient
	responses chan *pb.WatchResponse
	err       error // why responses was closed
	events    map[int64][]*mvccpb.Event
	close     func()
}

func (p *pair) openWatch(conn *grpc.ClientConn) *watchStream {
	p.catchUp(conn)
	ctx, cancel := context.WithCancel(p.t.Context())
	stream, err := pb.NewWatchClient(conn).Watch(ctx)
	if err != nil {
		p.fail("open a watch stream: %v", err)
	}
	var reader sync.WaitGroup
	w := &watchStream{
		p: p, stream: stream,
		responses: make(chan *pb.WatchResponse),
		events:    map[int64][]*mvccpb.Event{},
		close:     func() { cancel(); reader.Wait() },
	}
	reader.Go(func() {
		defer close(w.responses)
		for w.err == nil {
			var r *pb.WatchResponse
			if r, w.err = stream.Recv(); w.err == nil {
				select {
				case w.responses <- r:
				case <-ctx.Done():
				}
			}
		}
	})
	p.t.Cleanup(w.close)
	return w
}

func (w *watchStream) send(request *pb.WatchRequest) {
	if err := w.stream.Send(request); err != nil {
		w.p.fail("send on a watch stream: %v", err)
	}
}

// until gathers events until a response satisfies done. With poll it keeps
// requesting progress, since etcd ignores a request while a watcher is behind.
func (w *watchStream) until(poll bool, done func(*pb.WatchResponse) bool) *pb.WatchResponse {
	deadline := time.After(testbed.Patience)
	var ticks <-chan time.Time
	if poll {
		ticks = time.Tick(3 * time.Millisecond)
	}
	for {
		select {
		case <-deadline:
			w.p.fail("a watch stream went silent")
		case <-ticks:
			w.send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}})
		case r, open := <-w.responses:
			if !open {
				w.p.fail("a watch stream ended: %v", w.err)
			}
			w.events[r.WatchId] = append(w.events[r.WatchId], r.Events...)
			if done(r) {
				return r
			}
			if r.Created || r.Canceled {
				w.p.fail("unexpected %s", text(r))
			}
		}
	}
}

// watchPair is a Watch call on each side.
type watchPair struct {
	p            *pair
	conn         *grpc.ClientConn // to the Tenure member that serves it
	etcd, tenure *watchStream
	open         []int64
	lastStart    int64
	compared     int // events
}

func (p *pair) watch() *watchPair {
	return &watchPair{p: p, conn: p.tenure[0], etcd: p.openWatch(p.etcd), tenure: p.openWatch(p.tenure[0])}
}

func (w *watchPair) close() {
	w.etcd.close()
	w.tenure.close()
}

// exchange sends a request, if any, and compares the first responses that satisfy done.
func (w *watchPair) exchange(request *pb.WatchRequest, done func(*pb.WatchResponse) bool) *pb.WatchResponse {
	if request != nil {
		w.p.catchUp(w.conn)
		w.p.steps = append(w.p.steps, request)
		w.etcd.send(request)
		w.tenure.send(request)
	}
	want := w.etcd.until(false, done)
	w.p.equal("watch responses", w.tenure.until(false, done), want)
	return want
}

func (w *watchPair) create(r *pb.WatchCreateRequest) {
	tooOld := r.StartRevision > 0 && r.StartRevision < w.p.compacted
	if tooOld {
		// etcd answers no progress request on a stream that has had a compacted watcher.
		w = w.p.watch()
		defer w.close()
	}
	created := w.exchange(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: r}},
		func(r *pb.WatchResponse) bool { return r.Created })
	switch {
	case created.Canceled:
	case tooOld:
		w.exchange(nil, func(r *pb.WatchResponse) bool {
			r.Header.Revision = 0 // etcd leaves it unset here
			return true
		})
	default:
		w.open = append(w.open, created.WatchId)
		w.lastStart = max(w.lastStart, r.StartRevision)
	}
}

func (w *watchPair) cancel(id int64) {
	w.settle()
	w.open = slices.DeleteFunc(w.open, func(open int64) bool { return open == id })
	w.exchange(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CancelRequest{CancelRequest: &pb.WatchCancelRequest{WatchId: id}}},
		func(r *pb.WatchResponse) bool { return r.Canceled })
}

// settle waits for a progress notification on both sides, which promises that all
// events have been sent, and compares them.
func (w *watchPair) settle() {
	// A new revision tells this notification from earlier ones, and etcd sends none
	// until each watcher's start has been reached.
	for target := max(w.lastStart, w.p.revision+1); w.p.revision < target; {
		w.p.same(&pb.PutRequest{Key: []byte("b")})
	}
	for _, side := range []*watchStream{w.etcd, w.tenure} {
		side.until(true, func(r *pb.WatchResponse) bool {
			return r.WatchId == progressID && r.Header.Revision == w.p.revision
		})
	}
	for _, id := range slices.Concat(slices.Collect(maps.Keys(w.etcd.events)), slices.Collect(maps.Keys(w.tenure.events))) {
		got, want := w.tenure.events[id], w.etcd.events[id]
		for i := range min(len(got), len(want)) {
			// Of a key put and then deleted in one revision, etcd gives the value before both.
			if got[i].Type == mvccpb.DELETE && got[i].PrevKv.GetModRevision() == got[i].Kv.ModRevision {
				got[i].PrevKv, want[i].PrevKv = nil, nil
			}
			w.p.equal("events", got[i], want[i])
		}
		if len(got) != len(want) {
			w.p.fail("watcher %d got %d events from tenure and %d from etcd", id, len(got), len(want))
		}
		w.compared += len(want)
		delete(w.etcd.events, id)
		delete(w.tenure.events, id)
	}
}
