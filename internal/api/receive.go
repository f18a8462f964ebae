package api

import (
	"cmp"
	"encoding/binary"
	"errors"
	"io"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/api/reply"
)

const (
	// streamWindowBytes is how much a client can send on a call before any of
	// it is read. The window opens further for one larger message. Fixed
	// windows also spare each connection the pings that would measure it.
	streamWindowBytes     = 256 << 10
	connectionWindowBytes = 8 << 20
	// requestsInHand is how many large requests a stream can hold: one being
	// handled, and one read ahead, both encoded and decoded.
	requestsInHand = 3
	// operationBytes is about what a transaction's comparison or operation
	// takes once decoded, however short its encoding.
	operationBytes = 256
)

var (
	errNoRawStream  = status.Error(codes.Internal, "tenure: this version of gRPC does not give a message's length before its body")
	errNoRequest    = status.Error(codes.Internal, "grpc: the call ended before its request did")
	errExtraRequest = status.Error(codes.Internal, "grpc: the method takes only one request")
	errCompression  = status.Error(codes.Internal, "grpc: the message is compressed, but the call names no compressor")
)

// rawStream is the methods of gRPC's transport stream that tell a message's
// length before its body is read in. grpc.ServerStream has nothing like them.
type rawStream interface {
	ReadMessageHeader(header []byte) error
	Read(n int) (mem.BufferSlice, error)
	RecvCompress() string
	HeaderWireLength() int
}

// source is where a call's requests come from.
type source struct {
	raw rawStream
	// body is set for a call that came through net/http.
	body *pacedBody
	// prefix is the last message's: a flag for compression, and the length.
	prefix [5]byte
	// decodedBytes is about what the last request takes in memory.
	decodedBytes int64
}

// open charges for the call itself, before any of its request is read.
func (c *call) open() error {
	raw, ok := grpc.ServerTransportStreamFromContext(&c.ctx).(rawStream)
	if !ok {
		return errNoRawStream
	}
	c.source.raw = raw
	c.source.body = pacedBodyOf(&c.ctx)
	if raw.RecvCompress() != "" {
		// gRPC would queue a compressed copy, and never say when that is written.
		if err := grpc.SetSendCompressor(&c.ctx, encoding.Identity); err != nil {
			return err
		}
	}
	c.baseBytes = 2 * int64(raw.HeaderWireLength())
	if !c.method.longLived() {
		c.baseBytes += callBytes // The others are counted as streams.
	}
	return c.loan.Cover(&c.ctx, c.baseBytes)
}

// coverRequest grows the call's loan for a request of some size. A stream keeps
// what its largest request needed.
func (c *call) coverRequest(size int64) error {
	c.source.decodedBytes = size
	if size <= includedBytes {
		return nil
	}
	if c.method.manyRequests {
		size *= requestsInHand
	}
	if size <= c.requestBytes {
		return nil
	}
	c.requestBytes = size
	c.loan.Resume() // The wait for room is not the client's doing.
	return c.loan.Cover(&c.ctx, c.baseBytes+size)
}

// receiveAndAdmit is the decoder of a unary method.
func (c *call) receiveAndAdmit(request any) error {
	if err := c.RecvMsg(request); err != nil {
		return err
	}
	return c.admit(c.request)
}

// RecvMsg reads the next request, once there is room for it.
func (c *call) RecvMsg(request any) error {
	encoded, err := c.readMessage()
	if err != nil {
		return err
	}
	c.receivedBytes.Add(int64(len(encoded)))
	c.method.metrics.received.Inc()
	if c.method.name == pb.KV_Txn_FullMethodName {
		// Decoded, a transaction can be a hundred times its encoding.
		size := int64(len(encoded)) + countOperations(encoded, maxTxnDepth+1)*operationBytes
		if size > c.api.opts.maxResponseBytes() {
			return rpctypes.ErrGRPCRequestTooLarge
		}
		if err := c.coverRequest(size); err != nil {
			return err
		}
	}
	if err := c.api.codec.Decode(encoded, request); err != nil {
		return status.Errorf(codes.Internal, "grpc: error unmarshalling request: %v", err)
	}
	if received, ok := request.(*reply.Received); ok {
		request = received.Request
	}
	if !c.method.manyRequests {
		c.request = request
	}
	return nil
}

func (c *call) readMessage() ([]byte, error) {
	defer c.loan.Resume()
	single := !c.method.manyRequests
	if single {
		c.loan.AwaitClient()
	}
	err := c.source.readPrefix()
	if single && errors.Is(err, io.EOF) {
		return nil, errNoRequest
	}
	if err != nil {
		return nil, readError(err)
	}
	size := int(binary.BigEndian.Uint32(c.source.prefix[1:]))
	compressed := c.source.prefix[0] != 0
	if limit := c.api.maxMessageBytes(); size > limit {
		return nil, status.Errorf(codes.ResourceExhausted, "grpc: received message larger than max (%d vs. %d)", size, limit)
	}
	if err := c.coverRequest(int64(size)); err != nil {
		return nil, err
	}
	if size > includedBytes {
		c.loan.AwaitClient()
	}
	data, err := c.source.readBody(size, single)
	if err != nil {
		return nil, err
	}
	defer data.Free()
	if !compressed {
		return keepable(data), nil
	}
	c.loan.Resume()
	return c.decompress(data)
}

// keepable returns a message as bytes that gRPC will not reuse. It reads a small
// frame into a plain slice, which saves the copy.
func keepable(data mem.BufferSlice) []byte {
	if len(data) == 1 {
		if plain, ok := data[0].(mem.SliceBuffer); ok {
			return slices.Clip(plain)
		}
	}
	return data.Materialize()
}

func (s *source) readPrefix() error {
	s.body.allow(len(s.prefix))
	return s.raw.ReadMessageHeader(s.prefix[:])
}

// readBody reads a message. After the last it reads the stream's end, or else
// the client could leave a window's worth of bytes behind it.
func (s *source) readBody(size int, last bool) (mem.BufferSlice, error) {
	s.body.allow(size)
	data, err := s.raw.Read(size)
	if errors.Is(err, io.EOF) {
		return nil, errNoRequest
	}
	if err != nil || !last {
		return data, readError(err)
	}
	err = s.readPrefix()
	if errors.Is(err, io.EOF) {
		return data, nil
	}
	data.Free()
	return nil, cmp.Or(readError(err), errExtraRequest)
}

func readError(err error) error {
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return errNoRequest
	}
	return err
}

// decompress charges for the largest message until the size is known.
func (c *call) decompress(data mem.BufferSlice) ([]byte, error) {
	compressor := encoding.GetCompressor(c.source.raw.RecvCompress())
	if compressor == nil {
		return nil, errCompression
	}
	limit := c.api.maxMessageBytes()
	room := c.api.budgets.calls.NewLoan(c.client)
	defer room.Repay()
	if err := room.Cover(&c.ctx, int64(limit)); err != nil {
		return nil, err
	}
	compressed := data.Reader()
	defer compressed.Close()
	var plain []byte
	reader, err := compressor.Decompress(compressed)
	if err == nil {
		plain, err = io.ReadAll(io.LimitReader(reader, int64(limit)+1))
	}
	if err != nil {
		return nil, status.Errorf(codes.Internal, "grpc: failed to decompress the message: %v", err)
	}
	if len(plain) > limit {
		return nil, status.Errorf(codes.ResourceExhausted, "grpc: received message after decompression larger than max %d", limit)
	}
	room.Repay()
	return plain, c.coverRequest(int64(len(plain)))
}
