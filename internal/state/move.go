package state

import (
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// Mode says whether this cluster or another decides what happens to the keys and
// leases. The numbers are stored, and never change.
//
//	moving in:   Own (empty) → Loading → Following → Fencing → Guarding → Own
//	moving out:  Own → Leaving or Paused → Frozen → Following
//	to a standby:                    Own → Frozen → Following
type Mode uint8

const (
	// Own is a cluster that is not moving.
	Own Mode = iota
	// Loading copies the source's snapshot, and catches up. The keys may be incomplete.
	Loading
	// Following applies the source's revisions, and makes none of its own.
	Following
	// Fencing is Following while the source is being stopped from taking writes.
	Fencing
	// Guarding has taken over. The leases that it inherited cannot expire until the
	// source agrees, since a client may still be renewing them there.
	Guarding
	// Leaving is Own while its revisions are replayed to an etcd.
	Leaving
	// Paused is Leaving with no writes and no expiry.
	Paused
	// Frozen is about to hand over, or already has. It promises nothing new, not
	// even a renewal.
	Frozen
)

var modeNames = [...]string{"own", "loading", "following", "fencing", "guarding", "leaving", "paused", "frozen"}

func (m Mode) String() string { return modeNames[m] }

// Writes reports whether the cluster makes revisions of its own. Otherwise its
// lease clock stands still, so every lease has its time left when that changes.
func (m Mode) Writes() bool { return m == Own || m == Guarding || m == Leaving }

// Decides reports whether no other cluster can be taking writes, so that this
// one answers reads and renewals by itself.
func (m Mode) Decides() bool { return m.Writes() || m == Paused }

// Compacts reports whether the cluster may compact by its own settings. A follower
// keeps to the source's compactions, and a replay needs the history.
func (m Mode) Compacts() bool { return m == Own || m == Guarding }

// Follows reports whether the source decides.
func (m Mode) Follows() bool { return m == Loading || m == Following || m == Fencing }

// Move is where a cluster stands in a move. It is immutable. A cluster that has
// never moved has the zero value, and no row.
type Move struct {
	Mode Mode `json:"mode"`
	// Epoch counts the changes of mode and the loads. A step names the epoch in
	// which it was decided, and is refused in any other.
	Epoch uint64 `json:"epoch"`

	// Source is the cluster that is followed or guarded against, or that a frozen
	// one is handing over to.
	Source Source `json:"source,omitzero"`
	// Sources counts the times that Source was set.
	Sources uint64 `json:"sources,omitzero"`
	// Followed has the latest URLs that members had in --follow while the cluster
	// followed. After a cutover those flags are left over, and any others are a mistake.
	Followed []string `json:"followed,omitempty"`
	// Standby refuses writes while following, in place of passing them on.
	Standby bool `json:"standby,omitzero"`
	// Consistent is set once a load has all the rows up to its compaction point.
	// Served is set once any load has caught up.
	Consistent bool `json:"consistent,omitzero"`
	Served     bool `json:"served,omitzero"`
	// Diverged says why the source can be followed no further, if it cannot.
	Diverged string `json:"diverged,omitempty"`

	// The fence of each attempt at a cutover has the ID FenceBase plus the attempt's
	// number. FenceBase is zero if the cluster has never followed another.
	FenceBase uint64 `json:"fenceBase,omitzero"`
	Attempts  uint64 `json:"attempts,omitzero"`
	// FrozenBy is the fence of the standby that froze this cluster, or zero.
	FrozenBy uint64 `json:"frozenBy,omitzero"`
	// Ceiling, unless zero, is the revision at which writes wait for the replay.
	Ceiling int64 `json:"ceiling,omitzero"`

	// Asked is the operator's latest request, and Requests its number. It is pending
	// until Answered reaches that number. Refusal is then empty if it was carried out.
	Asked    Ask    `json:"asked,omitzero"`
	Requests uint64 `json:"requests,omitzero"`
	Answered uint64 `json:"answered,omitzero"`
	Refusal  string `json:"refusal,omitempty"`
	// AskedTerm is the term in which the request came.
	AskedTerm uint64 `json:"askedTerm,omitzero"`
	// Comparisons counts the times that the hashes were to be compared.
	Comparisons uint64 `json:"comparisons,omitzero"`
	// Switched is the last revision that came from the source, once that has ended.
	Switched int64 `json:"switched,omitzero"`

	Report Report `json:"report,omitzero"`
}

// Source names another cluster. Credentials stay in each member's own settings.
type Source struct {
	URLs []string `json:"urls"`
	// ClusterID is zero until the source has answered.
	ClusterID uint64 `json:"clusterID,omitzero"`
	// Assigned means that the URLs came from a hand-over, and replace --follow.
	Assigned bool `json:"assigned,omitzero"`
	// Tenure means that the source is fenced by freezing it.
	Tenure bool `json:"tenure,omitzero"`
	// Bump is the revision to which a restore raised an etcd, which shows in its hash.
	Bump int64 `json:"bump,omitzero"`
}

// Report is what the leader last found. It goes through the log so that every
// member can tell it, and decides nothing in apply. Times are by the leader's clock.
type Report struct {
	At       time.Time `json:"at"`
	Problems []string  `json:"problems,omitempty"`

	// Version, Revision, Index and Alarms are the source's, as of HeardAt.
	HeardAt  time.Time `json:"heardAt,omitzero"`
	Version  string    `json:"version,omitempty"`
	Revision int64     `json:"revision,omitzero"`
	Index    uint64    `json:"index,omitzero"`
	Alarms   []string  `json:"alarms,omitempty"`
	// All that the source had acknowledged at LevelAt was applied here Lag later.
	LevelAt time.Time     `json:"levelAt,omitzero"`
	Lag     time.Duration `json:"lag,omitzero"`
	// SpoolBytes have come from the source, and are yet to be applied.
	SpoolBytes int64 `json:"spoolBytes,omitzero"`

	Hashes     Comparison `json:"hashes,omitzero"`
	Stragglers Stragglers `json:"stragglers,omitzero"`
	// Held counts the guarded leases that are due here.
	Held int `json:"held,omitzero"`
}

// LagAt returns how far the copy is behind. A report is renewed each second from
// what was read each second, so any time beyond those two is lag as well.
func (r *Report) LagAt(now time.Time) time.Duration {
	if r.LevelAt.IsZero() {
		return 0
	}
	return max(r.Lag, now.Sub(r.LevelAt)-2*time.Second)
}

// Comparison is the outcome of comparing HashKV with the source's.
type Comparison struct {
	// Number is the value of Move.Comparisons that it answers.
	Number   uint64 `json:"number"`
	Revision int64  `json:"revision,omitzero"`
	Agree    bool   `json:"agree,omitzero"`
	// Problem says why the hashes could not be compared.
	Problem string `json:"problem,omitempty"`
}

// Stragglers is the evidence of clients that still use the source directly.
type Stragglers struct {
	// Known is set once the leader has looked for long enough to tell.
	Known bool `json:"known,omitzero"`
	// Writes counts their recent revisions, and Key is from the last of them.
	Writes int    `json:"writes,omitzero"`
	Key    []byte `json:"key,omitempty"`
	// Leases counts the leases that they renew, and Lease is one of them.
	Leases int   `json:"leases,omitzero"`
	Lease  int64 `json:"lease,omitzero"`
}

// Partial reports whether the cluster has only some of the keys of any revision.
func (m *Move) Partial() bool { return m.Mode == Loading && !m.Consistent }

// FirstLoad reports whether the cluster has yet to catch up for the first time.
func (m *Move) FirstLoad() bool { return m.Mode == Loading && !m.Served }

// Pending reports whether the operator's request is yet to be answered.
func (m *Move) Pending() bool { return m.Answered < m.Requests }

// Fence returns the ID of the latest attempt's fence.
func (m *Move) Fence() uint64 { return m.FenceBase + m.Attempts }

// Raised reports whether a fence is that of one of this cluster's attempts.
func (m *Move) Raised(fence uint64) bool { return fence > m.FenceBase && fence <= m.Fence() }

// Abandoned reports whether a fence is that of an attempt that can never switch.
// However old the view, that stays true, so such a fence may always be lifted.
func (m *Move) Abandoned(fence uint64) bool {
	undecided := m.Mode == Fencing && fence == m.Fence()
	return m.Mode.Follows() && m.Raised(fence) && !undecided
}

// FrozenFor reports whether the standby with the given FenceBase froze this cluster.
func (m *Move) FrozenFor(fenceBase uint64) bool {
	return m.FrozenBy != 0 && m.FrozenBy>>attemptBits == fenceBase>>attemptBits
}

// attemptBits is how much of a fence's ID is the attempt's number.
const attemptBits = 24

// LooksLikeFence reports whether the member ID of an alarm has the shape of any
// cluster's fence. One real member in 100,000 has such an ID too.
func LooksLikeFence(id uint64) bool {
	const mostAttempts = 256
	return id%(2<<attemptBits)-(1<<attemptBits) < mostAttempts
}

// RefusesToFollow reports whether the cluster holds what following the URLs would destroy.
func (v *View) RefusesToFollow(urls []string) bool {
	if v.Move.FenceBase == 0 {
		return !isEmpty(v.KV.Revision(), v.Leases.Len(), v.Auth.Revision())
	}
	return !v.Move.Mode.Follows() && !v.Move.HasFollowed(urls)
}

// HasFollowed reports whether any of the URLs is among Followed.
func (m *Move) HasFollowed(urls []string) bool {
	return slices.ContainsFunc(urls, func(url string) bool { return slices.Contains(m.Followed, url) })
}

func isEmpty(revision int64, leases int, authRevision uint64) bool {
	return revision == 1 && leases == 0 && authRevision == 1
}

var moveKey = []byte{store.MetaRows, 'm', 'v'}

func loadMove(r store.Reader) (*Move, error) {
	value, err := r.Get(moveKey)
	move := new(Move)
	if err != nil || value == nil {
		return move, err
	}
	if err := json.Unmarshal(value, move); err != nil || int(move.Mode) >= len(modeNames) {
		return nil, fmt.Errorf("the row is %w", store.ErrDamaged)
	}
	return move, nil
}

func (m *Move) save(b store.Batch) { b.Set(moveKey, marshal(m)) }

// marshal cannot fail for the types in this package: it would take a time beyond
// the year 9999.
func marshal(value any) []byte {
	text, _ := json.Marshal(value)
	return text
}

// enter changes the mode of a Move that nobody has seen yet.
func (m *Move) enter(mode Mode) {
	m.Mode = mode
	m.Epoch++
	m.FrozenBy = 0
	m.Ceiling = 0
}

func (m *Move) setSource(s Source) {
	m.Source = s
	m.Sources++
	m.Report = Report{}
}

func (m *Move) answer(refusal string) {
	m.Answered = m.Requests
	m.Refusal = refusal
}
