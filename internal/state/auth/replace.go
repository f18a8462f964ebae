package auth

import (
	"bytes"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// Replace returns the state with another cluster's users and roles in place of its
// own, and writes the rows. Tokens stay valid for users whose passwords are the same.
func (s *State) Replace(b store.Batch, backup Backup) *State {
	next := newState()
	next.enabled = backup.Enabled
	next.revision = max(backup.Revision, 1)
	next.oldestStamp = next.revision
	if s.enabled && next.enabled {
		next.oldestStamp = min(s.oldestStamp, next.revision)
		next.tokenKey = s.tokenKey
	}
	b.DeleteRange([]byte{store.AuthRows}, []byte{store.AuthRows + 1})
	next.save(b)
	for _, role := range backup.Roles {
		next.roles[string(role.GetName())] = role
		saveRole(b, role)
	}
	for _, stored := range backup.Users {
		u := userFromProto(stored)
		u.oldestStamp = next.revision
		if old := s.users[string(stored.Name)]; old != nil && bytes.Equal(old.hash, u.hash) {
			u.oldestStamp = min(old.oldestStamp, next.revision)
		}
		edit{next, b}.putUser(string(stored.Name), u)
	}
	return next
}
