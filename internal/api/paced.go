package api

import (
	"context"
	"io"
	"net/http"
	"sync/atomic"

	"google.golang.org/grpc"

	"github.com/tenure-db/tenure/internal/wake"
)

// OverHTTP returns the handler for gRPC calls that come through net/http. gRPC
// reads the body of such a call without limit, whether or not its handler wants
// more, so this gives the body the window that the native transport has.
func OverHTTP(server *grpc.Server) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body := &pacedBody{ReadCloser: r.Body, changed: wake.NewSignal()}
		body.allowed.Store(pacedAheadBytes)
		r = r.WithContext(context.WithValue(r.Context(), pacedBodyKey{}, body))
		r.Body = body
		server.ServeHTTP(w, r)
	})
}

// pacedAheadBytes is how far a body is read ahead of its call.
const pacedAheadBytes = 16 << 10

type pacedBodyKey struct{}

// pacedBody is a request's body that yields only what its call has asked for.
type pacedBody struct {
	io.ReadCloser
	allowed atomic.Int64
	closed  atomic.Bool
	changed wake.Signal
}

func pacedBodyOf(ctx context.Context) *pacedBody {
	body, _ := ctx.Value(pacedBodyKey{}).(*pacedBody)
	return body
}

// allow lets n more bytes through. It may be called on nil.
func (b *pacedBody) allow(n int) {
	if b != nil {
		b.allowed.Add(int64(n))
		b.changed.Raise()
	}
}

func (b *pacedBody) Read(p []byte) (int, error) {
	for b.allowed.Load() <= 0 {
		if b.closed.Load() {
			return 0, http.ErrBodyReadAfterClose
		}
		<-b.changed
	}
	n, err := b.ReadCloser.Read(p)
	b.allowed.Add(-int64(n))
	return n, err
}

func (b *pacedBody) Close() error {
	b.closed.Store(true)
	b.changed.Raise()
	return b.ReadCloser.Close()
}
