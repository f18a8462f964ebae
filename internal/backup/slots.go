package backup

import (
	"context"
	"sync"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/share"
)

const (
	// maxSlots bounds the temporary files, and so their disk space.
	maxSlots = 4
	// maxWaiting bounds the calls that wait for a slot. Past it, a call of the
	// client that has most is refused.
	maxWaiting = 64
	// stallLimit is how long a download may stand still and keep its slot while
	// another call waits. Without it, four dead clients would end all backups.
	stallLimit = 10 * time.Second
)

var errEvicted = status.Error(codes.Aborted, "tenure: the snapshot download stalled, and gave way to another")

// slot is the right to one temporary file.
type slot struct {
	loan *share.Loan

	mu       sync.Mutex
	file     vfs.File
	released bool
}

// newSlots returns the pool that admits Snapshot calls.
func newSlots(metrics promauto.Factory) *share.Pool {
	slots := share.NewPool(share.Options{Limit: maxSlots, MaxWaiting: maxWaiting, StallAfter: stallLimit, OwnStallAfter: stallLimit})
	metrics.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "tenure_backup_active", Help: "Snapshots being built or downloaded.",
	}, func() float64 { return float64(slots.Used()) })
	metrics.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "tenure_backup_waiting", Help: "Snapshot calls waiting for others to end.",
	}, func() float64 { return float64(slots.Waiting()) })
	return slots
}

func acquireSlot(ctx context.Context, slots *share.Pool) (*slot, error) {
	s := &slot{loan: slots.NewLoan(share.ClientOf(ctx))}
	s.loan.OnEviction(s.release)
	if err := s.loan.Cover(ctx, 1); err != nil {
		s.release()
		return nil, err
	}
	return s, nil
}

// hold takes charge of a built file. From now on the slot may be taken away.
func (s *slot) hold(file vfs.File) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.file = file
	s.loan.AwaitClient()
}

func (s *slot) read(dst []byte, offset int64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.released {
		return errEvicted
	}
	s.loan.AwaitClient() // The stall counts from the last read.
	if n, err := s.file.ReadAt(dst, offset); n < len(dst) {
		return err
	}
	return nil
}

// release frees the slot and its file. Releasing twice is harmless.
func (s *slot) release() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.released {
		return
	}
	s.released = true
	if s.file != nil {
		_ = s.file.Close() // Nothing in it is wanted any more.
	}
	s.loan.Repay()
}
