package load

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
)

// Noise returns a value that does not compress. Its size must be a multiple of eight.
func Noise(size int) []byte { return Refill(make([]byte, size)) }

// Refill overwrites a value with new Noise, and returns it.
func Refill(value []byte) []byte {
	var source rand.PCG
	source.Seed(rand.Uint64(), 0)
	for at := 0; at < len(value); at += 8 {
		binary.LittleEndian.PutUint64(value[at:], source.Uint64())
	}
	return value
}

// DownloadSnapshot reads a member's snapshot to its end, and discards it.
func DownloadSnapshot(ctx context.Context, conn *grpc.ClientConn) error {
	stream, err := pb.NewMaintenanceClient(conn).Snapshot(ctx, &pb.SnapshotRequest{})
	for err == nil {
		_, err = stream.Recv()
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return rpctypes.Error(err)
}

// Compactor keeps a cluster's history short. The zero value is ready.
type Compactor struct{ seen, compacted int64 }

// Step compacts up to the revision that the previous step saw. Watchers that
// resume after a fault need the history in between.
func (c *Compactor) Step(ctx context.Context, conn *grpc.ClientConn) error {
	status, err := pb.NewMaintenanceClient(conn).Status(ctx, &pb.StatusRequest{})
	if err != nil {
		return err
	}
	revision := c.seen
	c.seen = status.Header.GetRevision()
	if revision <= c.compacted {
		return nil
	}
	c.compacted = revision // If this fails, a later step makes up for it.
	_, err = pb.NewKVClient(conn).Compact(ctx, &pb.CompactionRequest{Revision: revision})
	return err
}
