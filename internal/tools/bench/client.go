package bench

import (
	"crypto/tls"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
)

// quickRedial keeps a client's own back-off out of the times of recovery.
var quickRedial = grpc.WithConnectParams(grpc.ConnectParams{
	Backoff:           backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 1, MaxDelay: 20 * time.Millisecond},
	MinConnectTimeout: 5 * time.Second,
})

// dial makes a connection that costs as little as it can, because the load
// generator shares its cores with the servers.
func dial(url string, tlsConfig *tls.Config, overrides ...grpc.DialOption) (*grpc.ClientConn, error) {
	creds := insecure.NewCredentials()
	if tlsConfig != nil {
		creds = credentials.NewTLS(tlsConfig)
	}
	_, addr, _ := strings.Cut(url, "://")
	options := []grpc.DialOption{
		grpc.WithTransportCredentials(creds), quickRedial, grpc.WithNoProxy(), grpc.WithDisableRetry(),
		grpc.WithStaticStreamWindowSize(4 << 20), grpc.WithStaticConnWindowSize(16 << 20),
		grpc.WithReadBufferSize(128 << 10), grpc.WithWriteBufferSize(128 << 10),
		grpc.WithDefaultCallOptions(grpc.ForceCodecV2(scanCodec{encoding.GetCodecV2(proto.Name)}), grpc.MaxCallRecvMsgSize(256<<20)),
	}
	return grpc.NewClient("passthrough:///"+addr, append(options, overrides...)...)
}

// A scanner stands in for a response message. It is shown the encoded bytes,
// which it must not keep. Decoding every key of a page, or every event, would
// cost the generator more than sending them costs the server.
type scanner func(message []byte)

// discard stands in for a response that nobody looks at.
var discard = scanner(func([]byte) {})

type scanCodec struct{ encoding.CodecV2 }

func (c scanCodec) Unmarshal(data mem.BufferSlice, v any) error {
	scan, ok := v.(scanner)
	if !ok {
		return c.CodecV2.Unmarshal(data, v)
	}
	buf := data.MaterializeToBuffer(mem.DefaultBufferPool())
	defer buf.Free()
	scan(buf.ReadOnlyData())
	return nil
}

// Numbers of the fields that scanners look at.
const (
	fieldHeader    = 1  // of any response
	fieldRevision  = 3  // of a header
	fieldSucceeded = 2  // of a transaction's response
	fieldKVs       = 2  // of a range response
	fieldEvents    = 11 // of a watch response
	fieldKV        = 2  // of an event
	fieldValue     = 5  // of a key-value pair
)

// eachField visits the encoded value of each field with the given number: the
// bytes of a string or a message, or a varint. It stops at malformed input.
func eachField(message []byte, want protowire.Number, visit func(value []byte)) {
	for len(message) > 0 {
		number, kind, tagLen := protowire.ConsumeTag(message)
		if tagLen < 0 {
			return
		}
		valueLen := protowire.ConsumeFieldValue(number, kind, message[tagLen:])
		if valueLen < 0 {
			return
		}
		if value := message[tagLen : tagLen+valueLen]; number == want {
			if kind == protowire.BytesType {
				value, _ = protowire.ConsumeBytes(value)
			}
			visit(value)
		}
		message = message[tagLen+valueLen:]
	}
}

// field follows a path of field numbers into nested messages.
func field(message []byte, path ...protowire.Number) []byte {
	for _, number := range path {
		var inner []byte
		eachField(message, number, func(value []byte) { inner = value })
		message = inner
	}
	return message
}
