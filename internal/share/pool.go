// Package share divides what a member has among its clients, so that one
// client that floods, hoards or stops reading hurts only itself.
//
// A Pool lends amounts of one resource, and keeps three rules:
//
//   - A client must leave free a part of what it holds. So it cannot take the
//     whole pool, and there is room at once for one that holds less.
//   - Of the clients that wait, the one that holds least goes first. When too
//     many wait, the one that holds and wants most is refused.
//   - If a client waits for what others hold and do not use, the one of those
//     that holds most is ended.
package share

import (
	"cmp"
	"math"
	"sync"
	"sync/atomic"
	"time"
)

// Client is who a loan is made to.
type Client struct {
	// Name is the client's user, else its certificate's name, else its
	// connection's. All loans under one name count together.
	Name string
	// Conn is the connection that the call came by.
	Conn *Conn
}

// Options configures a Pool.
type Options struct {
	// Limit is how much there is to lend.
	Limit int64
	// AllowOversize counts a loan of more than five eighths of Limit as that
	// much. Such a loan can then be made, but only one at a time.
	AllowOversize bool
	// MaxWaiting bounds the loans that wait for room. Zero means no bound.
	MaxWaiting int
	// Patience is how long a loan waits for room. Zero means without end.
	Patience time.Duration
	// ExtraPatience is how much longer it waits if its connection holds nothing.
	ExtraPatience time.Duration
	// StallAfter is how long a client may keep a loan standing still while
	// another client waits. Zero means one second.
	StallAfter time.Duration
	// OwnStallAfter is the same for when only its own loans wait. Zero means
	// five seconds.
	OwnStallAfter time.Duration
	// ReaderStallAfter, if set, takes the place of both for a client with only
	// one or two responses to take. Such a client is not ended while it moves.
	ReaderStallAfter time.Duration
	// OnEviction, if set, hears of each client that is ended to make room.
	OnEviction func(client string, held int64)
}

// Pool is a bounded resource. It is safe for concurrent use.
type Pool struct {
	opts Options
	// small is the most that a loan may grow by and count as small.
	small int64
	// used changes only under mu, but may be read without it.
	used                 atomic.Int64
	overflows, evictions atomic.Int64

	mu       sync.Mutex
	accounts map[string]*account
	// spare saves an allocation for a client that makes one call at a time.
	spare *account
	// queue holds the accounts that have waiters, in the order of their turns.
	queue   []*account
	waiting int
	// blocked is the first in order of the waiters that do not fit.
	blocked claim
	// watching is set while a search for stalled clients is scheduled.
	watching bool
}

// account is what one client holds and wants. It lasts while it has either.
type account struct {
	name         string
	held, wanted int64
	loans        []*Loan
	// Small waiters go before large ones. Each list has its oldest first.
	smallWaiters, largeWaiters []*waiter
}

// claim is what a client holds, and how much more it asks for.
type claim struct{ held, more int64 }

// noClaim comes after every other.
var noClaim = claim{held: math.MaxInt64}

// before puts first the client that holds less, and then the one that asks less.
func (c claim) before(other claim) bool {
	return c.held < other.held || c.held == other.held && c.more < other.more
}

// NewPool returns a pool with nothing lent.
func NewPool(o Options) *Pool {
	o.StallAfter = cmp.Or(o.StallAfter, time.Second)
	o.OwnStallAfter = cmp.Or(o.OwnStallAfter, 5*time.Second)
	return &Pool{opts: o, small: max(o.Limit/256, 1), accounts: map[string]*account{}, blocked: noClaim}
}

// Limit returns how much there is to lend.
func (p *Pool) Limit() int64 { return p.opts.Limit }

// Used returns how much is lent.
func (p *Pool) Used() int64 { return p.used.Load() }

// Overflows returns how many loans were refused, or forced past the limit.
func (p *Pool) Overflows() int64 { return p.overflows.Load() }

// Evictions returns how many times a client was ended to make room.
func (p *Pool) Evictions() int64 { return p.evictions.Load() }

// Waiting returns how many loans wait for room.
func (p *Pool) Waiting() int64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	return int64(p.waiting)
}

// counted returns what a loan of some size counts as.
func (p *Pool) counted(size int64) int64 {
	if p.opts.AllowOversize {
		return min(size, p.opts.Limit/8*5)
	}
	return size
}

// The methods from here on need mu.

// fits reports whether a client can have more, and still leave free a third of
// what it then holds. A small loan need leave only a seventh, so that a
// client's own large loans do not shut out its small ones.
func (p *Pool) fits(a *account, more int64) bool {
	reserve := (a.held + more) / 3
	if more <= p.small {
		reserve = (a.held + more) / 7
	}
	return p.used.Load()+more+reserve <= p.opts.Limit
}

// mayLend reports whether a client can have more now. A waiter that does not
// fit holds back the loans that are neither modest nor well before it in order,
// or a stream of them could keep it waiting for ever.
func (p *Pool) mayLend(a *account, more int64) bool {
	modest := more <= p.small || a.held+more <= p.opts.Limit/16
	mayPass := modest || claim{held: a.held, more: 2 * more}.before(p.blocked)
	return mayPass && p.fits(a, more)
}

// enter puts a loan in its client's account, unless it is there already.
func (p *Pool) enter(l *Loan) *account {
	if l.account != nil {
		return l.account
	}
	a := p.accounts[l.client.Name]
	if a == nil {
		a = p.spare
		p.spare = nil
		if a == nil {
			a = new(account)
		}
		a.name = l.client.Name
		p.accounts[a.name] = a
	}
	l.account = a
	l.accountIndex = len(a.loans)
	a.loans = append(a.loans, l)
	return a
}

// resize changes a loan that has entered its account.
func (p *Pool) resize(l *Loan, size int64) {
	l.account.held += size - l.size
	p.used.Add(size - l.size)
	l.size = size
}

// close ends a loan. The caller then serves the waiters.
func (p *Pool) close(l *Loan) {
	if l.closed {
		return
	}
	l.closed = true
	if l.repaid != nil {
		close(l.repaid)
	}
	a := l.account
	if a == nil {
		return
	}
	if l.waiter != nil {
		p.answer(l.waiter, errNoRoom)
	}
	p.resize(l, 0)
	l.account = nil

	last := len(a.loans) - 1
	a.loans[l.accountIndex] = a.loans[last]
	a.loans[l.accountIndex].accountIndex = l.accountIndex
	a.loans[last] = nil
	a.loans = a.loans[:last]
	if last == 0 {
		delete(p.accounts, a.name)
		p.spare = a
	}
}
