package backup

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/tenure-db/tenure/internal/backup/etcdfile"
	"github.com/tenure-db/tenure/internal/storage/datadir"
	"github.com/tenure-db/tenure/internal/wire"
)

// An import leaves etcd's files as they are, so every later start must work out
// whether they are still the ones that it read. Three files of ours record that.
//
// The release of format 1 reads the first two. It takes our guard for a segment
// of etcd's log, so they cover the guard too.
const (
	// digestFile holds a digest of the content of etcd's files.
	digestFile = "import.digest"
	// stampsFile holds their stamps, which spare most starts from reading them.
	stampsFile = "import.stamps"
	// logStampFile holds the stamp of etcd's log without the guard.
	logStampFile = "import.log-stamp"
)

// verdict says what etcd's files are to a directory that has Tenure's too.
type verdict int

const (
	alreadyImported verdict = iota
	laterRestore
	conflicting
)

// stamp digests the names, sizes and modification times of some files.
type stamp [sha256.Size]byte

// stamps covers etcd's database, its log, and our own digestFile. Nobody else
// writes that one, so its stamp changes only if the whole directory is copied.
type stamps struct{ db, log, own stamp }

func (s stamps) encode() []byte {
	return fmt.Appendf(nil, "db %x\nlog %x\nown %x\n", s.db, s.log, s.own)
}

// RecordEtcdFiles notes member/ as it is now, the guard included, as holding
// nothing that a whole directory lacks. Call it at each start.
func RecordEtcdFiles(ctx context.Context, o DataDirOptions, dir *datadir.Dir) error {
	o = o.WithDefaults()
	layout, err := etcdfile.Locate(o.FS, o.Path, o.WALDir)
	if err != nil {
		return err
	}
	db, err := o.FS.Stat(layout.DB)
	switch {
	case len(layout.Segments) > 0:
	case dir.Format() > wire.Format1 && err == nil && db.Size() == 0:
		return o.FS.Remove(layout.DB)
	case dir.Format() > wire.Format1:
		return nil
	}
	// The release of format 1 accepts a copy of the directory only if it finds a
	// database to digest.
	if errors.Is(err, fs.ErrNotExist) {
		if err := datadir.WriteFile(o.FS, layout.DB, nil); err != nil {
			return err
		}
	}
	return o.record(ctx, dir, layout)
}

func (o DataDirOptions) record(ctx context.Context, dir *datadir.Dir, layout etcdfile.Layout) error {
	recorded, _ := datadir.ReadFile(o.FS, ownFile(dir, stampsFile)) // What cannot be read is written.
	now := o.stampsOf(dir, layout)
	if bytes.Equal(recorded, now.encode()) {
		return nil
	}
	logStamp := stampOf(o.FS, layout.Segments...)
	if !now.db.isIn(recorded) || !now.own.isIn(recorded) || !logStamp.isIn(recordedLogStamp(dir)) {
		_, guarded, err := digestsOf(ctx, layout)
		if err != nil {
			return err
		}
		if err := datadir.WriteFile(o.FS, ownFile(dir, digestFile), guarded); err != nil {
			return err
		}
		if err := datadir.WriteFile(o.FS, ownFile(dir, logStampFile), fmt.Appendf(nil, "%x\n", logStamp)); err != nil {
			return err
		}
	}
	return datadir.WriteFile(o.FS, ownFile(dir, stampsFile), o.stampsOf(dir, layout).encode())
}

func recordedLogStamp(dir *datadir.Dir) []byte {
	text, _ := datadir.ReadFile(dir.FS(), ownFile(dir, logStampFile)) // The release of format 1 wrote none.
	return text
}

func (s stamp) isIn(record []byte) bool { return bytes.Contains(record, fmt.Appendf(nil, "%x", s)) }

