package auth

import (
	"bytes"
	"encoding/base64"
	"fmt"
	"maps"
	"slices"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/tenure-db/tenure/internal/storage/store"
	"github.com/tenure-db/tenure/internal/wire"
)

// Command wraps one of the Auth service's requests for a change. A password
// must already have been moved to HashedPassword: apply reads nothing else.
func Command(caller wire.Caller, req proto.Message) (wire.Command, error) {
	wrapped, err := anypb.New(req)
	if err != nil {
		return wire.Command{}, fmt.Errorf("encode auth command: %w", err)
	}
	return wire.Command{Kind: wire.Auth, Caller: caller, Body: appendMessage(nil, wrapped)}, nil
}

// DecodeCommand returns the request in the body of an auth command.
func DecodeCommand(body []byte) (proto.Message, error) {
	var wrapped anypb.Any
	if err := proto.Unmarshal(body, &wrapped); err != nil {
		return nil, err
	}
	return wrapped.UnmarshalNew()
}

// Apply carries out an auth command if its caller has the root role, and
// returns the resulting state and the client's response. An error is a refusal:
// the state returned is s, and nothing was written.
func (s *State) Apply(b store.Batch, c *wire.Command) (*State, proto.Message, error) {
	if err := s.CheckAdmin(c.Caller); err != nil {
		return s, nil, err
	}
	req, err := DecodeCommand(c.Body)
	if err != nil {
		return s, nil, fmt.Errorf("decode auth command: %w", err)
	}
	next := &State{settings: s.settings, users: maps.Clone(s.users), roles: maps.Clone(s.roles)}
	resp, err := edit{next, b}.apply(req)
	if err != nil {
		return s, nil, err
	}
	next.save(b)
	return next, resp, nil
}

// edit changes a State that nobody has seen yet, and its rows. The users and
// roles in its maps are shared with older states, so it replaces them whole.
// Each method makes all of its checks before its first write.
type edit struct {
	*State
	batch store.Batch
}

func (e edit) apply(req proto.Message) (proto.Message, error) {
	switch r := req.(type) {
	case *pb.AuthEnableRequest:
		return &pb.AuthEnableResponse{}, e.enable()
	case *pb.AuthDisableRequest:
		e.disable()
		return &pb.AuthDisableResponse{}, nil
	case *pb.AuthUserAddRequest:
		return &pb.AuthUserAddResponse{}, e.addUser(r)
	case *pb.AuthUserDeleteRequest:
		return &pb.AuthUserDeleteResponse{}, e.deleteUser(r.Name)
	case *pb.AuthUserChangePasswordRequest:
		return &pb.AuthUserChangePasswordResponse{}, e.changePassword(r)
	case *pb.AuthUserGrantRoleRequest:
		return &pb.AuthUserGrantRoleResponse{}, e.grantRole(r.User, r.Role)
	case *pb.AuthUserRevokeRoleRequest:
		return &pb.AuthUserRevokeRoleResponse{}, e.revokeRole(r.Name, r.Role)
	case *pb.AuthRoleAddRequest:
		return &pb.AuthRoleAddResponse{}, e.addRole(r.Name)
	case *pb.AuthRoleDeleteRequest:
		return &pb.AuthRoleDeleteResponse{}, e.deleteRole(r.Role)
	case *pb.AuthRoleGrantPermissionRequest:
		return &pb.AuthRoleGrantPermissionResponse{}, e.grantPermission(r.Name, r.Perm)
	case *pb.AuthRoleRevokePermissionRequest:
		return &pb.AuthRoleRevokePermissionResponse{}, e.revokePermission(r)
	case *wrapperspb.BytesValue: // From Tokens.Setup. Members may race, and the first key wins.
		if e.enabled && len(e.tokenKey) == 0 {
			e.tokenKey = r.Value
		}
		return &pb.AuthenticateResponse{}, nil
	default:
		return nil, fmt.Errorf("%s is not an auth command", proto.MessageName(req))
	}
}

func (e edit) enable() error {
	switch u := e.users[root]; {
	case u == nil:
		return rpctypes.ErrGRPCRootUserNotExist
	case !u.admin:
		return rpctypes.ErrGRPCRootRoleNotExist
	}
	e.enabled = true
	return nil
}

func (e edit) disable() {
	if e.enabled {
		e.settings = settings{revision: e.revision + 1, oldestStamp: e.revision + 1}
	}
}

func (e edit) putUser(name string, u user) {
	e.users[name] = e.resolve(u)
	saveUser(e.batch, name, &u)
}

func (e edit) addUser(r *pb.AuthUserAddRequest) error {
	switch {
	case r.Name == "":
		return rpctypes.ErrGRPCUserEmpty
	case e.users[r.Name] != nil:
		return rpctypes.ErrGRPCUserAlreadyExist
	}
	return e.setPassword(r.Name, user{noPassword: r.Options.GetNoPassword()}, r.HashedPassword)
}

