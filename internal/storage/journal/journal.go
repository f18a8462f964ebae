// Package journal is the disk under the raft log: a sequence of records that
// grows at one end and is dropped at the other. A record is written once, and is
// durable, whole, when Append returns. Damage is reported, and never taken for
// the end of the journal, except in a last record that no Close followed.
package journal

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"sort"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// ErrDamaged means that something which was durable is missing or has changed.
var ErrDamaged = errors.New("damaged")

const (
	defaultSegmentBytes = 4 << 20
	// maxSpares bounds the dropped files that are kept to be written over. That
	// changes no metadata, so a sync has only the data to write.
	maxSpares = 16

	segmentSuffix, spareSuffix = ".log", ".spare"
)

// Options configure a Journal.
type Options struct {
	FS  vfs.FS
	Dir string
	// SegmentBytes is the size at which a file is full (4 MiB).
	SegmentBytes int64
}

// Journal has one writer, and any number of goroutines that call ReadAt and
// DiskBytes. After an error from any other method it can only be closed.
//
// A position is a count of bytes since the journal began.
type Journal struct {
	Options
	end       int64
	unsealed  bool // The last record has none after it to vouch for it.
	spares    []spare
	frame     []byte
	diskBytes atomic.Int64

	mu       sync.RWMutex
	segments []*segment
}

type spare struct {
	path string
	size int64
}

// Open opens the journal in an existing directory, and shows each record to
// visit, oldest first. It changes nothing unless all are in order.
func Open(o Options, visit func(position int64, record []byte) error) (_ *Journal, err error) {
	o.SegmentBytes = cmp.Or(o.SegmentBytes, defaultSegmentBytes)
	j := &Journal{Options: o}
	defer func() {
		if err != nil {
			err = errors.Join(err, j.Close())
		}
	}()
	if err := j.list(); err != nil {
		return nil, err
	}
	var scratch []byte
	for i, s := range j.segments {
		until := int64(unknownEnd)
		if i+1 < len(j.segments) {
			until = j.segments[i+1].start
		}
		scratch = slices.Grow(scratch[:0], int(s.size))[:s.size]
		if j.end, err = s.replay(scratch, until, visit); err != nil {
			return nil, err
		}
	}
	if len(j.segments) == 0 {
		return j, errors.Join(j.DropSpares(), j.roll())
	}
	// A process that was killed can leave what it wrote readable, but not durable.
	return j, errors.Join(j.newest().file.SyncData(), j.syncDir(), j.DropSpares())
}

// list opens the segments in order, and notes the spares.
func (j *Journal) list() error {
	names, err := j.FS.List(j.Dir)
	if err != nil {
		return err
	}
	slices.Sort(names)
	for _, name := range names {
		path := j.FS.PathJoin(j.Dir, name)
		number, isSegment := strings.CutSuffix(name, segmentSuffix)
		if start, err := strconv.ParseInt(number, 16, 64); isSegment && err == nil {
			s, err := openSegment(j.FS, path, start)
			if err != nil {
				return err
			}
			j.segments = append(j.segments, s)
			j.diskBytes.Add(s.size)
		} else if strings.HasSuffix(name, spareSuffix) {
			j.spares = append(j.spares, spare{path: path})
		}
	}
	return nil
}

func (j *Journal) path(start int64, suffix string) string {
	return j.FS.PathJoin(j.Dir, fmt.Sprintf("%016x%s", start, suffix))
}

func (j *Journal) newest() *segment { return j.segments[len(j.segments)-1] }

// End returns a position that is after every record so far.
func (j *Journal) End() int64 { return j.end }

// Append adds a record that is the concatenation of parts, and returns its position.
func (j *Journal) Append(parts ...[]byte) (position int64, err error) {
	j.unsealed = false
	if j.end-j.newest().start >= j.SegmentBytes {
		if err := j.roll(); err != nil {
			return 0, err
		}
	}
	position = j.end + frameHeaderBytes
	if err := j.write(j.newest(), parts...); err != nil {
		return 0, err
	}
	j.unsealed = true
	return position, nil
}

