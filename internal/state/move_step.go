package state

import (
	"encoding/json"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/state/auth"
	"github.com/tenure-db/tenure/internal/state/lease"
	"github.com/tenure-db/tenure/internal/wire"
)

// The actions of a Step.
const (
	// StepBehind says that the source has compacted revisions which were not copied.
	StepBehind = "behind"
	// StepLoad drops the keys and leases, to make way for a snapshot.
	StepLoad = "load"
	// StepConsistent follows the snapshot's rows up to its compaction point.
	StepConsistent = "consistent"
	// StepSync takes from the source what makes no revision.
	StepSync = "sync"
	// StepLevel ends a load that has caught up.
	StepLevel = "level"
	// StepDiverged gives up on a source whose history has changed.
	StepDiverged = "diverged"

	// StepFence begins an attempt at a cutover. StepSwitch or StepRefuse ends it.
	StepFence  = "fence"
	StepSwitch = "switch"
	// StepForce takes over with no fence.
	StepForce = "force"
	// StepRelease ends the guard on some leases, and StepFinish on all.
	StepRelease = "release"
	StepFinish  = "finish"

	// These three are the way back.
	StepPace     = "pace"
	StepFreeze   = "freeze"
	StepHandOver = "hand over"

	// StepRefuse answers the operator's request, and undoes what it had begun.
	StepRefuse = "refuse"
	StepReport = "report"
)

// stepModes has the modes in which each step may be taken.
var stepModes = map[string][]Mode{
	StepBehind:     {Following},
	StepLoad:       {Loading},
	StepConsistent: {Loading},
	StepSync:       {Loading, Following, Fencing},
	StepLevel:      {Loading},
	StepDiverged:   {Loading, Following, Fencing},
	StepFence:      {Following},
	StepSwitch:     {Fencing},
	StepForce:      {Loading, Following, Frozen},
	StepRelease:    {Guarding},
	StepFinish:     {Guarding},
	StepPace:       {Leaving, Paused},
	StepFreeze:     {Leaving, Paused},
	StepHandOver:   {Frozen},
	StepRefuse:     {Own, Loading, Following, Fencing, Guarding, Leaving, Paused, Frozen},
	StepReport:     {Loading, Following, Fencing, Guarding, Leaving, Paused, Frozen},
}

// Step is a decision of the leader's. The action says which fields count.
type Step struct {
	Action string `json:"action"`
	// A step is refused unless it applies in the term of the leader that took it,
	// and in the epoch that it was meant for. So neither a leader that was deposed
	// nor a command that timed out can undo what came after.
	Term  uint64 `json:"term"`
	Epoch uint64 `json:"epoch"`

	ClusterID uint64       `json:"clusterID,omitzero"`
	Tenure    bool         `json:"tenure,omitzero"`
	Revision  int64        `json:"revision,omitzero"`
	Compacted int64        `json:"compacted,omitzero"`
	Bump      int64        `json:"bump,omitzero"`
	Auth      *auth.Backup `json:"auth,omitempty"`
	// Granted holds pairs of an ID and a TTL in seconds.
	Granted [][2]int64 `json:"granted,omitempty"`
	Ended   []int64    `json:"ended,omitempty"`
	Reason  string     `json:"reason,omitempty"`
	Report  Report     `json:"report,omitzero"`
}

// Command returns the command that takes the step.
func (s Step) Command() wire.Command {
	return wire.Command{Kind: wire.MoveStep, Caller: wire.Caller{System: true}, Body: marshal(s)}
}

// ErrOvertaken refuses a step or a mirror that was meant for an earlier state.
var ErrOvertaken = status.Error(codes.Aborted, "tenure: the move has gone on meanwhile")

func (m *Machine) step(c call) error {
	var s Step
	if json.Unmarshal(c.Body, &s) != nil {
		return errMalformed
	}
	if s.Term != m.progress.term || s.Epoch != m.move.Epoch || !slices.Contains(stepModes[s.Action], m.move.Mode) {
		return ErrOvertaken
	}
	next := *m.move
	if err := m.takeStep(&next, &s); err != nil {
		return err
	}
	m.setMove(&next)
	return nil
}

