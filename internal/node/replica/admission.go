package replica

import (
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/wire"
)

// Class is a kind of work with a queue of its own, so that a flood of one kind
// cannot shut out another.
type Class int

const (
	// Writes may take up space.
	Writes Class = iota
	// Priority is the work that frees space or repairs the cluster.
	Priority
	Renewals
	// Classes is their number.
	Classes
)

// ClassOf returns the class of a kind of command.
func ClassOf(kind wire.Kind) Class {
	switch kind {
	case wire.Put, wire.Txn, wire.LeaseGrant, wire.Auth:
		return Writes
	case wire.LeaseRenew:
		return Renewals
	default:
		return Priority
	}
}

// DefaultPipelineBytes and DefaultBacklogBytes suit a member with no memory limit.
const (
	DefaultPipelineBytes = 4 << 20
	DefaultBacklogBytes  = 64 << 20
)

// admission holds the commands that this member has taken and not answered.
type admission struct {
	// submitted waits for the next turn, which knows the time.
	submitted []*Request
	queues    [Classes]*fairQueue
}

func newAdmission(cfg Config) admission {
	// A command may wait for a quarter of the request timeout to be sent, and for
	// another to apply. That leaves room for an error in either estimate.
	target := cfg.RequestTimeout / 4
	window := Load{Calls: 4096, Bytes: cfg.PipelineBytes}
	return admission{queues: [Classes]*fairQueue{
		Writes:   newFairQueue(window, Load{Calls: 5000, Bytes: cfg.BacklogBytes}, target),
		Priority: newFairQueue(window, Load{Calls: 5000, Bytes: cfg.BacklogBytes / 4}, target),
		Renewals: newFairQueue(Load{Calls: 160_000, Bytes: cfg.PipelineBytes}, Load{Calls: 200_000, Bytes: cfg.BacklogBytes / 4}, target),
	}}
}

// Submit takes a command. Its Origin, Seq and Member are filled in later.
func (r *Replica) Submit(req *Request) { r.admission.submitted = append(r.admission.submitted, req) }

// Load returns the commands of a class that have been taken and not answered.
func (r *Replica) Load(c Class) Load { return r.admission.queues[c].held }

func (r *Replica) queueOf(req *Request) *fairQueue {
	return r.admission.queues[ClassOf(req.Command.Kind)]
}

// admit lets through the commands that the cluster has room for, and refuses those
// that it could not get to in time. The others go on waiting.
func (r *Replica) admit() {
	a := &r.admission
	for _, q := range a.queues {
		r.beginWaiting(q)
	}
	for _, req := range a.submitted {
		req.deadline = r.now + r.cfg.RequestTimeout
		req.wantedBy = req.deadline
		if req.Patience > 0 && req.Patience < r.cfg.RequestTimeout {
			req.wantedBy = r.now + req.Patience
		}
		if r.queueOf(req).add(req) {
			r.begin(req)
		}
	}
	a.submitted = emptied(a.submitted)
	for _, q := range a.queues {
		r.beginWaiting(q)
		for q.overloaded() {
			r.refuse(q.evict())
		}
	}
}

// beginWaiting fills the window from the commands that wait. Under lasting overload
// each has waited as long as it can, so sending those with little time left would
// spend the cluster's whole capacity on answers that come too late.
func (r *Replica) beginWaiting(q *fairQueue) {
	for req := q.next(); req != nil; req = q.next() {
		if r.now+q.delay*3/2 <= req.wantedBy {
			r.begin(req)
			continue
		}
		q.finish(req)
		r.refuse(req)
	}
}

func (r *Replica) refuse(req *Request) {
	r.answer(req, state.Result{Err: rpctypes.ErrGRPCRequestTooManyRequests})
}

// release gives back the room of a command that was let through. The time that it
// took, if it was sent at all, tells the queue how fast the cluster is.
func (r *Replica) release(req *Request) {
	q := r.queueOf(req)
	if req.term != 0 {
		q.measure(req, r.now-req.sentAt)
		q.courtesy.observe(req, r.now)
	}
	q.finish(req)
}

// expireWaiting drops the waiting commands whose clients have left or are about to.
func (r *Replica) expireWaiting() {
	for _, q := range r.admission.queues {
		for _, req := range q.remove(func(req *Request) bool { return r.now >= req.wantedBy || req.abandoned() }) {
			r.refuse(req)
		}
	}
}

func (a *admission) idle() bool {
	for _, q := range a.queues {
		if q.held.Calls > 0 {
			return false
		}
	}
	return true
}
