package wire

import "unicode/utf8"

const (
	// maxClientFieldBytes bounds each field of a Client, since clients choose them.
	maxClientFieldBytes = 64
	// MaxClientBytes bounds an encoded Client.
	MaxClientBytes = 4 * (1 + maxClientFieldBytes)
)

// Client describes who granted or revoked a lease, for an operator to read.
// Nothing is decided by it. It belongs to format 2.
type Client struct {
	User, Certificate, Address, Agent string
}

// Encode returns the client as a Command holds it, with long fields cut short.
func (c Client) Encode() string {
	b := make([]byte, 0, MaxClientBytes)
	for _, field := range [...]string{c.User, c.Certificate, c.Address, c.Agent} {
		b = appendBytes(b, shorten(field))
	}
	return string(b)
}

// Shortened returns the client as it would be after Encode and DecodeClient.
func (c Client) Shortened() Client {
	return Client{User: shorten(c.User), Certificate: shorten(c.Certificate), Address: shorten(c.Address), Agent: shorten(c.Agent)}
}

func shorten(field string) string {
	const mark = "…"
	if len(field) <= maxClientFieldBytes {
		return field
	}
	end := maxClientFieldBytes - len(mark)
	for end > 0 && !utf8.RuneStart(field[end]) {
		end--
	}
	return field[:end] + mark
}

// DecodeClient reverses Encode. The fields that it cannot read are left empty.
func DecodeClient(encoded string) Client {
	d := decoder{rest: []byte(encoded)}
	return Client{User: string(d.bytes()), Certificate: string(d.bytes()), Address: string(d.bytes()), Agent: string(d.bytes())}
}

// NamesClient reports whether a command at format 2 should say who sent it, which
// is so for those that can begin or end a lease.
func (c *Command) NamesClient() bool {
	return c.Kind == LeaseGrant || c.Kind == LeaseRevoke || c.TTL.Micros != 0
}
