package journal

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"

	"github.com/cockroachdb/pebble/v2/vfs"
)

const (
	watermarkName  = "SYNCED"
	watermarkBytes = frameHeaderBytes + 16
)

// A watermark is a file that says how far the journal has been synced. Without
// one, a journal that has lost its end would look like one that ends there.
//
// It is written after each sync, and is itself synced only when a segment begins
// and at Close. So it is exact after a kill, may lag after a power cut, and is
// never ahead. A release of format 1 ignores it, and leaves it lagging too.
//
// It holds one frame: the start of the newest segment 8, the end 8.
type watermark struct {
	file  vfs.File
	frame [watermarkBytes]byte
}

// level is what a watermark says.
type level struct{ segment, end int64 }

// readWatermark returns ErrDamaged if the file is missing or makes no sense.
func readWatermark(fsys vfs.FS, path string) (level, error) {
	file, err := fsys.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return level{}, missing(path)
	}
	if err != nil {
		return level{}, err
	}
	data, err := io.ReadAll(io.LimitReader(file, watermarkBytes))
	if err := errors.Join(err, file.Close()); err != nil {
		return level{}, err
	}
	record, ok := parseFrame(data, tag{})
	if !ok || len(record) != watermarkBytes-frameHeaderBytes {
		return level{}, fmt.Errorf("the file %s is %w", path, ErrDamaged)
	}
	return level{int64(binary.BigEndian.Uint64(record)), int64(binary.BigEndian.Uint64(record[8:]))}, nil
}

func (w *watermark) raise(segment, end int64) error {
	binary.BigEndian.PutUint64(w.frame[frameHeaderBytes:], uint64(segment))
	binary.BigEndian.PutUint64(w.frame[frameHeaderBytes+8:], uint64(end))
	sealFrame(w.frame[:], tag{})
	_, err := w.file.WriteAt(w.frame[:], 0)
	return err
}
