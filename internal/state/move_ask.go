package state

import (
	"encoding/json"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/wire"
)

// The actions of an Ask.
const (
	// AskFollow starts an empty cluster on its copy of the source.
	AskFollow = "follow"
	// AskCompare has the leader compare the hashes.
	AskCompare = "compare"

	// These are the operator's requests, which the leader answers.
	AskCutover = "cutover"
	AskFinish  = "finish"
	AskBack    = "back"
	// AskStay ends a way back that has not handed over.
	AskStay = "stay"

	// These come from a standby that takes over from this cluster.
	AskFreeze   = "freeze"
	AskThaw     = "thaw"
	AskHandOver = "hand over"
)

// Ask is a request from outside the leader's work. The action says which fields count.
type Ask struct {
	Action  string `json:"action"`
	Source  Source `json:"source,omitzero"`
	Standby bool   `json:"standby,omitzero"`
	// Fence is that of the standby.
	Fence uint64 `json:"fence,omitzero"`
	// Random gives a cluster that starts to follow its FenceBase.
	Random uint64 `json:"random,omitzero"`

	Force            bool  `json:"force,omitzero"`
	BumpRevision     int64 `json:"bumpRevision,omitzero"`
	IgnoreStragglers bool  `json:"ignoreStragglers,omitzero"`
	Pause            bool  `json:"pause,omitzero"`
	// By is when the leader gives up.
	By time.Time `json:"by,omitzero"`
}

// Command returns the command that makes the request, as the member's own.
func (a Ask) Command() wire.Command {
	return wire.Command{Kind: wire.MoveAsk, Caller: wire.Caller{System: true}, Body: marshal(a)}
}

// ErrOwnData refuses to follow.
var ErrOwnData = status.Error(codes.FailedPrecondition,
	"tenure: this cluster has data of its own, which following would destroy; start --follow with empty data directories")

func refusef(format string, args ...any) error {
	return status.Errorf(codes.FailedPrecondition, "tenure: "+format, args...)
}

func (m *Machine) ask(c call) error {
	var ask Ask
	if json.Unmarshal(c.Body, &ask) != nil {
		return errMalformed
	}
	if err := m.auth.CheckAdmin(c.Caller); err != nil {
		return err
	}
	next := *m.move
	if err := m.grantAsk(&next, ask); err != nil {
		return err
	}
	m.setMove(&next)
	return nil
}

func (m *Machine) grantAsk(next *Move, ask Ask) error {
	switch ask.Action {
	case AskFollow:
		return m.startFollowing(next, ask)
	case AskCompare:
		next.Comparisons++
	case AskCutover, AskFinish, AskBack:
		next.AskedTerm = m.progress.term
		return next.takeRequest(ask)
	case AskStay:
		if next.Pending() && next.Asked.Action == AskBack {
			next.enter(Own)
			next.answer("it was cancelled")
		}
	case AskFreeze:
		return next.freezeFor(ask)
	case AskThaw:
		if next.isFrozenBy(ask.Fence) {
			next.enter(Own)
		}
	case AskHandOver:
		if next.Mode.Writes() {
			return refusef("the old source was thawed by force, so both clusters take writes; stop one of them now")
		}
		if next.isFrozenBy(ask.Fence) {
			m.handOver(next, next.Source.ClusterID, ask.Standby, ask.Random)
		}
	default:
		return errMalformed
	}
	return nil
}

// startFollowing lets members keep their flags after a cutover. It refuses other
// URLs then: whoever gives those expects a follower, and would get a second writer.
func (m *Machine) startFollowing(next *Move, ask Ask) error {
	switch {
	case next.Mode.Follows():
		next.noteFollowed(ask.Source.URLs)
		return nil
	case next.HasFollowed(ask.Source.URLs):
		return nil
	case next.FenceBase != 0 || next.Mode != Own || !isEmpty(m.keys.Revision(), m.leases.Len(), m.auth.Revision()):
		return ErrOwnData
	}
	next.enter(Loading)
	next.setSource(ask.Source)
	next.noteFollowed(ask.Source.URLs)
	next.Standby = ask.Standby
	next.chooseFences(ask.Random)
	return nil
}

