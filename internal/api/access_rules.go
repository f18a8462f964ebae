package api

import (
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/tenure-db/tenure/internal/api/adminpb"
	"github.com/tenure-db/tenure/internal/api/lockpb"
	"github.com/tenure-db/tenure/internal/state/auth"
	"github.com/tenure-db/tenure/internal/wire"
)

// rule is what a method needs from its caller while auth is enabled.
type rule struct {
	// check runs before the handler. Without one the caller is not even identified.
	check func(s *auth.State, caller wire.Caller, request any) error
}

var (
	anyone = rule{}
	// anyoneIfValid needs no identity, but refuses one that no longer stands.
	anyoneIfValid = rule{func(s *auth.State, c wire.Caller, _ any) error {
		if c.User == "" {
			return nil
		}
		return s.Admit(c)
	}}
	anyUser  = rule{func(s *auth.State, c wire.Caller, _ any) error { return s.Admit(c) }}
	rootRole = rule{func(s *auth.State, c wire.Caller, _ any) error { return s.CheckAdmin(c) }}

	// keyRights is anyUser here. The rights to particular keys must be judged
	// by the very state that answers, so the auth.State.Check method for the
	// request runs at apply for a write, and on the handler's view for a read.
	keyRights = anyUser
	// keyRightsPerWatcher lets anyone open the stream. Each watcher's range is
	// checked when it is created and whenever permissions change.
	keyRightsPerWatcher = anyone

	selfOrRoot = rule{func(s *auth.State, c wire.Caller, request any) error {
		r, _ := request.(*pb.AuthUserGetRequest)
		return s.CheckUser(c, r.GetName())
	}}
	holderOrRoot = rule{func(s *auth.State, c wire.Caller, request any) error {
		r, _ := request.(*pb.AuthRoleGetRequest)
		return s.CheckRole(c, r.GetRole())
	}}
	anyUserReadsRootWrites = rule{func(s *auth.State, c wire.Caller, request any) error {
		if r, ok := request.(*pb.AlarmRequest); ok && r.Action == pb.AlarmRequest_GET {
			return s.Admit(c)
		}
		return s.CheckAdmin(c)
	}}
)

// ruleFor returns a method's rule. Tenure's own methods need the root role,
// unless the table says otherwise.
func ruleFor(method string) (r rule, known bool) {
	r, known = rules[method]
	if !known && strings.HasPrefix(method, adminpb.MethodPrefix) {
		return rootRole, true
	}
	return r, known
}

// rules decides etcd's methods. One that is missing is refused to everybody.
// Whatever goes through the log is checked again at apply, so a member that
// lags cannot let a write through, and the leader takes nothing on trust but
// the caller's name.
var rules = map[string]rule{
	pb.KV_Range_FullMethodName:       keyRights,
	pb.KV_RangeStream_FullMethodName: keyRights,
	pb.KV_Put_FullMethodName:         keyRights,
	pb.KV_DeleteRange_FullMethodName: keyRights,
	pb.KV_Txn_FullMethodName:         keyRights,
	pb.KV_Compact_FullMethodName:     rootRole,

	pb.Watch_Watch_FullMethodName: keyRightsPerWatcher,

	pb.Lease_LeaseGrant_FullMethodName:      anyUser,
	pb.Lease_LeaseRevoke_FullMethodName:     keyRights,
	pb.Lease_LeaseKeepAlive_FullMethodName:  keyRights,
	pb.Lease_LeaseTimeToLive_FullMethodName: keyRights,
	pb.Lease_LeaseLeases_FullMethodName:     keyRights,

	lockpb.Lock_Lock_FullMethodName:         keyRights,
	lockpb.Lock_Unlock_FullMethodName:       keyRights,
	lockpb.Election_Campaign_FullMethodName: keyRights,
	lockpb.Election_Proclaim_FullMethodName: keyRights,
	lockpb.Election_Leader_FullMethodName:   keyRights,
	lockpb.Election_Observe_FullMethodName:  keyRights,
	lockpb.Election_Resign_FullMethodName:   keyRights,

	pb.Cluster_MemberList_FullMethodName:    anyUser,
	pb.Cluster_MemberAdd_FullMethodName:     rootRole,
	pb.Cluster_MemberRemove_FullMethodName:  rootRole,
	pb.Cluster_MemberUpdate_FullMethodName:  rootRole,
	pb.Cluster_MemberPromote_FullMethodName: rootRole,

	pb.Maintenance_Status_FullMethodName:     anyUser,
	pb.Maintenance_Alarm_FullMethodName:      anyUserReadsRootWrites,
	pb.Maintenance_Defragment_FullMethodName: rootRole,
	pb.Maintenance_Hash_FullMethodName:       rootRole,
	pb.Maintenance_HashKV_FullMethodName:     rootRole,
	pb.Maintenance_Snapshot_FullMethodName:   rootRole,
	pb.Maintenance_MoveLeader_FullMethodName: rootRole,
	pb.Maintenance_Downgrade_FullMethodName:  rootRole,

	pb.Auth_Authenticate_FullMethodName:         anyone,
	pb.Auth_AuthStatus_FullMethodName:           anyoneIfValid,
	pb.Auth_AuthEnable_FullMethodName:           rootRole,
	pb.Auth_AuthDisable_FullMethodName:          rootRole,
	pb.Auth_UserAdd_FullMethodName:              rootRole,
	pb.Auth_UserGet_FullMethodName:              selfOrRoot,
	pb.Auth_UserList_FullMethodName:             rootRole,
	pb.Auth_UserDelete_FullMethodName:           rootRole,
	pb.Auth_UserChangePassword_FullMethodName:   rootRole,
	pb.Auth_UserGrantRole_FullMethodName:        rootRole,
	pb.Auth_UserRevokeRole_FullMethodName:       rootRole,
	pb.Auth_RoleAdd_FullMethodName:              rootRole,
	pb.Auth_RoleGet_FullMethodName:              holderOrRoot,
	pb.Auth_RoleList_FullMethodName:             rootRole,
	pb.Auth_RoleDelete_FullMethodName:           rootRole,
	pb.Auth_RoleGrantPermission_FullMethodName:  rootRole,
	pb.Auth_RoleRevokePermission_FullMethodName: rootRole,

	grpc_health_v1.Health_Check_FullMethodName: anyone,
	grpc_health_v1.Health_List_FullMethodName:  anyone,
	grpc_health_v1.Health_Watch_FullMethodName: anyone,
}
