package etcdfile

import "google.golang.org/protobuf/encoding/protowire"

// fields holds the low-numbered fields of a protobuf message. It serves for the
// few small messages whose types are declared only in etcd's server, and to look
// into a KeyValue without copying it.
type fields struct {
	ints  [7]uint64
	bytes [7][]byte
}

func parseFields(msg []byte) (f fields, ok bool) {
	for len(msg) > 0 {
		number, kind, n := protowire.ConsumeTag(msg)
		if n < 0 {
			return f, false
		}
		msg = msg[n:]
		switch known := int(number) < len(f.ints); {
		case known && kind == protowire.VarintType:
			f.ints[number], n = protowire.ConsumeVarint(msg)
		case known && kind == protowire.BytesType:
			f.bytes[number], n = protowire.ConsumeBytes(msg)
		default:
			n = protowire.ConsumeFieldValue(number, kind, msg)
		}
		if n < 0 {
			return f, false
		}
		msg = msg[n:]
	}
	return f, true
}

func appendIntField(dst []byte, number protowire.Number, value int64) []byte {
	return protowire.AppendVarint(protowire.AppendTag(dst, number, protowire.VarintType), uint64(value))
}

// Field numbers.
const (
	kvKey, kvCreateRevision, kvModRevision, kvVersion = 1, 2, 3, 4
	leaseID, leaseTTL                                 = 1, 2
	recordType, recordCRC, recordData                 = 1, 2, 3
	walMemberID, walClusterID                         = 1, 2
	walSnapshotIndex                                  = 1
	walCommit                                         = 3
	v2Method, v2Path                                  = 2, 3
	snapFileCRC, snapFileData                         = 1, 2
)