const maxFollowed = 64

func (m *Move) noteFollowed(urls []string) {
	others := slices.DeleteFunc(slices.Clone(m.Followed), func(url string) bool { return slices.Contains(urls, url) })
	all := slices.Concat(urls, others)
	m.Followed = all[:min(len(all), maxFollowed)]
	if !m.Source.Assigned {
		m.Source.URLs = urls
	}
}

// chooseFences keeps the IDs of this cluster's fences apart from any other's, and
// from those of an earlier cluster that had the same flags.
func (m *Move) chooseFences(random uint64) {
	if m.FenceBase == 0 {
		m.FenceBase = (random | 1) << attemptBits
	}
}

func (m *Move) takeRequest(ask Ask) error {
	switch {
	case m.Pending():
		return refusef("`move %s` is still in progress", m.Asked.Action)
	case ask.Action == AskCutover && ask.Force && (m.Mode == Frozen || m.Mode == Loading && m.Served && m.Consistent):
	case ask.Action == AskCutover && m.Mode == Loading:
		return refusef("this cluster is still loading the source's data")
	case ask.Action == AskCutover && m.Mode == Guarding:
		return refusef("this cluster has taken over already; stop the old source, and run `tenure move finish`")
	case ask.Action == AskCutover && m.Mode == Frozen:
		return refusef("this cluster is frozen for its standby's cutover; `tenure move status` names the next step")
	case ask.Action == AskCutover && m.Mode != Following:
		return refusef("this cluster follows no other, and takes writes itself; a cutover is run on the cluster that follows")
	case ask.Action == AskFinish && m.Mode.Follows():
		return refusef("this cluster still follows its source; keep that running, and run `tenure move cutover` first")
	case ask.Action == AskFinish && m.Mode != Guarding:
		return refusef("there is no guard to end: this cluster's mode is %s", m.Mode)
	case ask.Action == AskBack && m.Mode == Guarding:
		return refusef("stop the old source and run `tenure move finish` first")
	case ask.Action == AskBack && m.Mode.Follows():
		return refusef("this cluster follows its source already: to go back, point the clients at the source again")
	case ask.Action == AskBack && m.Mode != Own:
		return refusef("this cluster is already handing over")
	}
	m.Asked = ask
	m.Requests++
	if ask.Action != AskBack {
		return nil
	}
	m.setSource(ask.Source)
	if ask.Pause {
		m.enter(Paused)
	} else {
		m.enter(Leaving)
	}
	return nil
}

func (m *Move) isFrozenBy(fence uint64) bool { return fence != 0 && m.FrozenBy == fence }

func (m *Move) freezeFor(ask Ask) error {
	switch {
	case m.isFrozenBy(ask.Fence):
		return nil
	case ask.Fence == 0:
		return errMalformed
	case m.Mode != Own:
		return refusef("the source cannot hand over while its own mode is %s", m.Mode)
	}
	m.enter(Frozen)
	m.FrozenBy = ask.Fence
	m.setSource(ask.Source)
	return nil
}

// handOver makes a frozen cluster follow the one that has taken its place.
func (m *Machine) handOver(next *Move, clusterID uint64, standby bool, random uint64) {
	if next.Pending() && next.Asked.Action == AskCutover {
		next.answer("the standby has taken over")
	}
	next.enter(Following)
	next.setSource(Source{URLs: next.Source.URLs, ClusterID: clusterID, Assigned: true})
	next.Standby = standby
	next.Consistent = true
	next.Served = true
	next.Diverged = ""
	next.Switched = 0
	next.Comparisons++
	next.chooseFences(random)
	m.leases.GuardAll(m.progress.clockMicros)
}

func (m *Machine) setMove(next *Move) {
	m.move = next
	next.save(m.batch)
	if !next.Mode.Follows() {
		m.passed = nil
	}
}
