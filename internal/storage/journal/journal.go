// Package journal is the disk under the raft log: a sequence of records that
// grows at one end and is dropped at the other. A record is written once, and is
// durable, whole, when Append returns.
//
// Damage is reported, and never taken for the end of the journal. The one
// exception needs two misfortunes: a power cut, and damage to just the records
// that the newest file took in the moments before it. See watermark.
package journal

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"sort"
	"sync"
	"sync/atomic"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/tenure-db/tenure/internal/storage/store"
)

// ErrDamaged means that something which was durable is missing or has changed.
var ErrDamaged = errors.New("damaged")

const (
	defaultSegmentBytes = 4 << 20
	// maxSpares bounds the dropped files that are kept to be written over. That
	// changes no metadata, so a sync has only the data to write.
	maxSpares = 16
	pageBytes = 4 << 10
)

// Options configure a Journal.
type Options struct {
	FS  vfs.FS
	Dir string
	// SegmentBytes is the size at which a file is full (4 MiB).
	SegmentBytes int64
	// Format2 says that no release of format 1 can open the directory any more.
	// See UseFormat2.
	Format2 bool
	// AwaitSpace is called when a write finds the disk full. It pauses, and
	// reports whether to try again. If it is nil, the write fails.
	AwaitSpace func() bool
}

// Journal has one writer. Any goroutine may call ReadAt, DiskBytes, Verify and
// UseFormat2. After an error from any other method it can only be closed.
//
// A position is a count of bytes since the journal began.
type Journal struct {
	options   Options
	end       int64
	watermark *watermark
	unsealed  bool // The last record has none after it to vouch for it.
	// unsettledDrop is set while a crash could bring back the last file dropped.
	unsettledDrop bool
	stretchBytes  int64
	spares        []spare
	frame         []byte
	diskBytes     atomic.Int64

	// naming is held while files get or lose their names, and guards suffix.
	naming sync.Mutex
	suffix string

	// mu is never held during a call to the disk, so a reader waits for no sync.
	mu       sync.Mutex
	segments []*segment
}

func (j *Journal) newest() *segment { return j.segments[len(j.segments)-1] }

// End returns a position that is after every record so far.
func (j *Journal) End() int64 { return j.end }

// Append adds a record that is the concatenation of parts, and returns its position.
func (j *Journal) Append(parts ...[]byte) (position int64, err error) {
	j.unsealed = false
	if j.end-j.newest().start >= max(j.options.SegmentBytes, j.stretchBytes) {
		err = j.roll(parts)
	} else {
		err = j.extend(parts)
	}
	if err != nil {
		return 0, err
	}
	position = j.end
	for _, part := range parts {
		position -= int64(len(part))
	}
	j.unsealed = true
	return position, nil
}

func (j *Journal) isFull(s *segment, end int64) bool { return end-s.start >= j.options.SegmentBytes }

// Stretch lets files grow to the given size, if that is more than SegmentBytes.
// Beginning a file takes two more syncs, which on a slow
// disk should be rare.
func (j *Journal) Stretch(bytes int64) { j.stretchBytes = bytes }

// extend adds a record to the newest segment.
func (j *Journal) extend(parts [][]byte) error {
	s := j.newest()
	if err := j.write(s, appendFrame(j.frame[:0], s.tag, parts)); err != nil {
		return err
	}
	return j.raiseWatermark()
}

func (j *Journal) write(s *segment, frame []byte) error {
	if len(frame) > math.MaxUint32 {
		return fmt.Errorf("a record of %d bytes is too long", len(frame))
	}
	offset := j.end - s.start
	length := int64(len(frame))
	// A sync costs more when the file has grown, so small records grow it for
	// those that follow.
	size := max(s.size, offset+length)
	if ahead := j.options.SegmentBytes / 32; size > s.size && length < ahead/8 {
		size += ahead
	}
	// A write that ended inside a page would first have to read it.
	pageEnd := min((offset+length+pageBytes-1)/pageBytes*pageBytes, size)
	frame = append(frame, make([]byte, pageEnd-offset-length)...)
	if int64(cap(frame)) <= j.options.SegmentBytes {
		j.frame = frame
	}
	// A failed sync is never merely repeated, since the kernel may have dropped
	// the pages. Writing them again makes the next one mean something.
	err := j.patiently(func() error {
		if err := s.zero(max(pageEnd, s.size), size); err != nil {
			return err
		}
		return s.writeAndSync(frame, offset)
	})
	if err != nil {
		return err
	}
	if size > max(pageEnd, s.size) {
		dropCachedPages(s.file, pageEnd)
	}
	j.diskBytes.Add(size - s.size)
	s.size = size
	j.end += length
	return nil
}

// patiently makes a change that is safe to repeat, and waits out a full disk.
func (j *Journal) patiently(change func() error) error {
	for {
		err := change()
		switch {
		case !store.IsDiskFull(err):
			return err
		case len(j.spares) > 0:
			if err := j.DropSpares(); err != nil {
				return err
			}
		case j.options.AwaitSpace == nil || !j.options.AwaitSpace():
			return err
		}
	}
}

