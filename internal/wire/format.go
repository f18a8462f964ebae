package wire

// A format is a version of all that members must agree on: the commands in the
// log, what applying them does, and what is on disk. A cluster is at one format,
// which only rises. A member uses nothing of a newer one, so that it can work
// beside, and go back to, a release that knows no other.
const (
	// Format1 is what every release understands.
	Format1 uint32 = 1
	// Format2 adds the raise itself, a TTL on a command, the Renewed message, new
	// names for the log's files, joins, and the histories of leases and locks.
	Format2 uint32 = 2
	// NewestFormat is the newest that this release can apply.
	NewestFormat = Format2
	// UnknownFormat is that of a command which this release does not know.
	UnknownFormat = NewestFormat + 1
)

// Raise returns the command that takes the cluster to a format.
func Raise(format uint32) Command {
	return Command{Kind: FormatRaise, Caller: Caller{System: true}, Body: []byte{byte(format)}}
}

// Format returns the oldest format whose members understand the command. For a
// raise, that is the format which it brings.
func (c *Command) Format() uint32 {
	switch {
	case c.Client != "" && (c.Kind == LeaseGrant || c.Kind == LeaseRevoke) && c.TTL == TTL{}:
		return Format2
	case c.Client != "" && c.TTL == TTL{}:
		return UnknownFormat
	case c.TTL != TTL{}:
		if c.Kind == Put || c.Kind == Txn || c.Kind == LeaseGrant {
			return Format2
		}
	case c.Kind >= Put && c.Kind <= MemberRemove:
		return Format1
	case c.Kind == MemberJoin:
		return Format2
	case c.Kind >= Mirror && c.Kind <= MoveAsk:
		return Format2
	case c.Kind == FormatRaise && len(c.Body) == 1 && uint32(c.Body[0]) > Format1:
		return uint32(c.Body[0])
	}
	return UnknownFormat
}

// Format returns the oldest format whose members understand the whole entry.
func (e *Entry) Format() uint32 {
	format := Format1
	if e.UnixMillis != 0 {
		format = Format2
	}
	for i := range e.Commands {
		format = max(format, e.Commands[i].Format())
	}
	return format
}
