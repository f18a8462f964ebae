package node

import (
	"sync"

	"github.com/tenure-db/tenure/internal/wire"
)

// class is a kind of work with an allowance of its own, so that a flood of one
// kind cannot shut out another.
type class int

const (
	writes class = iota
	// priority is the work that frees space or repairs the cluster.
	priority
	renewals
	classes
)

var classNames = [classes]string{"write", "relief", "renewal"}

func classOf(kind wire.Kind) class {
	switch kind {
	case wire.Put, wire.Txn, wire.LeaseGrant, wire.Auth:
		return writes
	case wire.LeaseRenew:
		return renewals
	default:
		return priority
	}
}

// load is an amount of work in progress.
type load struct{ calls, bytes int }

// allowances are several times what keeps the pipeline full. The rest is the
// short queue that rides out a burst, since clients do not retry a refusal.
var allowances = [classes]load{
	writes:   {calls: 5000, bytes: 64 << 20},
	priority: {calls: 5000, bytes: 16 << 20},
	renewals: {calls: 200_000, bytes: 16 << 20},
}

// admission bounds the commands that this member has accepted and not answered.
type admission struct {
	mu    sync.Mutex
	loads [classes]load
}

// enter always has room for one call, however large.
func (a *admission) enter(c class, bytes int) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	l, limit := &a.loads[c], allowances[c]
	if l.calls >= limit.calls || l.bytes >= limit.bytes {
		return false
	}
	l.calls, l.bytes = l.calls+1, l.bytes+bytes
	return true
}

func (a *admission) leave(c class, bytes int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.loads[c].calls--
	a.loads[c].bytes -= bytes
}

func (a *admission) load(c class) load {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.loads[c]
}