// judgeEtcdFiles says what etcd's files are to a whole directory.
func (o DataDirOptions) judgeEtcdFiles(ctx context.Context, dir *datadir.Dir, layout etcdfile.Layout) (verdict, error) {
	guarded := o.Place().HasGuard(datadir.GuardName)
	// An etcd that the guard turns away has first made or touched the database.
	if guarded && len(layout.Segments) == 0 {
		return alreadyImported, nil
	}
	recorded, err := datadir.ReadFile(o.FS, ownFile(dir, stampsFile))
	if errors.Is(err, fs.ErrNotExist) || stampOf(o.FS).isIn(recordedLogStamp(dir)) {
		return compareWithNative(dir, layout), nil
	} else if err != nil {
		return conflicting, err
	}
	// Neither etcd nor a restore changes the data without writing to the log.
	logStamp := stampOf(o.FS, layout.Segments...)
	now := o.stampsOf(dir, layout)
	if logStamp.isIn(recordedLogStamp(dir)) || bytes.Equal(recorded, now.encode()) {
		return alreadyImported, nil
	}
	inPlace := now.own.isIn(recorded)
	if guarded && !inPlace {
		return alreadyImported, nil
	}
	same, err := sameContent(ctx, dir, layout)
	if err != nil {
		return conflicting, err
	}
	// A restore always writes a new log, but a second restore of one snapshot
	// may write the same bytes. Only our own stamp tells that from a copy.
	copied := same && !inPlace
	switch {
	case !copied && !logStamp.isIn(recorded) && isRestored(layout):
		return laterRestore, nil
	case same, guarded && logStamp.isIn(recorded):
		return alreadyImported, nil
	}
	return conflicting, nil
}

// compareWithNative judges etcd's files beside data that was not imported.
func compareWithNative(dir *datadir.Dir, layout etcdfile.Layout) verdict {
	if isRestored(layout) && modified(layout.FS, layout.Segments[0]).After(modified(dir.FS(), dir.IdentityPath())) {
		return laterRestore
	}
	return conflicting
}

func isRestored(layout etcdfile.Layout) bool {
	source, err := etcdfile.OpenDir(layout)
	return err == nil && source.Close() == nil && source.Restored
}

func sameContent(ctx context.Context, dir *datadir.Dir, layout etcdfile.Layout) (bool, error) {
	recorded, err := datadir.ReadFile(dir.FS(), ownFile(dir, digestFile))
	if err != nil {
		return false, err
	}
	plain, guarded, err := digestsOf(ctx, layout)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return bytes.Equal(plain, recorded) || bytes.Equal(guarded, recorded), err
}

// digestsOf digests etcd's files, without the guard and with it.
func digestsOf(ctx context.Context, layout etcdfile.Layout) (plain, guarded []byte, err error) {
	sum := sha256.New()
	for _, path := range append([]string{layout.DB}, layout.Segments...) {
		f, err := layout.FS.Open(path)
		if err != nil {
			return nil, nil, err
		}
		for err == nil {
			err = context.Cause(ctx)
			if err == nil {
				_, err = io.CopyN(sum, f, checkEveryBytes)
			}
		}
		if closeErr := f.Close(); !errors.Is(err, io.EOF) || closeErr != nil {
			return nil, nil, errors.Join(err, closeErr)
		}
	}
	plain = fmt.Appendf(nil, "%x\n", sum.Sum(nil))
	sum.Write(datadir.GuardContent())
	return plain, fmt.Appendf(nil, "%x\n", sum.Sum(nil)), nil
}

func (o DataDirOptions) stampsOf(dir *datadir.Dir, layout etcdfile.Layout) stamps {
	return stamps{
		db:  stampOf(layout.FS, layout.DB),
		log: stampOf(layout.FS, append(slices.Clone(layout.Segments), o.Place().GuardPath(datadir.GuardName))...),
		own: stampOf(layout.FS, ownFile(dir, digestFile)),
	}
}

func stampOf(fsys vfs.FS, paths ...string) stamp {
	var text []byte
	for _, path := range paths {
		if info, err := fsys.Stat(path); err == nil {
			text = fmt.Appendln(text, fsys.PathBase(path), info.Size(), info.ModTime().UnixNano())
		}
	}
	return sha256.Sum256(text)
}

func modified(fsys vfs.FS, path string) time.Time {
	info, err := fsys.Stat(path)
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}

func ownFile(dir *datadir.Dir, name string) string { return dir.FS().PathJoin(dir.OwnPath(), name) }
