package etcdfile

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"syscall"

	"github.com/cockroachdb/pebble/v2/vfs"
	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/tenure-db/tenure/internal/storage/datadir"
)

// Reasons for which a data directory is refused.
var (
	ErrRunning   = errors.New("etcd is still running on it")
	ErrUnapplied = errors.New("its log may hold writes that its database lacks")
	ErrRemoved   = errors.New("was removed from its cluster")
	ErrV2Keys    = errors.New("keys were written to it through the v2 API, and neither an import nor a snapshot carries those")
)

// Layout says where the files of an etcd data directory are.
type Layout struct {
	FS vfs.FS
	// DB is the database. It may be missing.
	DB string
	// Segments are the log's files, and Snapshots raft's, oldest first.
	Segments, Snapshots []string
	// LogLeftOpen says that etcd did not close its log. While the log is open, the
	// file for its next segment lies ready beside it.
	LogLeftOpen bool
}

// Locate lists the files of a data directory. walDir is etcd's --wal-dir, if any.
func Locate(fsys vfs.FS, dataDir, walDir string) (l Layout, err error) {
	if walDir == "" {
		walDir = fsys.PathJoin(dataDir, "member", "wal")
	}
	snapDir := fsys.PathJoin(dataDir, "member", "snap")
	l = Layout{FS: fsys, DB: fsys.PathJoin(snapDir, "db")}
	l.Segments, err = listSuffix(fsys, walDir, ".wal")
	if err != nil {
		return l, err
	}
	ready, err := listSuffix(fsys, walDir, ".tmp")
	if err != nil {
		return l, err
	}
	l.LogLeftOpen = len(ready) > 0
	l.Snapshots, err = listSuffix(fsys, snapDir, ".snap")
	return l, err
}

func listSuffix(fsys vfs.FS, dir, suffix string) (paths []string, err error) {
	names, err := fsys.List(dir)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return nil, nil
	}
	for _, name := range slices.Sorted(slices.Values(names)) {
		if strings.HasSuffix(name, suffix) && !datadir.IsGuard(name) {
			paths = append(paths, fsys.PathJoin(dir, name))
		}
	}
	return paths, err
}

// Dir is the data directory of a stopped etcd member. etcd cannot start on it
// while it is open.
type Dir struct {
	*DB
	ClusterID, MemberID uint64
	Position            Position
	// Members ascend by ID.
	Members []Member
	// Removed holds, ascending, the IDs of past members.
	Removed []uint64
	// Restored is true of a directory as `etcdutl snapshot restore` leaves it.
	Restored bool

	file vfs.File
}

// OpenDir opens a data directory that is to be imported by itself. It fails unless
// the database holds every write in the log that the member may have acknowledged.
func OpenDir(l Layout) (*Dir, error) { return openDirWith(l, (*Dir).readAlone) }

// Survey opens a data directory to compare it with those of the other members,
// which may make up for what it lacks. Its members are those at Position.Committed,
// and do not include a new member that had yet to learn of its own addition.
func Survey(l Layout) (*Dir, error) { return openDirWith(l, (*Dir).readCommitted) }

func openDirWith(l Layout, finish func(*Dir, *logSummary, *raftpb.SnapshotMetadata) error) (*Dir, error) {
	if len(l.Segments) == 0 {
		return nil, errors.New("it has no write-ahead log (if etcd ran with --wal-dir, pass the same)")
	}
	file, size, err := openSized(l.FS, l.DB)
	if err != nil {
		return nil, err
	}
	d := &Dir{file: file}
	if err := d.read(l, size, finish); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return d, nil
}

// Close lets etcd use the directory again.
func (d *Dir) Close() error { return d.file.Close() }

func (d *Dir) read(l Layout, size int64, finish func(*Dir, *logSummary, *raftpb.SnapshotMetadata) error) (err error) {
	if err := lockShared(d.file); err != nil {
		return err
	}
	d.DB, err = Open(d.file, size)
	if err != nil {
		return fmt.Errorf("%s: %w", l.DB, err)
	}
	log := logSummary{db: d.DB}
	if err := readWAL(l.FS, l.Segments, log.add); err != nil {
		return err
	}
	if log.memberID == 0 || log.clusterID == 0 || log.last == 0 {
		return errors.New("its log is empty")
	}
	d.Position = log.position(!l.LogLeftOpen)
	base, err := baseSnapshot(l, &log)
	if err != nil {
		return errors.Join(err, log.checkApplied())
	}
	if log.hasV2Keys || v2StoreHasKeys(base.GetData()) {
		return ErrV2Keys
	}
	d.ClusterID = log.clusterID
	d.MemberID = log.memberID
	d.Restored = log.isRestored()
	return finish(d, &log, base.GetMetadata())
}

