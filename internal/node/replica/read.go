package replica

import (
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
	// question is the first that was asked after the read arrived.
	question uint64
	// Once confirmed, the read may go ahead when the view has reached both.
	index, term uint64
}

// reads holds linearizable reads. Questions to the leader are numbered, and the
// answer to one serves every read that arrived before it was asked. As with writes,
// reads that arrive while a question is out share the next, for up to maxLinger.
type reads struct {
	unconfirmed, confirmed []*Read
	// asked is the number of the last question, and askedAt its time.
	asked   uint64
	askedAt time.Duration
	// lost is set if the questions that are out may never be answered.
	lost bool
}

// Read takes a linearizable read.
func (r *Replica) Read(read *Read) {
	read.question = r.reads.asked + 1
	r.reads.unconfirmed = append(r.reads.unconfirmed, read)
}

func (rd *reads) pending() bool { return len(rd.unconfirmed)+len(rd.confirmed) > 0 }

func (rd *reads) askAgain() { rd.lost = true }

// readWake returns when to ask the leader for its commit index.
func (r *Replica) readWake() time.Duration {
	rd := &r.reads
	switch {
	case len(rd.unconfirmed) == 0 || r.status.Leader == raft.None:
		return never
	case rd.lost, rd.unconfirmed[0].question > rd.asked:
		return r.now
	case rd.unconfirmed[len(rd.unconfirmed)-1].question > rd.asked:
		return rd.askedAt + maxLinger
	}
	// Nothing new waits, but the question or its answer may have been dropped.
	return rd.askedAt + 2*r.cfg.Heartbeat
}

func (r *Replica) askReadIndex() {
	if r.now < r.readWake() {
		return
	}
	rd := &r.reads
	rd.asked++
	rd.askedAt = r.now
	rd.lost = false
	question := binary.BigEndian.AppendUint64(make([]byte, 0, 16), r.cfg.Origin)
	r.raft.ReadIndex(binary.BigEndian.AppendUint64(question, rd.asked))
}

func (r *Replica) takeReadIndex(answer raft.ReadState) {
	if len(answer.RequestCtx) != 16 || binary.BigEndian.Uint64(answer.RequestCtx) != r.cfg.Origin {
		return
	}
	question := binary.BigEndian.Uint64(answer.RequestCtx[8:])
	rd := &r.reads
	rd.unconfirmed = slices.DeleteFunc(rd.unconfirmed, func(read *Read) bool {
		if read.question > question {
			return false
		}
		// A lone voter answers before it has committed in its term, when its commit
		// index may still be short of what it acknowledged before a crash. Waiting
		// for an entry of this term covers that.
		read.index = answer.Index
		read.term = r.status.Term
		rd.confirmed = append(rd.confirmed, read)
		return true
	})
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
	expired := func(read *Read) bool {
		// A read's time starts at the first tick that sees it.
		if read.deadline == 0 {
			read.deadline = r.now + r.cfg.RequestTimeout
		}
		if r.now < read.deadline {
			return false
		}
		read.Err = rpctypes.ErrGRPCTimeout
		r.work.Reads = append(r.work.Reads, read)
		return true
	}
	r.reads.unconfirmed = slices.DeleteFunc(r.reads.unconfirmed, expired)
	r.reads.confirmed = slices.DeleteFunc(r.reads.confirmed, expired)
}
