package raftlog

import (
	"errors"
	"math"
	"slices"
	"testing"

	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	"github.com/tenure-db/tenure/internal/store"
)

func TestLogMatchesRaftsOwnStorageThroughCrashes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		must := func(errs ...error) {
			if err := errors.Join(errs...); err != nil {
				t.Fatal(err)
			}
		}
		disk, model := store.NewMemory(), raft.NewMemoryStorage()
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
						Index: new(from + i), Term: new(hard.Term), Type: raftpb.EntryNormal.Enum(), Data: make([]byte, within(1, 99)),
					})
				}
				must(log.Append(hard, entries), model.Append(entries))
			},
			"truncate": func(t *rapid.T) {
				if base, last := log.Span(); base < last {
					index := within(base+1, last)
					must(log.Truncate(index), model.Compact(index), disk.Flush())
				}
			},
			"reset": func(t *rapid.T) {
				_, last := log.Span()
				hard.Commit = last + within(1, 5)
				must(log.Reset(hard.Commit, hard.Term),
					model.ApplySnapshot(&raftpb.Snapshot{Metadata: &raftpb.SnapshotMetadata{Index: new(hard.Commit), Term: new(hard.Term)}}))
			},
			"crash": func(t *rapid.T) {
				disk.Crash()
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
					if !errors.Is(err, wantErr) || !slices.EqualFunc(got, want, func(a, b *raftpb.Entry) bool { return proto.Equal(a, b) }) {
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

func TestLogWithAGapIsRefused(t *testing.T) {
	disk := store.NewMemory()
	log, _ := Open(disk, 0)
	if err := log.Append(HardState{Term: 1}, []*raftpb.Entry{{Index: new(uint64(1))}, {Index: new(uint64(2))}, {Index: new(uint64(3))}}); err != nil {
		t.Fatal(err)
	}
	batch := disk.NewBatch()
	batch.Delete(entryKey(2))
	if err := batch.Commit(); err != nil {
		t.Fatal(err)
	}
	if _, err := Open(disk, 0); err == nil {
		t.Error("the log opened")
	}
}
