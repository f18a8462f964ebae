package archive

import (
	"context"
	"errors"

	"github.com/tenure-db/tenure/internal/archive/target"
)

// A pack is made once it would reach either of these.
const (
	packSegments = 600
	packBytes    = 8 << 20
)

// pack joins runs of single segments into larger files, which are quicker to list
// and to fetch. It leaves the last segment alone: that is the name at which a
// runner that was replaced without knowing it is stopped.
//
// It returns the damage that it came across. A group that has some stays unpacked.
func pack(ctx context.Context, t target.Target, files segmentFiles) (problems []Problem, err error) {
	var group []numberedFile
	var size int64
	for i, file := range files[:max(len(files)-1, 0)] {
		if file.first != file.last {
			continue
		}
		group = append(group, file)
		size += file.size
		next := files[i+1]
		if len(group) < packSegments && size+next.size <= packBytes && next.last == file.last+1 {
			continue
		}
		found, err := packGroup(ctx, t, group, size)
		problems = append(problems, found...)
		if err != nil {
			return problems, err
		}
		group = nil
		size = 0
	}
	return problems, nil
}

func packGroup(ctx context.Context, t target.Target, group []numberedFile, size int64) (problems []Problem, err error) {
	if len(group) == 1 {
		return nil, nil
	}
	joined := make([]byte, 0, size)
	err = readEach(ctx, t, group, func(file numberedFile, data []byte) error {
		joined = append(joined, data...)
		_, err := parseSegments(file, data)
		if errors.Is(err, ErrDamaged) {
			problems = append(problems, Problem{Segment: file.first, Text: err.Error()})
			return nil
		}
		return err
	})
	if err != nil || len(problems) > 0 {
		return problems, err
	}
	if err := createOnce(ctx, t, pairName(segmentsFolder, group[0].first, group[len(group)-1].last), joined); err != nil {
		return nil, err
	}
	return nil, deleteAll(ctx, t, group)
}
