package journal

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// A segment is one file, named for the position of its first byte. It is a run of
// frames, and then zeros or what the file held before. A frame is, big-endian:
//
//	CRC-32C of the rest 4, tag 8, length of the record 4, record
//
// The first frame is the header, whose record is the segment's position. Its tag
// is random, and is that of every later frame. Neither an earlier use of the file
// nor a client's value can therefore pass for a frame.
type segment struct {
	file  vfs.File
	path  string
	start int64
	size  int64 // Of the file.
	tag   tag
}

type tag [8]byte

const (
	tagOffset        = 4
	lengthOffset     = 12
	frameHeaderBytes = 16

	// unknownEnd stands for the end of the newest segment.
	unknownEnd = -1
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func newTag() tag { return tag(binary.BigEndian.AppendUint64(nil, rand.Uint64())) }

func openSegment(fs vfs.FS, path string, start int64) (*segment, error) {
	file, err := fs.OpenReadWrite(path, vfs.WriteCategoryUnspecified)
	if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &segment{file: file, path: path, start: start, size: info.Size()}, nil
}

func (s *segment) header() []byte { return binary.BigEndian.AppendUint64(nil, uint64(s.start)) }

func (s *segment) readAt(p []byte, offset int64) error {
	if n, err := s.file.ReadAt(p, offset); n < len(p) {
		return fmt.Errorf("read %s: %w", s.path, errors.Join(err, io.ErrUnexpectedEOF))
	}
	return nil
}

func appendFrame(b []byte, t tag, parts [][]byte) []byte {
	start := len(b)
	b = append(b, make([]byte, frameHeaderBytes)...)
	for _, part := range parts {
		b = append(b, part...)
	}
	frame := b[start:]
	copy(frame[tagOffset:], t[:])
	binary.BigEndian.PutUint32(frame[lengthOffset:], uint32(len(frame)-frameHeaderBytes))
	binary.BigEndian.PutUint32(frame, crc32.Checksum(frame[tagOffset:], castagnoli))
	return b
}

// parseFrame returns the record of the frame that b starts with, if it is whole.
func parseFrame(b []byte, t tag) (record []byte, ok bool) {
	if len(b) < frameHeaderBytes || tag(b[tagOffset:]) != t {
		return nil, false
	}
	end := frameHeaderBytes + int64(binary.BigEndian.Uint32(b[lengthOffset:]))
	if end > int64(len(b)) || crc32.Checksum(b[tagOffset:end], castagnoli) != binary.BigEndian.Uint32(b) {
		return nil, false
	}
	return b[frameHeaderBytes:end], true
}

// replay reads the file into data, visits its records, and returns the position
// after them. That must be until, where the next segment starts.
func (s *segment) replay(data []byte, until int64, visit func(int64, []byte) error) (end int64, err error) {
	if err := s.readAt(data, 0); err != nil {
		return 0, err
	}
	copy(s.tag[:], data[min(tagOffset, len(data)):])
	header, ok := parseFrame(data, s.tag)
	if !ok || !bytes.Equal(header, s.header()) {
		return 0, s.damagedAt(0)
	}
	offset := frameHeaderBytes + len(header)
	for {
		record, ok := parseFrame(data[offset:], s.tag)
		if !ok {
			break
		}
		if offset += frameHeaderBytes; len(record) > 0 {
			if err := visit(s.start+int64(offset), record); err != nil {
				return 0, err
			}
		}
		offset += len(record)
	}
	end = s.start + int64(offset)
	if (until != unknownEnd && until != end) || s.hasFrame(data[offset:]) {
		return 0, s.damagedAt(offset)
	}
	return end, nil
}

// hasFrame tells damage from a write that a crash cut short. Each frame is synced
// before the next is written, so no whole one can follow a torn one.
func (s *segment) hasFrame(rest []byte) bool {
	for len(rest) >= frameHeaderBytes {
		at := bytes.Index(rest[tagOffset:], s.tag[:])
		if at < 0 {
			break
		}
		if _, ok := parseFrame(rest[at:], s.tag); ok {
			return true
		}
		rest = rest[at+1:]
	}
	return false
}

func (s *segment) damagedAt(offset int) error {
	return fmt.Errorf("the file %s is %w at byte %d, or the one after it is missing", s.path, ErrDamaged, offset)
}
