package datadir

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"hash/crc32"

	"github.com/tenure-db/tenure/internal/wire"
)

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

func (id Identity) encode(format uint32) []byte {
	text := fmt.Appendf(nil, formatLine+idLines, format, id.ClusterID, id.MemberID, id.DiskID)
	return fmt.Appendf(text, "crc32 %08x\n", crc32.ChecksumIEEE(text))
}

func (id Identity) ownerText() []byte {
	return fmt.Appendf(nil, idLines, id.ClusterID, id.MemberID, id.DiskID)
}

func decodeIdentity(text []byte) (Identity, uint32, error) {
	var (
		id     Identity
		format uint32
	)
	_, err := fmt.Sscanf(string(text), formatLine+idLines, &format, &id.ClusterID, &id.MemberID, &id.DiskID)
	if format > wire.NewestFormat {
		return Identity{}, 0, fmt.Errorf("%w: it has format %d, and this version reads up to %d", ErrNewer, format, wire.NewestFormat)
	}
	if err != nil || format < wire.Format1 || !bytes.Equal(text, id.encode(format)) {
		return Identity{}, 0, fmt.Errorf("%w: its %s file is corrupt; %s", ErrDamaged, identityFile, damageAdvice)
	}
	return id, format, nil
}

// Format returns the format that the identity file states. It is the cluster's,
// as far as this member has applied. Nothing in the directory may be of a newer
// one, since a release that knows only this format would still open it.
func (d *Dir) Format() uint32 { return d.format.Load() }

// RaiseFormat durably shuts out the releases that lack a format. It does nothing
// if the directory is there already.
func (d *Dir) RaiseFormat(format uint32) error {
	if format <= d.Format() {
		return nil
	}
	if err := d.replaceIdentity(raisedFile, d.identity.encode(format)); err != nil {
		return fmt.Errorf("raise data directory %s to format %d: %w", d.opts.Path, format, err)
	}
	d.format.Store(format)
	return d.updateLink()
}

// replaceIdentity writes the identity file in one step, by way of a draft.
func (d *Dir) replaceIdentity(draft string, text []byte) error {
	return ReplaceFile(d.fs, d.own(draft), d.IdentityPath(), text)
}
