package replica

import (
	"bytes"
	"encoding/binary"
	"slices"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/raft/v3"

	"github.com/tenure-db/tenure/internal/state"
)

// reads holds linearizable reads. One question to the leader is out at a time,
// and serves every read that arrived before it was asked.
type reads struct {
	waiting []*Request // Arrived since the question was asked.
	asked   []*Request
	// question identifies what was asked, and is nil if it must be asked anew.
	question  []byte
	questions uint64
	ageTicks  int
	confirmed []confirmedRead
}

// confirmedRead may go ahead once the view has reached both index and term.
type confirmedRead struct {
	*Request
	index, term uint64
}

// Read takes a request that is answered once the applied view includes every
// write acknowledged so far, on any member.
func (r *Replica) Read(req *Request) { r.reads.waiting = append(r.reads.waiting, req) }

func (rd *reads) pending() bool { return len(rd.waiting)+len(rd.asked)+len(rd.confirmed) > 0 }

func (rd *reads) askAgain() { rd.question = nil }

func (r *Replica) askReadIndex() {
	rd := &r.reads
	if rd.question != nil || len(rd.waiting)+len(rd.asked) == 0 || r.status.Leader == raft.None {
		return
	}
	rd.asked, rd.waiting = append(rd.asked, rd.waiting...), emptied(rd.waiting)
	rd.questions++
	rd.question = binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, r.cfg.Origin), rd.questions)
	rd.ageTicks = 0
	r.raft.ReadIndex(rd.question)
}

func (r *Replica) takeReadIndex(answer raft.ReadState) {
	rd := &r.reads
	if rd.question == nil || !bytes.Equal(answer.RequestCtx, rd.question) {
		return
	}
	// A lone voter answers before it has committed in its term, when its commit
	// index may still be short of what it acknowledged before a crash. Waiting
	// for an entry of this term covers that.
	for _, req := range rd.asked {
		rd.confirmed = append(rd.confirmed, confirmedRead{req, answer.Index, r.status.Term})
	}
	rd.asked, rd.question = emptied(rd.asked), nil
}

func (r *Replica) releaseReads() {
	r.reads.confirmed = slices.DeleteFunc(r.reads.confirmed, func(c confirmedRead) bool {
		ready := r.view.Index >= c.index && r.view.Term >= c.term
		if ready {
			r.answer(c.Request, state.Result{})
		}
		return ready
	})
}

func (r *Replica) expireReads() {
	rd := &r.reads
	expired := func(req *Request) bool {
		overdue := r.overdue(req)
		if overdue {
			r.answer(req, state.Result{Err: rpctypes.ErrGRPCTimeout})
		}
		return overdue
	}
	rd.waiting = slices.DeleteFunc(rd.waiting, expired)
	rd.asked = slices.DeleteFunc(rd.asked, expired)
	rd.confirmed = slices.DeleteFunc(rd.confirmed, func(c confirmedRead) bool { return expired(c.Request) })
	// A slow answer is not a lost one: each retry would only discard the answer
	// that is on its way, so retry no faster than an election would.
	if rd.ageTicks++; rd.ageTicks >= r.electionTicks() {
		rd.askAgain()
	}
}
