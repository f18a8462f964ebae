package pebblestore

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/wal"
)

// The layout of Pebble's write-ahead log at formatVersion. A file is blocks, and
// a block is chunks, each with this header, little-endian:
//
//	checksum 4, length 2, type 1, file number 4, bytes synced before it 8
const (
	walBlockBytes    = 32 << 10
	chunkHeaderBytes = 19
	firstChunkType   = 9
	lastChunkType    = 12
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// checkNewestWAL tells damage from a write that a crash cut short. Pebble looks
// for proof of damage only in the blocks after a bad chunk, so it would silently
// drop up to the last 32 KiB of acknowledged entries. The proof is a good chunk
// that was written after the bad one had been synced.
func checkNewestWAL(fsys vfs.FS, dir string) error {
	names, err := fsys.List(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	var newest string
	var number wal.NumWAL
	for _, name := range names {
		if n, _, ok := wal.ParseLogFilename(name); ok && n >= number {
			newest, number = name, n
		}
	}
	if newest == "" {
		return err
	}
	path := fsys.PathJoin(dir, newest)
	file, err := fsys.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()

	buffer := make([]byte, walBlockBytes)
	for start := 0; ; start += walBlockBytes {
		n, err := file.ReadAt(buffer, int64(start))
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		block, bad := buffer[:n], 0
		for size := 1; size > 0; bad += size {
			size, _ = chunkAt(block[bad:], uint32(number))
		}
		if walBlockBytes-bad < chunkHeaderBytes {
			continue
		}
		for later := bad; later < len(block); later++ {
			if size, synced := chunkAt(block[later:], uint32(number)); size > 0 && synced > uint64(start+bad) {
				return fmt.Errorf("the file %s is damaged at byte %d", path, start+bad)
			}
		}
		return nil
	}
}

// chunkAt returns a size of zero unless b starts with a good chunk of the file.
func chunkAt(b []byte, fileNumber uint32) (size int, synced uint64) {
	if len(b) < chunkHeaderBytes || b[6] < firstChunkType || b[6] > lastChunkType || binary.LittleEndian.Uint32(b[7:]) != fileNumber {
		return 0, 0
	}
	size = chunkHeaderBytes + int(binary.LittleEndian.Uint16(b[4:]))
	if size > len(b) {
		return 0, 0
	}
	if sum := crc32.Checksum(b[6:size], castagnoli); (sum>>15|sum<<17)+0xa282ead8 != binary.LittleEndian.Uint32(b) {
		return 0, 0
	}
	return size, binary.LittleEndian.Uint64(b[11:])
}
