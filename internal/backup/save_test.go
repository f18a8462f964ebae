package backup

import (
	"bytes"
	"errors"
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

// faultyServer serves snapshots, and lets a test spoil each message.
type faultyServer struct {
	pb.UnimplementedMaintenanceServer
	snapshots *Snapshotter
	spoil     func(*pb.SnapshotResponse) error
}

func (f faultyServer) Snapshot(_ *pb.SnapshotRequest, stream pb.Maintenance_SnapshotServer) error {
	return f.snapshots.Send(stream.Context(), func(r *pb.SnapshotResponse) error {
		if err := f.spoil(r); err != nil {
			return err
		}
		return stream.Send(r)
	})
}

func (f faultyServer) dial(t *testing.T) pb.MaintenanceClient {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	server := grpc.NewServer()
	pb.RegisterMaintenanceServer(server, f)
	go server.Serve(listener) //nolint:errcheck // A failure shows as one of the call.
	conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	check(t, err)
	t.Cleanup(func() {
		check(t, conn.Close())
		server.Stop()
	})
	return pb.NewMaintenanceClient(conn)
}

func TestOnlyAWholeDownloadReplacesTheLastBackup(t *testing.T) {
	source := filled(t, 20, 'v')
	old := []byte("the last backup")
	for name, c := range map[string]struct {
		spoil func(*pb.SnapshotResponse) error
		want  []byte
	}{
		"whole":   {discard, snapshotOf(t, source)},
		"altered": {func(r *pb.SnapshotResponse) error { r.Blob[0]++; return nil }, old},
		"broken off": {func(r *pb.SnapshotResponse) error {
			if r.RemainingBytes == 0 {
				return errors.New("the server is stopping")
			}
			return nil
		}, old},
	} {
		path := filepath.Join(t.TempDir(), "backup.db")
		check(t, os.WriteFile(path, old, 0o600))
		server := faultyServer{snapshots: snapshotterOn(t, vfs.NewMem(), source), spoil: c.spoil}
		_, saveErr := Save(t.Context(), server.dial(t), path, nil)
		got, err := os.ReadFile(path)
		check(t, err)
		files, err := os.ReadDir(filepath.Dir(path))
		check(t, err)
		if (saveErr == nil) != (name == "whole") || !bytes.Equal(got, c.want) || len(files) != 1 {
			t.Errorf("%s: got %v, a backup of %d bytes, and %d files", name, saveErr, len(got), len(files))
		}
	}
}
