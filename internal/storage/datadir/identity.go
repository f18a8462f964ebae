package datadir

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"hash/crc32"
)

// Format is the version of the directory's layout and of the rows in it. Raise
// it with any change that an older release would misread.
const Format = 1

// Identity says whose data a directory holds.
type Identity struct {
	ClusterID uint64
	MemberID  uint64
	// DiskID is drawn when the directory is created, so that the cluster can
	// tell a member that lost its data from one that only restarted.
	DiskID uint64
}

// NewDiskID returns a random disk ID, never zero.
func NewDiskID() uint64 {
	var b [8]byte
	_, _ = rand.Read(b[:]) // crypto/rand does not fail.
	return binary.BigEndian.Uint64(b[:]) | 1
}

// The identity file is text, for an operator to read. Its first line keeps this
// shape in every format.
const (
	formatLine = "tenure format %d\n"
	idLines    = "cluster %016x\nmember %016x\ndisk %016x\n"
)

func (id Identity) encode(format int) []byte {
	text := fmt.Appendf(nil, formatLine+idLines, format, id.ClusterID, id.MemberID, id.DiskID)
	return fmt.Appendf(text, "crc32 %08x\n", crc32.ChecksumIEEE(text))
}

func (id Identity) ownerText() []byte {
	return fmt.Appendf(nil, idLines, id.ClusterID, id.MemberID, id.DiskID)
}

func decodeIdentity(text []byte) (Identity, error) {
	var (
		id     Identity
		format int
	)
	_, err := fmt.Sscanf(string(text), formatLine+idLines, &format, &id.ClusterID, &id.MemberID, &id.DiskID)
	if format > Format {
		return Identity{}, fmt.Errorf("%w: it has format %d, and this version reads up to %d", ErrNewer, format, Format)
	}
	if err != nil || format < 1 || !bytes.Equal(text, id.encode(format)) {
		return Identity{}, fmt.Errorf("%w: %s/%s is corrupt; %s", ErrDamaged, OwnName, identityFile, damageAdvice)
	}
	return id, nil
}
