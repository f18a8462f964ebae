// Package store is the ordered map of bytes that holds a member's state. It
// promises that a batch applies whole and that a crash keeps a prefix of the
// batches committed. It does not promise that a commit is durable: the raft
// log is, and is replayed over whatever a crash kept.
package store

import (
	"errors"
	"syscall"
)

// ErrDamaged means that something which was durable is missing or has changed.
var ErrDamaged = errors.New("damaged")

// IsDiskFull reports whether a write failed only for lack of space.
func IsDiskFull(err error) bool {
	return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)
}

// Each subject owns the rows that start with its byte.
const (
	AuthRows    = 'a'
	ClusterRows = 'c'
	EventRows   = 'e'
	KeyRows     = 'k'
	LeaseRows   = 'l'
	MetaRows    = 'm'
	// These belong to format 2.
	GuardRows      = 'g'
	EndedLeaseRows = 'n'
	LockRows       = 'q'
)

// Reader reads rows. It is safe for concurrent use.
type Reader interface {
	// Get returns a value that the caller may keep, or nil if there is no row.
	Get(key []byte) ([]byte, error)
	// Scan iterates over [from, to). A nil bound is open.
	Scan(from, to []byte) (Iterator, error)
	// Backlogged reports whether a read would first wait for rows that were set for later.
	Backlogged() bool
}

// Iterator walks rows in key order, as they were when it was opened. It starts
// unpositioned. Key and Value are valid until it next moves.
type Iterator interface {
	First() bool
	Next() bool
	SeekGE(key []byte) bool
	SeekLT(key []byte) bool
	// Find moves to the row with exactly this key, which must be within the bounds.
	// It costs much less than a seek, but Next may not follow it.
	Find(key []byte) bool
	// FindEach is Find for many keys. It calls found for those that have a row, in
	// any order and perhaps from several goroutines at once, and leaves the
	// iterator unpositioned.
	FindEach(keys [][]byte, found func(index int, value []byte))
	Key() []byte
	Value() []byte
	// Close returns the error that ended the walk early, if one did.
	Close() error
}

// Rows takes rows, and copies its arguments.
type Rows interface {
	Set(key, value []byte)
}

// Batch collects writes, and copies its arguments.
type Batch interface {
	Rows
	Delete(key []byte)
	// DeleteSized is Delete for a row whose value has about size bytes. The
	// hint tells the store when space is worth reclaiming.
	DeleteSized(key []byte, size int)
	// DeleteRange deletes the rows in [from, to), those of this batch so far included.
	DeleteRange(from, to []byte)
	// SetLater adds ascending rows of about so many bytes, which no other write of
	// the batch names. The store may call write on another goroutine, after Commit has
	// returned, and more than once. Readers cannot tell, except by waiting.
	SetLater(bytes int, write func(Rows))
	// Commit applies the writes together. The batch cannot be used again.
	Commit() error
}

// Snapshot is the store at one moment. It holds up reclaiming until closed.
type Snapshot interface {
	Reader
	Close() error
}

// Replacement is a whole new content for a store, staged beside the old one.
type Replacement interface {
	// Add stages one row. Keys must ascend.
	Add(key, value []byte) error
	// Seal makes the staged rows durable.
	Seal() error
	// Install switches the store to the sealed rows, atomically and durably.
	// Open snapshots and iterators keep the old content.
	Install() error
	// Discard drops whatever was staged and not installed.
	Discard()
}

// Store has one writer and any number of readers.
type Store interface {
	Reader
	NewBatch() Batch
	Snapshot() Snapshot
	Replace() (Replacement, error)
	// GetDurable is Get on what would survive a crash now.
	GetDurable(key []byte) ([]byte, error)
	// Flush makes every committed batch durable.
	Flush() error
	Close() error
}
