// Package auth owns users, roles and tokens, and the rules that say who may
// touch which keys. A State is replicated and never modified, so apply and
// every read judge a caller by the same code, and a change takes effect with
// the entry that carries it. Tokens and password hashing, which need a clock or
// randomness, stay outside apply.
package auth

import (
	"maps"
	"slices"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// root is the name of both the user that must exist for auth to be enabled
// and the role that may do anything.
const root = "root"

// State is the users and roles at one point in the log.
type State struct {
	settings
	users map[string]*user
	roles map[string]*authpb.Role
}

// settings is the part of a State that belongs to no one user or role.
type settings struct {
	enabled bool
	// revision counts changes, as etcd's auth revision does.
	revision uint64
	// oldestStamp is the revision before which all tokens are void.
	oldestStamp uint64
	// tokenKey signs simple tokens. The first login sets it, and disabling auth clears it.
	tokenKey []byte
}

type user struct {
	hash       []byte
	noPassword bool
	roles      []string // ascending
	// oldestStamp is the revision at which the password was last set. Tracking
	// it for each user is what keeps one user's change from logging out the rest.
	oldestStamp uint64

	// Derived from roles by State.resolve.
	admin       bool
	read, write spans
}

func newState() *State {
	return &State{
		settings: settings{revision: 1},
		users:    map[string]*user{},
		roles:    map[string]*authpb.Role{},
	}
}

// resolve returns u with the rights that its roles give it in s.
func (s *State) resolve(u user) *user {
	var read, write []span
	for _, name := range u.roles {
		for _, p := range s.roles[name].GetKeyPermission() {
			if !validRange(p.Key, p.RangeEnd) {
				continue // Old releases of etcd stored such ranges, and they can be imported.
			}
			if p.PermType == authpb.Permission_READ || p.PermType == authpb.Permission_READWRITE {
				read = append(read, newSpan(p.Key, p.RangeEnd))
			}
			if p.PermType == authpb.Permission_WRITE || p.PermType == authpb.Permission_READWRITE {
				write = append(write, newSpan(p.Key, p.RangeEnd))
			}
		}
	}
	u.admin = u.holds(root)
	u.read = merge(read)
	u.write = merge(write)
	return &u
}

func (u *user) holds(role string) bool { return u != nil && slices.Contains(u.roles, role) }

func (u *user) proto(name string) *authpb.User {
	return &authpb.User{
		Name:     []byte(name),
		Password: u.hash,
		Roles:    u.roles,
		Options:  &authpb.UserAddOptions{NoPassword: u.noPassword},
	}
}

func userFromProto(p *authpb.User) user {
	return user{
		hash:       p.Password,
		noPassword: p.Options.GetNoPassword(),
		roles:      slices.Sorted(slices.Values(p.Roles)),
	}
}

// Enabled reports whether permissions are enforced.
func (s *State) Enabled() bool { return s.enabled }

// Revision returns the auth revision, which starts at 1. Enabling auth does
// not raise it, so to notice every change compare *State pointers instead.
func (s *State) Revision() uint64 { return s.revision }

// Users returns every user's name, ascending.
func (s *State) Users() []string { return slices.Sorted(maps.Keys(s.users)) }

// Roles returns every role's name, ascending.
func (s *State) Roles() []string { return slices.Sorted(maps.Keys(s.roles)) }

// User describes one user. It does not check who is asking: see CheckUser.
func (s *State) User(name string) (*pb.AuthUserGetResponse, error) {
	u := s.users[name]
	if u == nil {
		return nil, rpctypes.ErrGRPCUserNotFound
	}
	return &pb.AuthUserGetResponse{Roles: u.roles}, nil
}

// Role describes one role. It does not check who is asking: see CheckRole.
func (s *State) Role(name string) (*pb.AuthRoleGetResponse, error) {
	role := s.roles[name]
	if role == nil {
		return nil, rpctypes.ErrGRPCRoleNotFound
	}
	if name == root {
		everything := &authpb.Permission{PermType: authpb.Permission_READWRITE, RangeEnd: []byte(openEnd)}
		return &pb.AuthRoleGetResponse{Perm: []*authpb.Permission{everything}}, nil
	}
	return &pb.AuthRoleGetResponse{Perm: role.KeyPermission}, nil
}
