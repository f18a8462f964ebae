package replica

import (
	"cmp"
	"container/heap"
	"slices"
	"time"
)

const (
	// maxShrink is how many times smaller than its full size a window may become.
	maxShrink = 16
	// One client has at most this part of the window's calls. More would not make
	// it faster, and would only make the pipeline longer for everyone.
	clientsInWindow = 4
	// A client that has sent less than this part of the window is light.
	lightInWindow = 64
	// Light clients may together overfill the window by this part.
	lightReserve = 4
	// So few waiting commands are never refused on an estimate. Where a window is
	// one or two commands, as on a thin link, the estimate is too rough.
	fewWaiting = 3
)

// Load is an amount of work in progress.
type Load struct{ Calls, Bytes int }

func (l *Load) add(req *Request) {
	l.Calls++
	l.Bytes += len(req.Command.Body)
}

func (l *Load) remove(req *Request) {
	l.Calls--
	l.Bytes -= len(req.Command.Body)
}

// fairQueue shares one member's way into the log between its clients.
//
// Only a window's worth of commands is sent at a time, which is enough to keep the
// cluster busy. The rest wait here, where they can still be reordered or dropped.
// The client that has sent least goes next, and when too much waits, the client
// that holds most loses its newest command. So a flood costs the flooder.
type fairQueue struct {
	// window shrinks from fullWindow while the cluster is too slow to answer that
	// much within the target time.
	window, fullWindow Load
	// allowance bounds what is sent and waiting together.
	allowance Load
	target    time.Duration

	held, sent Load
	sentLight  Load
	// delay is a moving average of the time from sending to the answer.
	delay    time.Duration
	courtesy courtesy

	// clients holds those with a command in the queue.
	clients map[string]*client
	// Both heaps hold the clients whose commands wait.
	leastSent, mostHeld clientHeap
	turns               uint64
}

type client struct {
	name       string
	held, sent Load
	waiting    []*Request
	// turn is when it was last served or began to wait. It decides between equals.
	turn uint64
	// places are its indexes in the two heaps.
	places [2]int
}

// share is a request's standing in its queue.
type share struct {
	client *client
	light  bool
	// windowBytes is the size of the window in which it was sent.
	windowBytes int
}

func newFairQueue(window, allowance Load, target time.Duration) *fairQueue {
	q := &fairQueue{window: window, fullWindow: window, allowance: allowance, target: target, clients: map[string]*client{}}
	q.leastSent = clientHeap{place: 0, compare: func(a, b *client) int {
		return cmp.Or(cmp.Compare(q.weigh(a.sent), q.weigh(b.sent)), cmp.Compare(a.turn, b.turn))
	}}
	q.mostHeld = clientHeap{place: 1, compare: func(a, b *client) int {
		return cmp.Or(cmp.Compare(q.weigh(b.held), q.weigh(a.held)), cmp.Compare(b.turn, a.turn))
	}}
	return q
}

// weigh gives calls and bytes one measure: the parts of a full window that they take.
func (q *fairQueue) weigh(l Load) float64 {
	return float64(l.Calls)/float64(q.fullWindow.Calls) + float64(l.Bytes)/float64(q.fullWindow.Bytes)
}

// add takes a request, and reports whether it may be sent at once.
func (q *fairQueue) add(req *Request) (send bool) {
	c := q.clients[req.Client]
	if c == nil {
		c = &client{name: req.Client}
		q.clients[c.name] = c
	}
	req.share = share{client: c}
	c.held.add(req)
	q.held.add(req)
	if len(c.waiting) > 0 {
		c.waiting = append(c.waiting, req)
		q.reorder(c)
		return false
	}
	if q.leastSent.Len() == 0 && q.hasRoom(c) {
		q.send(req)
		return true
	}
	if q.isLight(req) {
		req.share.light = true
		q.sentLight.add(req)
		q.send(req)
		return true
	}
	c.waiting = append(c.waiting, req)
	q.stamp(c)
	heap.Push(&q.leastSent, c)
	heap.Push(&q.mostHeld, c)
	return false
}

// hasRoom is true of an empty window, however large the command.
func (q *fairQueue) hasRoom(c *client) bool {
	if q.courtesy.active && q.sent.Bytes-q.sentLight.Bytes >= q.fullWindow.Bytes/courteousPart {
		return false
	}
	return q.sent.Calls < q.window.Calls && q.sent.Bytes < q.window.Bytes && c.sent.Calls < q.window.Calls/clientsInWindow
}

// isLight reports whether a request is so little that it need not wait for the
// window. Its client then pays one commit for it, and not two.
func (q *fairQueue) isLight(req *Request) bool {
	reserve := Load{Calls: q.window.Calls / lightReserve, Bytes: q.window.Bytes / lightReserve}
	return q.weigh(req.share.client.held) <= 1.0/lightInWindow &&
		q.sentLight.Calls < reserve.Calls && q.sentLight.Bytes < reserve.Bytes && q.held.Calls <= q.allowance.Calls
}

