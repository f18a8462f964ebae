// Package etcdfile reads and writes etcd's files: the snapshot, which is a bbolt
// database followed by its SHA-256, and the data directory of a stopped member.
//
// It reads what etcd 3.4 to 3.7 write and writes what they all read. Its memory does
// not grow with a file's keys and values. It trusts nothing that it reads: bad
// input gives an error, never a panic, and it never changes a file it reads.
package etcdfile

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"

	"go.etcd.io/etcd/api/v3/authpb"
)

// Reasons for which a file is refused.
var (
	ErrNotSnapshot = errors.New("not an etcd snapshot")
	ErrTruncated   = errors.New("the file is truncated")
	ErrCorrupt     = errors.New("the file is corrupt")
	ErrNoChecksum  = errors.New("the file does not end in a checksum")
)

func corruptf(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrCorrupt, fmt.Sprintf(format, args...))
}

// StorageVersion is the version of etcd's schema that we write. etcd 3.6 refuses
// a newer one, 3.7 has the same schema, and 3.4 and 3.5 do not look.
const StorageVersion = "3.6.0"

// newestMinor is the last version of etcd 3 whose schema we read.
const newestMinor = 7

// Contents is all that a database holds, apart from its key history.
type Contents struct {
	// Index and Term locate the last log entry that etcd recorded as applied.
	Index, Term uint64
	// Compacted is the revision of the last compaction that was asked for, or
	// zero. A history that is read may still hold rows that it was to remove.
	Compacted int64
	// Bump is the revision to which a restore last raised the database, or zero. It
	// is known once the history has been read.
	Bump int64
	// Leases ascend by ID, compared as unsigned, once read.
	Leases []Lease

	AuthEnabled  bool
	AuthRevision uint64
	Users        []*authpb.User
	Roles        []*authpb.Role
}

// Lease is a lease as etcd stores it.
type Lease struct {
	ID int64
	// TTL is in seconds, as granted.
	TTL int64
}

// Change is one row of the key history.
type Change struct {
	// Revision and Sub order the changes: Sub counts within a transaction.
	Revision, Sub int64
	Delete        bool
	// KeyValue is an encoded mvccpb.KeyValue. A deletion's holds only the key.
	KeyValue []byte
}

// etcd's buckets, and the names of its single rows.
const (
	keyBucket     = "key"
	metaBucket    = "meta"
	leaseBucket   = "lease"
	authBucket    = "auth"
	usersBucket   = "authUsers"
	rolesBucket   = "authRoles"
	membersBucket = "members"
	removedBucket = "members_removed"
	alarmBucket   = "alarm"
	clusterBucket = "cluster"

	indexRow            = "consistent_index"
	termRow             = "term"
	finishedCompactRow  = "finishedCompactRev"
	scheduledCompactRow = "scheduledCompactRev"
	storageVersionRow   = "storageVersion"
	authEnabledRow      = "authEnabled"
	authRevisionRow     = "authRevision"
)

var be = binary.BigEndian

// A history row is named by its revision, '_', its sub-revision, and 't' if it
// is a deletion.
const revisionBytes = 17

func (c Change) appendName(dst []byte) []byte {
	dst = be.AppendUint64(append(be.AppendUint64(dst, uint64(c.Revision)), '_'), uint64(c.Sub))
	if c.Delete {
		dst = append(dst, 't')
	}
	return dst
}

func parseRevision(name []byte) (Change, error) {
	deleted := len(name) == revisionBytes+1 && name[revisionBytes] == 't'
	if (len(name) != revisionBytes && !deleted) || name[8] != '_' ||
		be.Uint64(name) >= math.MaxInt64 || be.Uint64(name[9:]) > math.MaxInt64 {
		return Change{}, corruptf("%.40x is not a revision", name)
	}
	return Change{Revision: int64(be.Uint64(name)), Sub: int64(be.Uint64(name[9:])), Delete: deleted}, nil
}
