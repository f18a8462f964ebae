package etcdfile

import (
	"encoding/binary"
	"hash/fnv"
)

// The layout of a bbolt file, version 2, as little-endian machines write it.
// The file is an array of pages. The first two hold a header each, and the
// newer one names the root of a B+tree whose leaves name one tree per bucket.
// A node of a tree is a run of pages: a node header, a table of fixed-size
// elements, then the keys and values that the elements point to.
const (
	boltMagic   = 0xED0CDAED
	boltVersion = 2

	nodeHeaderBytes = 16 // page number u64, kind u16, elements u16, extra pages u32
	elementBytes    = 16 // leaf: flags, offset, key size, value size; branch: offset, key size, child u64
	bucketRefBytes  = 16 // root page u64 (zero: a leaf follows inline), sequence u64
	headerBytes     = 64

	branchNode   = 0x01
	leafNode     = 0x02
	headerNode   = 0x04
	freelistNode = 0x10

	// bucketElement flags a leaf element whose value refers to a bucket.
	bucketElement = 0x01

	minPageBytes = 1 << 10
	maxPageBytes = 1 << 20
)

var le = binary.LittleEndian

// boltHeader is the part of a file's header that we use.
type boltHeader struct {
	pageBytes uint64
	root      uint64
	freelist  uint64
	pages     uint64
	txID      uint64
}

func (h boltHeader) encode(dst []byte) {
	le.PutUint32(dst, boltMagic)
	le.PutUint32(dst[4:], boltVersion)
	le.PutUint32(dst[8:], uint32(h.pageBytes))
	le.PutUint64(dst[16:], h.root)
	le.PutUint64(dst[32:], h.freelist)
	le.PutUint64(dst[40:], h.pages)
	le.PutUint64(dst[48:], h.txID)
	le.PutUint64(dst[56:], headerSum(dst))
}

func decodeBoltHeader(src []byte) (boltHeader, bool) {
	h := boltHeader{
		pageBytes: uint64(le.Uint32(src[8:])),
		root:      le.Uint64(src[16:]),
		freelist:  le.Uint64(src[32:]),
		pages:     le.Uint64(src[40:]),
		txID:      le.Uint64(src[48:]),
	}
	return h, le.Uint32(src) == boltMagic && le.Uint32(src[4:]) == boltVersion && le.Uint64(src[56:]) == headerSum(src) &&
		h.pageBytes >= minPageBytes && h.pageBytes <= maxPageBytes
}

func headerSum(header []byte) uint64 {
	sum := fnv.New64a()
	sum.Write(header[:56])
	return sum.Sum64()
}

func putNodeHeader(dst []byte, page uint64, kind uint16, elements, pages int) {
	le.PutUint64(dst, page)
	le.PutUint16(dst[8:], kind)
	le.PutUint16(dst[10:], uint16(elements))
	le.PutUint32(dst[12:], uint32(pages-1))
}

// node is a tree node's bytes, of which at least the header is present.
type node []byte

func (n node) page() uint64  { return le.Uint64(n) }
func (n node) kind() uint16  { return le.Uint16(n[8:]) }
func (n node) len() int      { return int(le.Uint16(n[10:])) }
func (n node) pages() uint64 { return uint64(le.Uint32(n[12:])) + 1 }

// tableEnd returns the offset at which the table of elements ends.
func (n node) tableEnd() uint64 { return nodeHeaderBytes + uint64(n.len())*elementBytes }

// span returns where element i's key starts, its value starts, and it ends.
// The table must be present.
func (n node) span(i int) (key, value, end uint64) {
	at := nodeHeaderBytes + uint64(i)*elementBytes
	e := n[at:]
	if n.kind() == branchNode {
		key = at + uint64(le.Uint32(e))
		value = key + uint64(le.Uint32(e[4:]))
		return key, value, value
	}
	key = at + uint64(le.Uint32(e[4:]))
	value = key + uint64(le.Uint32(e[8:]))
	return key, value, value + uint64(le.Uint32(e[12:]))
}

func (n node) child(i int) uint64 { return le.Uint64(n[nodeHeaderBytes+i*elementBytes+8:]) }

func (n node) isBucket(i int) bool {
	return le.Uint32(n[nodeHeaderBytes+i*elementBytes:])&bucketElement != 0
}