func (j *Journal) raiseWatermark() error {
	return j.patiently(func() error { return j.watermark.raise(j.newest().start, j.end) })
}

// roll starts a segment with a record, or with none if parts is nil. The file gets
// its name only once that and its header are durable, so one sync does for both.
func (j *Journal) roll(parts [][]byte) error {
	path := j.path(j.end, spareSuffix)
	if n := len(j.spares); n > 0 {
		path = j.spares[n-1].path
		j.spares = j.spares[:n-1]
	}
	var s *segment
	err := j.patiently(func() (err error) {
		s, err = openSegment(j.options.FS, path, j.end)
		return err
	})
	if err != nil {
		return err
	}
	dropCachedPages(s.file, 0)
	s.tag = newTag()
	frames := appendFrame(j.frame[:0], s.tag, [][]byte{s.header()})
	if parts != nil {
		frames = appendFrame(frames, s.tag, parts)
	}
	err = j.write(s, frames)
	if err == nil {
		err = j.patiently(func() error { return j.admit(s) })
	}
	if err != nil {
		return errors.Join(err, s.file.Close())
	}
	if err := j.syncDir(); err != nil {
		return err
	}
	j.unsettledDrop = false
	if err := j.raiseWatermark(); err != nil {
		return err
	}
	return j.watermark.file.SyncData()
}

// admit gives a new segment its name, and makes it the newest.
func (j *Journal) admit(s *segment) error {
	j.naming.Lock()
	defer j.naming.Unlock()
	if err := j.rename(s, j.suffix); err != nil {
		return err
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.segments = append(j.segments, s)
	return nil
}

// ReadAt fills p from a position inside a record. It verifies nothing, and fails
// if the position is dropped meanwhile.
func (j *Journal) ReadAt(p []byte, position int64) error {
	s := j.holder(position)
	if s == nil {
		return fmt.Errorf("position %d has been dropped", position)
	}
	return s.readAt(p, position-s.start)
}

// PathOf names the file that holds a position, or else the oldest file.
func (j *Journal) PathOf(position int64) string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.segments[max(j.indexOf(position), 0)].path()
}

func (j *Journal) holder(position int64) *segment {
	j.mu.Lock()
	defer j.mu.Unlock()
	if i := j.indexOf(position); i >= 0 {
		return j.segments[i]
	}
	return nil
}

// indexOf returns the index of the segment that has a position, or -1.
func (j *Journal) indexOf(position int64) int {
	return sort.Search(len(j.segments), func(i int) bool { return j.segments[i].start > position }) - 1
}

// CanDrop reports whether Drop would free anything.
func (j *Journal) CanDrop(before int64) bool { return j.indexOf(before) > 0 }

// Drop lets go of the files that end before a position. They go oldest first, each
// durably before the next, so a crash leaves no gap.
func (j *Journal) Drop(before int64) error {
	for j.CanDrop(before) {
		if err := j.settleDrop(); err != nil {
			return err
		}
		s := j.segments[0]
		if err := j.patiently(j.retireOldest); err != nil {
			return err
		}
		j.unsettledDrop = true
		if err := s.close(); err != nil {
			return err
		}
		dropped := spare{s.path(), s.size}
		if len(j.spares) >= maxSpares || s.size > 2*j.options.SegmentBytes {
			// The next new file syncs the directory anyway, and mostly comes first.
			if err := j.remove(dropped); err != nil {
				return err
			}
			continue
		}
		// A file must have lost its name for good before it is written over.
		if err := j.settleDrop(); err != nil {
			return err
		}
		j.spares = append(j.spares, dropped)
	}
	return nil
}

func (j *Journal) settleDrop() error {
	if !j.unsettledDrop {
		return nil
	}
	j.unsettledDrop = false
	return j.syncDir()
}

func (j *Journal) retireOldest() error {
	j.naming.Lock()
	defer j.naming.Unlock()
	if err := j.rename(j.segments[0], spareSuffix); err != nil {
		return err
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.segments = slices.Delete(j.segments, 0, 1)
	return nil
}

// DiskBytes returns the space that the journal's records take.
func (j *Journal) DiskBytes() int64 { return j.diskBytes.Load() }

// Close ends the journal with an empty record, which Open does not show. Damage
// to the one before it then cannot pass for a write that a crash cut short, even
// to a release that reads no watermark.
func (j *Journal) Close() (err error) {
	if j.unsealed {
		j.options.AwaitSpace = nil
		_, err = j.Append()
		if err == nil {
			err = j.watermark.file.SyncData()
		}
		if store.IsDiskFull(err) {
			err = nil
		}
	}
	j.mu.Lock()
	segments := j.segments
	j.segments = nil
	j.mu.Unlock()
	for _, s := range segments {
		err = errors.Join(err, s.close())
	}
	if j.watermark != nil {
		err = errors.Join(err, j.watermark.file.Close())
	}
	j.watermark = nil
	j.unsealed = false
	return err
}
