package wire

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
)

// maxPlainDepth bounds the recursion of the plain reader.
const maxPlainDepth = 8

// UnmarshalRequest decodes one of etcd's requests into an empty m, and drops the
// fields that it does not know.
//
// Puts and transactions are decoded on every member, so there is a reader for
// their plain form, which needs no reflection and copies nothing. If it did the
// work, plain is set: m then aliases b, and b holds no unknown field.
func UnmarshalRequest(b []byte, m proto.Message) (plain bool, err error) {
	switch m := m.(type) {
	case *pb.PutRequest:
		plain = readPut(b, m)
	case *pb.TxnRequest:
		plain = readTxn(b, m, maxPlainDepth)
	case *pb.RangeRequest:
		plain = readRange(b, m)
	case *pb.DeleteRangeRequest:
		plain = readDelete(b, m)
	}
	if plain {
		return true, nil
	}
	return false, proto.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(b, m)
}

// A field is one of a message's varints or byte strings.
type field struct {
	tag    uint64
	number int64
	bytes  []byte
}

// A field's tag is its number << 3, and then one of these.
const (
	asVarint = uint64(protowire.VarintType)
	asBytes  = uint64(protowire.BytesType)
)

// eachField reports whether b is well formed, and take accepted all its fields.
func eachField(b []byte, take func(field) bool) bool {
	for len(b) > 0 {
		tag, n := protowire.ConsumeVarint(b)
		if n < 0 {
			return false
		}
		value, m := protowire.ConsumeVarint(b[n:])
		if m < 0 {
			return false
		}
		f := field{tag: tag, number: int64(value)}
		b = b[n+m:]
		if tag&7 == asBytes {
			if value > uint64(len(b)) {
				return false
			}
			f.bytes = b[:value:value]
			b = b[value:]
		}
		if !take(f) {
			return false
		}
	}
	return true
}

func readPut(b []byte, r *pb.PutRequest) bool {
	return eachField(b, func(f field) bool {
		switch f.tag {
		case 1<<3 | asBytes:
			r.Key = f.bytes
		case 2<<3 | asBytes:
			r.Value = f.bytes
		case 3<<3 | asVarint:
			r.Lease = f.number
		case 4<<3 | asVarint:
			r.PrevKv = f.number != 0
		default:
			return false
		}
		return true
	})
}

func readDelete(b []byte, r *pb.DeleteRangeRequest) bool {
	return eachField(b, func(f field) bool {
		switch f.tag {
		case 1<<3 | asBytes:
			r.Key = f.bytes
		case 2<<3 | asBytes:
			r.RangeEnd = f.bytes
		case 3<<3 | asVarint:
			r.PrevKv = f.number != 0
		default:
			return false
		}
		return true
	})
}

func readRange(b []byte, r *pb.RangeRequest) bool {
	return eachField(b, func(f field) bool {
		switch f.tag {
		case 1<<3 | asBytes:
			r.Key = f.bytes
		case 2<<3 | asBytes:
			r.RangeEnd = f.bytes
		case 3<<3 | asVarint:
			r.Limit = f.number
		case 4<<3 | asVarint:
			r.Revision = f.number
		case 7<<3 | asVarint:
			r.Serializable = f.number != 0
		default:
			return false
		}
		return true
	})
}

func readCompare(b []byte, c *pb.Compare) bool {
	return eachField(b, func(f field) bool {
		switch f.tag {
		case 1<<3 | asVarint:
			c.Result = pb.Compare_CompareResult(f.number)
		case 2<<3 | asVarint:
			c.Target = pb.Compare_CompareTarget(f.number)
		case 3<<3 | asBytes:
			c.Key = f.bytes
		case 4<<3 | asVarint:
			c.TargetUnion = &pb.Compare_Version{Version: f.number}
		case 5<<3 | asVarint:
			c.TargetUnion = &pb.Compare_CreateRevision{CreateRevision: f.number}
		case 6<<3 | asVarint:
			c.TargetUnion = &pb.Compare_ModRevision{ModRevision: f.number}
		case 7<<3 | asBytes:
			c.TargetUnion = &pb.Compare_Value{Value: f.bytes}
		default:
			return false
		}
		return true
	})
}

func readTxn(b []byte, r *pb.TxnRequest, depth int) bool {
	return depth > 0 && eachField(b, func(f field) bool {
		if f.tag == 1<<3|asBytes {
			c := new(pb.Compare)
			r.Compare = append(r.Compare, c)
			return readCompare(f.bytes, c)
		}
		op := new(pb.RequestOp)
		switch f.tag {
		case 2<<3 | asBytes:
			r.Success = append(r.Success, op)
		case 3<<3 | asBytes:
			r.Failure = append(r.Failure, op)
		default:
			return false
		}
		return readOp(f.bytes, op, depth)
	})
}

func readOp(b []byte, op *pb.RequestOp, depth int) bool {
	return eachField(b, func(f field) bool {
		if op.Request != nil {
			return false // Protobuf would merge the two.
		}
		switch f.tag {
		case 1<<3 | asBytes:
			op.Request = &pb.RequestOp_RequestRange{RequestRange: new(pb.RangeRequest)}
			return readRange(f.bytes, op.GetRequestRange())
		case 2<<3 | asBytes:
			op.Request = &pb.RequestOp_RequestPut{RequestPut: new(pb.PutRequest)}
			return readPut(f.bytes, op.GetRequestPut())
		case 3<<3 | asBytes:
			op.Request = &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: new(pb.DeleteRangeRequest)}
			return readDelete(f.bytes, op.GetRequestDeleteRange())
		case 4<<3 | asBytes:
			op.Request = &pb.RequestOp_RequestTxn{RequestTxn: new(pb.TxnRequest)}
			return readTxn(f.bytes, op.GetRequestTxn(), depth-1)
		}
		return false
	})
}
