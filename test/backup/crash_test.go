package backup_test

import (
	"bytes"
	"errors"
	"io/fs"
	"math/rand/v2"
	"os"
	"sync"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/backup"
	"github.com/tenure-db/tenure/internal/storage/datadir"
	"github.com/tenure-db/tenure/internal/storage/pebblestore"
	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// copyToMemory copies etcd's files to /data, less most of the log's preallocation.
func copyToMemory(t *testing.T, dir string) *vfs.MemFS {
	t.Helper()
	disk := vfs.NewCrashableMem()
	check(t, fs.WalkDir(os.DirFS(dir), ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return errors.Join(err, datadir.MakeDir(disk, disk.PathJoin("/data", path)))
		}
		content, err := os.ReadFile(dir + "/" + path)
		return errors.Join(err, datadir.WriteFile(disk, "/data/"+path, content[:min(len(content), 128<<10)]))
	}))
	return disk
}

// imported opens /data as a server does, and returns a snapshot of what it holds.
func imported(t *testing.T, disk vfs.FS) (file []byte) {
	t.Helper()
	dir, err := backup.OpenDataDir(t.Context(), backup.DataDirOptions{FS: disk, Path: "/data"})
	check(t, err)
	s, err := pebblestore.Open(dir.StatePath(), pebblestore.Options{FS: disk})
	check(t, err)
	err = backup.NewSnapshotter(s, dir, backup.SnapshotterOptions{}).Send(t.Context(), func(r *pb.SnapshotResponse) error {
		file = append(file, r.Blob...)
		return nil
	})
	check(t, errors.Join(err, s.Close(), dir.Close()))
	return file
}

func TestAnImportCutShortAtAnyWriteStartsOver(t *testing.T) {
	t.Parallel()
	c := lay(t, testbed.Tenure(t), 1)
	want := snapshotWith(t, "the value")
	restore(t, testbed.Etcdutl(t), want, c)
	disk := copyToMemory(t, c.Members[0].DataDir)

	var (
		mu      sync.Mutex
		crashes []*vfs.MemFS
		random  = rand.New(rand.NewPCG(1, 2))
	)
	whole := imported(t, errorfs.Wrap(disk, errorfs.InjectorFunc(func(op errorfs.Op) error {
		mu.Lock()
		defer mu.Unlock()
		if op.Kind.ReadOrWrite() == errorfs.OpIsWrite {
			crashes = append(crashes, disk.CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: 50 * (len(crashes) % 3), RNG: random}))
		}
		return nil
	})))
	if !bytes.Contains(whole, []byte("the value")) || len(crashes) < 20 {
		t.Fatalf("%d crashes, of an import that gave %d bytes without the value", len(crashes), len(whole))
	}
	for i, crashed := range crashes {
		if !bytes.Equal(imported(t, crashed), whole) {
			t.Fatalf("after crash %d of %d, the store differs", i, len(crashes))
		}
	}
}