func (d *Dir) readAlone(log *logSummary, base *raftpb.SnapshotMetadata) error {
	if err := d.readMembers(base, log.changes); err != nil {
		return err
	}
	if !slices.ContainsFunc(d.Members, func(m Member) bool { return m.ID == d.MemberID }) {
		return fmt.Errorf("its member, %x, %w", d.MemberID, ErrRemoved)
	}
	// One of several members is often left with entries that no quorum took.
	if p := d.Position; len(d.Members) > 1 && log.commit > 0 && p.Clean && p.Applied == p.Committed {
		return nil
	}
	return log.checkApplied()
}

func (d *Dir) readCommitted(log *logSummary, base *raftpb.SnapshotMetadata) error {
	changes := slices.DeleteFunc(log.changes, func(c confChange) bool { return c.index > d.Position.Committed })
	if err := d.readMembers(base, changes); err != nil {
		return err
	}
	if slices.Contains(d.Removed, d.MemberID) {
		return fmt.Errorf("its member, %x, %w", d.MemberID, ErrRemoved)
	}
	return nil
}

// logSummary is what an import needs to know of a log.
type logSummary struct {
	db                  *DB
	clusterID, memberID uint64
	// first and last bound the entries that the segments hold without a gap.
	first, last uint64
	commit      uint64
	snapshots   []uint64
	changes     []confChange
	doubts      []doubt
	hasV2Keys   bool
}

func (s *logSummary) add(kind uint64, data []byte) error {
	switch kind {
	case identityRecord:
		f, _ := parseFields(data)
		s.memberID = f.ints[walMemberID]
		s.clusterID = f.ints[walClusterID]
	case snapshotRecord:
		f, _ := parseFields(data)
		s.snapshots = append(s.snapshots, f.ints[walSnapshotIndex])
	case stateRecord:
		f, _ := parseFields(data)
		s.advanceCommit(f.ints[walCommit])
	case entryRecord:
		e := new(raftpb.Entry)
		if err := proto.Unmarshal(data, e); err != nil {
			return corruptf("the entry after %d is invalid", s.last)
		}
		return s.addEntry(e)
	}
	return nil
}

// advanceCommit notes a commit index. One that is past the last entry is that of a
// snapshot from the leader, which stands for the whole log so far.
func (s *logSummary) advanceCommit(index uint64) {
	s.commit = index
	if index > s.last && slices.Contains(s.snapshots, index) {
		s.first = index + 1
		s.last = index
	}
}

func (s *logSummary) addEntry(e *raftpb.Entry) error {
	index := e.GetIndex()
	if index <= s.last { // A new leader overwrote the log from here.
		s.changes = slices.DeleteFunc(s.changes, func(c confChange) bool { return c.index >= index })
		s.doubts = slices.DeleteFunc(s.doubts, func(d doubt) bool { return d.index >= index })
	}
	if s.first == 0 || index < s.first || index > s.last+1 {
		s.first = index
	}
	s.last = index
	if e.GetType() != raftpb.EntryNormal {
		change, err := parseConfChange(e)
		s.changes = append(s.changes, change)
		return err
	}
	if isV2, writesKeys := parseV2Request(e.Data); isV2 {
		s.hasV2Keys = s.hasV2Keys || writesKeys
	} else if index > s.db.Index {
		if d, doubtful := s.db.weigh(index, e.Data); doubtful {
			s.doubts = append(s.doubts, d)
		}
	}
	return nil
}

func (s *logSummary) checkApplied() error {
	switch index, lost := firstLost(s.doubts); {
	case s.db.Index > s.last:
		return fmt.Errorf("its log ends at entry %d, before its database, at %d: they do not belong together", s.last, s.db.Index)
	case s.first > s.db.Index+1:
		return fmt.Errorf("%w: the database is at entry %d, and the log resumes at %d", ErrUnapplied, s.db.Index, s.first)
	case lost:
		return fmt.Errorf("%w, from entry %d of %d", ErrUnapplied, index, s.last)
	}
	return nil
}

// isRestored recognises the log that a restore writes: the founding members,
// a snapshot of them, and not even the empty entry that a first leader adds.
func (s *logSummary) isRestored() bool {
	return s.first == 1 && uint64(len(s.changes)) == s.last && slices.Contains(s.snapshots, s.last)
}
