package pebblestore

import (
	"errors"
	"math"
	"strings"
	"syscall"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"

	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/storage/store/storetest"
)

// commitSlowly commits a batch whose row "b" is not made until release is called.
func commitSlowly(t *testing.T, s *Store) (release func()) {
	t.Helper()
	released := make(chan struct{})
	b := s.NewBatch()
	b.Set([]byte("a"), []byte("1"))
	b.SetLater(math.MaxInt, func(rows store.Rows) {
		<-released
		rows.Set([]byte("b"), []byte("1"))
	})
	must(t, b.Commit())
	return func() { close(released) }
}

func TestWriterGoesOnBehindASlowBatchAndReadersSeeAllOfIt(t *testing.T) {
	get := func(r store.Reader) string {
		value, err := r.Get([]byte("b"))
		must(t, err)
		return string(value)
	}
	for name, read := range map[string]func(*Store, *vfs.MemFS) string{
		"get": func(s *Store, _ *vfs.MemFS) string { return get(s) },
		"scan": func(s *Store, _ *vfs.MemFS) string {
			it, err := s.Scan(nil, nil)
			must(t, err)
			value, err := getAndClose(it, []byte("b"))
			must(t, err)
			return string(value)
		},
		"snapshot": func(s *Store, _ *vfs.MemFS) string {
			snapshot := s.Snapshot()
			defer snapshot.Close()
			return get(snapshot)
		},
		"flush and crash": func(s *Store, fs *vfs.MemFS) string {
			must(t, s.Flush())
			return get(open(t, Options{FS: fs.CrashClone(vfs.CrashCloneCfg{})}))
		},
	} {
		fs := vfs.NewCrashableMem()
		s := open(t, Options{FS: fs})
		release := commitSlowly(t, s)
		storetest.Write(t, s, "b=2")
		if !s.Backlogged() {
			t.Error("the store does not say that a read would wait")
		}
		go release()
		if got := read(s, fs); got != "2" {
			t.Errorf("%s gave %q, want the value of the later batch", name, got)
		}
	}
}

func TestBacklogHoldsNoMoreThanAWriteBuffer(t *testing.T) {
	s := open(t, Options{FS: vfs.NewMem()})
	go commitSlowly(t, s)()
	b := s.NewBatch()
	b.Set([]byte("c"), noise(int(s.options.MemTableSize)))
	must(t, b.Commit())
	if s.backlog.Load() != nil {
		t.Error("a batch beyond the limit did not wait")
	}
}

func TestFailureInABacklogStoresNothingAfterIt(t *testing.T) {
	s := open(t, Options{FS: vfs.NewMem()})
	release := commitSlowly(t, s)
	storetest.Write(t, s, "c=1")
	cause := errors.New("the disk broke")
	s.health.fail(cause)
	release()
	if _, err := s.Get([]byte("c")); !errors.Is(err, cause) {
		t.Errorf("a read gave %v", err)
	}
}

func TestSlowBatchIsWholeAndAfterTheEarlierOnesEvenWithNoRoomToStageIt(t *testing.T) {
	for _, full := range []bool{false, true} {
		fs := vfs.NewCrashableMem()
		s := open(t, Options{FS: errorfs.Wrap(fs, errorfs.InjectorFunc(func(op errorfs.Op) error {
			if full && op.Kind == errorfs.OpFileWrite && strings.Contains(op.Path, "staging") {
				return syscall.ENOSPC
			}
			return nil
		}))})
		storetest.Write(t, s, "A=0", "c=0", "z=0")
		b := s.NewBatch()
		b.Set([]byte("e"), []byte("1"))
		b.Delete([]byte("c"))
		b.Set([]byte("a"), []byte("1"))
		b.SetLater(math.MaxInt, func(rows store.Rows) {
			rows.Set([]byte("b"), []byte("2"))
			rows.Set([]byte("d"), nil)
		})
		b.Set([]byte("e"), []byte("3"))
		must(t, b.Commit())

		const want = "A=0 a=1 b=2 d= e=3 z=0"
		if got := storetest.Dump(t, s); got != want {
			t.Errorf("full=%v: the store has %q, want %q", full, got, want)
		}
		crashed := storetest.Dump(t, open(t, Options{FS: fs.CrashClone(vfs.CrashCloneCfg{})}))
		if crashed != want && crashed != "" && crashed != "A=0 c=0 z=0" {
			t.Errorf("full=%v: a crash left %q", full, crashed)
		}
	}
}
