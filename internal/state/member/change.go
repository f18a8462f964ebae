package member

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/wire"
)

// change is the body of every membership command.
type change struct {
	Member Member `json:"member"`
	// MaxLearners travels with the command because members' settings may differ.
	MaxLearners int `json:"maxLearners,omitempty"`
	// Contact is the leader's addition to a join.
	Contact Contact `json:"contact,omitzero"`
}

func (ch change) command(kind wire.Kind) wire.Command {
	return wire.Command{Kind: kind, Body: encode(ch)}
}

// Publish returns the command by which a member announces its name, client
// URLs and DiskID. The first DiskID published for a member is kept for good.
func Publish(m Member) wire.Command {
	cmd := change{Member: m}.command(wire.MemberPublish)
	cmd.Caller.System = true
	return cmd
}

// Add returns the command that adds a voter or a learner. The caller picks the ID.
func Add(m Member, maxLearners int) wire.Command {
	return change{Member: m, MaxLearners: maxLearners}.command(wire.MemberAdd)
}

// Update returns the command that replaces a member's peer URLs.
func Update(id uint64, peerURLs []string) wire.Command {
	return change{Member: Member{ID: id, PeerURLs: peerURLs}}.command(wire.MemberUpdate)
}

// Promote returns the command that makes a learner a voter.
func Promote(id uint64) wire.Command {
	return change{Member: Member{ID: id}}.command(wire.MemberPromote)
}

// Remove returns the command that removes a member and retires its ID.
func Remove(id uint64) wire.Command {
	return change{Member: Member{ID: id}}.command(wire.MemberRemove)
}

// Subject returns the member that a membership command is about, with the
// fields that its builder was given.
func Subject(cmd *wire.Command) (Member, error) {
	ch, err := decodeChange(cmd.Body)
	return ch.Member, err
}

func decodeChange(body []byte) (change, error) {
	var ch change
	if err := json.Unmarshal(body, &ch); err != nil {
		return change{}, fmt.Errorf("decode membership command: %w", err)
	}
	return ch, nil
}

// Apply carries out an alarm or membership command, and returns the resulting
// cluster and the client's response, which is nil for Publish. An error is a
// refusal: the cluster returned is c, and nothing was written. Apply does not
// look at the caller's permissions.
func (c *Cluster) Apply(b store.Batch, cmd *wire.Command) (*Cluster, proto.Message, error) {
	if cmd.Kind == wire.Alarm {
		return c.applyAlarm(b, cmd.Body)
	}
	next, resp, err := c.after(cmd)
	if err != nil {
		return c, nil, err
	}
	next.Save(b)
	return next, resp, nil
}

// Check returns the error with which Apply would refuse a membership command.
func (c *Cluster) Check(cmd *wire.Command) error {
	_, _, err := c.after(cmd)
	return err
}

func (c *Cluster) after(cmd *wire.Command) (*Cluster, proto.Message, error) {
	ch, err := decodeChange(cmd.Body)
	if err != nil {
		return nil, nil, err
	}
	next := c.clone()
	i, exists := next.find(ch.Member.ID)
	if !exists && cmd.Kind != wire.MemberAdd && cmd.Kind != wire.MemberJoin {
		return nil, nil, rpctypes.ErrGRPCMemberNotFound
	}
	var resp proto.Message
	switch cmd.Kind {
	case wire.MemberPublish:
		m := &next.Members[i]
		m.Name = ch.Member.Name
		m.ClientURLs = ch.Member.ClientURLs
		m.DiskID = cmp.Or(m.DiskID, ch.Member.DiskID)
	case wire.MemberAdd:
		resp, err = next.add(ch)
	case wire.MemberJoin:
		resp, err = next.join(ch)
	case wire.MemberUpdate:
		resp, err = next.update(i, ch.Member)
	case wire.MemberPromote:
		resp, err = next.promote(i)
	case wire.MemberRemove:
		resp, err = next.remove(i)
	default:
		err = fmt.Errorf("command kind %d does not concern membership", cmd.Kind)
	}
	return next, resp, err
}

// The methods below modify c, which is a clone that nobody else has seen.

func (c *Cluster) add(ch change) (proto.Message, error) {
	m := ch.Member
	i, exists := c.find(m.ID)
	_, urlTaken := c.sharingURL(m)
	switch {
	case m.ID == 0 || c.IsRemoved(m.ID):
		return nil, rpctypes.ErrGRPCMemberNotFound
	case exists:
		return nil, rpctypes.ErrGRPCMemberExist
	case len(m.PeerURLs) == 0:
		return nil, rpctypes.ErrGRPCMemberBadURLs
	case urlTaken:
		return nil, rpctypes.ErrGRPCPeerURLExist
	case m.Learner && len(c.Learners()) >= ch.MaxLearners:
		return nil, rpctypes.ErrGRPCTooManyLearners
	}
	c.Members = slices.Insert(c.Members, i, m)
	return &pb.MemberAddResponse{Member: m.Proto(), Members: c.Proto()}, nil
}

func (c *Cluster) update(i int, m Member) (proto.Message, error) {
	if len(m.PeerURLs) == 0 {
		return nil, rpctypes.ErrGRPCMemberBadURLs
	}
	c.Members[i].PeerURLs = nil // A member may keep its own URLs.
	if _, taken := c.sharingURL(m); taken {
		return nil, rpctypes.ErrGRPCPeerURLExist
	}
	c.Members[i].PeerURLs = m.PeerURLs
	return &pb.MemberUpdateResponse{Members: c.Proto()}, nil
}

func (c *Cluster) promote(i int) (proto.Message, error) {
	if !c.Members[i].Learner {
		return nil, rpctypes.ErrGRPCMemberNotLearner
	}
	c.Members[i].Learner = false
	c.Members[i].Joining = false
	return &pb.MemberPromoteResponse{Members: c.Proto()}, nil
}

func (c *Cluster) remove(i int) (proto.Message, error) {
	if !c.Members[i].Learner && len(c.Voters()) == 1 {
		return nil, rpctypes.ErrGRPCMemberNotEnoughStarted
	}
	c.Removed = append(c.Removed, c.Members[i].ID)
	slices.Sort(c.Removed)
	c.Members = slices.Delete(c.Members, i, i+1)
	return &pb.MemberRemoveResponse{Members: c.Proto()}, nil
}
