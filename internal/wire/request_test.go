package wire

import (
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"
)

func plainRequests() []proto.Message {
	k, v := []byte("key"), []byte("value")
	put := &pb.PutRequest{Key: k, Value: v, Lease: -7, PrevKv: true}
	read := &pb.RangeRequest{Key: k, RangeEnd: v, Limit: 500, Revision: 9, Serializable: true}
	remove := &pb.DeleteRangeRequest{Key: k, RangeEnd: v, PrevKv: true}
	inner := &pb.TxnRequest{
		Compare: []*pb.Compare{
			{Key: k, Result: pb.Compare_LESS, TargetUnion: &pb.Compare_Version{Version: 1}},
			{Key: k, Target: pb.Compare_CREATE, TargetUnion: &pb.Compare_CreateRevision{}},
			{Key: k, Target: pb.Compare_MOD, TargetUnion: &pb.Compare_ModRevision{ModRevision: 300}},
			{Key: k, Target: pb.Compare_VALUE, TargetUnion: &pb.Compare_Value{Value: v}},
		},
		Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestPut{RequestPut: put}}, {}},
		Failure: []*pb.RequestOp{
			{Request: &pb.RequestOp_RequestRange{RequestRange: read}},
			{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: remove}},
		},
	}
	return []proto.Message{put, read, remove, inner, &pb.TxnRequest{Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestTxn{RequestTxn: inner}}}}}
}

// agreeWithProtobuf decodes b as every kind of request.
func agreeWithProtobuf(t *testing.T, b []byte) {
	for _, kind := range plainRequests() {
		got, want := kind.ProtoReflect().New().Interface(), kind.ProtoReflect().New().Interface()
		plain, err := UnmarshalRequest(b, got)
		wantErr := proto.UnmarshalOptions{DiscardUnknown: !plain}.Unmarshal(b, want)
		if (err == nil) != (wantErr == nil) || err == nil && !proto.Equal(got, want) {
			t.Fatalf("%x gives %v, %v; want %v, %v", b, got, err, want, wantErr)
		}
	}
}

func TestCommonRequestsArePlainAndAnyChangeDecodesAsProtobufHasIt(t *testing.T) {
	for _, request := range plainRequests() {
		b, _ := proto.Marshal(request)
		if plain, _ := UnmarshalRequest(b, request.ProtoReflect().New().Interface()); !plain {
			t.Errorf("%v is not plain", request)
		}
		for at := range b {
			agreeWithProtobuf(t, b[:at+1])
			for bit := range 8 {
				b[at] ^= 1 << bit
				agreeWithProtobuf(t, b)
				b[at] ^= 1 << bit
			}
		}
	}
}

func FuzzRequestsDecodeAsProtobufHasThem(f *testing.F) {
	for _, request := range plainRequests() {
		b, _ := proto.Marshal(request)
		f.Add(b)
	}
	f.Add([]byte("\x12\x0a\x12\x03\x0a\x01k\x12\x03\x12\x01v")) // One put, given in two parts.
	f.Fuzz(agreeWithProtobuf)
}
