package member

import (
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/wire"
)

// A join adds a learner and removes the member that it replaces, in one entry.
// Whether that member is down is not a matter of replicated state, so the leader
// writes what it knows into the command as it logs it. Apply then decides from
// that and from the membership at that very point, however many are joining.

// Refusals of a join, beside those of an addition.
var (
	ErrNameInUse = status.Error(codes.Unavailable, "tenure: a member of this name is running, or was a moment ago")
	ErrNameTwice = status.Error(codes.FailedPrecondition,
		"tenure: several members have this name or these peer URLs; remove all but one with `etcdctl member remove`")
	ErrQuorumAtRisk = status.Error(codes.Unavailable, "tenure: too few of the other voters are in touch to replace a member")
)

// Contact is what a leader knows of the members. One that is in neither list has
// been silent for a while, but not for long enough to be given up.
type Contact struct {
	Up   []uint64 `json:"up,omitempty"`
	Down []uint64 `json:"down,omitempty"`
}

// Join returns the command that adds m as a learner, for the leader to promote
// once it has caught up. m needs an ID, a name, peer URLs and a DiskID.
func Join(m Member, maxLearners int) wire.Command {
	m.Learner = true
	m.Joining = true
	return change{Member: m, MaxLearners: maxLearners}.command(wire.MemberJoin)
}

// WithContact returns a join that carries the leader's knowledge. A join without
// any replaces nobody.
func WithContact(join wire.Command, contact Contact) wire.Command {
	ch, err := decodeChange(join.Body)
	if err != nil {
		return join // Apply refuses it.
	}
	ch.Contact = contact
	join.Body = encode(ch)
	return join
}

// Predecessors returns the members whose place m asks for: those of its name, and
// those that were added at its address and have never started.
func (c *Cluster) Predecessors(m Member) []Member {
	var found []Member
	for _, other := range c.Members {
		if other.Name == m.Name || !other.Started() && other.sharesURL(m) {
			found = append(found, other)
		}
	}
	return found
}

// MayPromote reports whether the voters that are up would, with a learner that is
// up too, be a quorum of the larger cluster.
func (c *Cluster) MayPromote(contact Contact) bool {
	voters, _, up := c.tally(0, contact.isUp)
	return up+1 >= quorum(voters+1)
}

func (contact Contact) isUp(id uint64) bool   { return slices.Contains(contact.Up, id) }
func (contact Contact) isDown(id uint64) bool { return slices.Contains(contact.Down, id) }

// join modifies c, which is a clone that nobody else has seen.
func (c *Cluster) join(ch change) (proto.Message, error) {
	if ch.Member.Name == "" || ch.Member.DiskID == 0 {
		return nil, status.Error(codes.InvalidArgument, "tenure: a member that joins needs a name and a data directory")
	}
	predecessors := c.Predecessors(ch.Member)
	if len(predecessors) > 1 {
		return nil, ErrNameTwice
	}
	for _, old := range predecessors {
		if old.DiskID == ch.Member.DiskID {
			// The same request has come again, because its answer was lost.
			return &pb.MemberAddResponse{Member: old.Proto(), Members: c.Proto()}, nil
		}
		if err := c.vacate(old, ch.Contact); err != nil {
			return nil, err
		}
	}
	// A member that died while joining must not keep out all the others.
	for _, m := range c.Members {
		if m.Joining && ch.Contact.isDown(m.ID) && ch.MaxLearners > 0 {
			ch.MaxLearners++
		}
	}
	return c.add(ch)
}

// vacate removes a member that is down, if a quorum of the rest is up.
func (c *Cluster) vacate(old Member, contact Contact) error {
	if !contact.isDown(old.ID) {
		return ErrNameInUse
	}
	if voters, _, up := c.tally(old.ID, contact.isUp); up < quorum(voters) {
		return ErrQuorumAtRisk
	}
	i, _ := c.find(old.ID)
	_, err := c.remove(i)
	return err
}
