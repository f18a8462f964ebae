package journal

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"
)

const (
	format1Suffix = ".log"
	// format2Suffix is one that the programs which clean up logs leave alone.
	format2Suffix = ".raft"
	spareSuffix   = ".spare"
)

// PlaceholderSuffixes returns the suffixes of the files that may leave an empty one
// behind when they are renamed or removed. Open removes those. The release of
// format 1 would take an empty file with its suffix for damage.
func PlaceholderSuffixes() []string { return []string{format2Suffix, spareSuffix} }

// spare is a dropped file that waits to be written over.
type spare struct {
	path string
	size int64
}

func (j *Journal) path(start int64, suffix string) string {
	return j.options.FS.PathJoin(j.options.Dir, fmt.Sprintf("%016x%s", start, suffix))
}

func (j *Journal) watermarkPath() string { return j.options.FS.PathJoin(j.options.Dir, watermarkName) }

// segmentStart returns the position that a segment's name stands for.
func segmentStart(name string) (start int64, ok bool) {
	suffix := path.Ext(name)
	start, err := strconv.ParseInt(strings.TrimSuffix(name, suffix), 16, 64)
	return start, err == nil && (suffix == format1Suffix || suffix == format2Suffix)
}

// list opens the segments in order, and notes the spares.
func (j *Journal) list() error {
	names, err := j.options.FS.List(j.options.Dir)
	if err != nil {
		return err
	}
	slices.Sort(names)
	for _, name := range names {
		path := j.options.FS.PathJoin(j.options.Dir, name)
		start, isSegment := segmentStart(name)
		// A power cut in the middle of UseFormat2 may leave a file with both names.
		_, renamed := slices.BinarySearch(names, strings.TrimSuffix(name, format1Suffix)+format2Suffix)
		switch {
		case strings.HasSuffix(name, spareSuffix), isSegment && renamed:
			j.spares = append(j.spares, spare{path: path})
		case isSegment:
			s, err := openSegment(j.options.FS, path, start)
			if err != nil {
				return err
			}
			j.segments = append(j.segments, s)
			j.diskBytes.Add(s.size)
		}
	}
	return j.skipPlaceholders()
}

// skipPlaceholders makes spares of the empty files that dropped segments have left.
// Those come before all that are in use.
func (j *Journal) skipPlaceholders() error {
	for len(j.segments) > 1 && j.segments[0].size == 0 && strings.HasSuffix(j.segments[0].path(), format2Suffix) {
		s := j.segments[0]
		j.segments = j.segments[1:]
		j.spares = append(j.spares, spare{path: s.path()})
		if err := s.close(); err != nil {
			return err
		}
	}
	return nil
}

// rename needs j.naming held, and the directory synced afterwards.
func (j *Journal) rename(s *segment, suffix string) error {
	from := s.path()
	to := j.path(s.start, suffix)
	if from == to {
		return nil
	}
	err := j.options.FS.Rename(from, to)
	if errors.Is(err, fs.ErrNotExist) {
		return missing(from)
	}
	if err == nil {
		s.name.Store(&to)
	}
	return err
}

func (j *Journal) syncDir() error {
	dir, err := j.options.FS.OpenDir(j.options.Dir)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

func (j *Journal) listed() []*segment {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.segments)
}

// UseFormat2 gives the files names that a release of format 1 would not find. It
// syncs nothing: Open takes any mixture of names, and finishes the job.
func (j *Journal) UseFormat2() error {
	j.naming.Lock()
	defer j.naming.Unlock()
	j.suffix = format2Suffix
	for _, s := range j.listed() {
		if err := j.rename(s, j.suffix); err != nil {
			return err
		}
	}
	return nil
}

// Verify reports a file that has been removed or cut short while it was open.
// Writes to such a file succeed, and are gone at the next start.
func (j *Journal) Verify() error {
	j.naming.Lock()
	defer j.naming.Unlock()
	for _, s := range j.listed() {
		synced := s.syncedBytes.Load()
		info, err := j.options.FS.Stat(s.path())
		switch {
		case errors.Is(err, fs.ErrNotExist):
			return missing(s.path())
		case err != nil:
			return err
		case info.Size() < synced:
			return fmt.Errorf("the file %s is %w: it has been cut from %d bytes to %d", s.path(), ErrDamaged, synced, info.Size())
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
	if err := j.options.FS.Remove(s.path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// SetAside moves a journal that is not open into a directory of the given name
// inside its own. The watermark goes last, so that a part never passes for the whole.
func SetAside(o Options, name string) (aside string, err error) {
	j := newJournal(o)
	aside = o.FS.PathJoin(o.Dir, name)
	names, err := o.FS.List(o.Dir)
	if err != nil {
		return "", err
	}
	if err := o.FS.MkdirAll(aside, 0o700); err != nil {
		return "", err
	}
	slices.Sort(names)
	for _, name := range names {
		if _, isSegment := segmentStart(name); !isSegment && name != watermarkName {
			continue
		}
		if err := o.FS.Rename(o.FS.PathJoin(o.Dir, name), o.FS.PathJoin(aside, name)); err != nil {
			return "", err
		}
		if err := j.syncDir(); err != nil {
			return "", err
		}
	}
	return aside, nil
}
