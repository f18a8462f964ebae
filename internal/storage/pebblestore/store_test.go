package pebblestore

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"

	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/storage/store/storetest"
)

const dir = "state"

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, o Options) *Store {
	t.Helper()
	s, err := Open(dir, o)
	must(t, err)
	t.Cleanup(func() { _ = s.Close() })
	return s
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func bigKey(i int) []byte { return fmt.Appendf(nil, "e%04d", i) }

func noise(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.Read(b)
	return b
}

func TestPebbleKeepsTheContract(t *testing.T) {
	storetest.Run(t, func(t *testing.T) (store.Store, func() store.Store) {
		fs := vfs.NewCrashableMem()
		return open(t, Options{FS: fs}), func() store.Store {
			return open(t, Options{FS: fs.CrashClone(vfs.CrashCloneCfg{})})
		}
	})
}

func TestSpaceReturnsWhileIdle(t *testing.T) {
	t.Parallel()
	s := open(t, Options{FS: vfs.NewMem()})
	const rows, size = 40, 128 << 10
	fill, empty := s.NewBatch(), s.NewBatch()
	for i := range rows {
		fill.Set(bigKey(i), noise(size))
		empty.DeleteSized(bigKey(i), size)
	}
	must(t, fill.Commit())
	must(t, s.Flush())
	if s.DiskBytes() < rows*size {
		t.Fatalf("%d bytes on disk after writing %d", s.DiskBytes(), rows*size)
	}

	// A backup in progress delays the release, but leaves nothing behind.
	backup := s.Snapshot()
	must(t, empty.Commit())
	eventually(t, "the rows are compacted away", func() bool { return s.db.Metrics().Table.Local.LiveSize < size })
	if value, err := backup.Get(bigKey(0)); len(value) != size {
		t.Errorf("the snapshot gave %d bytes, %v", len(value), err)
	}
	must(t, backup.Close())
	eventually(t, "the files are gone", func() bool { return s.DiskBytes() < size })
}

func TestReplacementOfSeveralFilesHidesEveryOldRow(t *testing.T) {
	t.Parallel()
	s := open(t, Options{FS: vfs.NewMem()})
	r, err := s.Replace()
	must(t, err)
	const rows, size = 10, 16 << 10
	value := noise(size)
	r.(*staging).fileBytes = 3 * size
	for i := range rows {
		storetest.Write(t, s, string(bigKey(i))+"-old=")
		must(t, r.Add(bigKey(i), value))
	}
	must(t, r.Seal())
	if files := len(r.(*staging).paths); files < 2 {
		t.Fatalf("staged %d files", files)
	}
	must(t, r.Install())
	it, err := s.Scan(nil, nil)
	must(t, err)
	seen := 0
	for ok := it.First(); ok; ok = it.Next() {
		if !bytes.Equal(it.Key(), bigKey(seen)) || !bytes.Equal(it.Value(), value) {
			t.Errorf("row %d is %q", seen, it.Key())
		}
		seen++
	}
	if err := it.Close(); err != nil || seen != rows {
		t.Errorf("saw %d rows of %d: %v", seen, rows, err)
	}
}

func TestPowerLossAtAnyWriteKeepsAWholeState(t *testing.T) {
	t.Parallel()
	states := []string{"", "e=1 k=1", "e=2 k=2", "e=3 k=3", "m=new", "e=4 k=4 m=new"}
	type crash struct {
		fs      vfs.FS
		durable int32
	}
	var durable atomic.Int32
	disk, crashes := vfs.NewCrashableMem(), make(chan crash, 1000)
	s := open(t, Options{FS: errorfs.Wrap(disk, errorfs.InjectorFunc(func(op errorfs.Op) error {
		if op.Kind.ReadOrWrite() == errorfs.OpIsWrite {
			promised := durable.Load()
			crashes <- crash{disk.CrashClone(vfs.CrashCloneCfg{}), promised}
		}
		return nil
	}))})
	storetest.Write(t, s, "e=1", "k=1")
	must(t, s.Flush())
	durable.Store(1)
	storetest.Write(t, s, "e=2", "k=2")
	must(t, s.Reclaim(t.Context()))
	durable.Store(2)
	storetest.Write(t, s, "e=3", "k=3")
	r, err := s.Replace()
	must(t, err)
	must(t, errors.Join(r.Add([]byte("m"), []byte("new")), r.Seal(), r.Install()))
	durable.Store(4)
	storetest.Write(t, s, "e=4", "k=4")
	must(t, errors.Join(s.Flush(), s.Close()))

	close(crashes)
	for c := range crashes {
		restarted := open(t, Options{FS: c.fs})
		got := storetest.Dump(t, restarted)
		if !strings.Contains("|"+strings.Join(states[c.durable:], "|")+"|", "|"+got+"|") {
			t.Errorf("restarted with %q, when %q was durable", got, states[c.durable])
		}
		must(t, restarted.Close())
	}
}

// failing returns a disk on which syncs of files with a certain name fail while
// the switch is on.
func failing(name string, cause error) (vfs.FS, *atomic.Bool) {
	var on atomic.Bool
	return errorfs.Wrap(vfs.NewMem(), errorfs.InjectorFunc(func(op errorfs.Op) error {
		if on.Load() && strings.Contains(op.Path, name) && (op.Kind == errorfs.OpFileSync || op.Kind == errorfs.OpFileSyncData) {
			return cause
		}
		return nil
	})), &on
}

func TestFailedSyncStopsTheStore(t *testing.T) {
	for _, file := range []string{".sst", "MANIFEST"} {
		t.Run(file, func(t *testing.T) {
			fs, broken := failing(file, syscall.EIO)
			fatal := make(chan error, 1)
			s := open(t, Options{FS: fs, OnFatal: func(err error) { fatal <- err }})
			storetest.Write(t, s, "a=1")
			broken.Store(true)
			if err := s.Flush(); err == nil {
				t.Error("Flush succeeded")
			}
			if err := <-fatal; !strings.Contains(err.Error(), syscall.EIO.Error()) {
				t.Errorf("reported %q, which does not name the cause", err)
			}
			if err := s.NewBatch().Commit(); err == nil {
				t.Error("the store still takes writes")
			}
		})
	}
}

func TestFailedStagingStopsTheStoreUnlessTheDiskIsOnlyFull(t *testing.T) {
	for cause, wantFatal := range map[error]bool{syscall.EIO: true, syscall.ENOSPC: false} {
		fs, broken := failing("staging", cause)
		var fatal atomic.Bool
		staged, err := open(t, Options{FS: fs, OnFatal: func(error) { fatal.Store(true) }}).Replace()
		must(t, err)
		broken.Store(true)
		if err := staged.Seal(); !errors.Is(err, cause) || fatal.Load() != wantFatal {
			t.Errorf("on %v, Seal gave %v, and fatal is %v", cause, err, fatal.Load())
		}
		staged.Discard()
	}
}

func TestFullDiskIsWaitedOut(t *testing.T) {
	fs, full := failing(".sst", syscall.ENOSPC)
	s := open(t, Options{FS: fs, OnFatal: func(err error) { t.Errorf("fatal: %v", err) }})
	storetest.Write(t, s, "a=1")
	full.Store(true)
	flushed := make(chan error)
	go func() { flushed <- s.Flush() }()
	eventually(t, "a flush has failed twice", func() bool { return s.db.Metrics().Flush.Count >= 2 })
	storetest.Write(t, s, "b=2")
	full.Store(false)
	must(t, <-flushed)
	if value, err := s.GetDurable([]byte("a")); string(value) != "1" {
		t.Errorf("durable value is %q, %v", value, err)
	}
}

func TestFlippedBitIsReportedAndNeverServed(t *testing.T) {
	t.Parallel()
	disk := vfs.NewCrashableMem()
	s := open(t, Options{FS: disk})
	for i := range 40 {
		storetest.Write(t, s, fmt.Sprintf("%s=%x", bigKey(i), noise(256)))
	}
	want := storetest.Dump(t, s)
	must(t, errors.Join(s.Flush(), s.Close()))
	names, err := disk.List(dir)
	must(t, err)
	reported := 0
	for _, name := range names {
		if !strings.HasSuffix(name, ".sst") {
			continue
		}
		path := disk.PathJoin(dir, name)
		content := readFile(t, disk, path)
		// The steps shrink towards the index and footer at the end.
		for back := 1; back <= len(content); back += 1 + back/2 {
			damaged := disk.CrashClone(vfs.CrashCloneCfg{})
			writeFlipped(t, damaged, path, content, len(content)-back)
			if got, err := readAll(damaged); err != nil {
				reported++
			} else if got != want {
				t.Errorf("served wrong rows with a bit flipped %d bytes from the end", back)
			}
		}
	}
	if reported == 0 {
		t.Error("no damage was reported")
	}
}

func TestRefusalOverAMissingOrShortFileIsCalledDamage(t *testing.T) {
	t.Parallel()
	disk := vfs.NewCrashableMem()
	s := open(t, Options{FS: disk})
	storetest.Write(t, s, "a=1")
	must(t, errors.Join(s.Flush(), s.Close()))
	names, err := disk.List(dir)
	must(t, err)
	for _, name := range names {
		path := disk.PathJoin(dir, name)
		missing := disk.CrashClone(vfs.CrashCloneCfg{})
		must(t, missing.Remove(path))
		short := disk.CrashClone(vfs.CrashCloneCfg{})
		f, err := short.Create(path, vfs.WriteCategoryUnspecified)
		must(t, err)
		content := readFile(t, disk, path)
		_, err = f.Write(content[:len(content)/2])
		must(t, errors.Join(err, f.Close()))

		for how, fs := range map[string]vfs.FS{"missing": missing, "short": short} {
			s, err := Open(dir, Options{FS: fs, MustExist: true})
			if err == nil {
				must(t, s.Close())
			}
			if (err != nil || strings.HasSuffix(name, ".sst")) && !errors.Is(err, store.ErrDamaged) {
				t.Errorf("with %s %s, got %v", name, how, err)
			}
		}
	}

	forbidden := errorfs.Wrap(disk, errorfs.InjectorFunc(func(errorfs.Op) error { return syscall.EACCES }))
	if _, err := Open(dir, Options{FS: forbidden}); err == nil || errors.Is(err, store.ErrDamaged) {
		t.Errorf("with no permission, got %v", err)
	}
}

func readFile(t *testing.T, fs vfs.FS, path string) []byte {
	f, err := fs.Open(path)
	must(t, err)
	content, err := io.ReadAll(f)
	must(t, errors.Join(err, f.Close()))
	return content
}

func writeFlipped(t *testing.T, fs vfs.FS, path string, content []byte, at int) {
	content = bytes.Clone(content)
	content[at] ^= 4
	f, err := fs.Create(path, vfs.WriteCategoryUnspecified)
	must(t, err)
	_, err = f.Write(content)
	must(t, errors.Join(err, f.Close()))
}

// readAll seeks each row, as a reader of values does, so an error must outlast
// the seeks that follow it.
func readAll(fs vfs.FS) (dump string, err error) {
	s, err := Open(dir, Options{FS: fs})
	if err != nil {
		return "", err
	}
	defer func() { _ = s.Close() }()
	it, err := s.Scan(nil, nil)
	if err != nil {
		return "", err
	}
	var rows []string
	for i := range 40 {
		if it.SeekGE(bigKey(i)) {
			rows = append(rows, string(it.Key())+"="+string(it.Value()))
		}
	}
	return strings.Join(rows, " "), it.Close()
}

func TestCloseWaitsForReadersAndRefusesNewOnes(t *testing.T) {
	s := open(t, Options{FS: vfs.NewMem()})
	storetest.Write(t, s, "a=1")
	it, err := s.Scan(nil, nil)
	must(t, err)
	closed := make(chan error)
	go func() { closed <- s.Close() }()
	eventually(t, "the iterator is cut short", func() bool { return !it.First() })
	_, getErr := s.Get([]byte("a"))
	_, snapshotErr := s.Snapshot().Get([]byte("a"))
	for _, err := range []error{getErr, snapshotErr, s.Flush(), s.NewBatch().Commit(), s.Reclaim(t.Context()), it.Close()} {
		if !errors.Is(err, ErrClosed) {
			t.Errorf("got %v, want ErrClosed", err)
		}
	}
	must(t, <-closed)
}
