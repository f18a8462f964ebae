package replica

import (
	"cmp"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/wire"
)

// Request is a command on its way. The replica owns it until it comes back in
// Work.Answered, which it does exactly once.
type Request struct {
	Command wire.Command
	// Client names whoever made the command. Clients get equal shares of a busy member.
	Client string
	// Patience, unless zero, is how long the client will wait. Abandoned, unless
	// nil, is closed if it stops waiting. A command that nobody waits for is
	// dropped, if it has not yet been sent.
	Patience  time.Duration
	Abandoned <-chan struct{}
	// Owner is the caller's, to find whoever waits.
	Owner any

	Result state.Result

	// deadline is when the request times out, and wantedBy when its client leaves.
	deadline, wantedBy time.Duration
	share              share
	// term is the one term in which the command can enter the log, or zero
	// while it has not been sent. sentAt is when it last was.
	term   uint64
	sentAt time.Duration
	// batch is the number of the batch in which it was forwarded in that term.
	batch uint64
}

func (req *Request) abandoned() bool {
	select {
	case <-req.Abandoned:
		return true
	default:
		return false
	}
}

// requests holds the commands that admission has let through, until they are answered.
type requests struct {
	// open[i] has sequence number first+i, and is nil once answered.
	open  []*Request
	first uint64
	// unsent is where in open to start looking for commands to send.
	unsent  int
	batches uint64
}

// begin numbers a request, for the next dispatch.
func (r *Replica) begin(req *Request) {
	q := &r.requests
	req.Command.Origin = r.cfg.Origin
	req.Command.Member = r.cfg.ID
	req.Command.Seq = q.first + uint64(len(q.open))
	q.open = append(q.open, req)
}

// find returns the open request with a sequence number, or nil.
func (q *requests) find(seq uint64) *Request {
	if i := seq - q.first; i < uint64(len(q.open)) {
		return q.open[i]
	}
	return nil
}

func (r *Replica) answer(req *Request, result state.Result) {
	req.Result = result
	r.work.Answered = append(r.work.Answered, req)
}

// finish answers an open request, and gives its room to others.
func (r *Replica) finish(req *Request, result state.Result) {
	r.requests.open[req.Command.Seq-r.requests.first] = nil
	r.release(req)
	r.answer(req, result)
}

// dispatch hands unsent commands to the leader, if one can be reached.
func (r *Replica) dispatch() {
	q := &r.requests
	if q.unsent == len(q.open) || (r.leader == nil && !r.reachable(r.status.Leader)) {
		return
	}
	// Renewals have batches of their own, which the transport lets overtake.
	var renewals, others forwardBatch
	for _, req := range q.open[q.unsent:] {
		if req == nil || req.term != 0 {
			continue
		}
		if req.abandoned() {
			r.finish(req, state.Result{Err: rpctypes.ErrGRPCCanceled})
			continue
		}
		req.term = r.status.Term
		req.sentAt = r.now
		switch {
		case r.leader != nil:
			r.leader.queue.add(req.Command)
		case isRenewal(req):
			r.addToBatch(&renewals, req)
		default:
			r.addToBatch(&others, req)
		}
	}
	r.forward(&renewals)
	r.forward(&others)
	q.unsent = len(q.open)
}

// forwardBatch is commands that will go to the leader in one message.
type forwardBatch struct {
	number   uint64
	commands []wire.Command
	bytes    int
}

func (r *Replica) addToBatch(b *forwardBatch, req *Request) {
	if b.commands == nil {
		b.commands = make([]wire.Command, 0, min(len(r.requests.open)-r.requests.unsent, maxEntryCommands))
	}
	b.commands = append(b.commands, req.Command)
	b.bytes += req.Command.Size()
	if b.number == 0 {
		r.requests.batches++
		b.number = r.requests.batches
	}
	req.batch = b.number
	if b.bytes >= r.entryBytes() || len(b.commands) == maxEntryCommands {
		r.forward(b)
	}
}

func (r *Replica) forward(b *forwardBatch) {
	if len(b.commands) == 0 {
		return
	}
	r.send(r.status.Leader, wire.Message{Forward: &wire.Forward{
		Term: r.status.Term, Origin: r.cfg.Origin, Number: b.number, Commands: b.commands,
	}})
	*b = forwardBatch{}
}

// forwardAgain repeats the batches that a broken link may have lost. They keep
// their numbers, by which the leader skips those that it has had.
func (r *Replica) forwardAgain() {
	sent := slices.DeleteFunc(slices.Clone(r.requests.open), func(req *Request) bool {
		return req == nil || req.term != r.status.Term || isRenewal(req)
	})
	slices.SortStableFunc(sent, func(a, b *Request) int { return cmp.Compare(a.batch, b.batch) })
	var b forwardBatch
	for _, req := range sent {
		if req.batch != b.number {
			r.forward(&b)
			b.number = req.batch
		}
		b.commands = append(b.commands, req.Command)
	}
	r.forward(&b)
}

// settleRequests answers the commands that applied, and decides what becomes of
// those that did not.
func (r *Replica) settleRequests(a ApplyResult, termBefore uint64) {
	q := &r.requests
	for _, result := range a.Results {
		if req := q.find(result.Seq); req != nil {
			r.finish(req, result)
		}
	}
	switch {
	case a.installed:
		// The snapshot may or may not include a command that was sent.
		q.resend(isRenewal)
		for _, req := range q.open {
			if req != nil && req.term != 0 {
				r.finish(req, state.Result{Err: rpctypes.ErrGRPCTimeoutDueToConnectionLost})
			}
		}
	case a.View.Term > termBefore:
		// The log has moved past the term of these commands without them, so
		// they never will apply, and sending them again is safe.
		q.resend(func(req *Request) bool { return req.term < a.View.Term })
	}
}

func (q *requests) resend(which func(*Request) bool) {
	for _, req := range q.open {
		if req != nil && which(req) {
			req.term = 0
		}
	}
	q.unsent = 0
}

func (q *requests) dropAnswered() {
	answered := 0
	for answered < len(q.open) && q.open[answered] == nil {
		answered++
	}
	q.open = q.open[answered:]
	q.first += uint64(answered)
	q.unsent = max(q.unsent-answered, 0)
}

func (r *Replica) expireRequests() {
	for _, req := range r.requests.open {
		if req == nil || r.now < req.deadline {
			continue
		}
		err := rpctypes.ErrGRPCTimeout
		if req.term != 0 && req.term != r.status.Term {
			err = rpctypes.ErrGRPCTimeoutDueToLeaderFail
		}
		r.finish(req, state.Result{Err: err})
	}
}
