package backup

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/cockroachdb/pebble/v2/vfs"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/backup/etcdfile"
	"github.com/tenure-db/tenure/internal/storage/datadir"
)

// Save downloads a snapshot from a member of Tenure or etcd, and returns its
// size. The file appears at path, in place of any that is there, only once it is
// whole, verified and durable.
func Save(ctx context.Context, client pb.MaintenanceClient, path string, progress Progress) (size int64, err error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return 0, fmt.Errorf("%s exists and is not a regular file", path)
	}
	part, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".*.part")
	if err != nil {
		return 0, err
	}
	size, err = Download(ctx, client, part, progress.orSilent())
	if err == nil {
		err = part.Sync()
	}
	err = errors.Join(err, part.Close())
	if err == nil {
		err = os.Rename(part.Name(), path)
	}
	if err != nil {
		return 0, errors.Join(err, os.Remove(part.Name()))
	}
	return size, datadir.SyncDir(vfs.Default, filepath.Dir(path))
}

// Download writes a snapshot to dst, and fails unless it matches its checksum.
func Download(ctx context.Context, client pb.MaintenanceClient, dst io.Writer, progress Progress) (size int64, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := client.Snapshot(ctx, &pb.SnapshotRequest{})
	if err != nil {
		return 0, err
	}
	sum := sha256.New()
	var last []byte // The checksum comes last, in a message of its own.
	for {
		chunk, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return 0, err
		}
		if _, err := dst.Write(chunk.Blob); err != nil {
			return 0, err
		}
		sum.Write(last)
		last = chunk.Blob
		size += int64(len(last))
		progress("downloading", size, size+int64(chunk.RemainingBytes))
	}
	if !etcdfile.HasChecksum(size) || !bytes.Equal(sum.Sum(nil), last) {
		return 0, fmt.Errorf("the %d bytes that the server sent do not match their checksum", size)
	}
	return size, nil
}
