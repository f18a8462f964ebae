package share

import (
	"context"
	"slices"
	"time"
)

// waiter is a loan that waits to grow.
type waiter struct {
	loan  *Loan
	more  int64
	since int64
	// answer gets nil once the loan has grown, or the refusal.
	answer chan error
}

// first returns the account's waiter that is next in turn, or nil.
func (a *account) first() *waiter {
	switch {
	case len(a.smallWaiters) > 0:
		return a.smallWaiters[0]
	case len(a.largeWaiters) > 0:
		return a.largeWaiters[0]
	}
	return nil
}

// claim returns that of the account's first waiter. There must be one.
func (a *account) claim() claim { return claim{held: a.held, more: a.first().more} }

// last returns the waiter whose turn is furthest off. There must be one.
func (a *account) last() *waiter {
	if n := len(a.largeWaiters); n > 0 {
		return a.largeWaiters[n-1]
	}
	return a.smallWaiters[len(a.smallWaiters)-1]
}

// await waits for a waiter's answer, or withdraws it.
func (p *Pool) await(ctx context.Context, w *waiter) error {
	var expired <-chan time.Time
	if p.opts.Patience > 0 {
		expired = time.After(p.opts.Patience)
	}
	var cause error
	extra := p.opts.ExtraPatience
	for cause == nil {
		select {
		case err := <-w.answer:
			return err
		case <-expired:
			if extra > 0 && !p.connHolds(w.loan) {
				expired = time.After(extra)
				extra = 0
				continue
			}
			p.overflows.Add(1)
			cause = errNoRoom
		case <-ctx.Done():
			cause = ctx.Err()
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if w.loan.waiter == w {
		p.answer(w, cause)
		p.serve()
	}
	return <-w.answer
}

// connHolds reports whether a loan's client holds anything on its connection.
func (p *Pool) connHolds(l *Loan) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if l.closed || l.account.held == 0 {
		return false
	}
	return slices.ContainsFunc(l.account.loans, func(other *Loan) bool {
		return other.size > 0 && other.client.Conn == l.client.Conn
	})
}

// The methods from here on need mu.

func (p *Pool) listOf(w *waiter) *[]*waiter {
	if w.more <= p.small {
		return &w.loan.account.smallWaiters
	}
	return &w.loan.account.largeWaiters
}

// enqueue makes a loan wait. If too many then do, it refuses one.
func (p *Pool) enqueue(l *Loan, size int64) *waiter {
	w := &waiter{loan: l, more: size - l.size, since: now(), answer: make(chan error, 1)}
	a := l.account
	if a.first() == nil {
		p.queue = append(p.queue, a)
	}
	list := p.listOf(w)
	*list = append(*list, w)
	l.waiter = w
	a.wanted += w.more
	p.waiting++

	if p.opts.MaxWaiting > 0 && p.waiting > p.opts.MaxWaiting {
		greediest := a
		for _, other := range p.queue {
			if other.held+other.wanted > greediest.held+greediest.wanted {
				greediest = other
			}
		}
		p.overflows.Add(1)
		p.answer(greediest.last(), errNoRoom)
	}
	p.serve()
	p.watchForStalls(0)
	return w
}

// answer ends a wait.
func (p *Pool) answer(w *waiter, err error) {
	a := w.loan.account
	list := p.listOf(w)
	if i := slices.Index(*list, w); i == 0 {
		(*list)[0] = nil
		*list = (*list)[1:]
	} else {
		*list = slices.Delete(*list, i, i+1)
	}
	w.loan.waiter = nil
	a.wanted -= w.more
	p.waiting--

	// The account leaves the queue, or after its turn goes to the back.
	if a.first() == nil || err == nil {
		i := slices.Index(p.queue, a)
		p.queue = slices.Delete(p.queue, i, i+1)
	}
	if a.first() != nil && err == nil {
		p.queue = append(p.queue, a)
	}
	w.answer <- err
}

// serve makes the loans that there is room for, to those that hold least first.
func (p *Pool) serve() {
	for {
		p.blocked = noClaim
		for _, a := range p.queue {
			if a.claim().before(p.blocked) && !p.fits(a, a.first().more) {
				p.blocked = a.claim()
			}
		}
		var next *account
		for _, a := range p.queue {
			if (next == nil || a.claim().before(next.claim())) && p.mayLend(a, a.first().more) {
				next = a
			}
		}
		if next == nil {
			return
		}
		w := next.first()
		p.resize(w.loan, w.loan.size+w.more)
		p.answer(w, nil)
	}
}
