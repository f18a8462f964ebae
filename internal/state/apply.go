package state

import (
	"fmt"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/state/lease"
	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/wire"
)

// A short command can have large effects, and a batch is built in memory. One
// entry may write maxEntryBytes, on every member alike. A batch that has grown to
// spillBytes is stored before the next entry, which members need not agree on.
const (
	maxEntryBytes = 1 << 30
	spillBytes    = 16 << 20
)

var errMalformed = status.Error(codes.InvalidArgument, "tenure: malformed command")

// Apply carries out one entry, which may be nil, and keeps the results of the
// commands that came from origin. Nothing shows until Commit. An error means
// that the store failed, or that the entry is beyond this release or the cluster's
// format. A command that cannot be carried out is only refused.
//
// Renewals come before expiry, so a lease is never lost to an entry that renews it.
func (m *Machine) Apply(index, term uint64, e *wire.Entry, origin uint64) error {
	if m.keys.PendingBytes() >= spillBytes {
		if err := m.storeBatch(); err != nil {
			return err
		}
	}
	if m.batch == nil {
		m.batch = m.store.NewBatch()
	}
	m.entryStart = m.keys.PendingBytes()
	m.progress.index = index
	m.progress.term = term
	if e == nil {
		return nil
	}
	if err := m.adoptFormat(e); err != nil {
		return err
	}
	m.expectResults(e, origin)
	clockRuns := m.move.Mode.Writes()
	if clockRuns {
		m.progress.clockMicros = lease.Advance(m.progress.clockMicros, e.ElapsedMicros)
	}
	for i := range e.Commands {
		if c := &e.Commands[i]; c.Kind == wire.LeaseRenew {
			m.leases.Attribute(lease.Act{UnixMillis: e.UnixMillis, Member: c.Member})
			m.renew(c, c.Origin == origin)
		}
	}
	m.leases.Attribute(lease.Act{UnixMillis: e.UnixMillis})
	if clockRuns {
		m.expire(e.ExpiryBudget)
	}
	for i := range e.Commands {
		c := &e.Commands[i]
		if c.Kind == wire.LeaseRenew || c.Kind == wire.FormatRaise {
			continue
		}
		m.granted = 0
		m.revoked = nil
		m.leases.Attribute(lease.Act{UnixMillis: e.UnixMillis, Member: c.Member, Client: c.Client})
		response, err := m.run(call{Command: c, quotaBytes: e.QuotaBytes, roomBytes: m.roomBytes(), answer: c.Origin == origin})
		if failure := m.keys.Err(); failure != nil {
			return failure
		}
		m.followKeys()
		if err != nil {
			response = nil
		} else {
			m.countLeases(c, response)
		}
		if c.Origin == origin {
			m.answer(c, Result{Response: response, Lease: m.granted, Revoked: m.revoked, Err: err})
		}
	}
	return nil
}

// adoptFormat carries out the entry's raise, if it has one, and fails on a
// command that some member might not understand. To refuse that command and go
// on would be to part silently from the members that do.
func (m *Machine) adoptFormat(e *wire.Entry) error {
	for i := range e.Commands {
		c := &e.Commands[i]
		switch format := c.Format(); {
		case format > wire.NewestFormat:
			return fmt.Errorf("this release does not know a command of kind %d; upgrade this member", c.Kind)
		case c.Kind == wire.FormatRaise:
			m.cluster = m.cluster.RaiseFormat(m.batch, format)
		case format > m.cluster.Format:
			return fmt.Errorf("a command of kind %d needs format %d, and the cluster is at %d", c.Kind, format, m.cluster.Format)
		}
	}
	return nil
}

// roomBytes counts each change twice, for its two rows.
func (m *Machine) roomBytes() int64 { return maxEntryBytes - 2*(m.keys.PendingBytes()-m.entryStart) }

// expectResults makes room for an entry's results at once.
func (m *Machine) expectResults(e *wire.Entry, origin uint64) {
	count := 0
	for i := range e.Commands {
		if e.Commands[i].Origin == origin {
			count++
		}
	}
	m.outcome.Results = slices.Grow(m.outcome.Results, count)
}

func (m *Machine) answer(c *wire.Command, r Result) {
	r.Seq = c.Seq
	r.Revision = m.keys.Revision()
	m.outcome.Results = append(m.outcome.Results, r)
}

// renew goes on under any alarm. The proposer has checked permissions: a
// renewal carries no caller, so that those of many clients can share a command.
//
// Where another cluster may decide, a renewal is refused but still fills the lease.
// That does no harm, and keeps true the leader's answer from a later view.
func (m *Machine) renew(c *wire.Command, answer bool) {
	var result Result
	if len(c.Body)%8 != 0 {
		if answer {
			m.answer(c, Result{Err: errMalformed})
		}
		return
	}
	if answer {
		result.TTLs = make([]int64, 0, len(c.Body)/8)
	}
	for id := range c.RenewedIDs() {
		ttl := m.leases.Renew(id, m.progress.clockMicros)
		if ttl > 0 {
			m.outcome.Leases.Renewed++
		}
		if answer {
			result.TTLs = append(result.TTLs, ttl)
		}
	}
	if !m.move.Mode.Decides() {
		result.Err = ErrNotOwn
	}
	if answer {
		m.answer(c, result)
	}
}

// expire depends on no caller, alarm or quota, so it cannot fail. What the
// budget leaves over is still due at the next entry.
func (m *Machine) expire(budget int) {
	for range budget {
		due, ok := m.leases.Due(m.progress.clockMicros)
		if !ok || m.roomBytes() <= 0 {
			return
		}
		m.outcome.Removals = append(m.outcome.Removals, m.endLease(due.ID))
		m.outcome.Expired = append(m.outcome.Expired, due)
	}
}

func (m *Machine) endLease(id int64) lease.Removal {
	m.keys.DeleteKeys(m.batch, m.leases.Keys(id))
	// Removing the lease detaches all those keys at once.
	removal := m.leases.End(id, m.keys.Revision(), m.progress.clockMicros)
	m.followed = len(m.keys.Pending())
	return removal
}

// followKeys tells the leases of the latest key changes. Deriving attachments
// from the changes means that no kind of write can forget them.
func (m *Machine) followKeys() {
	for events := m.keys.Pending(); m.followed < len(events); m.followed++ {
		if e := &events[m.followed]; e.Bulk != nil {
			m.leases.Detach(e.Bulk.Leased(), e.Bulk.Len())
		} else {
			m.followKey(e)
		}
	}
}

func (m *Machine) followKey(e *mvcc.Event) {
	m.leases.Move(e.Key, e.PrevLease, e.Lease)
	if e.Lease != e.PrevLease && lease.IsLockKey(e.Key, e.Lease) {
		m.leases.Enqueue(e.Key, e.Lease, e.Created())
	}
}
