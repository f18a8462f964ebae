package etcdfile

import (
	"bytes"
	"cmp"
	"slices"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"
)

// doubt is a log entry, past the database's index, whose effect the database
// does not show.
//
// Being past the index is not enough to condemn an entry: etcd 3.4 records its
// index only with a change to keys, so even after a clean stop its log can end
// in lease and auth requests that were applied.
type doubt struct {
	index uint64
	// granted and revoked name a lease that the database lacks. A grant is no
	// loss if a revocation follows it, and such a revocation is never one.
	granted, revoked int64
}

// weigh reports whether an entry's data may be a write that the database lacks.
func (db *DB) weigh(index uint64, data []byte) (doubt, bool) {
	d := doubt{index: index}
	r := new(pb.InternalRaftRequest)
	if err := proto.Unmarshal(data, r); err != nil {
		return d, true
	}
	switch {
	case r.Put != nil, r.DeleteRange != nil, r.Txn != nil:
		return d, true
	case r.LeaseGrant != nil:
		d.granted = r.LeaseGrant.ID
		return d, !db.hasLease(d.granted)
	case r.LeaseRevoke != nil:
		if !db.hasLease(r.LeaseRevoke.ID) {
			d.revoked = r.LeaseRevoke.ID
		}
		return d, true
	}
	return d, !db.showsAuthChange(r)
}

// firstLost returns the index of the first entry that an import would lose.
func firstLost(doubts []doubt) (index uint64, found bool) {
	revoked := map[int64]bool{}
	for _, d := range slices.Backward(doubts) {
		if d.revoked != 0 {
			revoked[d.revoked] = true
		} else if !revoked[d.granted] {
			index = d.index
			found = true
		}
	}
	return index, found
}

func (db *DB) hasLease(id int64) bool {
	_, found := slices.BinarySearchFunc(db.Leases, id, func(l Lease, id int64) int { return cmp.Compare(uint64(l.ID), uint64(id)) })
	return found
}

// showsAuthChange reports whether applying r again would leave users and roles
// as they are. That is so of any request that is not about them.
func (db *DB) showsAuthChange(r *pb.InternalRaftRequest) bool {
	switch {
	case r.AuthEnable != nil, r.AuthDisable != nil:
		return db.AuthEnabled == (r.AuthEnable != nil)
	case r.AuthUserAdd != nil:
		return find(db.Users, r.AuthUserAdd.Name) != nil
	case r.AuthUserDelete != nil:
		return find(db.Users, r.AuthUserDelete.Name) == nil
	case r.AuthUserChangePassword != nil:
		return false
	case r.AuthUserGrantRole != nil:
		return slices.Contains(find(db.Users, r.AuthUserGrantRole.User).GetRoles(), r.AuthUserGrantRole.Role)
	case r.AuthUserRevokeRole != nil:
		return !slices.Contains(find(db.Users, r.AuthUserRevokeRole.Name).GetRoles(), r.AuthUserRevokeRole.Role)
	case r.AuthRoleAdd != nil:
		return find(db.Roles, r.AuthRoleAdd.Name) != nil
	case r.AuthRoleDelete != nil:
		return find(db.Roles, r.AuthRoleDelete.Role) == nil
	case r.AuthRoleGrantPermission != nil:
		grant := r.AuthRoleGrantPermission
		held := db.permission(grant.Name, grant.Perm.GetKey(), grant.Perm.GetRangeEnd())
		return held != nil && held.PermType == grant.Perm.GetPermType()
	case r.AuthRoleRevokePermission != nil:
		revoke := r.AuthRoleRevokePermission
		return db.permission(revoke.Role, revoke.Key, revoke.RangeEnd) == nil
	}
	return true
}

func (db *DB) permission(role string, key, end []byte) *authpb.Permission {
	for _, p := range find(db.Roles, role).GetKeyPermission() {
		if bytes.Equal(p.Key, key) && bytes.Equal(p.RangeEnd, end) {
			return p
		}
	}
	return nil
}

func find[T named](rows []T, name string) (found T) {
	if i := slices.IndexFunc(rows, func(row T) bool { return string(row.GetName()) == name }); i >= 0 {
		found = rows[i]
	}
	return found
}
