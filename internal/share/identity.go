package share

import "context"

// Identity is all that is known of who made a call. Any field may be empty, and
// may hold any bytes.
type Identity struct {
	// User is the user whose token or certificate the member accepted.
	User string
	// Certificate is the common name that the connection's handshake verified.
	Certificate string
	// Address is where the connection comes from, with its port.
	Address string
	// Agent is what the client says that it is, which nothing verifies.
	Agent string
}

// IdentityKey is the key under which a call's context has its *Identity.
type IdentityKey struct{}

// IdentityOf returns who made a call. For one that the gateway relays, that is
// the HTTP client. Outside a call every field is empty.
func IdentityOf(ctx context.Context) Identity {
	if id, ok := ctx.Value(IdentityKey{}).(*Identity); ok {
		return *id
	}
	return Identity{}
}
