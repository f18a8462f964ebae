package backup

import (
	"bytes"
	"errors"
	"fmt"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/state/mvcc"
	"github.com/tenure-db/tenure/internal/storage/datadir"
	"github.com/tenure-db/tenure/internal/storage/pebblestore"
	"github.com/tenure-db/tenure/internal/storage/store"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

var alone = map[string][]string{"a": {"http://a:2380"}}

// filled returns a store with one lease and the given number of 64 KiB values.
func filled(t *testing.T, keys int64, fill byte) store.Store {
	t.Helper()
	s := store.NewMemory()
	importer, err := state.NewImporter(s)
	check(t, err)
	for revision := int64(2); revision < keys+2; revision++ {
		kv, err := proto.Marshal(&mvccpb.KeyValue{
			Key: fmt.Append(nil, revision), Value: bytes.Repeat([]byte{fill}, 64<<10),
			CreateRevision: revision, ModRevision: revision, Version: 1, Lease: 7,
		})
		check(t, errors.Join(err, importer.Row(mvcc.Row{Revision: revision, KV: kv})))
	}
	cluster, err := member.Initial("", alone)
	check(t, errors.Join(err, importer.Lease(7, 60), importer.Finish(keys+1, 0), state.Bootstrap(s, cluster)))
	return s
}

func snapshotterOn(t *testing.T, fs vfs.FS, s store.Store) *Snapshotter {
	t.Helper()
	dir, err := datadir.Open(datadir.Options{FS: fs, Path: "/source"})
	check(t, err)
	t.Cleanup(func() { check(t, dir.Close()) })
	return NewSnapshotter(s, dir, SnapshotterOptions{})
}

func snapshotOf(t *testing.T, s store.Store) (file []byte) {
	t.Helper()
	check(t, snapshotterOn(t, vfs.NewMem(), s).Send(t.Context(), func(r *pb.SnapshotResponse) error {
		file = append(file, r.Blob...)
		return nil
	}))
	return file
}

// snapshotOfDir returns a snapshot of a whole data directory, and closes it.
func snapshotOfDir(t *testing.T, dir *datadir.Dir) []byte {
	t.Helper()
	s, err := pebblestore.Open(dir.StatePath(), pebblestore.Options{FS: dir.FS()})
	check(t, err)
	defer func() { check(t, errors.Join(s.Close(), dir.Close())) }()
	return snapshotOf(t, s)
}

const diskBytes = 1 << 40

// diskOfSize reports the free space that a function says.
type diskOfSize struct {
	vfs.FS
	free func() uint64
}

func (d diskOfSize) GetDiskUsage(string) (vfs.DiskUsage, error) {
	return vfs.DiskUsage{AvailBytes: d.free(), TotalBytes: diskBytes}, nil
}

// fillingDisk has room for the given number of looks, and then only the reserve.
func fillingDisk(fs vfs.FS, looks int) vfs.FS {
	return diskOfSize{fs, func() uint64 {
		if looks--; looks < 0 {
			return uint64(datadir.ReserveBytes(diskBytes))
		}
		return diskBytes
	}}
}
