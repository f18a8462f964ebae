package mvcc

import (
	"bytes"
	"encoding/binary"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/encoding/protowire"
)

// The tags of mvccpb.KeyValue's fields.
const (
	tagKey     = 1<<3 | byte(protowire.BytesType)
	tagCreate  = 2<<3 | byte(protowire.VarintType)
	tagMod     = 3<<3 | byte(protowire.VarintType)
	tagVersion = 4<<3 | byte(protowire.VarintType)
	tagValue   = 5<<3 | byte(protowire.BytesType)
	tagLease   = 6<<3 | byte(protowire.VarintType)
)

// keyValue is mvccpb.KeyValue without the allocation. Its encoding is the one
// that etcd stores and hashes: fields in order, zeros left out.
type keyValue struct {
	key, value                  []byte
	create, mod, version, lease int64
}

func (kv *keyValue) size() int {
	return bytesSize(kv.key) + intSize(kv.create) + intSize(kv.mod) + intSize(kv.version) + bytesSize(kv.value) + intSize(kv.lease)
}

func (kv *keyValue) appendTo(b []byte) []byte {
	b = appendBytes(b, tagKey, kv.key)
	b = appendInt(b, tagCreate, kv.create)
	b = appendInt(b, tagMod, kv.mod)
	b = appendInt(b, tagVersion, kv.version)
	b = appendBytes(b, tagValue, kv.value)
	return appendInt(b, tagLease, kv.lease)
}

func (kv *keyValue) proto() *mvccpb.KeyValue {
	return &mvccpb.KeyValue{
		Key: kv.key, Value: kv.value, CreateRevision: kv.create, ModRevision: kv.mod, Version: kv.version, Lease: kv.lease,
	}
}

// parseKeyValue aliases b, and reports whether it was well formed.
func parseKeyValue(b []byte) (kv keyValue, ok bool) {
	for len(b) > 0 {
		tag := b[0]
		u, n := binary.Uvarint(b[1:])
		if n <= 0 {
			return kv, false
		}
		b = b[1+n:]
		switch tag {
		case tagKey, tagValue:
			if u > uint64(len(b)) {
				return kv, false
			}
			if tag == tagKey {
				kv.key = b[:u:u]
			} else {
				kv.value = b[:u:u]
			}
			b = b[u:]
		case tagCreate:
			kv.create = int64(u)
		case tagMod:
			kv.mod = int64(u)
		case tagVersion:
			kv.version = int64(u)
		case tagLease:
			kv.lease = int64(u)
		default:
			return kv, false
		}
	}
	return kv, true
}

func intSize(v int64) int {
	if v == 0 {
		return 0
	}
	return 1 + protowire.SizeVarint(uint64(v))
}

func bytesSize(v []byte) int {
	if len(v) == 0 {
		return 0
	}
	return 1 + protowire.SizeBytes(len(v))
}

func appendInt(b []byte, tag byte, v int64) []byte {
	if v == 0 {
		return b
	}
	return protowire.AppendVarint(append(b, tag), uint64(v))
}

func appendBytes(b []byte, tag byte, v []byte) []byte {
	if len(v) == 0 {
		return b
	}
	return protowire.AppendBytes(append(b, tag), v)
}

// A record is one version of a key, as held in memory: the encoded KeyValue,
// then its sub-revision and its whole encoded size. A record whose value is not
// cached leaves that field out. One immutable allocation with no pointers in it
// keeps millions of keys cheap for the garbage collector, and is what a
// response carries, as it is.
//
// The key is never empty. A nil record means that there is no such version.
type record []byte

const trailerBytes = 4 + 4

func newRecord(kv *keyValue, sub uint32, wholeSize int) record {
	return appendRecord(make([]byte, 0, kv.size()+trailerBytes), kv, sub, wholeSize)
}

func appendRecord(b []byte, kv *keyValue, sub uint32, wholeSize int) []byte {
	b = binary.LittleEndian.AppendUint32(kv.appendTo(b), sub)
	return binary.LittleEndian.AppendUint32(b, uint32(wholeSize))
}

// Key implements cowtree.Item.
func (r record) Key() []byte {
	if n := int(r[1]); n < 0x80 {
		return r[2 : 2+n : 2+n]
	}
	key, _ := protowire.ConsumeBytes(r[1:])
	return key[:len(key):len(key)]
}

// Compare implements cowtree.Item.
func (r record) Compare(key []byte) int { return bytes.Compare(r.Key(), key) }

func (r record) encoded() []byte {
	n := len(r) - trailerBytes
	return r[:n:n]
}

func (r record) sub() uint32    { return binary.LittleEndian.Uint32(r[len(r)-trailerBytes:]) }
func (r record) wholeSize() int { return int(binary.LittleEndian.Uint32(r[len(r)-4:])) }
func (r record) isWhole() bool  { return r.wholeSize() == len(r)-trailerBytes }

// fields returns the zero keyValue for a nil record.
func (r record) fields() keyValue {
	if r == nil {
		return keyValue{}
	}
	kv, _ := parseKeyValue(r.encoded())
	return kv
}

func (r record) metadata() metadata {
	if r == nil {
		return metadata{}
	}
	kv := r.fields()
	return r.metadataOf(&kv)
}

// metadataOf is metadata for a caller that has the record's fields.
func (r record) metadataOf(kv *keyValue) metadata {
	return metadata{Position{kv.mod, r.sub()}, kv.create, kv.version, kv.lease, r.wholeSize()}
}

func (r record) cachedBytes() int64 {
	if r == nil || !r.isWhole() {
		return 0
	}
	return int64(len(r.fields().value))
}

// missingBytes returns the size of the encoded KeyValue if that has to be loaded, and otherwise zero.
func (r record) missingBytes() int {
	if r.isWhole() {
		return 0
	}
	return r.wholeSize()
}

// withValue returns the record with a copy of its whole encoded KeyValue.
func (r record) withValue(encoded []byte) record {
	return slices.Concat(encoded, r[len(r)-trailerBytes:])
}

func (r record) withoutValue() record {
	kv := r.fields()
	kv.value = nil
	return newRecord(&kv, r.sub(), r.wholeSize())
}
