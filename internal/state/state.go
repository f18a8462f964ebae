// Package state is the replicated state machine: keys, leases, auth and
// membership, changed only by applying log entries.
//
// Apply is deterministic. It reads no clock, no randomness, no map order and no
// role, so members that apply the same entries hold the same state. A command
// is refused only if every member refuses it, whatever its release: one that is
// not of the cluster's format stops the member instead. The applied index and
// the lease clock are stored in the same batch as the effects.
package state

import (
	"encoding/binary"
	"errors"
	"fmt"

	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/state/auth"
	"github.com/tenure-db/tenure/internal/state/lease"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/storage/store"
)

// View is the whole state after one entry. It is immutable, needs no release,
// and may be used from any goroutine.
type View struct {
	Index, Term uint64
	// ClockMicros is the replicated clock that lease deadlines are set on.
	ClockMicros int64
	KV          *mvcc.View
	Leases      *lease.View
	Auth        *auth.State
	Cluster     *member.Cluster
	Move        *Move
	// Passed has the latest of its kind while the cluster follows another, oldest first.
	Passed []Passed
}

// LogicalBytes returns the size that the quota limits: live keys, uncompacted
// history and leases. It is the same on every member.
func (v *View) LogicalBytes() int64 {
	return v.KV.LogicalBytes() + int64(v.Leases.Len())*leaseCostBytes
}

// Outcome is what the entries of one batch did.
type Outcome struct {
	View    *View
	Results []Result
	// Events may hold one that stands for many: see mvcc.Bulk. It is empty if the
	// batch skipped revisions, as a snapshot does.
	Events []mvcc.Event
	// Expired holds the leases that expired, in order, and Removals their keys.
	Expired  []lease.Lease
	Removals []lease.Removal
	// QuotaAlarms holds the members for which a write over the quota raised NOSPACE,
	// and Promoted the learners that the leader made voters by itself.
	QuotaAlarms, Promoted []uint64

	Leases LeaseCounts
}

// Result answers one command.
type Result struct {
	Seq uint64
	// Response is the client's response. Its header is nil or has only the
	// revision set.
	Response proto.Message
	// Revision is the current one just after the command.
	Revision int64
	// TTLs answers LeaseRenew, one for each ID. Zero means that the lease is gone.
	TTLs []int64
	// Lease is the ID of the lease that the command got for its TTL, or zero.
	Lease int64
	// Revoked answers LeaseRevoke.
	Revoked *lease.Removal
	// Passed means that the source carried the command out, and this cluster copied it.
	Passed bool
	// Err is a refusal. The command changed no key and no lease.
	Err error
}

// progress says how far the state has got.
type progress struct {
	index, term uint64
	clockMicros int64
}

var progressKey = []byte{store.MetaRows, 'a', 't'}

const progressBytes = 3 * 8

func (p progress) save(b store.Batch) {
	value := binary.BigEndian.AppendUint64(make([]byte, 0, progressBytes), p.index)
	value = binary.BigEndian.AppendUint64(value, p.term)
	value = binary.BigEndian.AppendUint64(value, uint64(p.clockMicros))
	b.Set(progressKey, value)
}

func loadProgress(get func(key []byte) ([]byte, error)) (progress, error) {
	value, err := get(progressKey)
	switch {
	case err != nil:
		return progress{}, fmt.Errorf("reading the applied index: %w", err)
	case value == nil:
		return progress{}, nil
	case len(value) != progressBytes:
		return progress{}, errors.New("the row with the applied index is damaged")
	}
	return progress{
		index:       binary.BigEndian.Uint64(value),
		term:        binary.BigEndian.Uint64(value[8:]),
		clockMicros: int64(binary.BigEndian.Uint64(value[16:])),
	}, nil
}

// Position returns the last entry applied to a store, or zeros for an empty one.
func Position(r store.Reader) (index, term uint64, err error) {
	p, err := loadProgress(r.Get)
	return p.index, p.term, err
}

// DurableIndex returns the last entry whose effects would survive a crash. The
// log must keep all that follow it.
func DurableIndex(s store.Store) (uint64, error) {
	p, err := loadProgress(s.GetDurable)
	return p.index, err
}

// Bootstrap durably makes an empty or freshly imported store the state of a new
// cluster, at index 1 and term 1.
func Bootstrap(s store.Store, c *member.Cluster) error {
	b := s.NewBatch()
	c.Save(b)
	progress{index: 1, term: 1}.save(b)
	if err := b.Commit(); err != nil {
		return err
	}
	return s.Flush()
}
