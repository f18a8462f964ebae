// Package datadir owns a member's files on disk: where they go, who may use
// them, and which format they are in.
//
// It promises that one process uses a directory at a time, that a directory is
// either wholly created or fresh, and that a newer, damaged or foreign one is
// refused without a change to it.
//
//	<data-dir>/member/tenure/   Tenure's files, or in some cases <data-dir>/tenure/
//	    identity                format version, and whose directory this is
//	    state/                  the applied state
//	    log/                    the raft log, or <wal-dir>/tenure-log/
//	    tmp/                    emptied at each start
//	<data-dir>/member/wal/      a guard that keeps etcd from starting here
//
// etcd's own files in member/ are never written.
package datadir

import (
	"errors"
	"fmt"
	"io"
	"sync/atomic"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/tenure-db/tenure/internal/storage/placeholder"
)

// Names directly under a data directory, or under a WAL directory.
const (
	// OwnName holds everything of Tenure's, inside MemberName or beside it.
	OwnName = "tenure"
	// MemberName is where etcd keeps all of a member's data.
	MemberName = "member"
	// LogName holds the raft log under a separate WAL directory.
	LogName = "tenure-log"
	// RestoringName is a file that marks a restore as under way, so that a
	// member never starts empty on what an interrupted one left.
	RestoringName = "restore.incomplete"
)

const (
	identityFile = "identity"
	// pendingFile exists from the start of a directory's creation until Init
	// renames it to identityFile. It tells a broken first start, which is safe
	// to clear, from a directory that has lost its identity, which is not.
	pendingFile = "identity.pending"
	// raisedFile is the identity at a new format, until that is in place.
	raisedFile = "identity.raised"
	// ownerFile ties a log to the one state that it belongs with.
	ownerFile = "OWNER"
	lockFile  = "LOCK"
	stateName = "state"
	logName   = "log"
	dirMode   = 0o700
)

// Reasons for which Open refuses a directory.
var (
	ErrLocked  = errors.New("in use by another process or member")
	ErrNewer   = errors.New("written by a newer version of Tenure")
	ErrDamaged = errors.New("damaged")
	ErrForeign = errors.New("not a Tenure data directory")
)

// Options says which directory to open.
type Options struct {
	// FS is the file system. Nil means the disk.
	FS vfs.FS
	// Path is the data directory. It is created if it is missing.
	Path string
	// WALDir, if set, holds the raft log in place of Path.
	WALDir string
	// Importing lets a fresh directory open beside etcd's data or a restore's
	// mark. The caller must fill it before Init, or the member would start empty.
	Importing bool
	// Beside puts a fresh directory's files beside member/, not inside it, so that
	// they outlast its deletion.
	Beside bool
}

// Dir is an open, locked data directory.
type Dir struct {
	fs         vfs.FS
	opts       Options
	ownPath    string
	superseded string
	stateFS    *placeholder.FS
	logFS      *placeholder.FS
	lock       io.Closer
	identity   Identity
	format     atomic.Uint32
	created    bool
}

// Open locks a data directory and empties its temporary space. Whatever a
// broken first start left is cleared.
func Open(opts Options) (*Dir, error) {
	if opts.Path == "" {
		return nil, errors.New("the data directory's path is empty")
	}
	if opts.FS == nil {
		opts.FS = vfs.Default
	}
	d := &Dir{fs: opts.FS, opts: opts}
	if err := d.open(); err != nil {
		return nil, errors.Join(fmt.Errorf("data directory %s: %w", opts.Path, err), d.Close())
	}
	return d, nil
}

func (d *Dir) open() error {
	d.locate()
	d.makePlaceholders()
	// Taking the lock writes a file, so look first; and look again, because
	// only what is seen under the lock stays true.
	if err := d.inspect(); err != nil {
		return err
	}
	if d.IsBeside() {
		if err := d.removeLink(); err != nil {
			return err
		}
	}
	if err := MakeDir(d.fs, d.OwnPath()); err != nil {
		return err
	}
	lock, err := d.fs.Lock(d.own(lockFile))
	if err != nil {
		return lockError(err)
	}
	d.lock = lock
	if err := d.inspect(); err != nil {
		return err
	}
	if d.created {
		err = d.supersede()
	} else {
		err = d.begin()
	}
	if err != nil {
		return err
	}
	return emptyDir(d.fs, d.TempPath())
}