func (m *Machine) takeStep(next *Move, s *Step) error {
	switch s.Action {
	case StepBehind:
		next.enter(Loading)
	case StepLoad:
		return m.beginLoad(next, s)
	case StepConsistent:
		if !next.Consistent {
			next.Consistent = true
			m.keys.EndLoad()
			m.skipped = true
		}
	case StepSync:
		return m.sync(s)
	case StepLevel:
		next.enter(Following)
		next.Served = true
		next.Comparisons++
	case StepDiverged:
		next.Diverged = s.Reason
	case StepFence:
		next.enter(Fencing)
		next.Attempts++
		next.Source.Tenure = s.Tenure
	case StepSwitch:
		if s.Revision != m.keys.Revision() || next.Diverged != "" {
			return refusef("the source ends at revision %d, and its copy at %d", s.Revision, m.keys.Revision())
		}
		next.enter(Guarding)
		next.Switched = s.Revision
		next.Comparisons++
		next.answer("")
	case StepForce:
		return m.force(next)
	case StepRelease:
		for _, id := range s.Ended {
			m.leases.Release(id)
		}
	case StepFinish:
		m.leases.ReleaseAll(m.progress.clockMicros)
		next.enter(Own)
		next.answer("")
	case StepPace:
		next.Ceiling = s.Revision
	case StepFreeze:
		next.enter(Frozen)
	case StepHandOver:
		if s.Revision != m.keys.Revision() || next.FrozenBy != 0 {
			return ErrOvertaken
		}
		m.handOver(next, s.ClusterID, false, next.Asked.Random)
		next.answer("")
	case StepRefuse:
		next.refuse(s.Reason)
	case StepReport:
		next.Report = s.Report
	}
	return nil
}

// refuse also moves to a new epoch, so that no step of the request can follow it.
func (m *Move) refuse(reason string) {
	switch {
	case !m.Pending():
		return
	case m.Mode == Fencing:
		m.enter(Following)
	case m.Asked.Action == AskBack:
		m.enter(Own)
	default:
		m.Epoch++
	}
	m.answer(reason)
}

func (m *Machine) beginLoad(next *Move, s *Step) error {
	if s.Auth == nil {
		return errMalformed
	}
	if err := m.keys.BeginLoad(m.batch, s.Compacted); err != nil {
		return err
	}
	m.followed = 0
	m.skipped = true
	m.leases.RemoveAll()
	m.auth = m.auth.Replace(m.batch, *s.Auth)
	next.enter(Loading)
	next.Source.ClusterID = s.ClusterID
	next.Source.Bump = s.Bump
	next.Consistent = false
	return nil
}

// sync keeps a lease that has keys, whatever the source's list says: the list may
// be older than the keys.
func (m *Machine) sync(s *Step) error {
	if !m.move.Consistent {
		return ErrOvertaken
	}
	if s.Compacted > m.keys.Compacted() && s.Compacted > 0 {
		if err := m.keys.Compact(s.Compacted); err != nil {
			return err
		}
	}
	for _, granted := range s.Granted {
		m.leases.Inherit(granted[0], min(lease.Micros(granted[1]), lease.MaxTTLMicros), m.progress.clockMicros)
	}
	for _, id := range s.Ended {
		if !m.leases.HasKeys(id) {
			m.leases.Remove(id)
		}
	}
	if s.Auth != nil {
		m.auth = m.auth.Replace(m.batch, *s.Auth)
	}
	return nil
}

// force leaves the revisions that the source may have handed out behind a
// compaction, so that no client mistakes this cluster's for them.
func (m *Machine) force(next *Move) error {
	if next.Mode.Follows() {
		if !next.Consistent {
			return refusef("this cluster is still loading the source's data")
		}
		switched := m.keys.Revision()
		if err := m.keys.Bump(next.Asked.BumpRevision); err != nil {
			return err
		}
		next.Switched = switched
		m.skipped = true
		m.leases.ReleaseAll(m.progress.clockMicros)
	}
	next.enter(Own)
	next.Diverged = ""
	next.answer("")
	return nil
}
