package peer

import (
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/tenure-db/tenure/internal/wake"
	"github.com/tenure-db/tenure/internal/wire"
)

// largeAppendBytes is the size from which it pays not to send an append twice.
const largeAppendBytes = 16 << 10

// queue holds the messages that wait for one lane.
type queue struct {
	limitBytes int
	filled     wake.Signal
	gauge      prometheus.Gauge
	// clock gives the value of a ping: a time that is never zero.
	clock func() uint64

	mu       sync.Mutex
	accepts  bool
	messages []wire.Message
	bytes    int
	// underWay is the last large append, until a later ping has come back.
	underWay appendMark
}

// appendMark says where an append begins, and when it was queued.
type appendMark struct{ term, index, queued uint64 }

func (q *queue) open() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.accepts = true
}

func (q *queue) isOpen() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.accepts
}

// close empties the queue, and returns how many messages that drops.
func (q *queue) close() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	dropped := len(q.messages)
	q.gauge.Sub(float64(q.bytes))
	q.accepts = false
	q.messages = nil
	q.bytes = 0
	q.underWay = appendMark{}
	return dropped
}

// push reports whether there was room for the message.
func (q *queue) push(m wire.Message) bool {
	size := m.Size()
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.accepts || q.bytes >= q.limitBytes {
		return false
	}
	if size >= largeAppendBytes && len(m.Raft.GetEntries()) > 0 && q.repeats(m) {
		m = wire.Message{Ping: q.clock()}
		size = m.Size()
	}
	q.messages = append(q.messages, m)
	q.bytes += size
	q.gauge.Add(float64(size))
	q.filled.Raise()
	return true
}

// repeats reports whether an append begins where one that is under way does.
// While raft probes a follower, it sends its append again for each heartbeat that
// is answered. Heartbeats overtake appends, so on a thin link the copies would
// pile up faster than they leave. A ping goes instead, and once that is back the
// next copy may go: the first was then delivered, and perhaps discarded.
func (q *queue) repeats(m wire.Message) bool {
	if q.underWay.term == m.Raft.GetTerm() && q.underWay.index == m.Raft.GetIndex() {
		return true
	}
	q.underWay = appendMark{m.Raft.GetTerm(), m.Raft.GetIndex(), q.clock()}
	return false
}

// delivered records that all which was queued before a ping has arrived.
func (q *queue) delivered(ping uint64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if ping > q.underWay.queued {
		q.underWay = appendMark{}
	}
}

// take moves up to a frame's worth of messages to batch, and returns their size.
func (q *queue) take(batch []wire.Message) ([]wire.Message, int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	n := 0
	size := 0
	for n < len(q.messages) && size < frameBytes {
		size += q.messages[n].Size()
		n++
	}
	batch = append(batch, q.messages[:n]...)
	clear(q.messages[:n])
	if n == len(q.messages) {
		q.messages = q.messages[:0]
	} else {
		q.messages = q.messages[n:]
		q.filled.Raise()
	}
	q.bytes -= size
	q.gauge.Sub(float64(size))
	return batch, size
}
