package backend

import (
	"context"

	"google.golang.org/grpc/metadata"
)

// Metadata returns a call's metadata, whose keys are in lower case. It must not be
// changed. gRPC's own functions copy all of it, or search all of it for a key that
// is absent, and every call looks for several of those.
func Metadata(ctx context.Context) metadata.MD {
	md, _ := ctx.Value(metadataKey).(metadata.MD)
	return md
}

// metadataKey is the key under which gRPC keeps it.
var metadataKey = func() any {
	asked := &keyRecorder{Context: context.Background()}
	metadata.FromIncomingContext(asked)
	return asked.key
}()

// keyRecorder is a context that notes the key that it is asked for.
type keyRecorder struct {
	context.Context
	key any
}

func (r *keyRecorder) Value(key any) any {
	r.key = key
	return nil
}
