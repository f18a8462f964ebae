package accounts

import (
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/share"
)

const (
	// slowestCalls is how many of the slowest calls a period keeps.
	slowestCalls = 20
	// slowKeyBytes is how much of its key a slow call keeps.
	slowKeyBytes = 256
)

// ledger adds up entries, or periods.
type ledger struct {
	total   Usage
	clients table[share.Identity]
	// There are too few methods for any to be evicted.
	prefixes, methods table[string]
	// slowest has the slowest call first.
	slowest []slowCall
}

type slowCall struct {
	ended            time.Time
	nanos, sentBytes int64
	client           share.Identity
	method, key      string
	code             codes.Code
}

// period is what a ledger held, in a form that takes less memory.
type period struct {
	number            int64
	total             Usage
	clients           []row[share.Identity]
	prefixes, methods []row[string]
	slowest           []slowCall
}

func newLedger() *ledger {
	return &ledger{clients: newTable[share.Identity](), prefixes: newTable[string](), methods: newTable[string]()}
}

func (l *ledger) add(e *Entry, client share.Identity, prefix []byte) {
	l.total.add(&e.Usage)
	l.methods.account(e.Method).usage.add(&e.Usage)

	var prefixName string
	if len(prefix) > 0 {
		// Looked up in this way, a prefix that is known is not copied.
		r := l.prefixes.rows[string(prefix)]
		if r == nil {
			r = l.prefixes.account(string(prefix))
		}
		r.usage.add(&e.Usage)
		prefixName = r.key
	}

	r := l.clients.account(client)
	r.usage.add(&e.Usage)
	traffic := e.traffic()
	r.connection.vote(e.Client.Address, traffic)
	r.method.vote(e.Method, traffic)
	r.prefix.vote(prefixName, traffic)
}

func (l *ledger) noteIfSlow(now time.Time, e *Entry) {
	if len(l.slowest) == slowestCalls && e.Nanos <= l.slowest[slowestCalls-1].nanos {
		return
	}
	l.rank(slowCall{
		ended: now, nanos: e.Nanos, sentBytes: e.SentBytes, client: shortened(e.Client),
		method: e.Method, key: string(e.Key[:min(len(e.Key), slowKeyBytes)]), code: status.Code(e.Err),
	})
}

// rank puts a call in its place among the slowest, if it has one.
func (l *ledger) rank(call slowCall) {
	place := len(l.slowest)
	for place > 0 && l.slowest[place-1].nanos < call.nanos {
		place--
	}
	l.slowest = slices.Insert(l.slowest, place, call)
	l.slowest = l.slowest[:min(len(l.slowest), slowestCalls)]
}

func (l *ledger) merge(p *period) {
	l.total.add(&p.total)
	l.clients.merge(p.clients)
	l.prefixes.merge(p.prefixes)
	l.methods.merge(p.methods)
	for _, call := range p.slowest {
		l.rank(call)
	}
}

func (l *ledger) evicted() int64 { return l.clients.evicted + l.prefixes.evicted }

func (l *ledger) copy(number int64) *period {
	return &period{
		number: number, total: l.total, slowest: slices.Clone(l.slowest),
		clients: l.clients.copy(), prefixes: l.prefixes.copy(), methods: l.methods.copy(),
	}
}

// keepHeaviest evicts the lighter clients and prefixes, and returns how many.
func (p *period) keepHeaviest() (evicted int64) {
	before := len(p.clients) + len(p.prefixes)
	p.clients = heaviest(p.clients, p.total)
	p.prefixes = heaviest(p.prefixes, p.total)
	return int64(before - len(p.clients) - len(p.prefixes))
}
