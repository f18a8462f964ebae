package replica

import (
	"log/slog"
	"time"

	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/storage/raftlog"
	"github.com/tenure-db/tenure/internal/wire"
)

const (
	// Raft sends a follower up to this many pipelines' worth ahead of its answers.
	pipelinesInFlight = 4
	maxInflightCount  = 512
	maxApplyingBytes  = 8 << 20
)

// Config describes a replica.
type Config struct {
	ID uint64
	// Origin must differ on each start. It ties results to this process.
	Origin uint64
	// ElectionTimeout must be at least twice Heartbeat.
	Heartbeat, ElectionTimeout time.Duration
	// RequestTimeout is how long a command or read waits for its answer.
	RequestTimeout time.Duration
	QuotaBytes     int64
	// PipelineBytes is how much a member sends, and a leader proposes, ahead of what
	// has applied. More keeps slow disks and distant members busier, and makes small
	// commands wait longer behind large ones.
	PipelineBytes int
	// BacklogBytes bounds the writes that this member holds, sent or waiting.
	BacklogBytes int
	// FlushEntries is how far the durable state may trail the applied one.
	FlushEntries uint64
	// CatchUpEntries is how much log is kept for members that lag.
	CatchUpEntries uint64
	// ReadApplied, if set, reads applied entries from the log's disk for a follower
	// that lags. It may return none rather than wait, and is then asked again.
	ReadApplied func(lo, hi, maxBytes uint64) []*raftpb.Entry
	Logger      *slog.Logger
}

// Envelope is a message and the member that it is for.
type Envelope struct {
	To uint64
	wire.Message
}

// Work is what the caller must do after a turn. It is valid until the next one.
type Work struct {
	// Send may be lost. A raft MsgSnap stands for a transfer of the whole
	// state, whose end the caller reports with SnapshotSent.
	Send []Envelope
	// Appends go to Persist in order, and Committed to an Applier in order.
	Appends   []Append
	Committed []Committed
	// Answered requests have their Result.
	Answered []*Request
	// Reads may go ahead, unless they have an Err.
	Reads []*Read
	// Flush asks for the state to be made durable, and reported with Durable.
	Flush bool
	// Truncate, unless zero, is an index up to which the log should be dropped.
	Truncate uint64
	// LostClock is real time that the lease clock will never count.
	LostClock time.Duration
	// Lateness holds, for each lease that expired, by how much it outlived its TTL.
	Lateness []time.Duration
	// Wake is when to turn again if there is no input before then.
	Wake time.Duration
}

// Status is a replica's view of the cluster.
type Status struct {
	Leader, Term, Commit uint64
	// Alone is set while this is the only member and has applied all that was
	// ever acknowledged, so that its own view is linearizable.
	Alone bool
	// HandingOver is set while this leader waits for its successor to take
	// over. It proposes nothing meanwhile.
	HandingOver bool
	// QuorumRoom says whether the voters' disks let the store grow.
	QuorumRoom QuorumRoom
	// Dispensable is set while this member lacks room and a quorum of others has
	// it. LeftOut is set if the leader therefore sends it no entries.
	Dispensable, LeftOut bool
}

// Replica is not safe for concurrent use.
type Replica struct {
	cfg  Config
	raft *raft.RawNode
	log  *raftlog.Log
	view *state.View
	hard raftlog.HardState

	status Status

	now, nextTick time.Duration
	unixMillis    int64
	applyResults  []ApplyResult // Results that wait for the next turn.
	work, spare   Work

	admission    admission
	requests     requests
	reads        reads
	leader       *leaderState // Nil unless this member leads.
	peers        map[uint64]*peer
	lastAck      ack
	fastElection fastElection
	// queuedAppends are those given to the log and not yet done. queuedVotes of
	// them change the term or the vote.
	queuedAppends, queuedVotes int
	timeline                   timeline
	retention                  retention
	space                      space
	clockMoved                 time.Duration // When the applied lease clock last advanced.
	// configFrom is the index of the last snapshot, whose membership raft
	// adopted at once. Older views must not undo that.
	configFrom uint64
}

// New returns a replica that continues from a recovered log and state.
func New(cfg Config, log *raftlog.Log, view *state.View, now time.Duration) (*Replica, error) {
	r := &Replica{
		cfg: cfg, log: log, view: view, hard: log.HardState(),
		now: now, nextTick: now + cfg.Heartbeat, clockMoved: now,
		peers: map[uint64]*peer{}, admission: newAdmission(cfg),
	}
	// The commit index is saved lazily, so the state can be ahead of it.
	r.hard.Commit = max(r.hard.Commit, view.Index)
	var err error
	r.raft, err = raft.NewRawNode(&raft.Config{
		ID:                        cfg.ID,
		HeartbeatTick:             1,
		ElectionTick:              r.electionTicks(),
		Storage:                   storage{log, r},
		Applied:                   view.Index,
		AsyncStorageWrites:        true,
		MaxSizePerMsg:             uint64(r.entryBytes()),
		MaxCommittedSizePerReady:  maxApplyingBytes,
		MaxInflightMsgs:           maxInflightCount,
		MaxInflightBytes:          uint64(pipelinesInFlight * cfg.PipelineBytes),
		CheckQuorum:               true,
		PreVote:                   true,
		StepDownOnRemoval:         true,
		DisableProposalForwarding: true,
		Logger:                    raftLogger{cfg.Logger},
	})
	if err != nil {
		return nil, err
	}
	r.observe()
	r.fastElection.wanted = true
	return r, nil
}

func (r *Replica) ticksIn(d time.Duration) int { return int(d / r.cfg.Heartbeat) }

func (r *Replica) electionTicks() int { return r.ticksIn(r.cfg.ElectionTimeout) }

