package mvcc

import (
	"encoding/binary"

	"google.golang.org/protobuf/encoding/protowire"
)

// A packedLeaf holds the records of one leaf of the tree, without their values, in
// about a third of the memory, and as one object for the collector. It is a run of
// byte strings, each after its length. The first is the prefix that all the keys
// share. Each of the others is one record's numbers, and then the rest of its key.
type packedLeaf []byte

// packer builds packed leaves in buffers that it reuses.
type packer struct{ leaf, entry []byte }

// pack is a cowtree.Packer.
func (p *packer) pack(records []record) func(i int) record {
	prefix := commonPrefix(records[0].Key(), records[len(records)-1].Key())
	p.leaf = protowire.AppendBytes(p.leaf[:0], prefix)
	for _, r := range records {
		kv := r.fields()
		p.entry = appendVarints(p.entry[:0], kv.mod, kv.mod-kv.create, kv.version, kv.lease, int64(r.sub()), int64(r.wholeSize()))
		p.entry = append(p.entry, kv.key[len(prefix):]...)
		p.leaf = protowire.AppendBytes(p.leaf, p.entry)
	}
	return append(packedLeaf(nil), p.leaf...).record
}

func commonPrefix(a, b []byte) []byte {
	n := 0
	for n < min(len(a), len(b)) && a[n] == b[n] {
		n++
	}
	return a[:n]
}

// record makes the i'th record.
func (p packedLeaf) record(i int) record {
	prefix, rest := cutString(p)
	var entry []byte
	for range i + 1 {
		entry, rest = cutString(rest)
	}
	var kv keyValue
	var age, sub, size int64
	suffix, _ := parseVarints(entry, &kv.mod, &age, &kv.version, &kv.lease, &sub, &size)
	kv.create = kv.mod - age
	var buffer [usualKeyBytes]byte
	kv.key = append(append(buffer[:0], prefix...), suffix...)
	return newRecord(&kv, uint32(sub), int(size))
}

func cutString(b []byte) (first, rest []byte) {
	length, n := binary.Uvarint(b)
	end := n + int(length)
	return b[n:end], b[end:]
}