func (e edit) changePassword(r *pb.AuthUserChangePasswordRequest) error {
	u := e.users[r.Name]
	if u == nil {
		return rpctypes.ErrGRPCUserNotFound
	}
	return e.setPassword(r.Name, *u, r.HashedPassword)
}

func (e edit) setPassword(name string, u user, encodedHash string) error {
	if !u.noPassword {
		hash, err := base64.StdEncoding.DecodeString(encodedHash)
		if err != nil {
			return errNoPasswordUser // Misleading, but it is what etcd says.
		}
		u.hash = hash
	}
	e.revision++
	u.oldestStamp = e.revision
	e.putUser(name, u)
	return nil
}

func (e edit) deleteUser(name string) error {
	switch {
	case e.enabled && name == root:
		return rpctypes.ErrGRPCInvalidAuthMgmt
	case e.users[name] == nil:
		return rpctypes.ErrGRPCUserNotFound
	}
	e.revision++
	delete(e.users, name)
	e.batch.Delete(rowKey(userRow, name))
	return nil
}

func (e edit) grantRole(name, role string) error {
	u := e.users[name]
	switch {
	case u == nil:
		return rpctypes.ErrGRPCUserNotFound
	case role != root && e.roles[role] == nil:
		return rpctypes.ErrGRPCRoleNotFound
	case u.holds(role):
		return nil
	}
	e.revision++
	granted := *u
	granted.roles = append(slices.Clone(u.roles), role)
	slices.Sort(granted.roles)
	e.putUser(name, granted)
	return nil
}

func (e edit) revokeRole(name, role string) error {
	switch u := e.users[name]; {
	case e.enabled && name == root && role == root:
		return rpctypes.ErrGRPCInvalidAuthMgmt
	case u == nil:
		return rpctypes.ErrGRPCUserNotFound
	case !u.holds(role):
		return rpctypes.ErrGRPCRoleNotGranted
	}
	e.revision++
	e.takeRole(name, role)
	return nil
}

func (e edit) takeRole(name, role string) {
	u := *e.users[name]
	u.roles = slices.DeleteFunc(slices.Clone(u.roles), func(r string) bool { return r == role })
	e.putUser(name, u)
}

// putRole stores a role and brings its holders' rights up to date.
func (e edit) putRole(name string, perms []*authpb.Permission) {
	e.revision++
	e.roles[name] = &authpb.Role{Name: []byte(name), KeyPermission: perms}
	saveRole(e.batch, e.roles[name])
	for holder, u := range e.users { // Order is immaterial: no row is written.
		if u.holds(name) {
			e.users[holder] = e.resolve(*u)
		}
	}
}

func (e edit) addRole(name string) error {
	switch {
	case name == "":
		return rpctypes.ErrGRPCRoleEmpty
	case e.roles[name] != nil:
		return rpctypes.ErrGRPCRoleAlreadyExist
	}
	e.putRole(name, nil)
	return nil
}

func (e edit) deleteRole(role string) error {
	switch {
	case e.enabled && role == root:
		return rpctypes.ErrGRPCInvalidAuthMgmt
	case e.roles[role] == nil:
		return rpctypes.ErrGRPCRoleNotFound
	}
	e.revision++
	delete(e.roles, role)
	e.batch.Delete(rowKey(roleRow, role))
	for _, name := range e.Users() {
		if e.users[name].holds(role) {
			e.takeRole(name, role)
		}
	}
	return nil
}

func (e edit) grantPermission(role string, p *authpb.Permission) error {
	switch {
	case p == nil:
		return rpctypes.ErrGRPCPermissionNotGiven
	case !validRange(p.Key, p.RangeEnd):
		return rpctypes.ErrGRPCInvalidAuthMgmt
	case e.roles[role] == nil:
		return rpctypes.ErrGRPCRoleNotFound
	}
	p = &authpb.Permission{PermType: p.PermType, Key: p.Key, RangeEnd: p.RangeEnd} // Drops unknown fields.
	perms := slices.Clone(e.roles[role].KeyPermission)
	byKey := func(a, b *authpb.Permission) int { return bytes.Compare(a.Key, b.Key) }
	// Like etcd, this replaces only the first permission that starts at the key.
	if i, found := slices.BinarySearchFunc(perms, p, byKey); found && bytes.Equal(perms[i].RangeEnd, p.RangeEnd) {
		perms[i] = p
	} else {
		perms = append(perms, p)
		slices.SortStableFunc(perms, byKey)
	}
	e.putRole(role, perms)
	return nil
}

func (e edit) revokePermission(r *pb.AuthRoleRevokePermissionRequest) error {
	role := e.roles[r.Role]
	if role == nil {
		return rpctypes.ErrGRPCRoleNotFound
	}
	kept := slices.DeleteFunc(slices.Clone(role.KeyPermission), func(p *authpb.Permission) bool {
		return bytes.Equal(p.Key, r.Key) && bytes.Equal(p.RangeEnd, r.RangeEnd)
	})
	if len(kept) == len(role.KeyPermission) {
		return rpctypes.ErrGRPCPermissionNotGranted
	}
	e.putRole(r.Role, kept)
	return nil
}
