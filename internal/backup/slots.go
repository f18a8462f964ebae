package backup

import (
	"context"
	"sync"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	// maxSlots bounds the temporary files, and so their disk space.
	maxSlots = 4
	// maxWaiting bounds the calls that wait for a slot. More are refused.
	maxWaiting = 64
	// stallLimit is how long a download may stand still and keep its slot while
	// another call waits. Without it, four dead clients would end all backups.
	stallLimit = 10 * time.Second
)

var errEvicted = status.Error(codes.Aborted, "tenure: the snapshot download stalled, and gave way to another")

// slots admits Snapshot calls.
type slots struct {
	// taken and waiting are semaphores.
	taken, waiting chan struct{}

	mu      sync.Mutex
	sending map[*slot]struct{}
}

// slot is the right to one temporary file.
type slot struct {
	slots *slots

	mu       sync.Mutex
	file     vfs.File
	lastRead time.Time
	released bool
}

func newSlots(metrics promauto.Factory) *slots {
	s := &slots{taken: make(chan struct{}, maxSlots), waiting: make(chan struct{}, maxWaiting), sending: map[*slot]struct{}{}}
	metrics.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "tenure_backup_active", Help: "Snapshots being built or downloaded.",
	}, func() float64 { return float64(len(s.taken)) })
	metrics.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "tenure_backup_waiting", Help: "Snapshot calls waiting for others to end.",
	}, func() float64 { return float64(len(s.waiting)) })
	return s
}

func (s *slots) acquire(ctx context.Context) (*slot, error) {
	select {
	case s.waiting <- struct{}{}:
		defer func() { <-s.waiting }()
	default:
		return nil, rpctypes.ErrGRPCRequestTooManyRequests
	}
	for {
		select {
		case s.taken <- struct{}{}:
			return &slot{slots: s}, nil
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(time.Second):
			if stalled := s.takeStalled(); stalled != nil {
				stalled.release()
			}
		}
	}
}

// takeStalled returns a download that has stood still for too long, if any has.
func (s *slots) takeStalled() *slot {
	s.mu.Lock()
	defer s.mu.Unlock()
	for candidate := range s.sending {
		if candidate.idle() >= stallLimit {
			delete(s.sending, candidate)
			return candidate
		}
	}
	return nil
}

func (s *slot) idle() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	return time.Since(s.lastRead)
}

// hold takes charge of a built file. From now on the slot may be taken away.
func (s *slot) hold(file vfs.File) {
	s.file = file
	s.lastRead = time.Now()
	s.slots.mu.Lock()
	defer s.slots.mu.Unlock()
	s.slots.sending[s] = struct{}{}
}

func (s *slot) read(dst []byte, offset int64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.released {
		return errEvicted
	}
	s.lastRead = time.Now()
	if n, err := s.file.ReadAt(dst, offset); n < len(dst) {
		return err
	}
	return nil
}

// release frees the slot and its file. Releasing twice is harmless.
func (s *slot) release() {
	s.slots.mu.Lock()
	delete(s.slots.sending, s)
	s.slots.mu.Unlock()

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.released {
		return
	}
	s.released = true
	if s.file != nil {
		_ = s.file.Close() // Nothing in it is wanted any more.
	}
	<-s.slots.taken
}
