package member

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// named is shaped, with members that have started called m1, m2 and so on, and
// with "j" for a learner that is joining.
func named(shape string) *Cluster {
	c := shaped(shape)
	for i := range c.Members {
		m := &c.Members[i]
		if m.Started() {
			m.Name = fmt.Sprint("m", m.ID)
		}
		if shape[i] == 'j' {
			m.Learner = true
			m.Joining = true
		}
	}
	return c
}

// heard reads "+" as a member that is up, "-" as down, and "?" as neither.
func heard(states string) (contact Contact) {
	for i, state := range states {
		switch state {
		case '+':
			contact.Up = append(contact.Up, uint64(i+1))
		case '-':
			contact.Down = append(contact.Down, uint64(i+1))
		}
	}
	return contact
}

func TestJoinReplacesOnlyAMemberThatIsDownAndCanBeSpared(t *testing.T) {
	for _, test := range []struct {
		what, shape, heard, name string
		address                  int
		removed                  []uint64
		refusal                  error
	}{
		{"a new name", "vvv", "+++", "new", 9, nil, nil},
		{"a lone voter grows", "v", "+", "new", 9, nil, nil},
		{"a member that is down", "vvv", "++-", "m3", 3, []uint64{3}, nil},
		{"the same at a new address", "vvv", "++-", "m3", 9, []uint64{3}, nil},
		{"one of two that are down", "vvvvv", "+++--", "m4", 4, []uint64{4}, nil},
		{"its own earlier attempt", "vj", "+-", "m2", 2, []uint64{2}, nil},
		{"an addition that never started", "vvvu", "+++-", "new", 4, []uint64{4}, nil},
		{"a joiner that died is not in the way", "vj", "+-", "new", 9, nil, nil},
		{"a live member", "vvv", "+++", "m3", 9, nil, ErrNameInUse},
		{"a member that has just fallen silent", "vvv", "++?", "m3", 3, nil, ErrNameInUse},
		{"no word from the leader", "vvv", "", "m3", 3, nil, ErrNameInUse},
		{"no quorum of the rest", "vvv", "+?-", "m3", 3, nil, ErrQuorumAtRisk},
		{"a learner makes no quorum", "vvvl", "+?-+", "m3", 3, nil, ErrQuorumAtRisk},
		{"another's address", "vvv", "++-", "new", 3, nil, rpctypes.ErrGRPCPeerURLExist},
		{"one's name and another's address", "vvv", "++-", "m3", 2, nil, rpctypes.ErrGRPCPeerURLExist},
		{"two to replace", "vvvvu", "+++--", "m4", 5, nil, ErrNameTwice},
		{"another is catching up", "vj", "++", "new", 9, nil, rpctypes.ErrGRPCTooManyLearners},
		{"no room, so nobody is removed", "vvvl", "++--", "m3", 3, nil, rpctypes.ErrGRPCTooManyLearners},
	} {
		join := Join(Member{ID: 99, Name: test.name, PeerURLs: urls(test.address), DiskID: 7}, 1)
		after, _, err := apply(t, named(test.shape), WithContact(join, heard(test.heard)))
		joiner, added := after.Get(99)
		if !errors.Is(err, test.refusal) || !slices.Equal(after.Removed, test.removed) || added != (err == nil) || joiner.Learner != added {
			t.Errorf("%s: got %v and %+v, want %v and %v removed", test.what, err, after, test.refusal, test.removed)
		}
	}
}

func TestRepeatedJoinGetsTheSamePlace(t *testing.T) {
	joiner := Member{ID: 98, Name: "new", PeerURLs: urls(9), DiskID: 7}
	joined := mustApply(t, named("v"), Join(joiner, 1))
	joiner.ID = 99
	after, response, err := apply(t, joined, WithContact(Join(joiner, 1), Contact{Up: []uint64{1}, Down: []uint64{98}}))
	if err != nil || response.(*pb.MemberAddResponse).Member.ID != 98 || len(after.Members) != 2 {
		t.Errorf("got %v, %v and %+v", response, err, after)
	}
	if m, _ := mustApply(t, joined, Promote(98)).Get(98); m.Joining || m.Learner {
		t.Errorf("after its promotion it is %+v", m)
	}
}

func TestPromotionWaitsForAQuorumOfTheLargerCluster(t *testing.T) {
	if !named("vvvj").MayPromote(heard("++-+")) || named("vvvj").MayPromote(heard("+?-+")) {
		t.Error("three of four voters must be up, and need be no more")
	}
}
