package etcdfile

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"github.com/cockroachdb/pebble/v2/vfs"
	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"
)

// Reasons for which a data directory is refused.
var (
	ErrRunning   = errors.New("etcd is still running on it")
	ErrUnapplied = errors.New("its log may hold writes that its database lacks")
	ErrV2Keys    = errors.New("keys were written to it through the v2 API, and neither an import nor a snapshot carries those")
)

// Layout says where the files of an etcd data directory are.
type Layout struct {
	FS vfs.FS
	// DB is the database. It may be missing.
	DB string
	// Segments are the log's files, and Snapshots raft's, oldest first.
	Segments, Snapshots []string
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
	l.Snapshots, err = listSuffix(fsys, snapDir, ".snap")
	return l, err
}

func listSuffix(fsys vfs.FS, dir, suffix string) (paths []string, err error) {
	names, err := fsys.List(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, name := range slices.Sorted(slices.Values(names)) {
		if strings.HasSuffix(name, suffix) {
			paths = append(paths, fsys.PathJoin(dir, name))
		}
	}
	return paths, err
}

// Dir is the data directory of a stopped etcd member, whose database holds every
// write in its log. etcd cannot start on it while it is open.
type Dir struct {
	*DB
	ClusterID, MemberID uint64
	// Members ascend by ID, and include MemberID.
	Members []Member
	// Removed holds, ascending, the IDs of past members.
	Removed []uint64
	// Restored is true of a directory as `etcdutl snapshot restore` leaves it.
	Restored bool

	file vfs.File
}

// OpenDir reads a data directory's log and checks it against the database.
func OpenDir(l Layout) (*Dir, error) {
	if len(l.Segments) == 0 {
		return nil, errors.New("it has no write-ahead log (if etcd ran with --wal-dir, pass the same)")
	}
	file, size, err := openSized(l.FS, l.DB)
	if err != nil {
		return nil, err
	}
	d := &Dir{file: file}
	if err := d.read(l, size); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return d, nil
}

// Close lets etcd use the directory again.
func (d *Dir) Close() error { return d.file.Close() }

func (d *Dir) read(l Layout, size int64) (err error) {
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
	if err := log.checkApplied(); err != nil {
		return err
	}
	base, err := baseSnapshot(l, &log)
	if err != nil {
		return err
	}
	if log.hasV2Keys || v2StoreHasKeys(base.GetData()) {
		return ErrV2Keys
	}
	d.ClusterID = log.clusterID
	d.MemberID = log.memberID
	d.Restored = log.isRestored()
	return d.readMembers(base.GetMetadata(), log.changes)
}

// logSummary is what an import needs to know of a log.
type logSummary struct {
	db                  *DB
	clusterID, memberID uint64
	// first and last bound the entries that the segments hold without a gap.
	first, last uint64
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
	case entryRecord:
		e := new(raftpb.Entry)
		if err := proto.Unmarshal(data, e); err != nil {
			return corruptf("the entry after %d is invalid", s.last)
		}
		return s.addEntry(e)
	}
	return nil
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
	case s.memberID == 0 || s.clusterID == 0 || s.last == 0:
		return errors.New("its log is empty")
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
