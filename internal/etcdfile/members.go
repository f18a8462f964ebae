package etcdfile

import (
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"maps"
	"slices"
	"strconv"

	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"
)

// Member is a member as etcd records it.
type Member struct {
	ID       uint64   `json:"id"`
	Name     string   `json:"name"`
	PeerURLs []string `json:"peerURLs"`
	Learner  bool     `json:"isLearner"`
}

// confChange is a log entry that changes the membership.
type confChange struct {
	index  uint64
	kind   raftpb.ConfChangeType
	member Member
}

func parseConfChange(e *raftpb.Entry) (confChange, error) {
	cc := new(raftpb.ConfChange)
	err := proto.Unmarshal(e.Data, cc)
	c := confChange{index: e.GetIndex(), kind: cc.GetType()}
	if err == nil && len(cc.Context) > 0 {
		err = json.Unmarshal(cc.Context, &c.member)
	}
	if err != nil || e.GetType() != raftpb.EntryConfChange {
		return c, corruptf("entry %d is an invalid change of members", c.index)
	}
	c.member.ID = cc.GetNodeId()
	return c, nil
}

// readMembers takes who the members are from raft's own record, and only their
// names and URLs from the database: etcd 3.4 leaves the members of the old
// cluster there when it restores a snapshot.
func (d *Dir) readMembers(l Layout, log *logSummary) error {
	described, err := d.describedMembers()
	if err != nil {
		return err
	}
	ids, since, err := snapshotMembers(l, log)
	if err != nil {
		return err
	}
	for _, c := range log.changes {
		switch {
		case d.Restored:
			described[c.member.ID], ids[c.member.ID] = c.member, true
		case c.index <= since:
		case c.kind == raftpb.ConfChangeRemoveNode:
			// A removal that was proposed but not applied does not count.
			if slices.Contains(d.Removed, c.member.ID) {
				delete(ids, c.member.ID)
			}
		case c.kind == raftpb.ConfChangeAddNode, c.kind == raftpb.ConfChangeAddLearnerNode:
			// An addition that was applied but left no row was refused.
			if _, ok := described[c.member.ID]; ok || c.index > d.Index && !slices.Contains(d.Removed, c.member.ID) {
				ids[c.member.ID] = true
			}
			if _, ok := described[c.member.ID]; !ok {
				described[c.member.ID] = c.member
			}
		}
	}
	for _, id := range slices.Sorted(maps.Keys(ids)) {
		if described[id].ID == 0 || len(described[id].PeerURLs) == 0 {
			return fmt.Errorf("it has no peer URL for member %x", id)
		}
		d.Members = append(d.Members, described[id])
	}
	d.Removed = slices.DeleteFunc(d.Removed, func(id uint64) bool { return ids[id] || d.Restored })
	if !ids[d.MemberID] {
		return fmt.Errorf("its member, %x, was removed from its cluster", d.MemberID)
	}
	return nil
}

func (d *Dir) describedMembers() (map[uint64]Member, error) {
	members := map[uint64]Member{}
	err := d.bolt.each(membersBucket, func(key, value []byte) error {
		var m Member
		if err := json.Unmarshal(value, &m); err != nil {
			return corruptf("member %.16q is invalid", key)
		}
		members[m.ID] = m
		return nil
	})
	if err != nil {
		return nil, err
	}
	err = d.bolt.each(removedBucket, func(key, _ []byte) error {
		id, err := strconv.ParseUint(string(key), 16, 64)
		if err != nil {
			return corruptf("removed member %.16q is invalid", key)
		}
		d.Removed = append(d.Removed, id)
		return nil
	})
	slices.Sort(d.Removed)
	return members, err
}

// snapshotMembers returns the members as of an index after which the log is whole.
func snapshotMembers(l Layout, log *logSummary) (ids map[uint64]bool, index uint64, err error) {
	ids = map[uint64]bool{}
	if log.first == 1 {
		return ids, 0, nil
	}
	for _, path := range slices.Backward(l.Snapshots) {
		meta, err := readRaftSnapshot(l, path)
		if err != nil {
			return nil, 0, fmt.Errorf("%s: %w", path, err)
		}
		if index = meta.GetIndex(); index+1 >= log.first && index <= log.last {
			for _, id := range slices.Concat(meta.GetConfState().GetVoters(), meta.GetConfState().GetLearners()) {
				ids[id] = true
			}
			return ids, index, nil
		}
	}
	return nil, 0, fmt.Errorf("its log starts at entry %d, and no .snap file says who the members were by then", log.first)
}

func readRaftSnapshot(l Layout, path string) (*raftpb.SnapshotMetadata, error) {
	// The file holds little but the members, unless the v2 API was in use.
	const maxBytes = 256 << 20
	f, err := l.FS.Open(path)
	if err != nil {
		return nil, err
	}
	data, err := io.ReadAll(io.LimitReader(f, maxBytes))
	if err := errors.Join(err, f.Close()); err != nil {
		return nil, err
	}
	file, ok := parseFields(data)
	snapshot := new(raftpb.Snapshot)
	if body := file.bytes[snapFileData]; !ok || crc32.Checksum(body, castagnoli) != uint32(file.ints[snapFileCRC]) ||
		proto.Unmarshal(body, snapshot) != nil {
		return nil, ErrCorrupt
	}
	return snapshot.GetMetadata(), nil
}
