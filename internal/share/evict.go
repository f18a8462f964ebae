package share

import (
	"slices"
	"time"
)

// searchInterval is how often a pool with waiters looks for stalled clients.
const searchInterval = 100 * time.Millisecond

// A reader is taking at most readerResponses, and has asked for at most
// readerLoans. Other calls can keep its connection moving while it reads
// nothing, so it counts as one only for readerGrace.
const (
	readerResponses = 2
	readerLoans     = 8
	readerGrace     = 5 * time.Minute
)

// Seize grows the loan to size without waiting. If there is no room, it ends
// loans of the client that holds most, provided that is at least twice what
// this one would. It is for things that are held for as long as clients like.
func (l *Loan) Seize(size int64) bool {
	p := l.pool
	for {
		p.mu.Lock()
		if p.tryCover(l, size) {
			p.mu.Unlock()
			return true
		}
		var richest *account
		if !l.closed {
			richest = p.richest(2 * (l.account.held + size - l.size))
		}
		if richest == nil {
			p.mu.Unlock()
			p.overflows.Add(1)
			return false
		}
		end := p.evict(richest.newest())
		p.mu.Unlock()
		end()
	}
}

// evictStalled ends stalled clients for as long as that helps a waiter.
func (p *Pool) evictStalled() {
	for {
		p.mu.Lock()
		victim := p.victim()
		if victim == nil {
			p.watching = false
			p.watchForStalls(searchInterval)
			p.mu.Unlock()
			return
		}
		end := p.evict(victim)
		p.mu.Unlock()
		end()
	}
}

// The methods from here on need mu.

// richest returns the account that holds most, if that is at least floor.
func (p *Pool) richest(floor int64) *account {
	if floor > p.used.Load() {
		return nil
	}
	var richest *account
	for _, a := range p.accounts {
		if a.held >= floor && (richest == nil || a.held > richest.held) {
			richest = a
		}
	}
	return richest
}

// newest returns a recent loan that is not empty. The account must hold one.
func (a *account) newest() *Loan {
	i := len(a.loans) - 1
	for a.loans[i].size == 0 {
		i--
	}
	return a.loans[i]
}

// watchForStalls schedules a search, if any loan waits and none is scheduled.
func (p *Pool) watchForStalls(delay time.Duration) {
	if p.waiting > 0 && !p.watching {
		p.watching = true
		time.AfterFunc(delay, p.evictStalled)
	}
}

// neediest returns the waiter that does not fit and would leave its client
// holding least, or nil.
func (p *Pool) neediest() *waiter {
	var neediest *waiter
	for _, a := range p.queue {
		w := a.first()
		if !p.fits(a, w.more) && (neediest == nil || a.held+w.more < neediest.loan.account.held+neediest.more) {
			neediest = w
		}
	}
	return neediest
}

// victim returns a stalled loan of the client that holds most among those with
// one. It spares clients that hold less than the waiter's, and spares all if
// ending them would not make room.
func (p *Pool) victim() *Loan {
	w := p.neediest()
	if w == nil {
		return nil
	}
	needy := w.loan.account
	var victim *Loan
	var reclaimable int64
	for _, a := range p.accounts {
		if a.held < needy.held {
			continue
		}
		patience := p.opts.StallAfter
		if a == needy {
			patience = p.opts.OwnStallAfter
		}
		reader := p.opts.ReaderStallAfter > 0 && a.isReader()
		if reader {
			patience = p.opts.ReaderStallAfter
		}
		before := now() - int64(patience)
		// Moving does not save a hoarder that holds far more, once the wait is long.
		l := a.stalled(before, !reader && a.held >= 2*(needy.held+w.more) && w.since <= before)
		if l == nil {
			continue
		}
		reclaimable += a.held
		if victim == nil || a.held > victim.account.held {
			victim = l
		}
	}
	if p.used.Load()-reclaimable+w.more+w.more/3 > p.opts.Limit {
		return nil
	}
	return victim
}

// isReader tells a client that is taking a response or two from a hoarder.
func (a *account) isReader() bool {
	if len(a.loans) > readerLoans {
		return false
	}
	responses := 0
	for _, l := range a.loans {
		since := l.waitingSince.Load()
		if since == 0 {
			continue
		}
		if now()-since > int64(readerGrace) {
			return false
		}
		responses++
	}
	return responses <= readerResponses
}

// stalled returns the largest loan that has waited for its client since before a
// time. Unless evenMoving, its connection must have stood still as long.
func (a *account) stalled(before int64, evenMoving bool) *Loan {
	var largest *Loan
	for _, l := range a.loans {
		since := l.waitingSince.Load()
		if since == 0 || since > before {
			continue
		}
		// A loan on a busy connection may only be waiting its turn.
		if l.end == nil && !evenMoving && l.client.Conn.movedAt.Load() > before {
			continue
		}
		if largest == nil || l.size > largest.size {
			largest = l
		}
	}
	return largest
}

// evict takes back a loan, and returns what must then be done, without mu, to
// end its use. gRPC has no way to take back one queued response, so by default
// the connection is closed, and the client's other loans on it go too.
func (p *Pool) evict(victim *Loan) (end func()) {
	client := victim.client
	held := victim.account.held
	if victim.end != nil {
		p.close(victim)
	} else {
		for _, l := range slices.Clone(victim.account.loans) {
			if l.client.Conn == client.Conn {
				p.close(l)
			}
		}
	}
	p.evictions.Add(1)
	p.serve()
	return func() {
		if victim.end != nil {
			victim.end()
		} else {
			_ = client.Conn.Close() // It may have closed by itself.
		}
		if p.opts.OnEviction != nil {
			p.opts.OnEviction(client.Name, held)
		}
	}
}
