package journal

import (
	"bytes"
	"errors"
	"io"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"
)

func open(fs vfs.FS, segmentBytes int64) (*Journal, map[int64]string, error) {
	records := map[int64]string{}
	j, err := Open(Options{FS: fs, Dir: "/", SegmentBytes: segmentBytes}, func(position int64, record []byte) error {
		records[position] = string(record)
		return nil
	})
	return j, records, err
}

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func files(t *testing.T, fs vfs.FS) map[string][]byte {
	names, err := fs.List("/")
	must(t, err)
	all := map[string][]byte{}
	for _, name := range names {
		f, err := fs.Open(name)
		must(t, err)
		all[name], err = io.ReadAll(f)
		must(t, err, f.Close())
	}
	return all
}

func overwrite(t *testing.T, fs vfs.FS, name string, at int, data ...byte) {
	f, err := fs.OpenReadWrite(name, vfs.WriteCategoryUnspecified)
	must(t, err)
	_, err = f.WriteAt(data, int64(at))
	must(t, err, f.Close())
}

// Each life ends at a random write. Then the process dies, or the power goes and
// keeps some of the blocks and names that were not synced.
func TestCrashAtAnyWriteKeepsEveryRecordThatWasAppendedOrSeen(t *testing.T) {
	for seed := range uint64(60) {
		random := rand.New(rand.NewPCG(seed, 0))
		disk, durable, attempted := vfs.NewCrashableMem(), map[int64]string{}, ""
		var floor int64
		for life := range 30 {
			writesLeft := random.IntN(60)
			j, found, err := open(errorfs.Wrap(disk, errorfs.InjectorFunc(func(op errorfs.Op) error {
				if op.Kind.ReadOrWrite() == errorfs.OpIsWrite {
					if writesLeft--; writesLeft < 0 {
						return syscall.EIO
					}
				}
				return nil
			})), 16<<10)
			if err != nil && !errors.Is(err, syscall.EIO) {
				t.Fatalf("seed %d, life %d: %v", seed, life, err)
			}
			if err == nil {
				for position, record := range durable {
					if position >= floor && found[position] != record {
						t.Fatalf("seed %d, life %d: lost the record at %d", seed, life, position)
					}
				}
				for position, record := range found {
					if record != durable[position] && record != attempted {
						t.Fatalf("seed %d, life %d: made up a record at %d", seed, life, position)
					}
					durable[position] = record
				}
			}
			for err == nil {
				j.Stretch(int64(seed%2) * 40 << 10)
				if random.IntN(200) == 0 {
					err = j.UseFormat2()
					continue
				}
				if random.IntN(8) == 0 {
					floor += random.Int64N(j.End() - floor + 1)
					err = j.Drop(floor)
					continue
				}
				attempted = strings.Repeat(string(rune('a'+random.IntN(26))), 1+random.IntN(1<<random.IntN(15)))
				var position int64
				if position, err = j.Append([]byte(attempted[:1]), []byte(attempted[1:])); err == nil {
					durable[position] = attempted
				}
			}
			if percent := random.IntN(3) * 50; percent < 100 {
				disk = disk.CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: percent, RNG: random})
			}
		}
	}
}

func closedJournal(t *testing.T) (*vfs.MemFS, map[int64]string) {
	fs, records := vfs.NewMem(), map[int64]string{}
	j, _, err := open(fs, 100)
	must(t, err)
	for _, letter := range "abcdefgh" {
		record := strings.Repeat(string(letter), 12)
		position, err := j.Append([]byte(record))
		must(t, err)
		records[position] = record
	}
	must(t, j.Close())
	return fs, records
}

func TestNoFlippedBitLosesOrChangesARecordUnreported(t *testing.T) {
	fs, want := closedJournal(t)
	reported := 0
	for name, data := range files(t, fs) {
		for at, b := range data {
			overwrite(t, fs, name, at, b^1<<(at%8))
			before := files(t, fs)
			_, got, err := open(fs, 100)
			if errors.Is(err, ErrDamaged) && maps.EqualFunc(before, files(t, fs), bytes.Equal) {
				reported++
			} else if err != nil || !maps.Equal(got, want) {
				t.Fatalf("with byte %d of %s flipped, got %v, %v", at, name, got, err)
			}
			overwrite(t, fs, name, at, b)
		}
	}
	if reported < len(want)*(frameHeaderBytes+12) {
		t.Errorf("only %d flips were reported", reported)
	}
}

func TestDroppedFilesAreReusedWithinABoundAndThenRemoved(t *testing.T) {
	fs := vfs.NewMem()
	j, _, err := open(fs, 100)
	must(t, err)
	fill := func(segments int) {
		for range segments {
			_, err := j.Append(make([]byte, 100))
			must(t, err)
		}
	}
	expect := func(want int) {
		t.Helper()
		all := files(t, fs)
		delete(all, watermarkName)
		if size := len(bytes.Join(slices.Collect(maps.Values(all)), nil)); len(all) != want || j.DiskBytes() != int64(size) {
			t.Fatalf("%d files of %d bytes, counted as %d; want %d files", len(all), size, j.DiskBytes(), want)
		}
	}
	fill(3 * maxSpares)
	must(t, j.Drop(j.End()))
	expect(1 + maxSpares)
	fill(2)
	expect(1 + maxSpares)
	must(t, j.DropSpares())
	expect(3)
	if err := j.ReadAt(make([]byte, 1), frameHeaderBytes); err == nil {
		t.Error("a dropped position can be read")
	}
}
