package state

import (
	"fmt"

	"github.com/tenure-db/tenure/internal/state/auth"
	"github.com/tenure-db/tenure/internal/state/lease"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/storage/store"
)

// Options are a member's own settings. They affect its speed, never its state.
type Options struct {
	// CacheBytes bounds the memory for values and for past revisions that are
	// being listed. With zero, every value is read from the store.
	CacheBytes int64
}

// Machine applies entries to a store. One goroutine drives it. After any method
// has returned an error, it must be dropped.
type Machine struct {
	store store.Store
	view  *View

	at      mark
	keys    *mvcc.Writer
	leases  *lease.Table
	auth    *auth.State
	cluster *member.Cluster

	// checkLease and leaseKeys are methods, bound once.
	checkLease func(id int64) error
	leaseKeys  auth.LeaseKeys

	// The open batch, or nil, and what it has done so far. followed counts the
	// key changes that leases has been told of, and entryStart is their size
	// before the entry being applied.
	batch      store.Batch
	outcome    Outcome
	followed   int
	entryStart int64

	// granted is the lease that the command being applied gets for its TTL, or zero.
	granted int64
}

// Open loads a store. It is the only loader, whether the content came from this
// member's own past, from a snapshot or from a backup.
func Open(s store.Store, o Options) (*Machine, error) {
	m := &Machine{store: s}
	var err error
	if m.at, err = loadMark(s.Get); err != nil {
		return nil, err
	}
	if m.cluster, err = member.Load(s); err != nil {
		return nil, fmt.Errorf("loading the members: %w", err)
	}
	if m.auth, err = auth.Load(s); err != nil {
		return nil, fmt.Errorf("loading users and roles: %w", err)
	}
	if m.leases, err = lease.Load(s); err != nil {
		return nil, fmt.Errorf("loading the leases: %w", err)
	}
	if m.keys, err = mvcc.Open(s, o.CacheBytes); err != nil {
		return nil, fmt.Errorf("loading the keys: %w", err)
	}
	for key, id := range m.keys.View().Leased() {
		m.leases.Move(key, 0, id)
	}
	m.checkLease, m.leaseKeys = m.checkAttach, m.leases.Keys
	m.publish()
	return m, nil
}

// View returns the state as of the last Commit.
func (m *Machine) View() *View { return m.view }

// Commit stores the effects of all entries applied since the last Commit, and
// makes the next View.
func (m *Machine) Commit() (Outcome, error) {
	if m.batch == nil {
		return Outcome{View: m.view}, nil
	}
	if err := m.storeBatch(); err != nil {
		return Outcome{}, err
	}
	outcome := m.outcome
	outcome.View, m.outcome = m.publish(), Outcome{}
	return outcome, nil
}

func (m *Machine) storeBatch() error {
	if err := m.keys.Err(); err != nil {
		return err
	}
	m.keys.Save(m.batch)
	m.at.save(m.batch)
	if err := m.batch.Commit(); err != nil {
		return fmt.Errorf("storing entry %d: %w", m.at.index, err)
	}
	m.batch, m.followed = nil, 0
	if events := m.keys.Publish(); m.outcome.Events == nil {
		m.outcome.Events = events
	} else {
		m.outcome.Events = append(m.outcome.Events, events...)
	}
	return nil
}

// Sweep does one bounded step of background work, removing compacted rows or
// filling the cache, and reports whether there is more. There can be work after
// Open and after any Commit. Between Apply and Commit it does nothing.
func (m *Machine) Sweep() (more bool, err error) {
	if m.batch != nil || !m.keys.Busy() {
		return m.keys.Busy(), nil
	}
	b := m.store.NewBatch()
	if err := m.keys.Sweep(b); err != nil {
		return false, err
	}
	m.keys.Save(b)
	if err := b.Commit(); err != nil {
		return false, fmt.Errorf("removing compacted history: %w", err)
	}
	m.keys.Publish()
	m.publish()
	return m.keys.Busy(), nil
}

func (m *Machine) publish() *View {
	m.view = &View{
		Index: m.at.index, Term: m.at.term, ClockMicros: m.at.clockMicros,
		KV: m.keys.View(), Leases: m.leases.View(), Auth: m.auth, Cluster: m.cluster,
	}
	return m.view
}
