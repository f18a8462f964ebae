package backend

import (
	"context"

	"github.com/tenure-db/tenure/internal/wire"
)

type callerKey struct{}

// WithCaller returns a context whose reads and writes have the caller's rights.
func WithCaller(ctx context.Context, caller wire.Caller) context.Context {
	return context.WithValue(ctx, callerKey{}, caller)
}

// Caller returns the caller of a context, which may be nobody.
func Caller(ctx context.Context) wire.Caller {
	caller, _ := ctx.Value(callerKey{}).(wire.Caller)
	return caller
}
