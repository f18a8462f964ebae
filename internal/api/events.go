package api

import (
	"math"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/tenure-db/tenure/internal/api/reply"
	"github.com/tenure-db/tenure/internal/share"
	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/state/watch"
)

const (
	// A stream's batches of events start small. They grow while its client keeps
	// taking them and the watch budget has room.
	minBatchBytes = 32 << 10
	maxBatchBytes = 512 << 10
	// pieceBytes is how much of a large revision is in hand at a time.
	pieceBytes = 1 << 20
	// Responses of up to smallEventsBytes are not charged one by one, but
	// together whenever they add up to that much.
	smallEventsBytes = 8 << 10
	// eventFramingBytes is the most that an event adds to its key-values.
	eventFramingBytes = 20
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

// deliver sends what is due, but leaves the rest for later after a while, so
// that requests are heard however busy the stream is.
func (w *watchCall) deliver() error {
	defer func() {
		w.awaited.Repay()
		w.awaited = nil
	}()
	for range 64 {
		r, due, err := w.stream.NextWithin(w.batchBytes, pieceBytes)
		if err != nil {
			return err
		}
		// After Next, so that no event passes a revocation that preceded it.
		if err := w.enforcePermissions(); err != nil || !due {
			return err
		}
		g, open := w.grants[r.ID]
		switch {
		case !open && r.ID != watch.AllWatchers:
		case len(r.Events) > 0:
			err = w.sendEvents(r, g.fragment)
			w.accountSoFar(0, g.key, nil)
		default:
			err = w.sendProgressOrEnd(r)
		}
		if err != nil {
			return err
		}
	}
	w.stream.Yield()
	return nil
}

func (w *watchCall) sendProgressOrEnd(r watch.Response) error {
	if r.Compacted != 0 {
		w.drop(r.ID)
	}
	return w.sendNotice(&pb.WatchResponse{Header: w.api.Header(r.Revision), WatchId: r.ID, Canceled: r.Compacted != 0, CompactRevision: r.Compacted})
}

// sendNotice sends a response that has no events.
func (w *watchCall) sendNotice(response *pb.WatchResponse) error {
	m, err := reply.Encode(response)
	if err != nil {
		return err
	}
	return w.sendSmall(m)
}

// sendSmall sends a small response, with a loan for it and those before it if
// they add up to enough. That keeps most of them away from the budget's lock.
func (w *watchCall) sendSmall(m *reply.Message) error {
	w.uncharged += int64(m.Len()) + queuedBytes
	if w.uncharged < smallEventsBytes {
		return w.send(m, share.Loans{})
	}
	loan := w.api.budgets.events.NewLoan(w.client)
	if err := loan.Cover(&w.ctx, w.uncharged+includedBytes); err != nil {
		loan.Repay()
		return err
	}
	w.uncharged = 0
	return w.send(m, share.Loans{loan})
}

// sendEvents sends a batch, which may be the first piece of a revision. If the
// budget has no room, it puts the batch back and waits holding nothing.
func (w *watchCall) sendEvents(r watch.Response, fragment bool) error {
	size := r.Rest.Bytes + int64(r.Rest.Events)*eventFramingBytes
	for i := range r.Events {
		size += int64(reply.FieldBytes(eventBytes(&r.Events[i])))
	}
	if size <= smallEventsBytes && r.Rest.Events == 0 {
		m := newEventsMessage(r.ID, size)
		for i := range r.Events {
			addEvent(m, &r.Events[i])
		}
		m.Header(w.api.node.Status(), r.Revision)
		w.batchBytes = minBatchBytes
		return w.sendSmall(m)
	}

	maxBytes := math.MaxInt
	if fragment {
		maxBytes = w.api.maxMessageBytes()
		size = min(size, int64(maxBytes)+pieceBytes)
	}
	if size > w.largestResponse() {
		return w.cancel(r.ID, errRevisionTooLarge)
	}
	budget := w.api.budgets.events
	if w.awaited == nil {
		w.awaited = budget.NewLoan(w.client)
	}
	if cost := w.cost(size) + includedBytes; !w.awaited.TryCover(cost) {
		w.stream.Unread()
		w.awaited.Repay()
		w.awaited = budget.NewLoan(w.client)
		w.batchBytes = minBatchBytes
		return w.awaited.Cover(&w.ctx, cost)
	}
	loan := w.awaited
	w.awaited = nil
	if size >= int64(w.batchBytes) && budget.Used() < budget.Limit()/2 {
		w.batchBytes = min(2*w.batchBytes, maxBatchBytes)
	} else {
		w.batchBytes = minBatchBytes
	}
	return w.sendCovered(r, size, maxBytes, loan)
}

// sendCovered sends a batch that a loan covers, in fragments if it would take
// maxBytes. It waits until the client has taken a large response, so that a
// stalled client holds only one.
func (w *watchCall) sendCovered(r watch.Response, size int64, maxBytes int, loan *share.Loan) error {
	m, err := w.gather(r, size, maxBytes)
	w.stream.Release()
	if m == nil {
		loan.Repay()
		return err
	}
	loan.Set(w.cost(int64(m.Len())) + w.uncharged + includedBytes)
	w.uncharged = 0
	if err := w.send(m, share.Loans{loan}); err != nil || size <= smallReadBytes {
		return err
	}
	return loan.AwaitRepaid(&w.ctx)
}

// gather encodes a batch piece by piece, and sends every fragment but the last,
// which it returns. It returns no message if the watcher ended midway.
func (w *watchCall) gather(r watch.Response, size int64, maxBytes int) (*reply.Message, error) {
	m := newEventsMessage(r.ID, size)
	empty := m.Len()
	for {
		for i := range r.Events {
			e := &r.Events[i]
			if m.Len() > empty && m.Len()+reply.FieldBytes(eventBytes(e))+reply.EnvelopeBytes >= maxBytes {
				if err := w.sendFragment(m, r.Revision); err != nil {
					return nil, err
				}
				m = newEventsMessage(r.ID, size)
			}
			addEvent(m, e)
		}
		if r.Rest.Events == 0 {
			m.Header(w.api.node.Status(), r.Revision)
			return m, nil
		}
		var err error
		r, _, err = w.stream.NextWithin(w.batchBytes, pieceBytes)
		if err != nil {
			return nil, err
		}
		if r.Compacted != 0 {
			return nil, w.sendProgressOrEnd(r)
		}
	}
}

// sendFragment waits until the client has taken a fragment. The batch's loan
// covers its bytes, and its own is there to show whether the client stalls.
func (w *watchCall) sendFragment(m *reply.Message, revision int64) error {
	m.Flag(watchFragment, true)
	m.Header(w.api.node.Status(), revision)
	loan := w.api.budgets.events.NewLoan(w.client)
	loan.Set(includedBytes)
	if err := w.send(m, share.Loans{loan}); err != nil {
		return err
	}
	return loan.AwaitRepaid(&w.ctx)
}

func newEventsMessage(id, size int64) *reply.Message {
	m := reply.NewMessage(int(size))
	m.Varint(watchID, id)
	return m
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
