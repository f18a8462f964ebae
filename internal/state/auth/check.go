package auth

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/tenure-db/tenure/internal/wire"
)

// Access is a kind of use of a key.
type Access int

// Neither kind of access implies the other.
const (
	Read Access = iota
	Write
)

// LeaseKeys returns the keys attached to a lease, and none for an unknown lease.
// It is called only for callers whose rights are limited.
type LeaseKeys func(id int64) [][]byte

// Admit checks that the caller has an identity that still stands: a
// certificate, or a token issued since its user's password was last set. Every
// Check method does this first. All of them pass while auth is disabled.
func (s *State) Admit(c wire.Caller) error {
	_, err := s.limits(c)
	return err
}

// nobody has the rights of a certificate whose name matches no user.
var nobody = new(user)

// limits returns the user whose rights bound the caller, or nil if none do.
func (s *State) limits(c wire.Caller) (*user, error) {
	if !s.enabled || c.System {
		return nil, nil
	}
	u := s.users[c.User]
	switch {
	case c.User == "":
		return nil, rpctypes.ErrGRPCUserEmpty
	case c.Stamp != 0 && (u == nil || c.Stamp < max(u.oldestStamp, s.oldestStamp)):
		return nil, rpctypes.ErrGRPCInvalidAuthToken
	case u == nil:
		return nobody, nil
	case u.admin:
		return nil, nil
	default:
		return u, nil
	}
}

// check admits the caller, and asks allowed about one whose rights are limited.
func (s *State) check(c wire.Caller, allowed func(*user) bool) error {
	u, err := s.limits(c)
	if u != nil && !allowed(u) {
		return rpctypes.ErrGRPCPermissionDenied
	}
	return err
}

// Unrestricted reports whether every check would pass for the caller.
func (s *State) Unrestricted(c wire.Caller) bool {
	u, err := s.limits(c)
	return u == nil && err == nil
}

// CheckAdmin requires the root role.
func (s *State) CheckAdmin(c wire.Caller) error {
	u, err := s.limits(c)
	switch u {
	case nil:
		return err
	case nobody:
		return rpctypes.ErrGRPCUserNotFound
	default:
		return rpctypes.ErrGRPCPermissionDenied
	}
}

// CheckUser lets callers look up themselves, and the root role anyone.
func (s *State) CheckUser(c wire.Caller, name string) error {
	if name == c.User {
		return s.Admit(c)
	}
	return s.CheckAdmin(c)
}

// CheckRole lets callers look up the roles they hold, and the root role any.
func (s *State) CheckRole(c wire.Caller, name string) error {
	if s.users[c.User].holds(name) {
		return s.Admit(c)
	}
	return s.CheckAdmin(c)
}

// CheckRange requires read access to a whole range, whether or not its keys
// exist. As in a RangeRequest, an empty end means one key and "\x00" no bound.
func (s *State) CheckRange(c wire.Caller, key, end []byte) error {
	return s.check(c, func(u *user) bool { return u.read.cover(key, end) })
}

// CheckPut requires write access to the key, and read access for prev_kv. To
// attach it to a lease takes write access to the keys already there.
func (s *State) CheckPut(c wire.Caller, r *pb.PutRequest, keys LeaseKeys) error {
	return s.check(c, func(u *user) bool { return u.mayPut(r, keys) })
}

// CheckDelete requires write access to the range, and read access for prev_kv.
func (s *State) CheckDelete(c wire.Caller, r *pb.DeleteRangeRequest) error {
	return s.check(c, func(u *user) bool { return u.mayDelete(r) })
}

// CheckTxn requires read access for each comparison and the rights for each
// operation of both branches, at every depth. keys may be nil if nothing is put.
func (s *State) CheckTxn(c wire.Caller, r *pb.TxnRequest, keys LeaseKeys) error {
	return s.check(c, func(u *user) bool { return u.mayTxn(r, keys) })
}

// CheckKeys requires access to each of a lease's keys: Write to renew or
// revoke the lease, and Read to list them.
func (s *State) CheckKeys(c wire.Caller, access Access, lease int64, keys LeaseKeys) error {
	return s.check(c, func(u *user) bool { return u.mayUse(access, keys(lease)) })
}

func (u *user) mayUse(access Access, keys [][]byte) bool {
	granted := u.read
	if access == Write {
		granted = u.write
	}
	for _, key := range keys {
		if !granted.cover(key, nil) {
			return false
		}
	}
	return true
}

func (u *user) mayPut(r *pb.PutRequest, keys LeaseKeys) bool {
	return u.write.cover(r.GetKey(), nil) &&
		(!r.GetPrevKv() || u.read.cover(r.GetKey(), nil)) &&
		(r.GetLease() == 0 || u.mayUse(Write, keys(r.GetLease())))
}

func (u *user) mayDelete(r *pb.DeleteRangeRequest) bool {
	return u.write.cover(r.GetKey(), r.GetRangeEnd()) &&
		(!r.GetPrevKv() || u.read.cover(r.GetKey(), r.GetRangeEnd()))
}

func (u *user) mayTxn(r *pb.TxnRequest, keys LeaseKeys) bool {
	for _, c := range r.GetCompare() {
		if !u.read.cover(c.GetKey(), c.GetRangeEnd()) {
			return false
		}
	}
	for _, branch := range [][]*pb.RequestOp{r.GetSuccess(), r.GetFailure()} {
		for _, op := range branch {
			if !u.mayDo(op, keys) {
				return false
			}
		}
	}
	return true
}

func (u *user) mayDo(op *pb.RequestOp, keys LeaseKeys) bool {
	switch op := op.GetRequest().(type) {
	case nil:
		return true
	case *pb.RequestOp_RequestRange:
		return u.read.cover(op.RequestRange.GetKey(), op.RequestRange.GetRangeEnd())
	case *pb.RequestOp_RequestPut:
		return u.mayPut(op.RequestPut, keys)
	case *pb.RequestOp_RequestDeleteRange:
		return u.mayDelete(op.RequestDeleteRange)
	case *pb.RequestOp_RequestTxn:
		return u.mayTxn(op.RequestTxn, keys)
	default:
		return false // An operation that a later API adds is denied until it has a rule.
	}
}
