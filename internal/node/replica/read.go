package replica

import (
	"bytes"
	"encoding/binary"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/raft/v3"
)

// Read is a wait until the applied view includes every write acknowledged so far,
// on any member. The replica owns it until it comes back in Work.Reads, which it
// does exactly once.
type Read struct {
	// Err is set if the cluster gave no answer in time.
	Err error
	// Owner is the caller's, to find whoever waits.
	Owner any

	deadline time.Duration
	// Once confirmed, the read may go ahead when the view has reached both.
	index, term uint64
}

// reads holds linearizable reads. One question to the leader is out at a time,
// and serves every read that arrived before it was asked.
type reads struct {
	waiting []*Read // Arrived since the question was asked.
	asked   []*Read
	// question identifies what was asked, and is nil if it must be asked anew.
	question  []byte
	questions uint64
	ageTicks  int
	confirmed []*Read
}

// Read takes a linearizable read.
func (r *Replica) Read(read *Read) { r.reads.waiting = append(r.reads.waiting, read) }

func (rd *reads) pending() bool { return len(rd.waiting)+len(rd.asked)+len(rd.confirmed) > 0 }

func (rd *reads) askAgain() { rd.question = nil }

func (r *Replica) askReadIndex() {
	rd := &r.reads
	if rd.question != nil || len(rd.waiting)+len(rd.asked) == 0 || r.status.Leader == raft.None {
		return
	}
	rd.asked = append(rd.asked, rd.waiting...)
	rd.waiting = emptied(rd.waiting)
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
	for _, read := range rd.asked {
		read.index = answer.Index
		read.term = r.status.Term
	}
	rd.confirmed = append(rd.confirmed, rd.asked...)
	rd.asked = emptied(rd.asked)
	rd.question = nil
}

func (r *Replica) releaseReads() {
	r.reads.confirmed = slices.DeleteFunc(r.reads.confirmed, func(read *Read) bool {
		ready := r.view.Index >= read.index && r.view.Term >= read.term
		if ready {
			r.work.Reads = append(r.work.Reads, read)
		}
		return ready
	})
}

func (r *Replica) expireReads() {
	rd := &r.reads
	expired := func(read *Read) bool {
		overdue := r.overdue(&read.deadline)
		if overdue {
			read.Err = rpctypes.ErrGRPCTimeout
			r.work.Reads = append(r.work.Reads, read)
		}
		return overdue
	}
	rd.waiting = slices.DeleteFunc(rd.waiting, expired)
	rd.asked = slices.DeleteFunc(rd.asked, expired)
	rd.confirmed = slices.DeleteFunc(rd.confirmed, expired)
	// A slow answer is not a lost one: each retry would only discard the answer
	// that is on its way, so retry no faster than an election would.
	rd.ageTicks++
	if rd.ageTicks >= r.electionTicks() {
		rd.askAgain()
	}
}
