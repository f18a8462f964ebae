package journal

import (
	"bytes"
	"errors"
	"maps"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"
)

// killedJournal returns a journal that was never closed, and its three segments.
func killedJournal(t *testing.T) (*Journal, *vfs.MemFS, []string) {
	fs := vfs.NewCrashableMem()
	j, _, err := open(fs, 100)
	must(t, err)
	for range 9 {
		_, err := j.Append([]byte("twelve bytes"))
		must(t, err)
	}
	return j, fs, slices.Sorted(maps.Keys(files(t, fs)))[:3]
}

func replace(t *testing.T, fs vfs.FS, name string, data []byte) {
	must(t, fs.Remove(name))
	overwrite(t, fs, name, 0, data...)
}

func expectDamage(t *testing.T, fs vfs.FS, name string) {
	t.Helper()
	before := files(t, fs)
	if _, _, err := open(fs, 100); !errors.Is(err, ErrDamaged) || !strings.Contains(err.Error(), name) {
		t.Errorf("got %v, want damage to %s", err, name)
	}
	if !maps.EqualFunc(before, files(t, fs), bytes.Equal) {
		t.Error("the damaged journal was changed")
	}
}

func TestLossOfAnyPartOfAFileIsReportedByItsName(t *testing.T) {
	for file := 1; file < 3; file++ {
		j, fs, names := killedJournal(t)
		name := names[file]
		data := files(t, fs)[name]
		for kept := range data {
			replace(t, fs, name, data[:kept])
			expectDamage(t, fs, name)
			if err := j.Verify(); !errors.Is(err, ErrDamaged) {
				t.Errorf("with %d bytes of %s, the open journal says %v", kept, name, err)
			}
			overwrite(t, fs, name, kept, make([]byte, len(data)-kept)...)
			expectDamage(t, fs, name)
		}
		must(t, fs.Remove(name))
		expectDamage(t, fs, name)
		if err := j.Verify(); !errors.Is(err, ErrDamaged) {
			t.Errorf("without %s, the open journal says %v", name, err)
		}
	}
}

func TestLossOfTheNewestFileIsReportedEvenAfterAPowerCut(t *testing.T) {
	_, fs, names := killedJournal(t)
	fs = fs.CrashClone(vfs.CrashCloneCfg{})
	must(t, fs.Remove(names[2]))
	expectDamage(t, fs, names[2])
	must(t, fs.Remove(names[1]), fs.Remove(names[0]))
	expectDamage(t, fs, names[2])
}

func TestLossOfTheOnlyFileIsNotBlamedOnAPlaceholder(t *testing.T) {
	_, fs, names := killedJournal(t)
	must(t, fs.Remove(names[0]), fs.Remove(names[1]), fs.Remove(names[2]))
	overwrite(t, fs, strings.TrimSuffix(names[1], format1Suffix)+format2Suffix, 0)
	expectDamage(t, fs, names[2])
}

func TestWatermarkThatFormat1LeftBehindOrNeverWroteIsNoAlarm(t *testing.T) {
	j, fs, _ := killedJournal(t)
	stale := files(t, fs)[watermarkName]
	for range 9 {
		_, err := j.Append([]byte("twelve bytes"))
		must(t, err)
	}
	must(t, j.Drop(j.End()))
	replace(t, fs, watermarkName, stale)
	_, _, err := open(fs, 100)
	must(t, err, fs.Remove(watermarkName))
	_, _, err = open(fs, 100)
	must(t, err)
}

func TestFormat2FinishesItsRenamingAndNeedsTheWatermark(t *testing.T) {
	_, fs, names := killedJournal(t)
	must(t, fs.Rename(names[1], strings.TrimSuffix(names[1], format1Suffix)+format2Suffix))
	records := 0
	_, err := Open(Options{FS: fs, Dir: "/", SegmentBytes: 100, Format2: true}, func(int64, []byte) error {
		records++
		return nil
	})
	must(t, err)
	for name := range files(t, fs) {
		if strings.HasSuffix(name, format1Suffix) || records != 9 {
			t.Errorf("%s is left, and %d records", name, records)
		}
	}
	must(t, fs.Remove(watermarkName))
	expectDamage(t, fs, watermarkName)
}

