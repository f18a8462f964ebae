package archive

import (
	"context"
	"errors"
	"io"
	"io/fs"

	"filippo.io/age"
	"golang.org/x/sync/errgroup"

	"github.com/tenure-db/tenure/internal/archive/target"
	"github.com/tenure-db/tenure/internal/backup"
)

// readsAtOnce is how many files are fetched together, to hide the target's latency.
const readsAtOnce = 8

// Reader restores and verifies a backup.
type Reader struct {
	Target target.Target
	// Identities decrypt it, if it is encrypted.
	Identities []age.Identity
	// Dir holds a base and its segments while they are in use, in files that
	// have no name. Empty means os.TempDir.
	Dir string
	// Progress must not be nil.
	Progress backup.Progress
}

// readEach visits files in order, until one cannot be read or visit fails.
func readEach(ctx context.Context, t target.Target, files []numberedFile, visit func(numberedFile, []byte) error) error {
	for len(files) > 0 {
		batch := files[:min(len(files), readsAtOnce)]
		files = files[len(batch):]
		data := make([][]byte, len(batch))
		errs := make([]error, len(batch))
		var group errgroup.Group
		for i, file := range batch {
			group.Go(func() error {
				data[i], errs[i] = t.Read(ctx, file.name)
				return nil
			})
		}
		_ = group.Wait() // Each error is kept for its turn.
		for i, file := range batch {
			if errs[i] != nil {
				return errs[i]
			}
			if err := visit(file, data[i]); err != nil {
				return err
			}
		}
	}
	return nil
}

// fetchBase writes a base's snapshot to dst.
func (r *Reader) fetchBase(ctx context.Context, base Base, dst io.Writer) error {
	files := make([]numberedFile, base.Parts)
	for i := range files {
		files[i] = numberedFile{name: pairName(partsFolder, base.Segment, uint64(i)), last: uint64(i)}
	}
	var plain []byte
	var done int64
	err := readEach(ctx, r.Target, files, func(file numberedFile, data []byte) error {
		var header partHeader
		part, _, err := cutRecord(file.name, data, &header)
		if err != nil {
			return err
		}
		if header != (partHeader{Base: base.Segment, Part: int(file.last)}) {
			return damagedf("%s holds part %d of base %d", file.name, header.Part, header.Base)
		}
		body, err := part.decrypt(file.name, r.Identities)
		if err != nil {
			return err
		}
		plain, err = decompress(file.name, body, plain)
		if err != nil {
			return err
		}
		done += int64(len(plain))
		r.Progress("fetching the base", done, base.Bytes)
		_, err = dst.Write(plain)
		return err
	})
	if errors.Is(err, fs.ErrNotExist) {
		return damagedf("%v", err)
	}
	return err
}

// errEnough is how a visitor ends a walk early.
var errEnough = errors.New("read enough")

// walkSegments visits the segments from first to last, having checked that each follows the one before.
func (r *Reader) walkSegments(ctx context.Context, listed segmentFiles, first, last uint64, visit func(name string, s segment) error) error {
	next := first
	var previous string
	var done, total int64
	for _, file := range listed.from(first) {
		if file.first <= last {
			total += file.size
		}
	}
	visitFile := func(file numberedFile, data []byte) error {
		if file.first > next {
			return damagedf("%s", describeMissing(next, file.first-1))
		}
		done += file.size
		r.Progress("fetching segments", done, max(total, done))
		segments, fault := parseSegments(file, data)
		for _, s := range segments {
			if s.Number < next {
				continue
			}
			if next > first && s.Previous != previous {
				return damagedf("segment %d, in %s, does not follow the one before it", s.Number, file.name)
			}
			if err := visit(file.name, s); err != nil {
				return err
			}
			previous = s.sum
			next++
			if next > last {
				return errEnough
			}
		}
		return fault
	}
	for relistedAt := uint64(0); next <= last; {
		err := readEach(ctx, r.Target, listed.from(next), visitFile)
		switch {
		case errors.Is(err, errEnough):
			return nil
		case err != nil && !errors.Is(err, fs.ErrNotExist):
			return err
		case relistedAt == next:
			return damagedf("%s", describeMissing(next, next))
		}
		// The runner may have moved the segment into a pack.
		relistedAt = next
		listed, _, err = listSegments(ctx, r.Target)
		if err != nil {
			return err
		}
	}
	return nil
}