// begin starts, or starts again, the creation of the directory.
func (d *Dir) begin() error {
	if err := WriteFile(d.fs, d.own(pendingFile), nil); err != nil {
		return err
	}
	if err := emptyDir(d.fs, d.StatePath()); err != nil {
		return err
	}
	return emptyDir(d.fs, d.LogPath())
}

// Init completes a fresh directory. Call it once the first state is durable:
// a crash before it returns may leave the directory fresh again.
func (d *Dir) Init(id Identity, format uint32) error {
	if d.created {
		return fmt.Errorf("data directory %s already has an identity", d.opts.Path)
	}
	if err := d.writeIdentity(id, format); err != nil {
		return fmt.Errorf("data directory %s: %w", d.opts.Path, err)
	}
	d.identity = id
	d.format.Store(format)
	d.created = true
	if err := d.Guard(); err != nil {
		return fmt.Errorf("data directory %s: %w", d.opts.Path, err)
	}
	return nil
}

func (d *Dir) writeIdentity(id Identity, format uint32) error {
	if err := WriteFile(d.fs, d.fs.PathJoin(d.LogPath(), ownerFile), id.ownerText()); err != nil {
		return err
	}
	return d.replaceIdentity(pendingFile, id.encode(format))
}

// Identity says whose directory this is. It reports false for a fresh one.
func (d *Dir) Identity() (Identity, bool) { return d.identity, d.created }

// FS returns the file system that holds the directory.
func (d *Dir) FS() vfs.FS { return d.fs }

// Path returns the data directory as it was given.
func (d *Dir) Path() string { return d.opts.Path }

// OwnPath returns the part of the data directory that is Tenure's.
func (d *Dir) OwnPath() string { return d.ownPath }

// IdentityPath returns the file that Init writes, and only RaiseFormat replaces.
func (d *Dir) IdentityPath() string { return d.own(identityFile) }

// StatePath returns the directory of the applied state.
func (d *Dir) StatePath() string { return d.own(stateName) }

// TempPath returns a directory whose content does not outlast a restart.
func (d *Dir) TempPath() string { return d.own("tmp") }

// LogPath returns the directory of the raft log.
func (d *Dir) LogPath() string {
	if d.opts.WALDir != "" {
		return d.fs.PathJoin(d.opts.WALDir, LogName)
	}
	return d.own(logName)
}

func (d *Dir) own(name string) string { return d.fs.PathJoin(d.OwnPath(), name) }

// ReserveBytes returns the free space below which a member stops taking writes,
// on a disk of the given size. It is room for the next flushes of the log and the
// state, and for the compactions that give space back.
func ReserveBytes(diskBytes uint64) int64 { return int64(min(512<<20, diskBytes/4)) }

// Abandon closes the directory and, if it is still fresh, removes all that was
// written to it.
func (d *Dir) Abandon() error {
	if d.created {
		return d.Close()
	}
	// The pending file goes last: without it, leftovers look like damage.
	for _, path := range []string{d.LogPath(), d.StatePath(), d.TempPath()} {
		if err := d.fs.RemoveAll(path); err != nil {
			return errors.Join(err, d.Close())
		}
	}
	err := errors.Join(SyncDir(d.fs, d.OwnPath()), d.fs.RemoveAll(d.OwnPath()), d.Close())
	if !d.IsBeside() {
		_ = d.fs.Remove(d.fs.PathDir(d.OwnPath())) // It stays if it holds other files.
	}
	return err
}

// Close removes the placeholders and releases the lock. Closing twice is harmless.
func (d *Dir) Close() error {
	if d.lock == nil {
		return nil
	}
	d.stateFS.Sweep()
	d.logFS.Sweep()
	lock := d.lock
	d.lock = nil
	return lock.Close()
}
