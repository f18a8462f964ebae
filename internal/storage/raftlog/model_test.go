package raftlog

import (
	"bytes"
	"errors"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"
	"pgregory.net/rapid"

	"github.com/tenure-db/tenure/internal/storage/journal"
)

func newDisk() journal.Options {
	return journal.Options{FS: vfs.NewCrashableMem(), Dir: "/", SegmentBytes: 300}
}

func sameEntry(a, b *raftpb.Entry) bool {
	return a.GetIndex() == b.GetIndex() && a.GetTerm() == b.GetTerm() && a.GetType() == b.GetType() && bytes.Equal(a.GetData(), b.GetData())
}

func TestLogMatchesRaftsOwnStorageThroughCrashes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		must := func(errs ...error) {
			if err := errors.Join(errs...); err != nil {
				t.Fatal(err)
			}
		}
		disk, model := newDisk(), raft.NewMemoryStorage()
		tailBytes := rapid.SampledFrom([]int64{0, 500, 1 << 20}).Draw(t, "tail")
		log, err := Open(disk, tailBytes)
		must(err)
		var hard HardState
		within := func(least, most uint64) uint64 { return rapid.Uint64Range(least, most).Draw(t, "index") }

		t.Repeat(map[string]func(*rapid.T){
			"append": func(t *rapid.T) {
				base, last := log.Span()
				hard.Term++
				var entries []*raftpb.Entry
				for i, from := uint64(0), within(base+1, last+1); i < within(1, 6); i++ {
					entries = append(entries, &raftpb.Entry{
						Index: new(from + i), Term: new(hard.Term), Type: raftpb.EntryNormal.Enum(),
						Data: bytes.Repeat([]byte{byte(hard.Term + i)}, int(within(0, 99))),
					})
				}
				must(log.Append(hard, entries), model.Append(entries))
			},
			"truncate": func(t *rapid.T) {
				if base, last := log.Span(); base < last {
					index := within(base+1, last)
					log.Forget(index)
					must(log.Append(hard, nil), log.Reclaim(), model.Compact(index))
				}
			},
			"reset": func(t *rapid.T) {
				base, last := log.Span()
				hard.Commit = within(base+1, last+5)
				model = raft.NewMemoryStorage()
				must(log.Reset(hard.Commit, hard.Term),
					model.ApplySnapshot(&raftpb.Snapshot{Metadata: &raftpb.SnapshotMetadata{Index: new(hard.Commit), Term: new(hard.Term)}}))
			},
			"crash": func(t *rapid.T) {
				disk.FS = disk.FS.(*vfs.MemFS).CrashClone(vfs.CrashCloneCfg{})
				log, err = Open(disk, tailBytes)
				must(err)
			},
			"": func(t *rapid.T) {
				base, last := log.Span()
				first, _ := model.FirstIndex()
				if want, _ := model.LastIndex(); base+1 != first || last != want || log.HardState() != hard {
					t.Fatalf("the log spans (%d, %d] with %+v; want [%d, %d] with %+v", base, last, log.HardState(), first, want, hard)
				}
				if _, tail := log.Bytes(); tail > tailBytes {
					t.Fatalf("the tail has %d bytes", tail)
				}
				index := within(0, last+1)
				term, err := log.Term(index)
				if want, wantErr := model.Term(index); term != want || !errors.Is(err, wantErr) {
					t.Fatalf("term of %d: %d, %v; want %d, %v", index, term, err, want, wantErr)
				}
				if index <= last {
					got, err := log.Entries(index, last+1, math.MaxUint64)
					want, wantErr := model.Entries(index, last+1, math.MaxUint64)
					if !errors.Is(err, wantErr) || !slices.EqualFunc(got, want, sameEntry) {
						t.Fatalf("entries from %d: %v, %v; want %v, %v", index, got, err, want, wantErr)
					}
					if one, _ := log.Entries(index, last+1, 0); err == nil && len(one) != 1 {
						t.Fatalf("with no room, got %d entries", len(one))
					}
				}
			},
		})
	})
}

// filled returns a log with each of three entries in a file of its own.
func filled(t *testing.T) (*Log, journal.Options, []string) {
	disk := newDisk()
	log, err := Open(disk, 0)
	for index := uint64(1); index <= 3 && err == nil; index++ {
		err = log.Append(HardState{Term: 1}, []*raftpb.Entry{{Index: new(index), Data: make([]byte, 300)}})
	}
	names, _ := disk.FS.List("/")
	names = slices.DeleteFunc(names, func(name string) bool { return !strings.HasSuffix(name, ".log") })
	if err != nil || len(names) != 3 {
		t.Fatalf("%v, with files %v", err, names)
	}
	slices.Sort(names)
	return log, disk, names
}

func TestLogWithoutItsOldestFileIsRefused(t *testing.T) {
	_, disk, names := filled(t)
	_ = disk.FS.Remove(names[0])
	if _, err := Open(disk, 0); !errors.Is(err, journal.ErrDamaged) || !strings.Contains(err.Error(), "before /"+names[1]) {
		t.Errorf("got %v", err)
	}
}

func TestEntryDamagedSinceOpenIsNeverReturned(t *testing.T) {
	log, disk, names := filled(t)
	file, _ := disk.FS.OpenReadWrite(names[0], vfs.WriteCategoryUnspecified)
	_, _ = file.WriteAt([]byte{1}, 200)
	if _, err := log.Entries(1, 2, 0); !errors.Is(err, journal.ErrDamaged) {
		t.Errorf("got %v", err)
	}
}

func TestTruncationFreesFilesAndSurvivesACrash(t *testing.T) {
	log, disk, _ := filled(t)
	before := log.DiskBytes()
	if err := errors.Join(log.Truncate(2), log.Shrink()); err != nil || log.DiskBytes() > before/2 {
		t.Fatalf("%v, with %d of %d bytes left", err, log.DiskBytes(), before)
	}
	disk.FS = disk.FS.(*vfs.MemFS).CrashClone(vfs.CrashCloneCfg{})
	log, err := Open(disk, 0)
	if err != nil {
		t.Fatal(err)
	}
	if base, last := log.Span(); base != 2 || last != 3 {
		t.Errorf("the log spans (%d, %d]", base, last)
	}
}

func TestSalvageKeepsOnlyWhatFollowsTheStateWithoutABreak(t *testing.T) {
	for _, c := range []struct {
		lostFile        int
		state, wantLast uint64
	}{{0, 0, 0}, {0, 1, 3}, {1, 0, 1}, {1, 2, 3}, {2, 0, 2}, {2, 3, 3}} {
		_, disk, names := filled(t)
		_ = disk.FS.Remove(names[c.lostFile])
		log, err := Salvage(disk, c.state, 0)
		if err != nil {
			t.Fatal(err)
		}
		if base, last := log.Span(); base != c.state || last != c.wantLast {
			t.Errorf("%+v: the log spans (%d, %d]", c, base, last)
		}
	}
}
