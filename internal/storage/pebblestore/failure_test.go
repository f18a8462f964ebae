package pebblestore

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"
	"go.uber.org/goleak"

	"github.com/tenure-db/tenure/internal/storage/store/storetest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// live takes a store through each kind of work that touches the disk. It
// returns how many of the rows had been made durable when the first step failed.
func live(fs vfs.FS, rows []string) (durable int, err error) {
	s, err := Open(dir, Options{FS: fs})
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, s.Close()) }()
	for i, row := range rows {
		b := s.NewBatch()
		b.Set([]byte(row), []byte("v"))
		if err := b.Commit(); err != nil {
			return i, err
		}
		if err := s.Reclaim(context.Background()); err != nil {
			return i, err
		}
	}
	r, err := s.Replace()
	if err != nil {
		return len(rows), err
	}
	defer r.Discard()
	for _, row := range rows {
		err = errors.Join(err, r.Add([]byte(row), []byte("v")))
	}
	return len(rows), errors.Join(err, r.Seal(), r.Install())
}

// leaveAMergeDue makes a store that wants to merge its files as soon as it opens.
func leaveAMergeDue(t *testing.T, fs vfs.FS) {
	db, err := pebble.Open(dir, &pebble.Options{
		FS: fs, FormatMajorVersion: formatVersion, DisableWAL: true, DisableAutomaticCompactions: true, Logger: newHealth(Options{Logger: slog.New(slog.DiscardHandler)}),
	})
	must(t, err)
	for range 10 {
		must(t, errors.Join(db.Set([]byte("a"), []byte("old"), pebble.NoSync), db.Flush()))
	}
	must(t, db.Close())
}

// TestMain finds the goroutines that a failure leaves behind.
func TestFailureOfAnyDiskCallLeavesAStoreThatClosesAndOpensAgain(t *testing.T) {
	used := vfs.NewCrashableMem()
	leaveAMergeDue(t, used)

	rows := []string{"a", "b"}
	for name, disk := range map[string]*vfs.MemFS{"new": vfs.NewCrashableMem(), "used": used} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			for failing := int64(1); ; failing++ {
				var calls atomic.Int64
				fs := disk.CrashClone(vfs.CrashCloneCfg{})
				durable, _ := live(errorfs.Wrap(fs, errorfs.InjectorFunc(func(errorfs.Op) error {
					if calls.Add(1) == failing {
						return syscall.EIO
					}
					return nil
				})), rows)
				if calls.Load() < failing {
					return
				}
				killed := vfs.CrashCloneCfg{UnsyncedDataPercent: 100, RNG: rand.New(rand.NewPCG(0, 0))}
				reopened := open(t, Options{FS: fs.CrashClone(killed)})
				for _, row := range rows[:durable] {
					if value, err := reopened.Get([]byte(row)); string(value) != "v" {
						t.Errorf("after call %d failed, row %s is %q, %v", failing, row, value, err)
					}
				}
				must(t, reopened.Close())
			}
		})
	}
}

func TestWriterThatWaitsForAFullDiskIsReleasedByGivingUp(t *testing.T) {
	fs, full := failing(".sst", syscall.ENOSPC)
	giveUp := make(chan struct{})
	s := open(t, Options{FS: fs, GiveUp: giveUp})
	full.Store(true)
	ended := make(chan error)
	go func() {
		var err error
		for i := 0; err == nil; i++ {
			b := s.NewBatch()
			b.Set(bigKey(i), make([]byte, 100<<10))
			err = b.Commit()
		}
		ended <- err
	}()
	eventually(t, "the writer has to wait", s.isBehind)
	if held := s.db.Metrics().MemTable.Size; held > (maxMemTables+2)*s.options.MemTableSize {
		t.Errorf("the write buffers hold %d bytes", held)
	}
	close(giveUp)
	if err := <-ended; !errors.Is(err, syscall.ENOSPC) {
		t.Errorf("the writer got %v", err)
	}
}

func TestFullDiskUnderTheManifestIsWaitedOut(t *testing.T) {
	t.Parallel()
	var refusals atomic.Int64
	s := open(t, Options{FS: errorfs.Wrap(vfs.NewMem(), errorfs.InjectorFunc(func(op errorfs.Op) error {
		if op.Kind == errorfs.OpFileWrite && strings.Contains(op.Path, "MANIFEST") && refusals.Add(-1) >= 0 {
			return syscall.ENOSPC
		}
		return nil
	}))})
	storetest.Write(t, s, "a=1")
	refusals.Store(2)
	must(t, s.Flush())
	if left := refusals.Load(); left >= 0 {
		t.Errorf("the flush ended with %d refusals to come", left)
	}
}

func TestSizeIsKnownWhileASyncHangs(t *testing.T) {
	var hanging atomic.Bool
	hung, release := make(chan struct{}), make(chan struct{})
	s := open(t, Options{FS: errorfs.Wrap(vfs.NewMem(), errorfs.InjectorFunc(func(op errorfs.Op) error {
		if strings.Contains(op.Path, "MANIFEST") && hanging.Swap(false) {
			close(hung)
			<-release
		}
		return nil
	}))})
	defer close(release)
	storetest.Write(t, s, "a=1")
	hanging.Store(true)
	go func() { _ = s.Flush() }()
	<-hung
	size := make(chan int64, 1)
	go func() { size <- s.DiskBytes() }()
	select {
	case <-size:
	case <-time.After(30 * time.Second):
		t.Error("DiskBytes waits for the disk")
	}
}

func TestCrowdedStoreReclaimsWhatWasDeletedBeforeARestart(t *testing.T) {
	t.Parallel()
	const rows, size = 100, 32 << 10
	o := Options{FS: vfs.NewMem(), ReserveBytes: 4 << 20}
	s := open(t, o)
	fill, thin := s.NewBatch(), s.NewBatch()
	for i := range rows {
		fill.Set(bigKey(i), noise(size))
		if i%10 == 0 {
			thin.DeleteSized(bigKey(i), size)
		}
	}
	must(t, errors.Join(fill.Commit(), s.Reclaim(t.Context()), thin.Commit(), s.Flush(), s.Close()))
	s = open(t, o)
	s.SetCrowded(true)
	eventually(t, "the space is back", func() bool { return s.DiskBytes() < 95*size })
}
