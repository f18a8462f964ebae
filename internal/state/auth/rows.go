package auth

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"

	"go.etcd.io/etcd/api/v3/authpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// A row's key is store.AuthRows, one of these, then the user's or role's name.
// Integers are eight big-endian bytes.
const (
	roleRow     = 'r' // authpb.Role
	settingsRow = 's' // enabled (one byte), revision, oldestStamp, tokenKey
	userRow     = 'u' // oldestStamp, authpb.User
)

const settingsBytes = 1 + 8 + 8

var errMalformedRow = errors.New("malformed row")

func rowKey(kind byte, name string) []byte { return append([]byte{store.AuthRows, kind}, name...) }

// Load reads the state from a store. A store without auth rows has auth disabled.
func Load(r store.Reader) (*State, error) {
	it, err := r.Scan([]byte{store.AuthRows}, []byte{store.AuthRows + 1})
	if err != nil {
		return nil, fmt.Errorf("read users and roles: %w", err)
	}
	s := newState()
	for ok := it.First(); ok && err == nil; ok = it.Next() {
		err = s.loadRow(it.Key(), it.Value())
		if err != nil {
			err = fmt.Errorf("row %q: %w", it.Key(), err)
		}
	}
	if err := errors.Join(err, it.Close()); err != nil {
		return nil, fmt.Errorf("read users and roles: %w", err)
	}
	return s, nil
}

// loadRow relies on the rows of roles sorting before those of users.
func (s *State) loadRow(key, value []byte) error {
	if len(key) < 2 {
		return errMalformedRow
	}
	switch kind, name := key[1], string(key[2:]); {
	case kind == roleRow:
		s.roles[name] = new(authpb.Role)
		return proto.Unmarshal(value, s.roles[name])
	case kind == settingsRow && len(value) >= settingsBytes:
		s.settings = settings{
			enabled:     value[0] == 1,
			revision:    binary.BigEndian.Uint64(value[1:]),
			oldestStamp: binary.BigEndian.Uint64(value[9:]),
			tokenKey:    bytes.Clone(value[settingsBytes:]),
		}
		return nil
	case kind == userRow && len(value) >= 8:
		var stored authpb.User
		if err := proto.Unmarshal(value[8:], &stored); err != nil {
			return err
		}
		u := userFromProto(&stored)
		u.oldestStamp = binary.BigEndian.Uint64(value)
		s.users[name] = s.resolve(u)
		return nil
	default:
		return errMalformedRow
	}
}

func (s settings) save(b store.Batch) {
	value := []byte{0}
	if s.enabled {
		value[0] = 1
	}
	value = binary.BigEndian.AppendUint64(value, s.revision)
	value = binary.BigEndian.AppendUint64(value, s.oldestStamp)
	b.Set(rowKey(settingsRow, ""), append(value, s.tokenKey...))
}

func saveUser(b store.Batch, name string, u *user) {
	b.Set(rowKey(userRow, name), appendMessage(binary.BigEndian.AppendUint64(nil, u.oldestStamp), u.proto(name)))
}

func saveRole(b store.Batch, role *authpb.Role) {
	b.Set(rowKey(roleRow, string(role.Name)), appendMessage(nil, role))
}

// appendMessage cannot fail: only a string that is not UTF-8 would make it,
// and each string here came out of a message that was decoded.
func appendMessage(buf []byte, m proto.Message) []byte {
	buf, _ = proto.MarshalOptions{Deterministic: true}.MarshalAppend(buf, m)
	return buf
}

// Backup is the auth state as etcd's files hold it. It includes password
// hashes but no token key, so a copy of it cannot be used to sign in.
type Backup struct {
	Enabled  bool
	Revision uint64
	// Users and Roles ascend by name when exported, and must not be modified.
	Users []*authpb.User
	Roles []*authpb.Role
}

// Export returns the state for a backup.
func (s *State) Export() Backup {
	backup := Backup{Enabled: s.enabled, Revision: s.revision}
	for _, name := range s.Users() {
		backup.Users = append(backup.Users, s.users[name].proto(name))
	}
	for _, name := range s.Roles() {
		backup.Roles = append(backup.Roles, s.roles[name])
	}
	return backup
}

// Import writes a backup's rows into a store that has no auth rows. A backup
// does not say when passwords changed, so tokens older than it are void.
func Import(b store.Batch, backup Backup) {
	revision := max(backup.Revision, 1)
	settings{enabled: backup.Enabled, revision: revision, oldestStamp: revision}.save(b)
	for _, stored := range backup.Users {
		u := userFromProto(stored)
		saveUser(b, string(stored.Name), &u)
	}
	for _, role := range backup.Roles {
		saveRole(b, role)
	}
}
