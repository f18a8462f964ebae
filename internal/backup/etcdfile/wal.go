package etcdfile

import (
	"bufio"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"slices"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// Kinds of record in etcd's write-ahead log.
const (
	identityRecord = 1
	entryRecord    = 2
	stateRecord    = 3
	crcRecord      = 4
	snapshotRecord = 5
)

const (
	frameBytes  = 8
	sectorBytes = 512
)

// walReader reads the records of a log. A segment is a run of frames, each a
// length and a padded record, followed by zeros. One CRC runs through the
// records of all the segments.
type walReader struct {
	visit func(kind uint64, data []byte) error
	crc   uint32
	buf   []byte
}

// errTorn marks a record that was being written when etcd stopped.
var errTorn = errors.New("its last record is incomplete")

func readWAL(fs vfs.FS, segments []string, visit func(kind uint64, data []byte) error) error {
	r := walReader{visit: visit}
	for i, path := range segments {
		err := r.readFile(fs, path)
		// A torn record was never synced, so nobody was told of it.
		if errors.Is(err, errTorn) && i == len(segments)-1 {
			return nil
		}
		if err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
	}
	return nil
}

func (r *walReader) readFile(fs vfs.FS, path string) error {
	f, size, err := openSized(fs, path)
	if err != nil {
		return err
	}
	return errors.Join(r.readSegment(bufio.NewReaderSize(f, flushBytes), size), f.Close())
}

func (r *walReader) readSegment(in io.Reader, size int64) error {
	var frame [frameBytes]byte
	for offset := int64(0); offset < size; offset += int64(len(r.buf)) {
		offset += frameBytes
		if offset > size {
			return errTorn
		}
		if _, err := io.ReadFull(in, frame[:]); err != nil {
			return err
		}
		// The top byte of the length says how much padding follows the record.
		length := int64(le.Uint64(frame[:]) << 8 >> 8)
		padding := int64(frame[7] & 7)
		if length == 0 {
			return nil
		}
		if length+padding > size-offset {
			return errTorn
		}
		r.buf = slices.Grow(r.buf[:0], int(length+padding))[:length+padding]
		if _, err := io.ReadFull(in, r.buf); err != nil {
			return err
		}
		record, ok := parseFields(r.buf[:length])
		if !ok || !r.follows(&record) {
			if hasBlankSector(r.buf, offset) {
				return errTorn
			}
			return corruptf("the record at offset %d fails its checksum", offset)
		}
		if err := r.visit(record.ints[recordType], record.bytes[recordData]); err != nil {
			return err
		}
	}
	return nil
}

// follows advances the running CRC, and reports whether the record agrees.
func (r *walReader) follows(record *fields) bool {
	want := uint32(record.ints[recordCRC])
	if record.ints[recordType] == crcRecord && r.crc == 0 {
		r.crc = want // Earlier segments have been purged.
	}
	r.crc = crc32.Update(r.crc, castagnoli, record.bytes[recordData])
	return r.crc == want
}

// hasBlankSector reports whether some sector's share of a record is all zeros,
// which is how a write cut short looks in a preallocated file.
func hasBlankSector(record []byte, offset int64) bool {
	for share := sectorBytes - int(offset%sectorBytes); len(record) > 0; share = sectorBytes {
		share = min(share, len(record))
		if slices.Max(record[:share]) == 0 {
			return true
		}
		record = record[share:]
	}
	return false
}

func openSized(fs vfs.FS, path string) (vfs.File, int64, error) {
	f, err := fs.Open(path)
	if err != nil {
		return nil, 0, err
	}
	info, err := f.Stat()
	if err != nil {
		return nil, 0, errors.Join(err, f.Close())
	}
	return f, info.Size(), nil
}
