package journal

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"sync"
	"sync/atomic"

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
	name  atomic.Pointer[string]
	start int64
	size  int64 // Of the file.
	tag   tag
	// syncedBytes is the least that the file must hold.
	syncedBytes atomic.Int64

	// reading keeps the file open under its readers.
	reading sync.RWMutex
	closed  bool
}

type tag [8]byte

const (
	tagOffset        = 4
	lengthOffset     = 12
	frameHeaderBytes = 16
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
	s := &segment{file: file, start: start, size: info.Size()}
	s.name.Store(&path)
	return s, nil
}

func (s *segment) path() string { return *s.name.Load() }

func (s *segment) close() error {
	s.reading.Lock()
	defer s.reading.Unlock()
	s.closed = true
	return s.file.Close()
}

func (s *segment) writeAndSync(frame []byte, offset int64) error {
	if _, err := s.file.WriteAt(frame, offset); err != nil {
		return err
	}
	if err := s.file.SyncData(); err != nil {
		return fmt.Errorf("sync %s: %w", s.path(), err)
	}
	s.syncedBytes.Store(offset + int64(len(frame)))
	return nil
}

// zero writes zeros to [from, to), and does not sync them.
func (s *segment) zero(from, to int64) error {
	if from == to {
		return nil
	}
	_, err := s.file.WriteAt(make([]byte, to-from), from)
	return err
}

func (s *segment) header() []byte { return binary.BigEndian.AppendUint64(nil, uint64(s.start)) }

func (s *segment) readAt(p []byte, offset int64) error {
	s.reading.RLock()
	defer s.reading.RUnlock()
	if s.closed {
		return fmt.Errorf("%s has been dropped", s.path())
	}
	n, err := s.file.ReadAt(p, offset)
	switch {
	case n == len(p):
		return nil
	case err == nil || errors.Is(err, io.EOF):
		return s.damagedAt(int(offset) + n)
	default:
		return fmt.Errorf("read %s: %w", s.path(), err)
	}
}

func appendFrame(b []byte, t tag, parts [][]byte) []byte {
	start := len(b)
	b = append(b, make([]byte, frameHeaderBytes)...)
	for _, part := range parts {
		b = append(b, part...)
	}
	sealFrame(b[start:], t)
	return b
}

// sealFrame fills in the header of a frame whose record is in place.
func sealFrame(frame []byte, t tag) {
	copy(frame[tagOffset:], t[:])
	binary.BigEndian.PutUint32(frame[lengthOffset:], uint32(len(frame)-frameHeaderBytes))
	binary.BigEndian.PutUint32(frame, crc32.Checksum(frame[tagOffset:], castagnoli))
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

// replay reads the file into data and visits its records. It returns the position
// after them, and the frame just before that.
func (s *segment) replay(data []byte, visit func(int64, []byte) error) (end int64, lastFrame []byte, err error) {
	if err := s.readAt(data, 0); err != nil {
		return 0, nil, err
	}
	copy(s.tag[:], data[min(tagOffset, len(data)):])
	header, ok := parseFrame(data, s.tag)
	if !ok || !bytes.Equal(header, s.header()) {
		return 0, nil, s.damagedAt(0)
	}
	offset := frameHeaderBytes + len(header)
	lastFrame = data[:offset]
	for {
		record, ok := parseFrame(data[offset:], s.tag)
		if !ok {
			break
		}
		if len(record) > 0 {
			if err := visit(s.start+int64(offset+frameHeaderBytes), record); err != nil {
				return 0, nil, err
			}
		}
		lastFrame = data[offset:][:frameHeaderBytes+len(record)]
		offset += len(lastFrame)
	}
	if s.hasFrame(data[offset:]) {
		return 0, nil, s.damagedAt(offset)
	}
	s.syncedBytes.Store(int64(offset))
	return s.start + int64(offset), lastFrame, nil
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
	return fmt.Errorf("the file %s is %w at byte %d", s.path(), ErrDamaged, offset)
}