// forgetfulFS is Linux after a failed sync: what was written stays readable, and
// no later sync stores it unless it is written again.
type forgetfulFS struct {
	vfs.FS
	stored   vfs.FS // What a remount would find.
	failSync *bool
}

type forgetfulFile struct {
	vfs.File
	fs    forgetfulFS
	dirty map[int64][]byte
	twin  vfs.File
}

func (fs forgetfulFS) OpenReadWrite(name string, c vfs.DiskWriteCategory, _ ...vfs.OpenOption) (vfs.File, error) {
	file, err := fs.FS.OpenReadWrite(name, c)
	twin, twinErr := fs.stored.OpenReadWrite(name, c)
	return &forgetfulFile{file, fs, map[int64][]byte{}, twin}, errors.Join(err, twinErr)
}

func (fs forgetfulFS) Rename(from, to string) error {
	return errors.Join(fs.FS.Rename(from, to), fs.stored.Rename(from, to))
}

func (f *forgetfulFile) WriteAt(p []byte, offset int64) (int, error) {
	f.dirty[offset] = bytes.Clone(p)
	return f.File.WriteAt(p, offset)
}

func (f *forgetfulFile) SyncData() error {
	defer clear(f.dirty)
	if *f.fs.failSync {
		return syscall.EIO
	}
	for offset, p := range f.dirty {
		if _, err := f.twin.WriteAt(p, offset); err != nil {
			return err
		}
	}
	return nil
}

func TestRecordWhoseSyncFailedIsWrittenAgainOnOpening(t *testing.T) {
	fs := forgetfulFS{vfs.NewMem(), vfs.NewMem(), new(false)}
	j, _, err := open(fs, 1000)
	must(t, err)
	*fs.failSync = true
	if _, err := j.Append([]byte("never synced")); !errors.Is(err, syscall.EIO) {
		t.Fatalf("the append gave %v", err)
	}
	*fs.failSync = false
	j, _, err = open(fs, 1000)
	must(t, err)
	_, err = j.Append([]byte("acknowledged"))
	must(t, err)
	if _, records, err := open(fs.stored, 1000); err != nil || len(records) != 2 {
		t.Errorf("after a remount there is %v, %v", records, err)
	}
}

func TestAppendCostsOneSyncAndANewFileTwoMore(t *testing.T) {
	for _, c := range []struct{ stretchBytes, newFiles int }{{0, 9}, {5500, 1}, {1 << 20, 0}} {
		syncs := 0
		j, _, err := open(errorfs.Wrap(vfs.NewMem(), errorfs.InjectorFunc(func(op errorfs.Op) error {
			if op.Kind == errorfs.OpFileSync || op.Kind == errorfs.OpFileSyncData {
				syncs++
			}
			return nil
		})), 1000)
		must(t, err)
		j.Stretch(int64(c.stretchBytes))
		syncs = 0
		for range 100 {
			_, err := j.Append(make([]byte, 100-frameHeaderBytes))
			must(t, err)
		}
		if want := 100 + 2*c.newFiles; syncs != want {
			t.Errorf("stretched to %d bytes, 100 appends made %d syncs, want %d", c.stretchBytes, syncs, want)
		}
	}
}

func TestFullDiskIsWaitedOut(t *testing.T) {
	for _, kind := range []errorfs.OpKind{errorfs.OpOpen, errorfs.OpFileWriteAt, errorfs.OpRename} {
		disk := vfs.NewMem()
		full := false
		waits := 0
		fs := errorfs.Wrap(disk, errorfs.InjectorFunc(func(op errorfs.Op) error {
			if full && op.Kind == kind {
				return syscall.ENOSPC
			}
			return nil
		}))
		j, err := Open(Options{FS: fs, Dir: "/", SegmentBytes: 100, AwaitSpace: func() bool {
			waits++
			full = false
			return true
		}}, nil)
		must(t, err)
		for range 9 {
			full = true
			_, err := j.Append([]byte("twelve bytes"))
			must(t, err)
		}
		if _, records, err := open(disk, 100); err != nil || len(records) != 9 || waits == 0 {
			t.Errorf("with calls of kind %d refused %d times, %d records are left: %v", kind, waits, len(records), err)
		}
	}
}
