package gateway

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

// decoder splits a stream of bytes into JSON requests of bounded size.
type decoder struct {
	source   *io.LimitedReader
	json     *json.Decoder
	maxBytes int64
}

func newDecoder(r io.Reader, maxBytes int64) *decoder {
	source := &io.LimitedReader{R: r}
	return &decoder{source: source, json: json.NewDecoder(source), maxBytes: maxBytes}
}

// next fills m. It returns io.EOF at a clean end, and otherwise a gRPC status.
func (d *decoder) next(m proto.Message) error {
	d.source.N = d.maxBytes + 1
	var document json.RawMessage
	err := d.json.Decode(&document)
	if err == nil {
		err = protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(document, m)
	}
	switch {
	case err == nil:
		return nil
	case d.source.N == 0:
		return errTooLarge(d.maxBytes)
	case errors.Is(err, io.EOF):
		return io.EOF
	}
	return invalidUnlessStatus(err)
}

// errTooLarge has the code with which gRPC refuses an oversized message.
func errTooLarge(maxBytes int64) error {
	return status.Errorf(codes.ResourceExhausted, "JSON request is larger than %d bytes", maxBytes)
}

// encode returns m as JSON between prefix and suffix.
func encode(prefix string, m proto.Message, suffix string) ([]byte, error) {
	loose, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(m)
	if err != nil {
		return nil, err
	}
	// protojson varies its spacing from build to build, on purpose. Scripts
	// search these answers as text, so ours does not.
	out := bytes.NewBuffer(make([]byte, 0, len(prefix)+len(loose)+len(suffix)))
	out.WriteString(prefix)
	if err := json.Compact(out, loose); err != nil {
		return nil, err
	}
	out.WriteString(suffix)
	return out.Bytes(), nil
}

// failure is an error as clients read it. etcd 3.7 sends only code and message;
// the others are what its earlier releases sent, and Patroni and APISIX read.
type failure struct {
	Error   string     `json:"error"`
	Code    codes.Code `json:"code"`
	Message string     `json:"message"`
	// These two appear only in streams.
	GRPCCode codes.Code `json:"grpc_code,omitempty"`
	HTTPCode int        `json:"http_code,omitempty"`
}

func failureOf(err error) failure {
	s := status.Convert(err)
	return failure{Error: s.Message(), Code: s.Code(), Message: s.Message()}
}

func (f failure) httpStatus() int { return runtime.HTTPStatusFromCode(f.Code) }

// inStream returns the document that ends a stream with this failure.
func (f failure) inStream() []byte {
	f.GRPCCode = f.Code
	f.HTTPCode = f.httpStatus()
	document, _ := json.Marshal(map[string]failure{"error": f}) // numbers and strings cannot fail
	return append(document, '\n')
}
