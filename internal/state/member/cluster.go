// Package member owns the replicated record of who is in the cluster and which
// alarms are raised. A Cluster is never modified: each change yields a new one,
// decided by nothing but the old one and the command.
package member

import (
	"cmp"
	"crypto/sha1" // etcd derives IDs this way; they are names, not secrets.
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/wire"
)

// Member is one server of the cluster.
type Member struct {
	ID uint64 `json:"id"`
	// Name and ClientURLs are empty until the member publishes them.
	Name       string   `json:"name,omitempty"`
	PeerURLs   []string `json:"peerURLs,omitempty"`
	ClientURLs []string `json:"clientURLs,omitempty"`
	Learner    bool     `json:"learner,omitempty"`
	// Joining marks a learner that the leader promotes once it has caught up.
	Joining bool `json:"joining,omitempty"`
	// DiskID names the data directory that first served under this ID, or is
	// zero if none has. Any other directory lacks the votes that one cast.
	DiskID uint64 `json:"diskID,omitempty"`
}

// Started reports whether the member is a founder or has ever joined.
func (m Member) Started() bool { return m.Name != "" }

// Proto returns the member as clients see it.
func (m Member) Proto() *pb.Member {
	return &pb.Member{ID: m.ID, Name: m.Name, PeerURLs: m.PeerURLs, ClientURLs: m.ClientURLs, IsLearner: m.Learner}
}

// Cluster is the membership at one point in the log. Callers must not modify it.
type Cluster struct {
	ID uint64 `json:"id"`
	// Members ascend by ID.
	Members []Member `json:"members,omitempty"`
	// Removed holds, ascending, the IDs that may never be used again.
	Removed []uint64 `json:"removed,omitempty"`
	// Alarms ascend by type, then member.
	Alarms []Alarm `json:"alarms,omitempty"`
	// Format is the version of the log and rows that every member must write.
	Format uint32 `json:"format"`
}

// Initial returns the cluster that the given founders form. Its IDs are those
// that etcd derives from the same flags, so dashboards and scripts carry over.
// It is at format 1, since the founders may run different releases.
func Initial(token string, urlsByName map[string][]string) (*Cluster, error) {
	if len(urlsByName) == 0 {
		return nil, errors.New("the initial cluster has no members")
	}
	c := &Cluster{Format: wire.Format1}
	for _, name := range slices.Sorted(maps.Keys(urlsByName)) {
		urls := slices.Sorted(slices.Values(urlsByName[name]))
		if len(urls) == 0 {
			return nil, fmt.Errorf("member %q of the initial cluster has no peer URL", name)
		}
		m := Member{ID: digest([]byte(strings.Join(urls, "") + token)), Name: name, PeerURLs: urls}
		if other, taken := c.sharingURL(m); taken {
			return nil, fmt.Errorf("members %q and %q of the initial cluster share a peer URL", other.Name, name)
		}
		c.Members = append(c.Members, m)
	}
	slices.SortFunc(c.Members, func(a, b Member) int { return cmp.Compare(a.ID, b.ID) })
	var ids []byte
	for _, m := range c.Members {
		ids = binary.BigEndian.AppendUint64(ids, m.ID)
	}
	c.ID = digest(ids)
	return c, nil
}

func digest(data []byte) uint64 {
	sum := sha1.Sum(data)
	return binary.BigEndian.Uint64(sum[:])
}

// Get returns the member with the given ID.
func (c *Cluster) Get(id uint64) (Member, bool) {
	if i, ok := c.find(id); ok {
		return c.Members[i], true
	}
	return Member{}, false
}

func (c *Cluster) find(id uint64) (int, bool) {
	return slices.BinarySearchFunc(c.Members, id, func(m Member, id uint64) int { return cmp.Compare(m.ID, id) })
}

// sharingURL returns a member that already uses one of m's peer URLs.
func (c *Cluster) sharingURL(m Member) (Member, bool) {
	for _, other := range c.Members {
		if other.sharesURL(m) {
			return other, true
		}
	}
	return Member{}, false
}

func (m Member) sharesURL(other Member) bool {
	return slices.ContainsFunc(m.PeerURLs, func(u string) bool { return slices.Contains(other.PeerURLs, u) })
}

// IsRemoved reports whether the ID belonged to a member that has been removed.
func (c *Cluster) IsRemoved(id uint64) bool { return slices.Contains(c.Removed, id) }

// Voters returns the IDs of the voting members, ascending.
func (c *Cluster) Voters() []uint64 { return c.ids(false) }

// Learners returns the IDs of the non-voting members, ascending.
func (c *Cluster) Learners() []uint64 { return c.ids(true) }

func (c *Cluster) ids(learner bool) []uint64 {
	var ids []uint64
	for _, m := range c.Members {
		if m.Learner == learner {
			ids = append(ids, m.ID)
		}
	}
	return ids
}

// Proto returns the members as clients see them.
func (c *Cluster) Proto() []*pb.Member {
	members := make([]*pb.Member, len(c.Members))
	for i, m := range c.Members {
		members[i] = m.Proto()
	}
	return members
}

// Only returns the cluster with the given member as its sole voter and every
// other member removed, for recovery from the loss of a quorum.
func (c *Cluster) Only(id uint64) *Cluster {
	next := c.clone()
	next.Members = nil
	for _, m := range c.Members {
		if m.ID == id {
			m.Learner = false
			m.Joining = false
			next.Members = append(next.Members, m)
		} else {
			next.Removed = append(next.Removed, m.ID)
		}
	}
	slices.Sort(next.Removed)
	return next
}

func (c *Cluster) clone() *Cluster {
	next := *c
	next.Members = slices.Clone(c.Members)
	next.Removed = slices.Clone(c.Removed)
	next.Alarms = slices.Clone(c.Alarms)
	return &next
}

// The whole cluster is one row: it is small and seldom changes.
var row = []byte{store.ClusterRows}

// Load reads the cluster from a store. A store without one gives an empty cluster.
func Load(r store.Reader) (*Cluster, error) {
	data, err := r.Get(row)
	if err != nil {
		return nil, fmt.Errorf("read membership: %w", err)
	}
	if data == nil {
		return &Cluster{Format: wire.Format1}, nil
	}
	return Unmarshal(data)
}

// Save writes the cluster over whichever the store holds.
func (c *Cluster) Save(b store.Batch) { b.Set(row, c.Marshal()) }

// Marshal encodes the cluster. Equal clusters give equal bytes.
func (c *Cluster) Marshal() []byte { return encode(c) }

// Unmarshal decodes what Marshal wrote, and refuses a format that this release lacks.
func Unmarshal(data []byte) (*Cluster, error) {
	c := new(Cluster)
	if err := json.Unmarshal(data, c); err != nil {
		return nil, fmt.Errorf("decode membership: %w", err)
	}
	if c.Format > wire.NewestFormat {
		return nil, fmt.Errorf("the cluster uses format %d, and this release supports up to %d", c.Format, wire.NewestFormat)
	}
	var last uint64
	for _, m := range c.Members {
		if m.ID <= last {
			return nil, fmt.Errorf("decode membership: member ID %x is zero, repeated or out of order", m.ID)
		}
		last = m.ID
	}
	return c, nil
}

func encode[T *Cluster | change](v T) []byte {
	data, _ := json.Marshal(v) // Cannot fail: these types hold only strings, integers and booleans.
	return data
}