func (q *fairQueue) send(req *Request) {
	req.share.client.sent.add(req)
	q.sent.add(req)
	req.share.windowBytes = q.window.Bytes
}

func (q *fairQueue) stamp(c *client) {
	q.turns++
	c.turn = q.turns
}

// next returns the waiting request that is to be sent now, or nil.
func (q *fairQueue) next() *Request {
	if q.leastSent.Len() == 0 || !q.hasRoom(q.leastSent.clients[0]) {
		return nil
	}
	c := q.leastSent.clients[0]
	req := c.waiting[0]
	c.waiting[0] = nil
	c.waiting = c.waiting[1:]
	q.send(req)
	q.stamp(c)
	q.reorder(c)
	return req
}

// overloaded reports whether more waits than fits the allowance, or than the
// cluster gets through in the target time. It gets through one window in each delay.
func (q *fairQueue) overloaded() bool {
	if q.mostHeld.Len() == 0 {
		return false
	}
	if q.held.Calls > q.allowance.Calls || q.held.Bytes > q.allowance.Bytes {
		return true
	}
	waiting := Load{Calls: q.held.Calls - q.sent.Calls, Bytes: q.held.Bytes - q.sent.Bytes}
	return waiting.Calls > fewWaiting && q.weigh(waiting)*q.delay.Seconds() > q.weigh(q.sent)*q.target.Seconds()
}

// evict removes the newest waiting request of the client that holds most.
func (q *fairQueue) evict() *Request {
	c := q.mostHeld.clients[0]
	last := len(c.waiting) - 1
	req := c.waiting[last]
	c.waiting = slices.Delete(c.waiting, last, last+1)
	q.forget(req)
	q.reorder(c)
	return req
}

// remove takes out the waiting requests that match.
func (q *fairQueue) remove(match func(*Request) bool) (removed []*Request) {
	for _, c := range slices.Clone(q.leastSent.clients) {
		c.waiting = slices.DeleteFunc(c.waiting, func(req *Request) bool {
			if !match(req) {
				return false
			}
			q.forget(req)
			removed = append(removed, req)
			return true
		})
		q.reorder(c)
	}
	return removed
}

// measure takes the time that a sent request took. If that is too long, the window
// becomes what the cluster would have answered in time, and otherwise it grows back.
func (q *fairQueue) measure(req *Request, took time.Duration) {
	// The average spans about one window, however many requests that is.
	q.delay += (took - q.delay) / time.Duration(min(q.sent.Calls, 64))
	if took <= q.target {
		q.window.Bytes = min(q.window.Bytes+len(req.Command.Body)/2+1, q.fullWindow.Bytes)
		return
	}
	// It halves at most, since the cause may be one stall and not the window's size.
	inTime := int(float64(req.share.windowBytes) * max(q.target.Seconds()/took.Seconds(), 0.5))
	q.window.Bytes = max(min(q.window.Bytes, inTime), q.fullWindow.Bytes/maxShrink)
}

// finish forgets a request that was sent.
func (q *fairQueue) finish(req *Request) {
	c := req.share.client
	c.sent.remove(req)
	q.sent.remove(req)
	if req.share.light {
		q.sentLight.remove(req)
	}
	q.forget(req)
	if len(c.waiting) > 0 {
		q.reorder(c)
	}
}

func (q *fairQueue) forget(req *Request) {
	c := req.share.client
	c.held.remove(req)
	q.held.remove(req)
	if c.held.Calls == 0 {
		delete(q.clients, c.name)
	}
}

// reorder follows a change to a client that is in the heaps.
func (q *fairQueue) reorder(c *client) {
	for _, h := range []*clientHeap{&q.leastSent, &q.mostHeld} {
		if len(c.waiting) == 0 {
			heap.Remove(h, c.places[h.place])
		} else {
			heap.Fix(h, c.places[h.place])
		}
	}
}

// clientHeap implements heap.Interface.
type clientHeap struct {
	clients []*client
	place   int // Which of a client's places this heap keeps.
	compare func(a, b *client) int
}

func (h *clientHeap) Len() int           { return len(h.clients) }
func (h *clientHeap) Less(i, j int) bool { return h.compare(h.clients[i], h.clients[j]) < 0 }

func (h *clientHeap) Swap(i, j int) {
	h.clients[i], h.clients[j] = h.clients[j], h.clients[i]
	h.clients[i].places[h.place] = i
	h.clients[j].places[h.place] = j
}

func (h *clientHeap) Push(item any) {
	c := item.(*client)
	c.places[h.place] = len(h.clients)
	h.clients = append(h.clients, c)
}

func (h *clientHeap) Pop() any {
	last := len(h.clients) - 1
	c := h.clients[last]
	h.clients = slices.Delete(h.clients, last, last+1)
	return c
}