// entryBytes is the size at which an entry, or a message, takes no more.
func (r *Replica) entryBytes() int { return r.cfg.PipelineBytes / entriesInPipeline }

// Status returns what the replica knew at the end of its last turn.
func (r *Replica) Status() Status { return r.status }

// step gives raft a message. Its errors only say that the message was ignored.
func (r *Replica) step(m *raftpb.Message) { _ = r.raft.Step(m) }

// Applied takes the outcome of Applier.Apply or Applier.Install.
func (r *Replica) Applied(a ApplyResult) { r.applyResults = append(r.applyResults, a) }

// Turn acts on the inputs so far. The caller must read now from a monotonic
// clock after giving them: a renewal is then never charged for time that passed
// before it arrived.
func (r *Replica) Turn(now time.Duration) *Work {
	r.now = now
	r.advanceClock()
	for _, a := range r.applyResults {
		r.absorb(a)
	}
	clear(r.applyResults)
	r.applyResults = r.applyResults[:0]

	if now >= r.nextTick {
		r.tick()
	}
	for {
		r.observe()
		r.reviewRoom()
		r.watchLog()
		r.campaignIfDue()
		r.admit()
		r.dispatch()
		r.lead()
		r.askReadIndex()
		if !r.raft.HasReady() {
			break
		}
		r.takeReady()
	}
	r.releaseReads()
	r.requests.dropAnswered()

	r.work.Wake = min(r.tickWake(), r.fastElection.wake(), r.clockWake(), r.batchWake(), r.readWake())
	r.work, r.spare = r.spare.emptied(), r.work
	return &r.spare
}

func (w *Work) emptied() Work {
	return Work{
		Send:      emptied(w.Send),
		Appends:   emptied(w.Appends),
		Committed: emptied(w.Committed),
		Answered:  emptied(w.Answered),
		Reads:     emptied(w.Reads),
		Lateness:  emptied(w.Lateness),
	}
}

// emptied keeps a slice's array for reuse, but not what it pointed to.
func emptied[T any](s []T) []T {
	clear(s)
	return s[:0]
}

// tickWake lets a lone member sleep while it has nothing to time out.
func (r *Replica) tickWake() time.Duration {
	if r.status.Alone && len(r.leader.inflight) == 0 && r.admission.idle() && !r.reads.pending() {
		return r.nextTick + time.Minute
	}
	return r.nextTick
}

// tick never makes up for missed ticks: a member that was paused or starved
// should hear from the others before it concludes anything about them.
func (r *Replica) tick() {
	r.nextTick = r.now + r.cfg.Heartbeat
	r.tickRaft()
	r.tickAttendance()
	for _, p := range r.peers {
		p.silentTicks++
	}
	r.expireRequests()
	r.expireWaiting()
	r.expireReads()
	if r.leader != nil {
		r.leader.queue.tick(r.ticksIn(r.cfg.RequestTimeout))
	}
	r.handOverIfSlow()
	r.tickRoom()
}

// observe catches up with raft's term and leader.
func (r *Replica) observe() {
	before := r.status
	s := r.raft.BasicStatus()
	r.status.Leader = s.Lead
	r.status.Term = s.GetTerm()
	r.status.Commit = s.GetCommit()
	r.status.HandingOver = s.LeadTransferee != raft.None
	if r.status.Term != before.Term {
		r.noteNewTerm()
	}
	if r.status.Leader != before.Leader || r.status.Term != before.Term {
		r.askLeaderAgain()
	}
	leads := s.RaftState == raft.StateLeader
	if r.leader != nil && (!leads || r.leader.term != r.status.Term) {
		r.leader = nil
	}
	if r.leader == nil && leads {
		r.startLeading()
	}
	if l := r.leader; l != nil && !l.proposing && r.view.Term == l.term {
		l.proposing = true
		l.lastIndex = r.view.Index
	}
	sole := r.leader != nil && r.leader.proposing && len(r.view.Cluster.Members) == 1
	r.status.Alone = sole && (before.Alone || len(r.leader.inflight) == 0)
}

func (r *Replica) takeReady() {
	ready := r.raft.Ready()
	for _, rs := range ready.ReadStates {
		r.takeReadIndex(rs)
	}
	for _, m := range ready.Messages {
		switch m.GetTo() {
		case raft.LocalAppendThread:
			r.queueAppend(m)
		case raft.LocalApplyThread:
			r.work.Committed = append(r.work.Committed, Committed{m})
		default:
			if m.GetType() == raftpb.MsgHeartbeatResp {
				// Raft leaves this field unused. It tells the leader how this member's
				// state keeps up with its own.
				m.Index = new(r.view.Index)
			}
			r.send(m.GetTo(), wire.Message{Raft: m})
		}
	}
}

func (r *Replica) send(to uint64, m wire.Message) {
	if m.Raft == nil || r.tellRoom(m.Raft) {
		r.tellCommit(m.Raft)
		r.work.Send = append(r.work.Send, Envelope{to, m})
	}
}

func (r *Replica) absorb(a ApplyResult) {
	before := r.view
	r.view = a.View
	if a.View.ClockMicros != before.ClockMicros {
		r.clockMoved = r.now
	}
	// Raft must have the new membership before it hears that the entry applied.
	if a.View.Cluster != before.Cluster && a.View.Index >= r.configFrom {
		r.reconfigure()
	}
	for _, done := range a.runs {
		r.deliver(done.message.GetResponses())
	}
	r.timeline.applied(before, a.View, r.now)
	for _, expiry := range a.Expired {
		r.work.Lateness = append(r.work.Lateness, r.timeline.lateness(expiry, r.now))
	}
	r.settleProposals()
	r.settleRequests(a, before.Term)
	r.considerFlush()
}
