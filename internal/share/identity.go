package share

import (
	"context"
	"strings"
)

// maxNameBytes is how much of each of its names a clipped Identity keeps.
const maxNameBytes = 128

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

// Clipped returns an identity that is small enough to keep.
func (id Identity) Clipped() Identity {
	return Identity{User: clip(id.User), Certificate: clip(id.Certificate), Address: clip(id.Address), Agent: clip(id.Agent)}
}

// clip copies what it keeps of a long name, so that the rest can be freed.
func clip(name string) string {
	if len(name) <= maxNameBytes {
		return name
	}
	return strings.Clone(name[:maxNameBytes])
}
