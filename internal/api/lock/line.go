package lock

import (
	"container/list"
	"context"
	"slices"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/state/watch"
	"github.com/tenure-db/tenure/internal/wake"
)

// line follows the keys of one queue, in order of creation, for all the callers
// on this member that wait in it. Each would otherwise have to read the whole
// queue to find its place.
type line struct {
	// users belongs to the lock of Services.
	users int
	stop  context.CancelFunc
	done  chan struct{}

	mu    sync.Mutex
	order list.List // Of *entry, oldest first.
	byKey map[string]*list.Element
	// waiters are woken when their key comes, goes or reaches the front.
	waiters map[string][]wake.Signal
	err     error
}

type entry struct {
	key     string
	created int64
}

// enterLine returns the queue's line, in which changed is raised for key. The
// caller must call leave.
func (q queue) enterLine(key string, changed wake.Signal) (l *line, leave func()) {
	name := string(q.prefix)
	q.mu.Lock()
	l = q.lines[name]
	if l == nil {
		l = q.startLine()
		q.lines[name] = l
	}
	l.users++
	q.mu.Unlock()

	l.mu.Lock()
	l.waiters[key] = append(l.waiters[key], changed)
	l.mu.Unlock()
	return l, func() {
		l.removeWaiter(key, changed)
		q.mu.Lock()
		l.users--
		unused := l.users == 0
		if unused {
			delete(q.lines, name)
		}
		q.mu.Unlock()
		if unused {
			l.stop()
			<-l.done
		}
	}
}

func (l *line) removeWaiter(key string, changed wake.Signal) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.waiters[key] = slices.DeleteFunc(l.waiters[key], func(s wake.Signal) bool { return s == changed })
	if len(l.waiters[key]) == 0 {
		delete(l.waiters, key)
	}
}

func (q queue) startLine() *line {
	ctx, stop := context.WithCancel(context.Background())
	l := &line{stop: stop, done: make(chan struct{}), waiters: map[string][]wake.Signal{}}
	go func() {
		defer close(l.done)
		var err error
		for err == nil {
			err = l.follow(ctx, q)
		}
		l.mu.Lock()
		defer l.mu.Unlock()
		l.err = err
		l.wakeAll()
	}()
	return l
}

// follow reads the queue, and then its changes. It returns nil if it must start
// again because some were compacted.
func (l *line) follow(ctx context.Context, q queue) error {
	stream := q.node.Watches().NewStream()
	defer stream.Close()
	view := q.node.View()
	permissions := view.Auth
	if err := l.load(view.KV, q); err != nil {
		return err
	}
	if _, _, err := stream.Add(watch.Request{Key: q.prefix, End: q.end, Start: view.KV.Revision() + 1}); err != nil {
		return err
	}
	for ctx.Err() == nil {
		r, due, err := stream.NextWithin(batchBytes, batchBytes)
		if err != nil || r.Compacted != 0 {
			return err
		}
		current := q.node.View().Auth
		l.apply(r.Events, current != permissions)
		permissions = current
		if !due {
			select {
			case <-stream.Ready():
			case <-ctx.Done():
			}
		}
	}
	return ctx.Err()
}

func (l *line) load(view *mvcc.View, q queue) error {
	all, err := view.Range(&pb.RangeRequest{
		Key: q.prefix, RangeEnd: q.end, KeysOnly: true,
		SortTarget: pb.RangeRequest_CREATE, SortOrder: pb.RangeRequest_ASCEND,
	})
	if err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.order.Init()
	l.byKey = make(map[string]*list.Element, len(all.Kvs))
	for _, kv := range all.Kvs {
		l.push(string(kv.Key), kv.CreateRevision)
	}
	l.wakeAll()
	return nil
}

func (l *line) apply(events []mvcc.Event, permissionsChanged bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	oldest := l.oldest()
	for i := range events {
		e := &events[i]
		key := string(e.Key)
		known := l.byKey[key]
		switch {
		case e.Deleted && known != nil:
			l.order.Remove(known)
			delete(l.byKey, key)
		case !e.Deleted && known == nil:
			l.push(key, e.Revision)
		}
		l.wake(key)
	}
	if permissionsChanged {
		l.wakeAll()
	}
	if front := l.oldest(); front != oldest {
		// Keys that one transaction created are all first.
		for e := l.order.Front(); e != nil && e.Value.(*entry).created == front; e = e.Next() {
			l.wake(e.Value.(*entry).key)
		}
	}
}

// leads reports whether no key is older than p's. Once true it stays so for as
// long as that key stands, since later keys are younger.
func (l *line) leads(p place) (bool, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.oldest() == p.created, l.err
}

// The methods from here on need mu.

// oldest returns the revision that created the first key, or zero.
func (l *line) oldest() int64 {
	if front := l.order.Front(); front != nil {
		return front.Value.(*entry).created
	}
	return 0
}

func (l *line) push(key string, created int64) {
	l.byKey[key] = l.order.PushBack(&entry{key: key, created: created})
}

func (l *line) wake(key string) {
	for _, changed := range l.waiters[key] {
		changed.Raise()
	}
}

func (l *line) wakeAll() {
	for key := range l.waiters {
		l.wake(key)
	}
}
