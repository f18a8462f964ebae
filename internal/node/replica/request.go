package replica

import (
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/wire"
)

// Request is a command on its way. The replica owns it until it comes
// back in Work.Answered, which it does exactly once.
type Request struct {
	Command wire.Command
	// Client names whoever made the command.
	Client string
	Result state.Result
	// Owner is the caller's, to find whoever waits.
	Owner any

	deadline time.Duration
	// term is the one term in which the command can enter the log, or zero
	// while it has not been sent.
	term uint64
}

// requests holds this process's unanswered commands. Their number is bounded by
// the caller's admission control.
type requests struct {
	// open[i] has sequence number first+i, and is nil once answered.
	open  []*Request
	first uint64
	// unsent is where in open to start looking for commands to send.
	unsent  int
	batches uint64
}

// Submit takes a command. Its Origin, Seq and Member are filled in here.
func (r *Replica) Submit(req *Request) {
	q := &r.requests
	req.Command.Origin, req.Command.Member = r.cfg.Origin, r.cfg.ID
	req.Command.Seq = q.first + uint64(len(q.open))
	q.open = append(q.open, req)
}

func (r *Replica) answer(req *Request, result state.Result) {
	req.Result = result
	r.work.Answered = append(r.work.Answered, req)
}

func (r *Replica) close(i int, result state.Result) {
	r.answer(r.requests.open[i], result)
	r.requests.open[i] = nil
}

// dispatch hands unsent commands to the leader, if one can be reached.
func (r *Replica) dispatch() {
	q := &r.requests
	if q.unsent == len(q.open) || (r.leader == nil && !r.reachable(r.status.Leader)) {
		return
	}
	var batch []wire.Command
	size := 0
	for _, req := range q.open[q.unsent:] {
		if req == nil || req.term != 0 {
			continue
		}
		req.term = r.status.Term
		if r.leader != nil {
			r.leader.enqueue(req.Command)
			continue
		}
		if batch == nil {
			batch = make([]wire.Command, 0, min(len(q.open)-q.unsent, maxEntryCommands))
		}
		batch, size = append(batch, req.Command), size+req.Command.Size()
		if size >= maxMessageBytes || len(batch) == maxEntryCommands {
			r.forward(batch)
			batch, size = nil, 0
		}
	}
	if batch != nil {
		r.forward(batch)
	}
	q.unsent = len(q.open)
}

func (r *Replica) forward(commands []wire.Command) {
	r.requests.batches++
	r.send(r.status.Leader, wire.Message{Forward: &wire.Forward{
		Term: r.status.Term, Origin: r.cfg.Origin, Number: r.requests.batches, Commands: commands,
	}})
}

// settleRequests answers the commands that applied, and decides what becomes of
// those that did not.
func (r *Replica) settleRequests(a ApplyResult, termBefore uint64) {
	q := &r.requests
	for _, result := range a.Results {
		if i := result.Seq - q.first; i < uint64(len(q.open)) && q.open[i] != nil {
			r.close(int(i), result)
		}
	}
	switch {
	case a.installed:
		// The snapshot may or may not include a command that was sent.
		r.resend(isRenewal)
		for i, req := range q.open {
			if req != nil && req.term != 0 {
				r.close(i, state.Result{Err: rpctypes.ErrGRPCTimeoutDueToConnectionLost})
			}
		}
	case a.View.Term > termBefore:
		// The log has moved past the term of these commands without them, so
		// they never will apply, and sending them again is safe.
		r.resend(func(req *Request) bool { return req.term < a.View.Term })
	}
	q.dropAnswered()
}

// isRenewal picks the one kind of command that is harmless to apply twice.
func isRenewal(req *Request) bool { return req.Command.Kind == wire.LeaseRenew }

func (r *Replica) resend(which func(*Request) bool) {
	for _, req := range r.requests.open {
		if req != nil && which(req) {
			req.term = 0
		}
	}
	r.requests.unsent = 0
}

func (q *requests) dropAnswered() {
	for len(q.open) > 0 && q.open[0] == nil {
		q.open, q.first, q.unsent = q.open[1:], q.first+1, max(q.unsent-1, 0)
	}
}

// overdue starts a request's time on the first tick that sees it.
func (r *Replica) overdue(deadline *time.Duration) bool {
	if *deadline == 0 {
		*deadline = r.now + r.cfg.RequestTimeout
	}
	return r.now >= *deadline
}

func (r *Replica) expireRequests() {
	for i, req := range r.requests.open {
		if req == nil || !r.overdue(&req.deadline) {
			continue
		}
		err := rpctypes.ErrGRPCTimeout
		if req.term != 0 && req.term != r.status.Term {
			err = rpctypes.ErrGRPCTimeoutDueToLeaderFail
		}
		r.close(i, state.Result{Err: err})
	}
	r.requests.dropAnswered()
}
