package node

import "context"

type clientKey struct{}

// WithClient names the client on whose behalf commands are made with the
// returned context. Clients get equal shares of a busy member. Commands with no
// name count as those of one client.
func WithClient(ctx context.Context, name string) context.Context {
	return context.WithValue(ctx, clientKey{}, name)
}

func clientFrom(ctx context.Context) string {
	name, _ := ctx.Value(clientKey{}).(string)
	return name
}
