package reply

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// Budget bounds the bytes of responses that clients have yet to take. gRPC
// queues a message of any size on each stream, so this is the only bound.
type Budget struct {
	limit   int64
	refused prometheus.Counter

	mu              sync.Mutex
	used, usedLarge int64
	waiting         []*Loan // Oldest first. Bounded by the calls in progress.
}

// Loan is a share of a budget.
type Loan struct {
	budget            *Budget
	bytes, largeBytes int64
	granted           chan struct{} // Closed when a loan that had to wait is made.
	repaid            chan struct{}
	once              sync.Once
}

// largeShare is the most that large loans hold together, and so the most that
// one is charged: a response of any size can be built, and readers of whole
// stores cannot block ordinary lists by stalling.
func (b *Budget) largeShare() int64 { return b.limit - b.limit/4 }

func (b *Budget) newLoan(bytes int64) *Loan {
	l := &Loan{budget: b, bytes: min(bytes, b.largeShare()), repaid: make(chan struct{})}
	if bytes > b.limit/16 {
		l.largeBytes = l.bytes
	}
	return l
}

// lend makes a loan if there is room. The caller holds mu.
func (b *Budget) lend(l *Loan) bool {
	if b.used+l.bytes > b.limit || b.usedLarge+l.largeBytes > b.largeShare() {
		return false
	}
	b.used += l.bytes
	b.usedLarge += l.largeBytes
	return true
}

// TryBorrow returns nil if the budget has no room now.
func (b *Budget) TryBorrow(bytes int64) *Loan {
	l := b.newLoan(bytes)
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.lend(l) {
		return nil
	}
	return l
}

// Borrow waits until the budget has room. A small loan may pass a large one.
// After patience it gives up with etcd's "too many requests".
func (b *Budget) Borrow(ctx context.Context, bytes int64, patience time.Duration) (*Loan, error) {
	l := b.newLoan(bytes)
	b.mu.Lock()
	if b.lend(l) {
		b.mu.Unlock()
		return l, nil
	}
	l.granted = make(chan struct{})
	b.waiting = append(b.waiting, l)
	b.mu.Unlock()

	deadline := time.NewTimer(patience)
	defer deadline.Stop()
	select {
	case <-l.granted:
		return l, nil
	case <-deadline.C:
		b.refused.Inc()
		b.withdraw(l)
		return nil, rpctypes.ErrGRPCRequestTooManyRequests
	case <-ctx.Done():
		b.withdraw(l)
		return nil, ctx.Err()
	}
}

// Overdraw lends whether or not there is room, for bytes that must be sent.
func (b *Budget) Overdraw(bytes int64) *Loan {
	l := b.newLoan(bytes)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.used += l.bytes
	b.usedLarge += l.largeBytes
	if b.used > b.limit {
		b.refused.Inc()
	}
	return l
}

func (b *Budget) Lent() int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.used
}

// withdraw gives up a loan that may have been granted meanwhile.
func (b *Budget) withdraw(l *Loan) {
	b.mu.Lock()
	i := slices.Index(b.waiting, l)
	if i >= 0 {
		b.waiting = slices.Delete(b.waiting, i, i+1)
	}
	b.mu.Unlock()
	if i < 0 {
		l.Repay()
	}
}

// Repay returns the loan. It may be called more than once, and on nil.
func (l *Loan) Repay() {
	if l == nil {
		return
	}
	l.once.Do(func() {
		b := l.budget
		b.mu.Lock()
		defer b.mu.Unlock()
		b.used -= l.bytes
		b.usedLarge -= l.largeBytes
		b.waiting = slices.DeleteFunc(b.waiting, func(next *Loan) bool {
			if !b.lend(next) {
				return false
			}
			close(next.granted)
			return true
		})
		close(l.repaid)
	})
}

// AwaitRepaid waits until gRPC has written the loan's message. A nil loan is
// repaid already.
func (l *Loan) AwaitRepaid(ctx context.Context) error {
	if l == nil {
		return nil
	}
	select {
	case <-l.repaid:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// NewBudget returns a budget that counts its overflows in refused.
func NewBudget(limit int64, refused prometheus.Counter) *Budget {
	return &Budget{limit: limit, refused: refused}
}

// Waiting returns the number of borrowers that wait.
func (b *Budget) Waiting() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.waiting)
}
