package backend

import (
	"context"

	"github.com/tenure-db/tenure/internal/wire"
)

// CallerKey is the key under which a call's context has its *wire.Caller.
type CallerKey struct{}

// Caller returns whose rights a call has, which may be nobody's.
func Caller(ctx context.Context) wire.Caller {
	if caller, ok := ctx.Value(CallerKey{}).(*wire.Caller); ok {
		return *caller
	}
	return wire.Caller{}
}
