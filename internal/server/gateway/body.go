package gateway

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tenure-db/tenure/internal/share"
)

// requestFactor is how many times its own size a JSON request takes: as it was
// read, as one document, and decoded.
const requestFactor = 4

// chargedReader charges its client for a request's bytes as they are read. It
// keeps what the largest request needed, since the decoder keeps its buffer.
type chargedReader struct {
	io.Reader
	ctx  context.Context
	loan *share.Loan
	// pending is the bytes read of the current request, and covered the most
	// that the loan allows for.
	pending, covered int64
}

// unchargedBytes is the size of a request that counts as part of its connection.
const unchargedBytes = 4 << 10

func (r *chargedReader) cover(size int64) error {
	if size <= max(r.covered, unchargedBytes) {
		return nil
	}
	r.covered = size
	return r.loan.Cover(r.ctx, size*requestFactor)
}

func (r *chargedReader) Read(p []byte) (int, error) {
	if r.covered > 0 && r.pending > 0 {
		r.loan.AwaitClient() // It is in the middle of a request.
	}
	n, err := r.Reader.Read(p)
	r.loan.Resume()
	r.pending += int64(n)
	if r.pending > r.covered {
		if err := r.cover(r.pending + r.pending/4); err != nil {
			return 0, err
		}
	}
	return n, err
}

// readBody reads to the end, which is also what lets net/http notice a client
// that goes away while its call waits. It charges for a body of declared length
// before it reads any.
func (x *clientCall) readBody(w http.ResponseWriter, r *http.Request, maxBytes int64) ([]byte, error) {
	source := x.charged(http.MaxBytesReader(w, r.Body, maxBytes))
	if err := source.cover(min(r.ContentLength, maxBytes)); err != nil {
		return nil, err
	}
	x.loan.AwaitClient()
	body, err := io.ReadAll(source)
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return nil, errTooLarge(maxBytes)
	}
	if err != nil {
		return nil, invalidUnlessStatus(fmt.Errorf("reading the request body: %w", err))
	}
	_ = http.NewResponseController(w).SetReadDeadline(time.Time{}) // The call may wait longer than the upload could.
	return body, nil
}

// invalidUnlessStatus blames the request for an error, unless that is a refusal.
func invalidUnlessStatus(err error) error {
	if errors.Is(err, rpctypes.ErrGRPCRequestTooManyRequests) {
		return rpctypes.ErrGRPCRequestTooManyRequests
	}
	return status.Error(codes.InvalidArgument, err.Error())
}