func (j *Journal) write(s *segment, parts ...[]byte) error {
	frame := appendFrame(j.frame[:0], s.tag, parts)
	if len(frame) > math.MaxUint32 {
		return fmt.Errorf("a record of %d bytes is too long", len(frame))
	}
	offset, length := j.end-s.start, int64(len(frame))
	// A sync costs more when the file has grown, so small records grow it for
	// those that follow.
	if ahead := j.SegmentBytes / 32; offset+length > s.size && length < ahead/8 {
		frame = append(frame, make([]byte, ahead)...)
	}
	if int64(cap(frame)) <= j.SegmentBytes {
		j.frame = frame
	}
	if _, err := s.file.WriteAt(frame, offset); err != nil {
		return err
	}
	grown := max(offset+int64(len(frame))-s.size, 0)
	s.size += grown
	j.diskBytes.Add(grown)
	j.end += length
	return s.file.SyncData()
}

// roll starts a segment. The file gets its name only once its header is durable.
func (j *Journal) roll() error {
	path := j.path(j.end, spareSuffix)
	if n := len(j.spares); n > 0 {
		path, j.spares = j.spares[n-1].path, j.spares[:n-1]
	}
	s, err := openSegment(j.FS, path, j.end)
	if err != nil {
		return err
	}
	j.mu.Lock()
	j.segments = append(j.segments, s)
	j.mu.Unlock()
	s.path, s.tag = j.path(s.start, segmentSuffix), newTag()
	if err := j.write(s, s.header()); err != nil {
		return err
	}
	return j.rename(path, s.path)
}

func (j *Journal) rename(from, to string) error {
	if err := j.FS.Rename(from, to); err != nil {
		return err
	}
	return j.syncDir()
}

func (j *Journal) syncDir() error {
	dir, err := j.FS.OpenDir(j.Dir)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// ReadAt fills p from a position inside a record. It verifies nothing.
func (j *Journal) ReadAt(p []byte, position int64) error {
	j.mu.RLock()
	defer j.mu.RUnlock()
	i := j.holder(position)
	if i < 0 {
		return fmt.Errorf("position %d has been dropped", position)
	}
	return j.segments[i].readAt(p, position-j.segments[i].start)
}

// holder returns the index of the segment that has a position, or -1.
func (j *Journal) holder(position int64) int {
	return sort.Search(len(j.segments), func(i int) bool { return j.segments[i].start > position }) - 1
}

// CanDrop reports whether Drop would free anything.
func (j *Journal) CanDrop(before int64) bool { return j.holder(before) > 0 }

// Drop lets go of the files that end before a position. They go oldest first,
// each durably, so a crash leaves no gap.
func (j *Journal) Drop(before int64) error {
	for j.CanDrop(before) {
		j.mu.Lock()
		s := j.segments[0]
		j.segments = slices.Delete(j.segments, 0, 1)
		j.mu.Unlock()
		dropped := spare{j.path(s.start, spareSuffix), s.size}
		if err := errors.Join(s.file.Close(), j.rename(s.path, dropped.path)); err != nil {
			return err
		}
		if len(j.spares) < maxSpares && s.size <= 2*j.SegmentBytes {
			j.spares = append(j.spares, dropped)
		} else if err := j.remove(dropped); err != nil {
			return err
		}
	}
	return nil
}

// DropSpares gives back the space that Drop kept for reuse.
func (j *Journal) DropSpares() (err error) {
	for _, s := range j.spares {
		err = errors.Join(err, j.remove(s))
	}
	j.spares = nil
	return err
}

func (j *Journal) remove(s spare) error {
	j.diskBytes.Add(-s.size)
	return j.FS.Remove(s.path)
}

// DiskBytes returns the space that the journal's files take.
func (j *Journal) DiskBytes() int64 { return j.diskBytes.Load() }

// Close ends the journal with an empty record, which Open does not show. Damage
// to the one before it then cannot pass for a write that a crash cut short.
func (j *Journal) Close() (err error) {
	if j.unsealed {
		_, err = j.Append()
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, s := range j.segments {
		err = errors.Join(err, s.file.Close())
	}
	j.segments, j.unsealed = nil, false
	return err
}
