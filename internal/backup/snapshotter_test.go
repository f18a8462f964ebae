package backup

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// watchedStore counts the snapshots that are open.
type watchedStore struct {
	store.Store
	open atomic.Int32
}

type watchedSnapshot struct {
	store.Snapshot
	open *atomic.Int32
}

func (s *watchedStore) Snapshot() store.Snapshot {
	s.open.Add(1)
	return watchedSnapshot{s.Store.Snapshot(), &s.open}
}

func (s watchedSnapshot) Close() error {
	s.open.Add(-1)
	return s.Snapshot.Close()
}

// stall starts downloads that read nothing until resume is closed.
func stall(ctx context.Context, s *Snapshotter, calls int, resume <-chan struct{}) <-chan error {
	results := make(chan error, calls)
	for range calls {
		go func() {
			results <- s.Send(ctx, func(*pb.SnapshotResponse) error {
				<-resume
				return ctx.Err()
			})
		}()
	}
	synctest.Wait()
	return results
}

func discard(*pb.SnapshotResponse) error { return nil }

func TestAStalledDownloadHoldsNeitherTheStoreNorANamedFileAndCanFinish(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source := &watchedStore{Store: filled(t, 20, 'v')}
		s := snapshotterOn(t, vfs.NewMem(), source)
		resume := make(chan struct{})
		result := stall(t.Context(), s, 1, resume)
		names, err := s.dir.FS().List(s.dir.TempPath())
		if err != nil || len(names) > 0 || source.open.Load() != 0 {
			t.Errorf("files %v, %v; %d snapshots open", names, err, source.open.Load())
		}
		time.Sleep(time.Hour)
		check(t, s.Send(t.Context(), discard))
		close(resume)
		check(t, <-result)
	})
}

func TestOneStalledDownloadGivesWayToACallThatWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := snapshotterOn(t, vfs.NewMem(), filled(t, 20, 'v'))
		resume := make(chan struct{})
		results := stall(t.Context(), s, maxSlots, resume)
		start := time.Now()
		check(t, s.Send(t.Context(), discard))
		if waited := time.Since(start); waited != stallLimit {
			t.Errorf("waited %v", waited)
		}
		close(resume)
		outcomes := map[codes.Code]int{}
		for range maxSlots {
			outcomes[status.Code(<-results)]++
		}
		if outcomes[codes.Aborted] != 1 || outcomes[codes.OK] != maxSlots-1 {
			t.Errorf("outcomes: %v", outcomes)
		}
	})
}

func TestCallsBeyondTheQueueAreRefusedAndCancelledOnesFreeTheirPlaces(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := snapshotterOn(t, vfs.NewMem(), filled(t, 1, 'v'))
		ctx, cancel := context.WithCancel(t.Context())
		held, queued := stall(ctx, s, maxSlots, ctx.Done()), stall(ctx, s, maxWaiting, ctx.Done())
		if err := s.Send(t.Context(), discard); !errors.Is(err, rpctypes.ErrGRPCRequestTooManyRequests) {
			t.Errorf("got %v", err)
		}
		cancel()
		synctest.Wait()
		if len(held) != maxSlots || len(queued) != maxWaiting || s.slots.Used() != 0 || status.Code(<-queued) != codes.Canceled {
			t.Errorf("%d and %d calls ended, and %d slots are taken", len(held), len(queued), s.slots.Used())
		}
	})
}

func TestABuildStopsBeforeItFillsTheDisk(t *testing.T) {
	source := &watchedStore{Store: filled(t, 40, 'v')}
	s := snapshotterOn(t, fillingDisk(vfs.NewMem(), 2), source)
	if err := s.Send(t.Context(), discard); status.Code(err) != codes.ResourceExhausted || source.open.Load() != 0 {
		t.Errorf("got %v, with %d snapshots open", err, source.open.Load())
	}
}
