package backup

import (
	"bytes"
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"sync"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/backup/etcdfile"
	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/storage/datadir"
	"github.com/tenure-db/tenure/internal/storage/pebblestore"
)

func restoring(t *testing.T, fs vfs.FS, file []byte) RestoreOptions {
	t.Helper()
	check(t, datadir.WriteFile(fs, "/backup.db", bytes.Clone(file)))
	return RestoreOptions{FS: fs, Snapshot: "/backup.db", DataDir: "/var/data", WALDir: "/wal", Name: "a", InitialCluster: alone}
}

func TestAFailedRestoreLeavesNothing(t *testing.T) {
	good := snapshotOf(t, filled(t, 80, 'v'))
	lastRowBad := bytes.Clone(good)
	lastRowBad[bytes.Index(lastRowBad, []byte("\x00\x00\x51_"))+3] = '?'
	interrupt := errors.New("interrupted")
	for name, c := range map[string]struct {
		file []byte
		edit func(o *RestoreOptions, cancel context.CancelCauseFunc)
		want error
	}{
		"truncated":           {good[:len(good)/2], nil, etcdfile.ErrTruncated},
		"without a checksum":  {good[:len(good)-32], nil, etcdfile.ErrNoChecksum},
		"corrupt":             {lastRowBad, nil, etcdfile.ErrCorrupt},
		"corrupt, not hashed": {lastRowBad, func(o *RestoreOptions, _ context.CancelCauseFunc) { o.SkipHashCheck = true }, etcdfile.ErrCorrupt},
		"a full disk":         {good, func(o *RestoreOptions, _ context.CancelCauseFunc) { o.FS = fillingDisk(o.FS, 0) }, ErrNoSpace},
		"a disk that fills":   {good, func(o *RestoreOptions, _ context.CancelCauseFunc) { o.FS = fillingDisk(o.FS, 2) }, ErrNoSpace},
		"a huge bump":         {good, func(o *RestoreOptions, _ context.CancelCauseFunc) { o.BumpRevision = math.MaxInt64 }, errBumpTooLarge},
		"interrupted": {good, func(o *RestoreOptions, cancel context.CancelCauseFunc) {
			o.Progress = func(step string, _, _ int64) {
				if step == "copying" {
					cancel(interrupt)
				}
			}
		}, interrupt},
	} {
		t.Run(name, func(t *testing.T) {
			ctx, cancel := context.WithCancelCause(t.Context())
			defer cancel(nil)
			o := restoring(t, vfs.NewMem(), c.file)
			if c.edit != nil {
				c.edit(&o, cancel)
			}
			if _, err := Restore(ctx, o); !errors.Is(err, c.want) {
				t.Errorf("got %v, want %v", err, c.want)
			}
			if names, err := o.FS.List("/"); err != nil || len(names) != 1 {
				t.Errorf("left %v, %v", names, err)
			}
		})
	}
}

func TestAfterAPowerCutARestoreIsWholeOrRefusedAndCanBeRunAgain(t *testing.T) {
	file := snapshotOf(t, filled(t, 1, 'v'))
	disk := vfs.NewCrashableMem()
	o := restoring(t, disk, file)
	var (
		mu      sync.Mutex
		crashes []*vfs.MemFS
	)
	o.FS = errorfs.Wrap(disk, errorfs.InjectorFunc(func(op errorfs.Op) error {
		mu.Lock()
		defer mu.Unlock()
		if op.Kind.ReadOrWrite() == errorfs.OpIsWrite {
			crashes = append(crashes, disk.CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: 100 * (len(crashes) % 2), RNG: rand.New(rand.NewPCG(1, 2))}))
		}
		return nil
	}))
	_, err := Restore(t.Context(), o)
	check(t, err)

	for i, crashed := range append(crashes, disk.CrashClone(vfs.CrashCloneCfg{})) {
		o.FS = crashed
		open := DataDirOptions{FS: crashed, Path: o.DataDir, WALDir: o.WALDir}
		names, _ := crashed.List(o.DataDir)
		if _, err := crashed.Stat("/var/data/member/tenure/identity"); err != nil {
			if _, err := OpenDataDir(t.Context(), open); i == len(crashes) {
				t.Fatal("a finished restore was not durable")
			} else if len(names) == 0 {
				continue
			} else if !errors.Is(err, datadir.ErrDamaged) {
				t.Fatalf("crash %d: a server given %v got %v", i, names, err)
			}
			_, err := Restore(t.Context(), o)
			check(t, err)
		}
		dir, err := OpenDataDir(t.Context(), open)
		check(t, err)
		if !bytes.Equal(snapshotOfDir(t, dir), file) {
			t.Fatalf("crash %d: the restored store differs", i)
		}
	}
}

func TestAKeyWhoseLeaseEtcdLostIsRestored(t *testing.T) {
	disk := vfs.NewMem()
	file, err := disk.Create("/db", vfs.WriteCategoryUnspecified)
	check(t, err)
	kv, err := proto.Marshal(&mvccpb.KeyValue{Key: []byte("k"), CreateRevision: 2, ModRevision: 2, Version: 1, Lease: 7})
	w := etcdfile.NewWriter(file)
	check(t, errors.Join(err, w.Add(etcdfile.Change{Revision: 2, KeyValue: kv}), w.Finish(etcdfile.Contents{}), file.Close()))
	_, err = Restore(t.Context(), RestoreOptions{FS: disk, Snapshot: "/db", SkipHashCheck: true, DataDir: "/data", Name: "a", InitialCluster: alone})
	check(t, err)
	s, err := pebblestore.Open("/data/member/tenure/state", pebblestore.Options{FS: disk})
	check(t, err)
	defer func() { check(t, s.Close()) }()
	m, err := state.Open(s, state.Options{})
	check(t, err)
	if view := m.View(); view.KV.Len() != 1 || view.Leases.Len() != 0 {
		t.Errorf("%d keys and %d leases", view.KV.Len(), view.Leases.Len())
	}
}

func TestMembersShareAClusterIDOnlyIfRestoredFromTheSameData(t *testing.T) {
	clusterID := func(name string, fill byte) uint64 {
		o := restoring(t, vfs.NewMem(), snapshotOf(t, filled(t, 2, fill)))
		o.Name, o.InitialCluster = name, map[string][]string{"a": {"http://a:2380"}, "b": {"http://b:2380"}}
		restored, err := Restore(t.Context(), o)
		check(t, err)
		return restored.ClusterID
	}
	if a, same, other := clusterID("a", 'v'), clusterID("b", 'v'), clusterID("b", 'w'); a != same || a == other {
		t.Errorf("cluster IDs: %x, with the same data %x, with other data %x", a, same, other)
	}
}
