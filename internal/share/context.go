package share

import "context"

// ClientKey is the key under which a call's context has its *Client.
type ClientKey struct{}

// ClientOf returns the client of a call. Outside one it has no name.
func ClientOf(ctx context.Context) Client {
	if c, ok := ctx.Value(ClientKey{}).(*Client); ok {
		return *c
	}
	return Client{}
}
