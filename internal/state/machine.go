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

	progress progress
	keys     *mvcc.Writer
	leases   *lease.Table
	auth     *auth.State
	cluster  *member.Cluster
	move     *Move
	passed   []Passed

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
	// skipped is set if the revisions since the last Commit are not consecutive.
	skipped bool

	// granted is the lease that the command being applied gets for its TTL, or zero.
	granted int64
	// revoked is what that command has revoked, or nil.
	revoked *lease.Removal
}

// Open loads a store. It is the only loader, whether the content came from this
// member's own past, from a snapshot or from a backup.
func Open(s store.Store, o Options) (*Machine, error) {
	m := &Machine{store: s}
	var err error
	m.progress, err = loadProgress(s.Get)
	if err != nil {
		return nil, err
	}
	m.cluster, err = member.Load(s)
	if err != nil {
		return nil, fmt.Errorf("loading the members: %w", err)
	}
	m.move, err = loadMove(s)
	if err != nil {
		return nil, fmt.Errorf("loading the state of the move: %w", err)
	}
	m.auth, err = auth.Load(s)
	if err != nil {
		return nil, fmt.Errorf("loading users and roles: %w", err)
	}
	m.leases, err = lease.Load(s)
	if err != nil {
		return nil, fmt.Errorf("loading the leases: %w", err)
	}
	m.keys, err = mvcc.Open(s, o.CacheBytes, func(key []byte, id, created int64) {
		m.leases.Move(key, 0, id)
		if lease.IsLockKey(key, id) {
			m.leases.Enqueue(key, id, created)
		}
	})
	if err != nil {
		return nil, fmt.Errorf("loading the keys: %w", err)
	}
	if err := m.leases.LoadLockTimes(s); err != nil {
		return nil, fmt.Errorf("loading the locks: %w", err)
	}
	m.checkLease = m.checkAttach
	m.leaseKeys = m.leases.Keys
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
	outcome.View = m.publish()
	if m.skipped {
		outcome.Events = nil
	}
	m.outcome = Outcome{}
	m.skipped = false
	return outcome, nil
}

func (m *Machine) storeBatch() error {
	if err := m.keys.Err(); err != nil {
		return err
	}
	m.keys.Save(m.batch)
	m.leases.Save(m.batch)
	m.progress.save(m.batch)
	if err := m.batch.Commit(); err != nil {
		return fmt.Errorf("storing entry %d: %w", m.progress.index, err)
	}
	m.batch = nil
	m.followed = 0
	if events := m.keys.Publish(); m.outcome.Events == nil {
		m.outcome.Events = events
	} else {
		m.outcome.Events = append(m.outcome.Events, events...)
	}
	return nil
}

// Sweep does one bounded step of background work, removing compacted rows or
// filling the cache, and reports whether there is more. There can be work after
// Open, after any Commit, and when Woken says so. Between Apply and Commit it does nothing.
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

// Woken gets a token when readers have left work for Sweep.
func (m *Machine) Woken() <-chan struct{} { return m.keys.Woken() }

func (m *Machine) publish() *View {
	m.view = &View{
		Index: m.progress.index, Term: m.progress.term, ClockMicros: m.progress.clockMicros,
		KV: m.keys.View(), Leases: m.leases.View(), Auth: m.auth, Cluster: m.cluster,
		Move: m.move, Passed: m.passed,
	}
	return m.view
}
