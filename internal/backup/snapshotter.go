package backup

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"syscall"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/backup/etcdfile"
	"github.com/tenure-db/tenure/internal/share"
	"github.com/tenure-db/tenure/internal/storage/datadir"
	"github.com/tenure-db/tenure/internal/storage/store"
)

// chunkBytes leaves room for a message's other fields in one of gRPC's pooled
// buffers, and is well under the 4 MiB that clients accept by default.
const chunkBytes = 1<<20 - 4096

// SnapshotterOptions configures a Snapshotter. Both fields may be nil.
type SnapshotterOptions struct {
	Logger  *slog.Logger
	Metrics prometheus.Registerer
}

// Snapshotter serves snapshots of a store in etcd's format. It builds each into
// a temporary file, one at a time, lets go of the store, and only then sends it.
type Snapshotter struct {
	store    store.Store
	dir      *datadir.Dir
	logger   *slog.Logger
	slots    *share.Pool
	building chan struct{} // held during a build

	buildSeconds prometheus.Histogram
	outcomes     *prometheus.CounterVec
}

// NewSnapshotter returns a Snapshotter that builds in dir's temporary space.
func NewSnapshotter(s store.Store, dir *datadir.Dir, o SnapshotterOptions) *Snapshotter {
	metrics := promauto.With(o.Metrics)
	return &Snapshotter{
		store:    s,
		dir:      dir,
		logger:   cmp.Or(o.Logger, slog.New(slog.DiscardHandler)),
		slots:    newSlots(metrics),
		building: make(chan struct{}, 1),
		buildSeconds: metrics.NewHistogram(prometheus.HistogramOpts{
			Name:    "tenure_backup_build_duration_seconds",
			Help:    "Time taken to build a snapshot file, which is as long as a backup holds on to the store.",
			Buckets: prometheus.ExponentialBuckets(0.01, 2, 14),
		}),
		outcomes: metrics.NewCounterVec(prometheus.CounterOpts{
			Name: "tenure_backup_requests_total",
			Help: "Snapshot calls that have ended, by gRPC code.",
		}, []string{"code"}),
	}
}

// Send serves one Snapshot call. send must be done with a message when it
// returns. The error is a gRPC status.
func (s *Snapshotter) Send(ctx context.Context, send func(*pb.SnapshotResponse) error) error {
	start := time.Now()
	size, err := s.send(ctx, send)
	err = asStatus(err)
	s.outcomes.WithLabelValues(status.Code(err).String()).Inc()
	if err != nil {
		s.logger.Warn("a snapshot was not delivered", "error", err)
		return err
	}
	s.logger.Info("sent a snapshot", "bytes", size, "took", time.Since(start))
	return nil
}

func (s *Snapshotter) send(ctx context.Context, send func(*pb.SnapshotResponse) error) (int64, error) {
	slot, err := acquireSlot(ctx, s.slots)
	if err != nil {
		return 0, err
	}
	defer slot.release()
	size, err := s.build(ctx, slot)
	if err != nil {
		return 0, err
	}
	sum := sha256.New()
	buf := make([]byte, min(size, chunkBytes))
	for sent := int64(0); sent < size; {
		chunk := buf[:min(size-sent, chunkBytes)]
		if err := slot.read(chunk, sent); err != nil {
			return 0, err
		}
		sum.Write(chunk)
		sent += int64(len(chunk))
		if err := send(&pb.SnapshotResponse{RemainingBytes: uint64(size - sent), Blob: chunk, Version: etcdfile.StorageVersion}); err != nil {
			return 0, err
		}
		runtime.Gosched()
	}
	return size + sha256.Size, send(&pb.SnapshotResponse{Blob: sum.Sum(nil), Version: etcdfile.StorageVersion})
}

// build gives the slot a file that holds the store, and returns its size.
func (s *Snapshotter) build(ctx context.Context, slot *slot) (int64, error) {
	select {
	case s.building <- struct{}{}:
		defer func() { <-s.building }()
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	defer prometheus.NewTimer(s.buildSeconds).ObserveDuration()
	file, err := s.createTemp()
	if err != nil {
		return 0, err
	}
	w := etcdfile.NewWriter(file)
	err = export(s.store, w, func() error {
		runtime.Gosched() // Requests go first.
		return cmp.Or(ctx.Err(), checkSpace(s.dir, pauseEveryBytes))
	})
	if err != nil {
		return 0, errors.Join(err, file.Close())
	}
	slot.hold(file)
	return w.Size(), nil
}

// createTemp returns a file that has no name, so that its space returns when it
// is closed or the process dies. It is never synced: a short-lived one may never
// reach the disk.
func (s *Snapshotter) createTemp() (vfs.File, error) {
	fs := s.dir.FS()
	path := fs.PathJoin(s.dir.TempPath(), "snapshot")
	file, err := fs.Create(path, vfs.WriteCategoryUnspecified)
	if err != nil {
		return nil, err
	}
	if err := fs.Remove(path); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

func asStatus(err error) error {
	if _, ok := status.FromError(err); ok {
		return err
	}
	switch {
	case errors.Is(err, context.Canceled), errors.Is(err, context.DeadlineExceeded):
		return status.FromContextError(err).Err()
	case errors.Is(err, ErrNoSpace), errors.Is(err, syscall.ENOSPC):
		return status.Error(codes.ResourceExhausted, fmt.Sprint("tenure: cannot build a snapshot: ", err))
	}
	return status.Error(codes.Internal, fmt.Sprint("tenure: cannot build a snapshot: ", err))
}
