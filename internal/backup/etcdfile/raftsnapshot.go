package etcdfile

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"slices"

	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"
)

// maxRaftSnapshotBytes is generous: a .snap file holds little but the members,
// unless the v2 API was in use.
const maxRaftSnapshotBytes = 256 << 20

// baseSnapshot returns the raft snapshot that stands for the entries purged from
// the log, or nil if none were.
func baseSnapshot(l Layout, log *logSummary) (*raftpb.Snapshot, error) {
	if log.first == 1 {
		return nil, nil //nolint:nilnil // A nil snapshot reads as the empty one.
	}
	for _, path := range slices.Backward(l.Snapshots) {
		snapshot, err := readRaftSnapshot(l, path)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		if index := snapshot.GetMetadata().GetIndex(); index+1 >= log.first && index <= log.last {
			return snapshot, nil
		}
	}
	return nil, fmt.Errorf("its log starts at entry %d, and no .snap file says who the members were by then", log.first)
}

func readRaftSnapshot(l Layout, path string) (*raftpb.Snapshot, error) {
	f, err := l.FS.Open(path)
	if err != nil {
		return nil, err
	}
	data, err := io.ReadAll(io.LimitReader(f, maxRaftSnapshotBytes))
	if err := errors.Join(err, f.Close()); err != nil {
		return nil, err
	}
	file, ok := parseFields(data)
	body := file.bytes[snapFileData]
	snapshot := new(raftpb.Snapshot)
	if !ok || crc32.Checksum(body, castagnoli) != uint32(file.ints[snapFileCRC]) || proto.Unmarshal(body, snapshot) != nil {
		return nil, ErrCorrupt
	}
	return snapshot, nil
}
