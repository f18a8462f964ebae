package sim

import (
	"errors"
	"fmt"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/state"
	"github.com/tenure-db/tenure/internal/state/auth"
	"github.com/tenure-db/tenure/internal/wire"
)

// The other clients call as root. The guest may write its key only through a
// role, which an administrator keeps granting, changing and taking away.
const (
	rootUser  = "root"
	guestUser = "guest"
	guestRole = "writer"
	guestKey  = "guest"
)

// rights is a model of auth that shares no code with the product.
type rights struct {
	enabled, rootExists, rootIsAdmin                 bool
	guestExists, roleExists, holdsRole, roleMayWrite bool
}

// authChange is a request, and what it does to the model if its caller may make it.
type authChange struct {
	request proto.Message
	effect  func(r *rights)
}

var guestPermission = &authpb.Permission{PermType: authpb.Permission_WRITE, Key: []byte(guestKey)}

// grants set everything up, in this order.
var grants = []authChange{
	{&pb.AuthUserAddRequest{Name: rootUser, HashedPassword: "eA=="}, func(r *rights) { r.rootExists = true }},
	{&pb.AuthUserGrantRoleRequest{User: rootUser, Role: "root"}, func(r *rights) { r.rootIsAdmin = r.rootExists }},
	{&pb.AuthEnableRequest{}, func(r *rights) { r.enabled = r.rootIsAdmin }},
	{&pb.AuthUserAddRequest{Name: guestUser, HashedPassword: "eA=="}, func(r *rights) { r.guestExists = true }},
	{&pb.AuthRoleAddRequest{Name: guestRole}, func(r *rights) { r.roleExists = true }},
	{&pb.AuthUserGrantRoleRequest{User: guestUser, Role: guestRole}, func(r *rights) { r.holdsRole = r.guestExists && r.roleExists }},
	{&pb.AuthRoleGrantPermissionRequest{Name: guestRole, Perm: guestPermission}, func(r *rights) { r.roleMayWrite = r.roleExists }},
}

var revocations = []authChange{
	{&pb.AuthDisableRequest{}, func(r *rights) { r.enabled = false }},
	{&pb.AuthUserRevokeRoleRequest{Name: guestUser, Role: guestRole}, func(r *rights) { r.holdsRole = false }},
	{&pb.AuthRoleRevokePermissionRequest{Role: guestRole, Key: []byte(guestKey)}, func(r *rights) { r.roleMayWrite = false }},
	{&pb.AuthUserDeleteRequest{Name: guestUser}, func(r *rights) {
		r.guestExists = false
		r.holdsRole = false
	}},
	{&pb.AuthRoleDeleteRequest{Role: guestRole}, func(r *rights) {
		r.roleExists = false
		r.roleMayWrite = false
		r.holdsRole = false
	}},
}

// access follows the log with the model.
type access struct {
	rights rights
	// effects is by the body of an auth command.
	effects map[string]func(*rights)
	// allowed says, by the body of each of the guest's puts in the log, whether
	// the model lets it through.
	allowed map[string]bool
}

func (w *world) startAccess() {
	if w.chance(0.6) {
		return
	}
	w.access = access{effects: map[string]func(*rights){}, allowed: map[string]bool{}}
	w.soon(func() { w.administer(grants) })
	w.soon(w.writeAsGuest)
}

// administer makes the changes one after another. Then it takes something away,
// and after a while starts again.
func (w *world) administer(changes []authChange) {
	switch {
	case w.stopping:
	case len(changes) > 0:
		w.changeAuth(changes[0], func() { w.administer(changes[1:]) })
	default:
		w.soon(func() {
			w.changeAuth(pick(w, revocations...), func() {
				w.soon(func() { w.administer(grants) })
			})
		})
	}
}

func (w *world) changeAuth(change authChange, then func()) {
	caller := rootUser
	if w.chance(0.1) {
		caller = pick(w, guestUser, "")
	}
	c, err := auth.Command(wire.Caller{User: caller}, change.request)
	w.check(err)
	w.access.effects[string(c.Body)] = change.effect
	w.do(c, func(r state.Result, _ *state.View) {
		if r.Err == nil {
			w.note("auth change", caller, proto.MessageName(change.request))
		}
		then()
	})
}

func (w *world) writeAsGuest() {
	c := w.command(wire.Put, &pb.PutRequest{Key: []byte(guestKey), Value: fmt.Append(nil, w.unique())})
	c.Caller.User = guestUser
	w.do(c, func(r state.Result, _ *state.View) {
		defer w.soon(w.writeAsGuest)
		denied := errors.Is(r.Err, rpctypes.ErrGRPCPermissionDenied)
		switch allowed, logged := w.access.allowed[string(c.Body)]; {
		case r.Err != nil && !denied:
		case !logged || allowed == denied:
			w.check(fmt.Errorf("access: the guest's put was denied: %t, in the log: %t, allowed: %t", denied, logged, allowed))
		case denied:
			w.note("caller refused")
		case w.access.rights.enabled:
			w.note("caller admitted by a role")
		}
	})
}

// auditAccess takes the model through an entry's commands, in their order.
func (w *world) auditAccess(entry *wire.Entry, after *state.View) {
	r := &w.access.rights
	for _, c := range entry.Commands {
		switch {
		case c.Kind == wire.Auth && (!r.enabled || c.Caller.User == rootUser):
			w.access.effects[string(c.Body)](r)
		case c.Kind == wire.Put && c.Caller.User == guestUser:
			w.access.allowed[string(c.Body)] = !r.enabled || (r.holdsRole && r.roleMayWrite)
		}
	}
	if enabled := after.Auth.Enabled(); enabled != r.enabled {
		w.check(fmt.Errorf("access: after entry %d, whether auth is enabled is %t", after.Index, enabled))
	}
}
