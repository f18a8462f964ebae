// Package accounts keeps what one member's clients have asked of it in the last
// ten minutes: by client, by key prefix and by method, with the slowest calls.
//
// Its memory is bounded however many clients and prefixes there are. The totals
// and the methods are exact. A client or prefix is never given more than it
// used, and one with a large share of any measure is always named. The package
// reads no clock and starts no goroutine.
package accounts

import (
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/tenure-db/tenure/internal/share"
	"github.com/tenure-db/tenure/internal/wire"
)

const (
	// periodLength is the step in which the past is kept.
	periodLength = 10 * time.Second
	// keptPeriods is how many are kept, besides the one in progress.
	keptPeriods = 60
)

// Entry is something that a client did, or holds.
type Entry struct {
	Client share.Identity
	Method string
	// Key is the first key that the request names, if it names any.
	Key []byte
	Usage
	// Err is how a call ended.
	Err error
}

// Book holds a member's accounts. It is safe for concurrent use.
type Book struct {
	began time.Time

	mu sync.Mutex
	// open is the period in progress, and number says which that is.
	open   *ledger
	number int64
	// closed holds the earlier periods in which something happened, oldest first.
	closed []*period
	// evicted counts the accounts that the closed periods gave up.
	evicted int64
}

// NewBook returns accounts that begin at the given time.
func NewBook(now time.Time) *Book { return &Book{began: now, open: newLedger()} }

// Add records an entry. It keeps none of the entry's bytes.
func (b *Book) Add(now time.Time, e *Entry) {
	number := int64(now.Sub(b.began) / periodLength)
	client := accountOf(e.Client)
	prefix := Prefix(e.Key)

	b.mu.Lock()
	defer b.mu.Unlock()
	if number > b.number {
		b.turnTo(number)
	}
	b.open.add(e, client, prefix)
	if e.Nanos > 0 {
		b.open.noteIfSlow(now, e)
	}
}

// accountOf returns the name of a client's account. It has no port, so that a
// client that connects anew for each call still adds up.
func accountOf(id share.Identity) share.Identity {
	if colon := strings.LastIndexByte(id.Address, ':'); colon >= 0 {
		id.Address = id.Address[:colon]
	}
	return shortened(id)
}

// shortened cuts long names as a lease's record of its granter does, so that a
// client's leases and its calls meet in one account.
func shortened(id share.Identity) share.Identity { return share.Identity(wire.Client(id).Shortened()) }

// turnTo closes the open period, and forgets those that have grown too old.
func (b *Book) turnTo(number int64) {
	ended := b.open.copy(b.number)
	b.evicted += b.open.evicted() + ended.keepHeaviest()
	b.closed = append(b.closed, ended)
	b.closed = slices.DeleteFunc(b.closed, func(p *period) bool { return p.number < number-keptPeriods })
	b.open = newLedger()
	b.number = number
}

// Evicted returns how many accounts were given up to stay within the bound.
func (b *Book) Evicted() int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.evicted + b.open.evicted()
}

// Statement adds up the periods that cover the last stretch of time.
func (b *Book) Statement(now time.Time, window time.Duration) *Statement {
	age := now.Sub(b.began)
	window = min(max(window, 0), keptPeriods*periodLength, age)
	first := int64((age - window) / periodLength)

	b.mu.Lock()
	periods := append(slices.Clone(b.closed), b.open.copy(b.number))
	b.mu.Unlock()

	s := &Statement{window: age - time.Duration(first)*periodLength, sum: newLedger()}
	for _, p := range periods {
		if p.number >= first {
			s.sum.merge(p)
		}
	}
	return s
}
