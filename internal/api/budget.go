package api

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// quota counts things that are refused once there are too many.
type quota struct {
	limit   int64
	used    atomic.Int64
	refused prometheus.Counter
}

func (q *quota) take(n int) bool {
	if q.used.Add(int64(n)) > q.limit {
		q.release(n)
		q.refused.Inc()
		return false
	}
	return true
}

func (q *quota) release(n int) { q.used.Add(-int64(n)) }

// collectAfter is how long a budget may have waiters and no repayment before it
// looks for loans that gRPC has dropped.
const collectAfter = 2 * time.Second

// budget bounds the bytes of responses that clients have yet to take. gRPC
// queues a message of any size on each stream, so this is the only bound.
type budget struct {
	limit   int64
	refused prometheus.Counter

	mu              sync.Mutex
	used, usedLarge int64
	waiting         []*loan   // Oldest first. Bounded by the calls in progress.
	movedAt         time.Time // The last repayment, or search for dropped loans.
}

// loan is a share of a budget.
type loan struct {
	budget            *budget
	bytes, largeBytes int64
	granted           chan struct{} // Closed when a loan that had to wait is made.
	repaid            chan struct{}
	once              sync.Once
}

// largeShare is the most that large loans hold together, and so the most that
// one is charged: a response of any size can be built, and readers of whole
// stores cannot block ordinary lists by stalling.
func (b *budget) largeShare() int64 { return b.limit - b.limit/4 }

func (b *budget) newLoan(bytes int64) *loan {
	l := &loan{budget: b, bytes: min(bytes, b.largeShare()), repaid: make(chan struct{})}
	if bytes > b.limit/16 {
		l.largeBytes = l.bytes
	}
	return l
}

// lend makes a loan if there is room. The caller holds mu.
func (b *budget) lend(l *loan) bool {
	if b.used+l.bytes > b.limit || b.usedLarge+l.largeBytes > b.largeShare() {
		return false
	}
	b.used += l.bytes
	b.usedLarge += l.largeBytes
	return true
}

// tryBorrow returns nil if the budget has no room now.
func (b *budget) tryBorrow(bytes int64) *loan {
	l := b.newLoan(bytes)
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.lend(l) {
		return nil
	}
	return l
}

// borrow waits until the budget has room. A small loan may pass a large one.
// After patience it gives up with etcd's "too many requests".
func (b *budget) borrow(ctx context.Context, bytes int64, patience time.Duration) (*loan, error) {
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
	check := time.NewTicker(collectAfter / 2)
	defer check.Stop()
	for {
		select {
		case <-l.granted:
			return l, nil
		case <-check.C:
			b.collectIfStuck()
		case <-deadline.C:
			b.refused.Inc()
			b.withdraw(l)
			return nil, rpctypes.ErrGRPCRequestTooManyRequests
		case <-ctx.Done():
			b.withdraw(l)
			return nil, ctx.Err()
		}
	}
}

// overdraw lends whether or not there is room, for bytes that must be sent.
func (b *budget) overdraw(bytes int64) *loan {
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

func (b *budget) lent() int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.used
}

// withdraw gives up a loan that may have been granted meanwhile.
func (b *budget) withdraw(l *loan) {
	b.mu.Lock()
	i := slices.Index(b.waiting, l)
	if i >= 0 {
		b.waiting = slices.Delete(b.waiting, i, i+1)
	}
	b.mu.Unlock()
	if i < 0 {
		l.repay()
	}
}

// collectIfStuck runs the garbage collector, which repays the loans of messages
// that were queued on a connection when it broke (see message.finish). A server
// whose readers are all waiting might not otherwise collect for minutes.
func (b *budget) collectIfStuck() {
	b.mu.Lock()
	stuck := time.Since(b.movedAt) > collectAfter
	if stuck {
		b.movedAt = time.Now()
	}
	b.mu.Unlock()
	if stuck {
		runtime.GC()
	}
}

// repay returns the loan. It may be called more than once, and on nil.
func (l *loan) repay() {
	if l == nil {
		return
	}
	l.once.Do(func() {
		b := l.budget
		b.mu.Lock()
		defer b.mu.Unlock()
		b.used -= l.bytes
		b.usedLarge -= l.largeBytes
		b.movedAt = time.Now()
		b.waiting = slices.DeleteFunc(b.waiting, func(next *loan) bool {
			if !b.lend(next) {
				return false
			}
			close(next.granted)
			return true
		})
		close(l.repaid)
	})
}

// awaitRepaid waits until gRPC has written the loan's message. A nil loan is
// repaid already.
func (l *loan) awaitRepaid(ctx context.Context) error {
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
