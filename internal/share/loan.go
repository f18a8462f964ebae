package share

import (
	"context"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

var errNoRoom = rpctypes.ErrGRPCRequestTooManyRequests

// epoch is the origin of the monotonic times that loans record.
var epoch = time.Now()

// now is never zero, which a loan takes to mean "not waiting".
func now() int64 { return int64(time.Since(epoch)) | 1 }

// Loan is an amount of a pool that one client holds. It starts empty, and must
// be repaid. One goroutine at a time may change its size, and any may repay it.
type Loan struct {
	pool   *Pool
	client Client
	// end, if set, takes the place of closing the connection.
	end func()

	// waitingSince is the time since which the loan has waited for its client, or zero.
	waitingSince atomic.Int64

	// These belong to the pool's lock.
	size         int64
	account      *account
	accountIndex int
	waiter       *waiter
	closed       bool
	repaid       chan struct{}

	// sentIndex belongs to the connection's lock. It is one more than the
	// loan's position among the connection's, or zero.
	sentIndex int
}

// NewLoan returns an empty loan.
func (p *Pool) NewLoan(c Client) *Loan { return &Loan{pool: p, client: c} }

// Init makes an empty loan of a zero Loan, for those that hold one by value.
func (l *Loan) Init(p *Pool, c Client) {
	l.pool = p
	l.client = c
}

// OnEviction says how to end the loan's use without closing its connection. It
// must come before the loan first grows, and end must not wait for the client.
func (l *Loan) OnEviction(end func()) { l.end = end }

// TryCover grows the loan to at least size, if there is room now.
func (l *Loan) TryCover(size int64) bool {
	p := l.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.tryCover(l, p.counted(size))
}

func (p *Pool) tryCover(l *Loan, size int64) bool {
	if l.closed {
		return false
	}
	if size <= l.size {
		return true
	}
	if !p.mayLend(p.enter(l), size-l.size) {
		return false
	}
	p.resize(l, size)
	return true
}

// Cover grows the loan to at least size, and waits for room if it must. A
// refusal is etcd's "too many requests", and leaves the loan as it was.
func (l *Loan) Cover(ctx context.Context, size int64) error {
	p := l.pool
	size = p.counted(size)
	p.mu.Lock()
	if p.tryCover(l, size) {
		p.mu.Unlock()
		return nil
	}
	if l.closed {
		p.mu.Unlock()
		return errNoRoom
	}
	w := p.enqueue(l, size)
	p.mu.Unlock()
	return p.await(ctx, w)
}

// Set gives the loan a size whether or not there is room. It is for what exists
// already, and for giving back a part.
func (l *Loan) Set(size int64) {
	p := l.pool
	size = p.counted(size)
	p.mu.Lock()
	defer p.mu.Unlock()
	if l.closed {
		return
	}
	grows := size > l.size
	p.enter(l)
	p.resize(l, size)
	if !grows {
		p.serve()
	} else if p.used.Load() > p.opts.Limit {
		p.overflows.Add(1)
	}
}

// AwaitClient notes that only the client can now bring the loan to its end, by
// sending or by reading. If it stalls, it may be ended to make room.
func (l *Loan) AwaitClient() { l.waitingSince.Store(now()) }

// Resume undoes AwaitClient.
func (l *Loan) Resume() { l.waitingSince.Store(0) }

// Sent is AwaitClient for a response that has been left with the transport.
// gRPC frees nothing that was queued on a connection when it broke, so the loan
// is also repaid when its connection closes. It may be called on nil.
func (l *Loan) Sent() {
	if l == nil {
		return
	}
	l.AwaitClient()
	if !l.client.Conn.remember(l) {
		l.Repay()
	}
}

// Repay ends the loan. It may be called more than once, and on nil.
func (l *Loan) Repay() {
	if l == nil {
		return
	}
	if l.waitingSince.Load() != 0 {
		l.client.Conn.forget(l)
	}
	p := l.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	p.close(l)
	p.serve()
}

// AwaitRepaid waits until the loan has ended. A nil loan has.
func (l *Loan) AwaitRepaid(ctx context.Context) error {
	if l == nil {
		return nil
	}
	l.pool.mu.Lock()
	if l.closed {
		l.pool.mu.Unlock()
		return nil
	}
	if l.repaid == nil {
		l.repaid = make(chan struct{})
	}
	repaid := l.repaid
	l.pool.mu.Unlock()
	select {
	case <-repaid:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
