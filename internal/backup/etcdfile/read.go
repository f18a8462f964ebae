package etcdfile

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"

	"go.etcd.io/etcd/api/v3/authpb"
	"google.golang.org/protobuf/proto"
)

// DB is an open snapshot file, or the database of a data directory.
type DB struct {
	Contents
	// Version is the schema's version. Before 3.6, etcd records none.
	Version string

	bolt *boltReader
	size int64
}

// Open reads all but the key history from a file of the given size. It does not
// verify the checksum.
func Open(file io.ReaderAt, size int64) (*DB, error) {
	bolt, err := openBolt(file, size)
	if err != nil {
		return nil, err
	}
	if bolt.buckets[keyBucket] == nil || bolt.buckets[metaBucket] == nil {
		return nil, fmt.Errorf("%w: it is a bbolt database without etcd's buckets", ErrNotSnapshot)
	}
	db := &DB{bolt: bolt, size: size}
	for _, b := range []struct {
		name string
		read func(key, value []byte) error
	}{
		{metaBucket, db.readMeta},
		{leaseBucket, db.readLease},
		{authBucket, db.readAuth},
		{usersBucket, db.readUser},
		{rolesBucket, db.readRole},
	} {
		if err := bolt.each(b.name, b.read); err != nil {
			return nil, err
		}
	}
	return db, nil
}

// Size returns the size of the database, without a checksum or unused tail.
func (db *DB) Size() int64 { return int64(db.bolt.pages * db.bolt.pageBytes) }

// Verify checks the SHA-256 that ends a snapshot. A database copied out of a data
// directory has none, and gives ErrNoChecksum.
func (db *DB) Verify() error {
	if !HasChecksum(db.size) {
		return ErrNoChecksum
	}
	body := db.size - sha256.Size
	sum := sha256.New()
	if _, err := io.CopyBuffer(sum, io.NewSectionReader(db.bolt.file, 0, body), make([]byte, flushBytes)); err != nil {
		return err
	}
	want := make([]byte, sha256.Size)
	if err := readAt(db.bolt.file, want, uint64(body)); err != nil {
		return err
	}
	if got := sum.Sum(nil); !bytes.Equal(got, want) {
		return corruptf("its sha256 checksum is %x, but it ends in %x", got, want)
	}
	return nil
}

// HasChecksum reports whether a file of this size is whole pages and a SHA-256.
func HasChecksum(size int64) bool { return size%512 == sha256.Size }

// History visits the key history in order, and returns the store's revision. A
// change's bytes are valid only during the call.
func (db *DB) History(visit func(Change) error) (revision int64, err error) {
	var last Change
	err = db.bolt.each(keyBucket, func(name, value []byte) error {
		c, _, err := parseChange(name, value)
		if err != nil {
			return err
		}
		if c.Revision == last.Revision && c.Sub == last.Sub {
			return corruptf("revision %d is repeated", c.Revision)
		}
		last = c
		if len(value) == 0 {
			db.Bump = c.Revision
			return nil
		}
		return visit(c)
	})
	return max(last.Revision, db.Compacted, 1), err
}

// parseChange checks a history row and returns it with its key. An empty row,
// which is how etcdutl bumps the revision, has no key.
func parseChange(name, value []byte) (Change, []byte, error) {
	c, err := parseRevision(name)
	if err != nil || len(value) == 0 {
		return c, nil, err
	}
	c.KeyValue = value
	kv, ok := parseFields(value)
	key := kv.bytes[kvKey]
	created := kv.ints[kvCreateRevision]
	validPut := kv.ints[kvModRevision] == uint64(c.Revision) &&
		created > 0 && created <= uint64(c.Revision) && int64(kv.ints[kvVersion]) > 0
	if !ok || len(key) == 0 || (!c.Delete && !validPut) {
		return c, nil, corruptf("revision %d holds an invalid key-value pair", c.Revision)
	}
	return c, key, nil
}

func (db *DB) readMeta(key, value []byte) (err error) {
	switch string(key) {
	case indexRow:
		db.Index, err = parseCounter(key, value)
	case termRow:
		db.Term, err = parseCounter(key, value)
	case finishedCompactRow, scheduledCompactRow:
		var c Change
		c, err = parseRevision(value)
		db.Compacted = max(db.Compacted, c.Revision)
	case storageVersionRow:
		db.Version = string(value)
		err = checkVersion(db.Version)
	}
	return err
}

func checkVersion(version string) error {
	if version == "" {
		return nil
	}
	var minor, patch int
	if _, err := fmt.Sscanf(version, "3.%d.%d", &minor, &patch); err != nil || minor > newestMinor ||
		version != fmt.Sprintf("3.%d.%d", minor, patch) {
		return fmt.Errorf("its storage version is %.20q, and this version of Tenure reads up to 3.%d", version, newestMinor)
	}
	return nil
}

func parseCounter(key, value []byte) (uint64, error) {
	if len(value) != 8 {
		return 0, corruptf("%s has %d bytes", key, len(value))
	}
	return be.Uint64(value), nil
}

func (db *DB) readLease(key, value []byte) error {
	f, ok := parseFields(value)
	l := Lease{ID: int64(f.ints[leaseID]), TTL: int64(f.ints[leaseTTL])}
	const maxTTL = 9_000_000_000
	if !ok || len(key) != 8 || be.Uint64(key) != uint64(l.ID) || l.ID == 0 || l.TTL < 0 || l.TTL > maxTTL {
		return corruptf("lease %.16x is invalid", key)
	}
	db.Leases = append(db.Leases, l)
	return nil
}

func (db *DB) readAuth(key, value []byte) (err error) {
	switch string(key) {
	case authEnabledRow:
		// Guessing "off" for a bad value would open the store to everyone.
		if len(value) != 1 || value[0] > 1 {
			return corruptf("%s is neither 0 nor 1", key)
		}
		db.AuthEnabled = value[0] == 1
	case authRevisionRow:
		db.AuthRevision, err = parseCounter(key, value)
	}
	return err
}

func (db *DB) readUser(name, value []byte) error {
	user := new(authpb.User)
	if err := proto.Unmarshal(value, user); err != nil || !bytes.Equal(user.Name, name) {
		return corruptf("user %.64q is invalid", name)
	}
	db.Users = append(db.Users, user)
	return nil
}

func (db *DB) readRole(name, value []byte) error {
	role := new(authpb.Role)
	if err := proto.Unmarshal(value, role); err != nil || !bytes.Equal(role.Name, name) {
		return corruptf("role %.64q is invalid", name)
	}
	db.Roles = append(db.Roles, role)
	return nil
}
