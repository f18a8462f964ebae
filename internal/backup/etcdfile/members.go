package etcdfile

import (
	"encoding/json"
	"fmt"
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
// cluster there when it restores a snapshot, and 3.5 may miss a promotion.
func (d *Dir) readMembers(base *raftpb.SnapshotMetadata, changes []confChange) error {
	described, err := d.describedMembers()
	if err != nil {
		return err
	}
	if d.Restored {
		clear(described)
		d.Removed = nil
	}
	ids := map[uint64]bool{}
	for _, id := range slices.Concat(base.GetConfState().GetVoters(), base.GetConfState().GetLearners()) {
		ids[id] = true
	}
	learners := slices.Clone(base.GetConfState().GetLearners())
	for _, c := range changes {
		id := c.member.ID
		_, known := described[id]
		if c.index > base.GetIndex() && c.kind == raftpb.ConfChangeAddLearnerNode {
			learners = append(learners, id)
		} else if c.index > base.GetIndex() && c.kind == raftpb.ConfChangeAddNode {
			learners = slices.DeleteFunc(learners, func(learner uint64) bool { return learner == id })
		}
		adds := c.kind == raftpb.ConfChangeAddNode || c.kind == raftpb.ConfChangeAddLearnerNode
		// The log also holds changes that were refused, which leave no row.
		switch removed := slices.Contains(d.Removed, id); {
		case c.index <= base.GetIndex():
		case c.kind == raftpb.ConfChangeRemoveNode && removed:
			delete(ids, id)
		case adds && known:
			ids[id] = true
		case adds && !removed && (d.Restored || c.index > d.Position.Applied):
			ids[id] = true
			described[id] = c.member
		}
	}
	for _, id := range slices.Sorted(maps.Keys(ids)) {
		if described[id].ID == 0 || len(described[id].PeerURLs) == 0 {
			return fmt.Errorf("it has no peer URL for member %x", id)
		}
		m := described[id]
		m.Learner = slices.Contains(learners, id)
		d.Members = append(d.Members, m)
	}
	d.Removed = slices.DeleteFunc(d.Removed, func(id uint64) bool { return ids[id] })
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
