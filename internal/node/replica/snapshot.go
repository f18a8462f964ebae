package replica

import (
	"errors"

	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/member"
	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/wire"
)

// snapshotChunkBytes is the size at which a chunk of rows is sent.
const snapshotChunkBytes = 512 << 10

// DescribeSnapshot returns raft's MsgSnap rewritten to describe the rows that
// will be sent, which may be newer than the view that raft was shown.
func DescribeSnapshot(m *raftpb.Message, rows store.Reader) (*raftpb.Message, error) {
	index, term, err := state.Position(rows)
	if err != nil {
		return nil, err
	}
	if term > m.GetTerm() {
		return nil, errors.New("this member no longer leads")
	}
	cluster, err := member.Load(rows)
	if err != nil {
		return nil, err
	}
	described := proto.CloneOf(m)
	described.Snapshot = SnapshotAt(index, term, cluster)
	return described, nil
}

// ChunkSnapshot passes every row to send, in chunks that send may keep.
func ChunkSnapshot(rows store.Reader, send func(chunk []byte) error) error {
	it, err := rows.Scan(nil, nil)
	if err != nil {
		return err
	}
	var chunk []byte
	for ok := it.First(); ok && err == nil; ok = it.Next() {
		chunk = wire.AppendRow(chunk, it.Key(), it.Value())
		if len(chunk) >= snapshotChunkBytes {
			err = send(chunk)
			chunk = make([]byte, 0, snapshotChunkBytes+snapshotChunkBytes/8)
		}
	}
	err = errors.Join(err, it.Close())
	if err != nil || len(chunk) == 0 {
		return err
	}
	return send(chunk)
}
