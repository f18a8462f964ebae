package journal

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// Open opens the journal in an existing directory, and shows each record to
// visit, oldest first. It changes nothing unless all are in order.
func Open(o Options, visit func(position int64, record []byte) error) (*Journal, error) {
	j := newJournal(o)
	if err := j.open(visit); err != nil {
		return nil, errors.Join(err, j.Close())
	}
	j.options.AwaitSpace = o.AwaitSpace
	return j, nil
}

// newJournal returns a journal that does not wait for a full disk.
func newJournal(o Options) *Journal {
	o.SegmentBytes = cmp.Or(o.SegmentBytes, defaultSegmentBytes)
	o.AwaitSpace = nil
	j := &Journal{options: o, suffix: format1Suffix}
	if o.Format2 {
		j.suffix = format2Suffix
	}
	return j
}

func (j *Journal) open(visit func(int64, []byte) error) error {
	if err := j.list(); err != nil {
		return err
	}
	// The watermark is durable before any file has the suffix of format 2.
	needsWatermark := slices.ContainsFunc(j.segments, func(s *segment) bool { return strings.HasSuffix(s.path(), format2Suffix) })
	synced, err := readWatermark(j.options.FS, j.watermarkPath())
	if err != nil && (needsWatermark || !errors.Is(err, ErrDamaged)) {
		return err
	}
	// A placeholder that is left alone is not the file to blame.
	if len(j.segments) == 1 && j.newest().size == 0 && j.newest().start < synced.segment {
		return missing(j.path(synced.segment, j.suffix))
	}
	lastFrame, err := j.replay(visit)
	if err != nil {
		return err
	}
	if err := j.checkReaches(synced); err != nil {
		return err
	}

	// Spares go first, so that a full disk has room for the rest.
	if err := j.DropSpares(); err != nil {
		return err
	}
	// A process that was killed can leave its last frame readable but not durable.
	// If its sync failed, Linux even takes the pages for clean, and a sync alone
	// would write nothing.
	if j.end > synced.end {
		if err := j.newest().writeAndSync(lastFrame, j.end-int64(len(lastFrame))-j.newest().start); err != nil {
			return err
		}
	}
	if err := j.syncDir(); err != nil {
		return err
	}
	if err := j.openWatermark(); err != nil {
		return err
	}
	if len(j.segments) == 0 {
		return j.roll(nil)
	}
	if j.options.Format2 {
		return j.UseFormat2()
	}
	return nil
}

// replay visits every record, sets the end, and returns the frame just before it.
func (j *Journal) replay(visit func(int64, []byte) error) (lastFrame []byte, err error) {
	var data []byte
	for i, s := range j.segments {
		if i > 0 && s.start != j.end {
			return nil, j.lostAfter(j.segments[i-1], s.start, j.isFull(j.segments[i-1], j.end))
		}
		data = slices.Grow(data[:0], int(s.size))[:s.size]
		j.end, lastFrame, err = s.replay(data, visit)
		if err != nil {
			return nil, err
		}
	}
	return lastFrame, nil
}

func (j *Journal) checkReaches(synced level) error {
	switch {
	case j.end >= synced.end:
		return nil
	case len(j.segments) == 0:
		return missing(j.path(synced.segment, j.suffix))
	default:
		return j.lostAfter(j.newest(), synced.end, synced.segment > j.newest().start && j.isFull(j.newest(), j.end))
	}
}

// lostAfter describes a gap between the end, which is in s, and a later position.
func (j *Journal) lostAfter(s *segment, position int64, fileIsMissing bool) error {
	if fileIsMissing {
		return missing(j.path(j.end, j.suffix))
	}
	return fmt.Errorf("the file %s is %w: its records end at byte %d, and %d bytes that were synced after them are lost",
		s.path(), ErrDamaged, j.end-s.start, position-j.end)
}

func missing(path string) error {
	return fmt.Errorf("it is %w: the file %s is missing", ErrDamaged, path)
}

func (j *Journal) openWatermark() error {
	file, err := j.options.FS.OpenReadWrite(j.watermarkPath(), vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	}
	j.watermark = &watermark{file: file}
	var newest int64
	if len(j.segments) > 0 {
		newest = j.newest().start
	}
	if err := j.watermark.raise(newest, j.end); err != nil {
		return err
	}
	if err := file.SyncData(); err != nil {
		return err
	}
	return j.syncDir()
}

// Salvage reads a damaged journal and changes nothing. It shows visit the whole
// records of each file up to the first that is not, and calls gap wherever some
// may be missing.
func Salvage(o Options, visit func(position int64, record []byte) error, gap func()) error {
	j := newJournal(o)
	err := j.list()
	for i := 0; err == nil && i < len(j.segments); i++ {
		s := j.segments[i]
		if s.start != j.end {
			gap()
		}
		j.end, _, err = s.replay(make([]byte, s.size), visit)
		if errors.Is(err, ErrDamaged) {
			err = nil
		}
	}
	return errors.Join(err, j.Close())
}
