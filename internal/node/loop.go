package node

import (
	"errors"
	"runtime"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/node/replica"
	"github.com/tenure-db/tenure/internal/storage/store"
)

// maxEvents bounds what waits for the loop. Senders block when it is reached.
const maxEvents = 256

// loop is the goroutine that owns the replica. It never waits for a write to a
// disk. It does read the log from disk, for a follower that lags behind its tail.
type loop struct {
	*Node
	replica *replica.Replica
	epoch   time.Time
	// staged is the snapshot that the replica has accepted and not yet handed on.
	staged store.Replacement

	lastLeader, lastLeaderTerm uint64
	lastLed                    time.Duration // When a leader was last known.
	// lastHeartbeat is when this member last sent one, in the term heartbeatTerm.
	lastHeartbeat time.Duration
	heartbeatTerm uint64
}

// tell runs event on the loop, unless the member stops first.
func (n *Node) tell(event func(*replica.Replica)) {
	select {
	case n.events <- event:
	case <-n.ctx.Done():
	}
}

// ask runs question on the loop and waits. It gives zero if the member stops.
func ask[T any](n *Node, question func(*replica.Replica) T) (answer T) {
	answered := make(chan T, 1)
	n.tell(func(r *replica.Replica) { answered <- question(r) })
	select {
	case answer = <-answered:
	case <-n.ctx.Done():
	}
	return answer
}

func (l *loop) run() error {
	timer := time.NewTimer(0)
	defer timer.Stop()
	wake := time.Duration(-1)
	for {
		select {
		case event := <-l.events:
			event(l.replica)
		case <-l.inbox.filled:
		case <-l.reads.opened:
		case <-timer.C:
			wake = -1
		case <-l.ctx.Done():
			return nil
		}
		// The scheduler runs a goroutine straight after the one that woke it. The
		// others that are ready have more for this turn, so they go first.
		runtime.Gosched()
		for range len(l.events) {
			(<-l.events)(l.replica)
		}
		_ = l.inbox.drain(l.takeCalls)
		if b := l.reads.take(); b != nil {
			b.began = time.Since(l.epoch)
			l.replica.Read(&b.read)
		}

		now := time.Since(l.epoch)
		l.replica.SetTimeOfDay(time.Now().UnixMilli())
		work := l.replica.Turn(now)
		l.report(now)
		l.carryOut(work, now)
		if work.Wake != wake {
			wake = work.Wake
			timer.Reset(wake - now)
		}
	}
}

func (l *loop) takeCalls(calls []*Call) error {
	l.renewals.seal()
	for _, c := range calls {
		l.replica.Submit(&c.request)
	}
	return nil
}

func (l *loop) carryOut(work *replica.Work, now time.Duration) {
	for _, e := range work.Send {
		if e.Raft.GetType() == raftpb.MsgHeartbeat {
			l.noteHeartbeat(e.Raft.GetTerm(), now)
		}
		if e.Raft.GetType() == raftpb.MsgSnap {
			l.running.Go(func() { l.sendSnapshot(e.Raft) })
		} else if !l.transport.Send(e.To, e.Message) {
			l.replica.Dropped(e.To)
		}
	}
	if len(work.Appends) > 0 || work.Truncate != 0 {
		l.logJobs.push(logJob{appends: slices.Clone(work.Appends), staged: l.staged, truncate: work.Truncate})
		l.staged = nil
	}
	for _, a := range work.Committed {
		l.stateJobs.push(stateJob{entries: a})
	}
	if work.Flush {
		l.flushes.Raise()
	}
	for _, req := range work.Answered {
		l.finish(req.Owner.(*Call))
	}
	for _, read := range work.Reads {
		if read.Err != nil {
			l.metrics.failedReads.Inc()
		}
		b := read.Owner.(*barrier)
		if now-b.began > slowRead {
			l.metrics.slowReads.Inc()
		}
		close(b.done)
	}
	for _, late := range work.Lateness {
		l.metrics.lateness.Observe(late.Seconds())
	}
	if work.LostClock > 0 {
		l.metrics.lostClock.Add(work.LostClock.Seconds())
	}
}

func (l *loop) noteHeartbeat(term uint64, now time.Duration) {
	if term == l.heartbeatTerm && now-l.lastHeartbeat > 2*l.cfg.Heartbeat {
		l.metrics.lateHeartbeats.Inc()
	}
	l.heartbeatTerm = term
	l.lastHeartbeat = now
}

func (l *loop) finish(c *Call) {
	switch err := c.request.Result.Err; {
	case err == nil:
	case errors.Is(err, rpctypes.ErrGRPCRequestTooManyRequests):
		l.metrics.classes[replica.ClassOf(c.request.Command.Kind)].refused.Inc()
	case status.Code(err) == codes.Unavailable:
		l.metrics.failedProposals.Inc()
	}
	close(c.done)
}

// report shows the replica's status to other goroutines.
func (l *loop) report(now time.Duration) {
	s := l.replica.Status()
	if before := l.status.Load(); s != *before {
		l.status.Store(new(s))
		if s.Leader == 0 && before.Leader != 0 {
			l.logger.Info("lost the leader", "leader", hex(before.Leader), "term", s.Term)
		}
	}
	l.metrics.observeQueues(l.replica)
	if s.Leader == 0 || s.LeftOut {
		if now-l.lastLed >= 3*l.cfg.ElectionTimeout {
			l.leaderless.Raise()
		}
		return
	}
	l.lastLed = now
	if s.Leader != l.lastLeader || s.Term != l.lastLeaderTerm {
		l.lastLeader = s.Leader
		l.lastLeaderTerm = s.Term
		l.metrics.leaderChanges.Inc()
		l.logger.Info("elected leader", "leader", hex(s.Leader), "term", s.Term, "is-this-member", l.leads())
	}
}
