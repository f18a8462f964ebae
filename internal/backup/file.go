package backup

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/tenure-db/tenure/internal/backup/etcdfile"
)

// Progress is told often how many bytes a step of long work has got through.
// The total is an upper bound, or zero if it is unknown.
type Progress func(step string, done, total int64)

// Every passes on at most one report in each interval, and none in the first,
// so that short work says nothing.
func (p Progress) Every(interval time.Duration) Progress {
	last := time.Now()
	return func(step string, done, total int64) {
		if now := time.Now(); now.Sub(last) >= interval {
			last = now
			p(step, done, total)
		}
	}
}

func (p Progress) orSilent() Progress {
	if p == nil {
		return func(string, int64, int64) {}
	}
	return p
}

// snapshotFile is an open snapshot.
type snapshotFile struct {
	*etcdfile.DB
	file vfs.File
	size int64
	// watch is told of each read, and may end the work by returning an error.
	watch func(bytes int) error
}

func openSnapshot(fs vfs.FS, path string) (*snapshotFile, error) {
	// Opening a pipe would wait for a writer, so look first.
	info, err := fs.Stat(path)
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s: %w: it is not a regular file", path, etcdfile.ErrNotSnapshot)
	}
	f := &snapshotFile{size: info.Size()}
	f.file, err = fs.Open(path)
	if err != nil {
		return nil, err
	}
	f.DB, err = etcdfile.Open(f, f.size)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("%s: %w", path, err), f.Close())
	}
	return f, nil
}

func (f *snapshotFile) ReadAt(p []byte, offset int64) (int, error) {
	if f.watch != nil {
		if err := f.watch(len(p)); err != nil {
			return 0, err
		}
	}
	return f.file.ReadAt(p, offset)
}

func (f *snapshotFile) Close() error { return f.file.Close() }

// step runs one pass over the file, with progress, until ctx ends.
func (f *snapshotFile) step(ctx context.Context, name string, progress Progress, pass func() error) error {
	var done int64
	f.watch = func(bytes int) error {
		done += int64(bytes)
		progress(name, done, f.size)
		return context.Cause(ctx)
	}
	defer func() { f.watch = nil }()
	return pass()
}

// Status checks a snapshot file from end to end and summarises it. It also takes
// a database copied from etcd's data directory, which has no checksum.
func Status(ctx context.Context, path string, progress Progress) (status etcdfile.Status, err error) {
	f, err := openSnapshot(vfs.Default, path)
	if err != nil {
		return status, err
	}
	defer closeInto(&err, f)
	progress = progress.orSilent()
	err = f.step(ctx, "verifying", progress, f.Verify)
	if errors.Is(err, etcdfile.ErrNoChecksum) && f.size%512 != 0 {
		err = fmt.Errorf("%w: its checksum is incomplete", etcdfile.ErrTruncated)
	}
	if err == nil || errors.Is(err, etcdfile.ErrNoChecksum) {
		err = f.step(ctx, "reading", progress, func() (err error) {
			status, err = f.Status()
			return err
		})
	}
	if err != nil {
		return status, fmt.Errorf("%s: %w", path, err)
	}
	return status, nil
}

func closeInto(err *error, c io.Closer) { *err = errors.Join(*err, c.Close()) }
